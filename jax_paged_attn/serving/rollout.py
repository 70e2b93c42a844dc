"""`rollout`: a whole batched generation as one traceable function."""

import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import P, lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from jax_paged_attn.batch import Batch, Ints
from jax_paged_attn.common import checks
from jax_paged_attn.common.modes import standard_modes
from jax_paged_attn.serving.caches import can_copy, copy_everywhere, kv_caches, whole_logits
from jax_paged_attn.serving.config import sizing
from jax_paged_attn.serving.config.limits import MAX_ROLLOUT_TOKENS
from jax_paged_attn.serving.model import Model, abstract_forward, check_model, forward
from jax_paged_attn.serving.request import SamplingParams
from jax_paged_attn.serving.sampling import SamplingTensors, sample
from jax_paged_attn.sharding.axis import Mesh, MeshAxis, indivisible
from jax_paged_attn.sharding.varying import as_on_one_device


class Rollout(NamedTuple):
    """New tokens only, with each prompt's `n` rows side by side. Past `lengths`, all is 0."""

    tokens: Int[Array, "rows max_tokens"]  # A final stop token included.
    lengths: Int[Array, " rows"]
    logprobs: Float[Array, "rows max_tokens"]  # From the model's own distribution.
    sampling_logprobs: Float[Array, "rows max_tokens"]  # After the temperature and the filters.


@standard_modes()
def rollout(
    model: Model,
    tokens: ArrayLike,
    lengths: Ints,
    key: jax.Array,
    params: SamplingParams | None = None,
    *,
    eos_token_ids: Iterable[int] = (),
    page_size: int | None = None,
    mesh: Mesh | None = None,
    data_axis: str = "data",
) -> Rollout:
    """Continues a batch of prompts without leaving the device. It may be called under `jit`.

    The pool is made inside the computation, and ends with it. No gradient flows through it. NaN
    in the logits raises a `RuntimeWarning`. Under `jit` that takes a callback, so there it is
    raised only for a model in float16, which overflows easily.

    Args:
        model: See `Model`.
        tokens: Prompts as `[B, S]`, padded on the right with anything.
        lengths: Of the prompts. Under `jit`, a length of 0 gives an empty row.
        key: A JAX random key, in place of `params.seed`.
        params: Static. Stop strings need the host, and are refused.
        eos_token_ids: As for `Engine`.
        page_size: As for `Engine`.
        mesh: Splits the prompts, and so the result's rows, over `data_axis`. Each replica has its
            own pool, and the tokens are those without a mesh. A tensor-parallel model must
            have this mesh. Leave it out for tensor parallelism alone.
        data_axis: An axis of `mesh`, other than the model's `head_axis`.
    """
    check_model(model)
    params = SamplingParams() if params is None else params
    checks.instance("params", params, SamplingParams)
    if params.stop:
        raise ValueError("rollout cannot see stop strings on the device; use stop_token_ids")
    if params.seed is not None:
        raise ValueError("rollout draws from key, so params.seed must be None")
    size = sizing.page_size_of(page_size)
    tokens, lengths = _checked_prompts(model, tokens, lengths, size)
    _check_size(len(tokens), tokens.shape[1], params)
    _check_key(key)
    if mesh is None and data_axis is not None:
        checks.instance("data_axis", data_axis, str)
    eos = checks.id_set("eos_token_ids", eos_token_ids)
    replicas = None if mesh is None else _replicas(model, mesh, data_axis, len(tokens), size)
    graph, state = nnx.split(model)
    stop_ids = (*params.stop_token_ids, *(() if params.ignore_eos else eos))
    result = _on_replicas(graph, params, stop_ids, size, replicas, state, tokens, lengths, key)
    if not isinstance(result.logprobs, jax.core.Tracer):
        _warn_if(jnp.isnan(result.logprobs).any())
    elif _uses_float16(graph, state, size):
        jax.debug.callback(_warn_if, jnp.isnan(result.logprobs).any())
    return result


def _uses_float16(graph: Any, state: Any, page_size: int) -> bool:
    arrays = jax.tree.leaves((state, abstract_forward(graph, state, page_size)))
    return any(getattr(x, "dtype", None) == jnp.float16 for x in arrays)


def _warn_if(has_nan: Any) -> None:
    if has_nan:
        warnings.warn(
            "the logits of rollout hold NaN, so the tokens of the rows with NaN logprobs mean "
            "nothing; try a wider dtype, and run `jax-paged-attn check`",
            RuntimeWarning,
            stacklevel=4,
        )


def _check_key(key: Any) -> None:
    dtype = getattr(key, "dtype", None)
    if dtype is None or not (jnp.issubdtype(dtype, jax.dtypes.prng_key) or dtype == jnp.uint32):
        raise TypeError(f"key must be a random key, such as jax.random.key(0); got {key!r:.80}")


def _check_size(prompts: int, longest: int, params: SamplingParams) -> None:
    rows = prompts * int(params.n)
    if (total := rows * (longest + int(params.max_tokens))) > MAX_ROLLOUT_TOKENS:
        raise ValueError(
            f"{prompts} prompts of {longest} tokens, with n={params.n} and max_tokens="
            f"{params.max_tokens}, come to {total} tokens, but a rollout holds at most "
            f"{MAX_ROLLOUT_TOKENS}"
        )


def _replicas(model: Any, mesh: Mesh, axis: str, prompts: int, page_size: int) -> MeshAxis:
    caches = jax.eval_shape(lambda: model.init_caches(num_pages=1, page_size=page_size))
    mesh_axes = {cache.storage.mesh_axis for cache in kv_caches(caches) if cache.storage.mesh_axis}
    for mesh_axis in mesh_axes:
        if mesh_axis.mesh == mesh and (axis == mesh_axis.name or len(mesh.axis_names) == 1):
            raise ValueError(
                f"data_axis is {axis!r}, but must be an axis of {dict(mesh.shape)} other than the "
                f"model's {mesh_axis.name!r}; leave out mesh for a model that is only split"
            )
    replicas = MeshAxis.of(mesh, axis, "data_axis")
    assert replicas is not None
    for mesh_axis in mesh_axes:
        if mesh_axis.mesh != mesh:
            raise ValueError(
                f"mesh is {mesh}, but the model is split over {mesh_axis.mesh}; give both one "
                "mesh, with the same devices and axis types"
            )
    if prompts % replicas.visible_shards:
        raise indivisible(f"mesh axis {axis!r}", replicas.size, None, {"prompts": prompts})
    return replicas


def _checked_prompts(model: Any, tokens: Any, lengths: Any, page_size: int) -> tuple[Any, Any]:
    tokens = checks.int_array("tokens", tokens, 2)
    lengths = checks.int_array("lengths", lengths, 1)
    if len(lengths) != len(tokens) or not tokens.size:
        raise ValueError(
            f"tokens must be [B, S] and not empty, with B lengths; got {list(tokens.shape)} "
            f"and {len(lengths)}"
        )
    if checks.is_concrete(lengths):
        most = min(tokens.shape[1], _most_positions(model) - 1)
        if (bad := (lengths < 1) | (lengths > most)).any():
            i = bad.argmax()
            raise ValueError(f"lengths[{i}] is {lengths[i]}, but must be from 1 to {most}")
    if checks.is_concrete(tokens, lengths):
        _, logits = abstract_forward(*nnx.split(model), page_size)
        for i, (row, length) in enumerate(zip(tokens, lengths, strict=True)):
            checks.below(f"tokens[{i}]", row[:length], logits.shape[-1], "the model's tokens")
    return tokens, lengths


def _most_positions(model: Any) -> int:
    return sizing.trained_length(model) or checks.INT32_MAX


class _Prefilled(NamedTuple):
    """A row for each continuation."""

    logits: Float[Array, "rows vocab"]
    table: Int[Array, "rows pages"]
    caches: Any


class _Carry(NamedTuple):
    """The decode loop's carry."""

    drawn: Int[Array, ""]  # How many tokens each active row has drawn.
    active: Bool[Array, " rows"]
    result: Rollout
    caches: Any


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _on_replicas(
    graph: Any,
    params: SamplingParams,
    stop_ids: tuple[int, ...],
    page_size: int,
    replicas: MeshAxis | None,
    state: Any,
    tokens: jax.Array,
    lengths: jax.Array,
    key: jax.Array,
) -> Rollout:
    run: Callable[..., Rollout] = functools.partial(_rollout, graph, params, stop_ids, page_size)
    count = len(tokens) * params.n
    if replicas is not None and replicas.is_local:
        seeds = replicas.local_slice(
            jax.random.bits(key, (count * replicas.size, 2), jnp.uint32), 0
        )
    else:
        seeds = jax.random.bits(key, (count, 2), jnp.uint32)
    if replicas is not None and not replicas.is_local:
        # An axis of one device that is not manual would still keep a Mosaic kernel out.
        axes = {replicas.name} | {axis for axis, n in replicas.mesh.shape.items() if n == 1}
        rows = replicas.spec(0)
        alone = functools.partial(as_on_one_device, run)  # So a user's model needs no `pcast`.
        run = replicas.map(alone, (P(), rows, rows, rows), rows, axes)
    return run(lax.stop_gradient(state), tokens, lengths, seeds)


def _rollout(
    graph: Any,
    params: SamplingParams,
    stop_ids: tuple[int, ...],
    page_size: int,
    state: Any,
    tokens: jax.Array,
    lengths: jax.Array,
    seeds: jax.Array,
) -> Rollout:
    model = nnx.merge(graph, state)
    lengths = jnp.clip(lengths, 0, tokens.shape[1])
    logits, table, caches = _prefill(model, tokens, lengths, params, page_size)
    lengths, rows = lengths.repeat(params.n), len(table)
    room = jnp.minimum(params.max_tokens, _most_positions(model) - lengths)
    sampling = jax.tree.map(
        lambda x: jnp.broadcast_to(x, (rows, *x.shape)), SamplingTensors.of(params)
    )
    sampling = sampling._replace(seed=seeds)

    def draw(logits: jax.Array, carry: _Carry) -> _Carry:
        count, active, result, caches = carry
        draws = as_on_one_device(
            sample, whole_logits(logits, caches), sampling, jnp.full(rows, count)
        )
        columns = {
            name: getattr(result, name).at[:, count].set(jnp.where(active, drawn, 0))
            for name, drawn in draws._asdict().items()
        }
        going = active & (count + 1 < room) & ~jnp.isin(draws.tokens, np.array(stop_ids, np.int32))
        result = Rollout(lengths=result.lengths + active, **columns)
        return _Carry(count + 1, going, result, caches)

    def decode(carry: _Carry) -> _Carry:
        model = nnx.merge(graph, state, copy=True)  # Its variables must belong to the loop's trace.
        batch = Batch.from_padded(carry.active[:, None], lengths + carry.drawn, table, page_size)
        newest = carry.result.tokens[:, carry.drawn - 1, None]
        logits, caches = forward(model, batch.pack(newest), carry.caches, batch)
        return draw(logits, carry._replace(caches=caches))

    zeros = jnp.zeros((rows, params.max_tokens), jnp.float32)
    empty = Rollout(zeros.astype(jnp.int32), jnp.zeros(rows, jnp.int32), zeros, zeros)
    first = draw(logits, _Carry(jnp.int32(0), (lengths > 0) & (room > 0), empty, caches))
    return lax.while_loop(lambda carry: carry.active.any(), decode, first).result


def _prefill(
    model: Any, tokens: jax.Array, lengths: jax.Array, params: SamplingParams, page_size: int
) -> _Prefilled:
    """Runs each prompt once, and gives each of its continuations the pages that it can need."""
    n = params.n
    if not can_copy(jax.eval_shape(lambda: model.init_caches(num_pages=1, page_size=page_size))):
        tokens, lengths, n = tokens.repeat(n, axis=0), lengths.repeat(n), 1
    table, num_pages = _allocate(lengths, tokens.shape[1], params.max_tokens, n, page_size)
    caches = model.init_caches(num_pages=num_pages, page_size=page_size)
    valid = jnp.arange(tokens.shape[1]) < lengths[:, None]
    batch = Batch.from_padded(valid, lengths, table[::n], page_size)
    logits, caches = forward(model, batch.pack(tokens), caches, batch)
    if n > 1:
        partial = table[jnp.arange(len(table)), lengths.repeat(n) // page_size]
        caches = copy_everywhere(caches, partial[::n].repeat(n), partial)
    return _Prefilled(logits.repeat(n, axis=0), table, caches)


def _allocate(
    lengths: jax.Array, longest: int, new: int, n: int, page_size: int
) -> tuple[jax.Array, int]:
    """A table in which a prompt's `n` rows share its full pages, and the pool's size."""
    most_shared, own = longest // page_size, 1 + -(-(new - 1) // page_size)
    prompts, column = len(lengths), jnp.arange(most_shared + own, dtype=jnp.int32)
    row = jnp.arange(prompts * n, dtype=jnp.int32)[:, None]
    shared = lengths[row // n] // page_size
    own_pages = prompts * most_shared + row * own + jnp.minimum(column - shared, own - 1)
    table = jnp.where(column < shared, row // n * most_shared + column, own_pages)
    return table, prompts * (most_shared + n * own)
