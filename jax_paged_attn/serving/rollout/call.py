"""`rollout` itself: its arguments' checks, and its prompts' way to the replicas."""

import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import P, lax
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jax_paged_attn.batch import Ints
from jax_paged_attn.common import checks
from jax_paged_attn.common.limits import MAX_SEQS, MAX_TOKENS
from jax_paged_attn.common.modes import standard_modes
from jax_paged_attn.common.windows import layer_windows
from jax_paged_attn.serving.caches import Footprint, can_copy, init_caches, kv_caches
from jax_paged_attn.serving.config import sizing
from jax_paged_attn.serving.config.limits import MAX_ROLLOUT_TOKENS
from jax_paged_attn.serving.layer_windows import why_no_layer_windows
from jax_paged_attn.serving.model import EncoderDecoderModel, Model, abstract_forward, check_model
from jax_paged_attn.serving.request import CONSTRAINTS, REPORTS, SamplingParams, fields_in_use
from jax_paged_attn.serving.rollout.encoder import EncoderInputs, checked_inputs
from jax_paged_attn.serving.rollout.loop import Loop, Rollout, Rows
from jax_paged_attn.serving.rollout.plan import Plan
from jax_paged_attn.serving.rollout.processor import LogitsProcessor, checked_processor
from jax_paged_attn.serving.sampling import SamplingTensors
from jax_paged_attn.sharding.axis import Mesh, MeshAxis, indivisible
from jax_paged_attn.sharding.varying import as_on_one_device


@standard_modes()
def rollout(
    model: Model | EncoderDecoderModel,
    tokens: ArrayLike,
    lengths: Ints,
    key: jax.Array,
    params: SamplingParams | None = None,
    *,
    eos_token_ids: Iterable[int] = (),
    page_size: int | None = None,
    mesh: Mesh | None = None,
    data_axis: str = "data",
    max_num_seqs: int | None = None,
    max_num_batched_tokens: int | None = None,
    logits_processor: LogitsProcessor | None = None,
    encoder_inputs: ArrayLike | None = None,
    encoder_lengths: Ints | None = None,
) -> Rollout:
    """Continues a batch of prompts without leaving the device. It may be called under `jit`.

    The pool is made inside the computation, and ends with it. No gradient flows through it. NaN
    in the logits raises a `RuntimeWarning`. Under `jit` that takes a callback, so there it is
    raised only for a model in float16, which overflows easily.

    Args:
        model: See `Model` and `EncoderDecoderModel`.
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
        max_num_seqs: The most rows that decode at once on a replica, by default all. A row that
            ends leaves its place and its pages to the next, so this sets the pool's size.
        max_num_batched_tokens: The most tokens in a step. By default prompts are prefilled 2048
            tokens at a time.
        logits_processor: `f(logits, tokens, length, row)` gives the logits that a row draws from,
            before the temperature. It is traced for one row: `logits` is `f32[vocab]`, the first
            `length` of `tokens` are the row's new tokens, and `row` is its index in the result.
            `logprobs` stay the model's own.
        encoder_inputs: For an `EncoderDecoderModel`: an input for each prompt, padded along the
            last axis with anything. Each is encoded once, whatever `n` is.
        encoder_lengths: Along that axis; all of it by default.
    """
    check_model(model)
    params = SamplingParams() if params is None else params
    checks.instance("params", params, SamplingParams)
    if params.stop:
        raise ValueError("rollout cannot see stop strings on the device; use stop_token_ids")
    if params.seed is not None:
        raise ValueError("rollout draws from key, so params.seed must be None")
    if params.max_tokens is None:
        raise ValueError(
            "rollout needs a number for params.max_tokens, which is its result's width"
        )
    if unknown := fields_in_use(params, CONSTRAINTS + REPORTS):
        raise ValueError(
            f"rollout does not take params.{unknown[0]}; use an Engine, or to change the logits, "
            "logits_processor"
        )
    size = sizing.page_size_of(page_size)
    tokens, lengths = _checked_prompts(model, tokens, lengths, size)
    _check_size(len(tokens), tokens.shape[1], params)
    encoded = checked_inputs(model, len(tokens), encoder_inputs, encoder_lengths)
    _check_key(key)
    if mesh is None and data_axis is not None:
        checks.instance("data_axis", data_axis, str)
    eos = checks.id_set("eos_token_ids", eos_token_ids)
    replicas = None if mesh is None else _replicas(model, mesh, data_axis, len(tokens), size)
    graph, state = nnx.split(model)
    stop_ids = (*params.stop_token_ids, *(() if params.ignore_eos else eos))
    seqs = _limit("max_num_seqs", max_num_seqs, MAX_SEQS)
    step_tokens = _limit("max_num_batched_tokens", max_num_batched_tokens, MAX_TOKENS)
    options, processor = _Options(params, stop_ids, size, seqs, step_tokens), None
    if logits_processor is not None:
        _, logits = abstract_forward(graph, state, size)
        processor = checked_processor(logits_processor, logits.shape[-1], params.max_tokens)
    result = _on_replicas(graph, options, replicas, state, processor, tokens, lengths, encoded, key)
    if not isinstance(result.logprobs, jax.core.Tracer):
        _warn_if(jnp.isnan(result.logprobs).any())
    elif _uses_float16(graph, state, size):
        jax.debug.callback(_warn_if, jnp.isnan(result.logprobs).any())
    return result


def _limit(name: str, value: int | None, maximum: int) -> int | None:
    return None if value is None else checks.integer(name, value, maximum=maximum)


def _abstract_caches(model: Any, page_size: int) -> Any:
    return jax.eval_shape(lambda: init_caches(model, num_pages=1, page_size=page_size))


def _uses_float16(graph: Any, state: Any, page_size: int) -> bool:
    arrays = jax.tree.leaves((state, abstract_forward(graph, state, page_size)))
    return any(getattr(x, "dtype", None) == jnp.float16 for x in arrays)


def _warn_if(has_nan: Any) -> None:
    if has_nan:
        warnings.warn(
            "the logits of rollout hold NaN, so the tokens of the rows with NaN logprobs mean "
            "nothing; see that any logits_processor leaves a token, try a wider dtype, and run "
            "`jax-paged-attn check`",
            RuntimeWarning,
            stacklevel=4,
        )


def _check_key(key: Any) -> None:
    dtype = getattr(key, "dtype", None)
    if dtype is None or not (jnp.issubdtype(dtype, jax.dtypes.prng_key) or dtype == jnp.uint32):
        raise TypeError(f"key must be a random key, such as jax.random.key(0); got {key!r:.80}")


def _check_size(prompts: int, longest: int, params: SamplingParams) -> None:
    rows = prompts * int(params.n)
    if (total := rows * (longest + int(params.max_tokens or 0))) > MAX_ROLLOUT_TOKENS:
        raise ValueError(
            f"{prompts} prompts of {longest} tokens, with n={params.n} and max_tokens="
            f"{params.max_tokens}, come to {total} tokens, but a rollout holds at most "
            f"{MAX_ROLLOUT_TOKENS}"
        )


def _replicas(model: Any, mesh: Mesh, axis: str, prompts: int, page_size: int) -> MeshAxis:
    caches = _abstract_caches(model, page_size)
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


class _Options(NamedTuple):
    """The static arguments of a rollout, checked."""

    params: SamplingParams
    stop_ids: tuple[int, ...]
    page_size: int
    max_num_seqs: int | None
    max_num_batched_tokens: int | None


@functools.partial(jax.jit, static_argnums=(1, 2))
def _on_replicas(
    graph: Any,
    options: _Options,
    replicas: MeshAxis | None,
    state: Any,
    processor: Partial | None,
    tokens: jax.Array,
    lengths: jax.Array,
    encoder_inputs: EncoderInputs | None,
    key: jax.Array,
) -> Rollout:
    run: Callable[..., Rollout] = functools.partial(_on_one_replica, graph, options)
    count = len(tokens) * options.params.n
    if replicas is not None and replicas.is_local:
        ids = tuple(replicas.local_slice(x, 0) for x in _row_ids(key, count * replicas.size))
    else:
        ids = _row_ids(key, count)
    if replicas is not None and not replicas.is_local:
        # An axis of one device that is not manual would still keep a Mosaic kernel out.
        axes = {replicas.name} | {axis for axis, n in replicas.mesh.shape.items() if n == 1}
        rows = replicas.spec(0)
        alone = functools.partial(as_on_one_device, run)  # So a user's model needs no `pcast`.
        run = replicas.map(alone, (P(), P(), *[rows] * 5), rows, axes)
    return run(*lax.stop_gradient((state, processor, encoder_inputs)), tokens, lengths, *ids)


def _row_ids(key: jax.Array, count: int) -> tuple[jax.Array, ...]:
    """Each row's index and seed, which go with it to any replica and slot."""
    return jnp.arange(count, dtype=jnp.int32), jax.random.bits(key, (count, 2), jnp.uint32)


def _on_one_replica(
    graph: Any,
    options: _Options,
    state: Any,
    processor: Partial | None,
    encoder_inputs: EncoderInputs | None,
    tokens: jax.Array,
    lengths: jax.Array,
    indices: jax.Array,
    seeds: jax.Array,
) -> Rollout:
    model, params, n = nnx.merge(graph, state), options.params, options.params.n
    assert params.max_tokens is not None
    lengths = jnp.clip(lengths, 0, tokens.shape[1])
    room = jnp.minimum(params.max_tokens, _most_positions(model) - lengths)
    rows = Rows(indices, seeds, jnp.where(lengths > 0, room, 0).repeat(n))
    if why_no_windows := why_no_layer_windows(model, options.page_size):
        warnings.warn(why_no_windows, stacklevel=1)
    with layer_windows(not why_no_windows):
        one_page = _abstract_caches(model, options.page_size)
    if not can_copy(one_page):  # So each row runs its prompt.
        prompts = tokens, lengths, encoder_inputs
        (tokens, lengths, encoder_inputs), n = jax.tree.map(lambda x: x.repeat(n, 0), prompts), 1
    plan = Plan(
        prompts=len(tokens),
        n=n,
        longest_prompt=tokens.shape[1],
        max_new_tokens=params.max_tokens,
        page_size=options.page_size,
        windows=tuple(Footprint.of(one_page).page_bytes),
        has_layer_windows=not why_no_windows,
        max_num_seqs=options.max_num_seqs,
        max_num_batched_tokens=options.max_num_batched_tokens,
    )
    return Loop(
        plan=plan,
        graph=graph,
        state=state,
        prompts=tokens,
        prompt_lens=lengths,
        encoder_inputs=encoder_inputs,
        rows=rows,
        sampling=SamplingTensors.of(params),
        stop_ids=options.stop_ids,
        processor=processor,
    ).run()
