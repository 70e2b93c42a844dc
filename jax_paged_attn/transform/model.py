"""`paged`: a training forward pass as a model to serve."""

import types
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding

from jax_paged_attn.batch import Batch
from jax_paged_attn.cache import KVCache
from jax_paged_attn.common import checks
from jax_paged_attn.common.modes import standard_modes
from jax_paged_attn.sharding.axis import Mesh, MeshAxis, divides
from jax_paged_attn.transform.interpreter import Arrays, Interpreter
from jax_paged_attn.transform.params import take_apart
from jax_paged_attn.transform.program import CacheSpec, Program
from jax_paged_attn.transform.tracing import Definition

_LONGEST = 2**24


def paged(
    forward: Callable[[Any, jax.Array, jax.Array], Any],
    params: Any,
    *,
    head: Callable[[Any, Any], jax.Array] | None = None,
    max_model_len: int | None = None,
    mesh: Mesh | None = None,
    head_axis: str = "model",
) -> "PagedModel":
    """A model that knows nothing of caches, as one for `Engine`, `rollout` and `make_step`.

    Each call of `dot_product_attention` in it gets a paged cache. The logits that are served are
    those of `forward` on the whole sequence, with positions from 0. Where that cannot be proved
    from the traced program, this raises a `ValueError` with the cause and the cure.

    Args:
        forward: `forward(params, tokens, positions)`, from two `int32[batch, length]` to logits as
            `[batch, length, vocab]`.
        params: Any pytree. An NNX module in it is served as after its `eval()`, and is shared, so
            an engine follows updates to it in place.
        head: `head(params, hidden)` gives the logits, if `forward` stops at hidden states.
        max_model_len: The longest sequence to serve. By default the model's table of positions sets
            that, if it has one; or else a dense mask, which is checked up to 131,072 tokens.
        mesh: Shards the caches' heads over `head_axis`. By default the weights' own mesh does, if
            it has that axis and the heads divide over it.
        head_axis: An axis of `mesh`.
    """
    for name, function in {"forward": forward, "head": forward if head is None else head}.items():
        if not callable(function):
            raise TypeError(f"{name} must be a function, got {function!r:.80}")
    if max_model_len is not None:
        max_model_len = checks.integer("max_model_len", max_model_len, 2, maximum=_LONGEST)
    named = MeshAxis.of(mesh, head_axis)
    layout, held = take_apart(params)
    if layout.static and layout.names == ("",):
        raise TypeError(f"params must be a pytree of arrays, got {params!r:.80}")
    definition = Definition(forward, head, layout, max_model_len)
    model = PagedModel(definition, held, named, _axis_of_weights(held, head_axis))
    jax.eval_shape(lambda: model.init_caches(num_pages=1, page_size=1))  # Any refusal comes now.
    return model


class PagedModel(nnx.Module):
    """What `paged` returns: a `Model`, whose state is the weights."""

    def __init__(
        self,
        definition: Definition,
        held: Any,
        mesh_axis: MeshAxis | None,
        weights_axis: MeshAxis | None,
    ) -> None:
        self.params = nnx.data(held)
        self.definition, self.mesh_axis, self.weights_axis = definition, mesh_axis, weights_axis
        # As an `nnx.Linear`'s: what multiplies rows by one of `kernels()`, if not the usual.
        self.dot_general: Callable[..., jax.Array] | None = None

    @property
    def config(self) -> Any:
        """Where serving looks for a model's limit."""
        return types.SimpleNamespace(max_position_embeddings=self._traced()[0].max_len)

    @property
    def sliding_window(self) -> int | None:
        """How far back the widest layer looks, if every layer has a window."""
        return self._traced()[0].sliding_window

    def init_caches(self, *, num_pages: int, page_size: int, **options: Any) -> list[KVCache]:
        """One for each call of attention, stacked under a scan. `options` are for `create`."""
        options.update(num_pages=num_pages, page_size=page_size)
        program, _ = self._traced()
        each: list[dict[str, Any]] = [
            self._cache_options(spec) | {"sliding_window": window} | options
            for spec, window in zip(program.caches, program.cache_windows, strict=True)
        ]
        return [KVCache.create(**own) for own in each]

    @standard_modes()
    def __call__(
        self, token_ids: jax.Array, caches: list[KVCache], batch: Batch
    ) -> tuple[jax.Array, list[KVCache]]:
        """A hidden state for each row. Under `jit`, it is NaN past the longest sequence."""
        checks.instance("batch", batch, Batch)
        program, weights = self._traced()
        check_length(batch, program.max_len)
        tokens = checks.int_array("token_ids", token_ids, 1)
        if len(tokens) != batch.max_tokens:
            raise ValueError(f"token_ids has {len(tokens)} rows, but batch has {batch.max_tokens}")
        if not isinstance(caches, list | tuple) or len(caches) != len(program.caches):
            raise ValueError(f"caches must be the {len(program.caches)} that init_caches makes")
        given = weights | {program.tokens: tokens[None], program.positions: batch.positions[None]}
        interpreter = Interpreter(program, len(tokens), batch, self.dot_general)
        hidden, caches = interpreter.run(program.hidden, given, list(caches))
        if program.max_len is not None:
            within = jnp.expand_dims(batch.positions < program.max_len, _other_axes(program))
            hidden = jnp.where(within, hidden, jnp.nan)
        return jnp.moveaxis(hidden, program.hidden.token_axes[0], 0), caches

    @standard_modes()
    def logits(self, hidden: jax.Array) -> jax.Array:
        """`[rows, vocab]`, from some rows of the hidden states."""
        program, weights = self._traced()
        given = weights | {program.hidden: jnp.moveaxis(hidden, 0, program.hidden.token_axes[0])}
        interpreter = Interpreter(program, len(hidden), dot_general=self.dot_general)
        return interpreter.run(program.logits, given, [])[0].squeeze(0)

    def kernels(self) -> list[Any]:
        """The float32 matrices among the weights that do nothing but multiply rows."""
        program, weights = self._traced()
        return [weights[kernel] for kernel in program.projections.values()]

    def state_of(self, params: Any) -> nnx.State:
        """All or part of the user's own tree, or of this model's state, as the latter."""
        if isinstance(params, nnx.State) and _paths(params) <= _paths(nnx.state(self)):
            return params
        layout, held = take_apart(params)
        own = dict(self.definition.layout.static)
        for name, value in layout.static:
            if name not in own or own[name] != value:
                raise ValueError(
                    f"state has {value!r:.80}{name and f' as {name}'}, which is no array, and so "
                    "cannot be updated; call paged again, and make a new Engine"
                )
        return nnx.state({"params": held})

    def _traced(self) -> tuple[Program, Arrays]:
        graph, state = nnx.split(self.params)
        program = self.definition.program(graph, state)
        return program, dict(zip(program.weights, jax.tree.leaves((graph, state)), strict=True))

    def _cache_options(self, spec: CacheSpec) -> dict[str, Any]:
        options = spec._asdict()
        heads, axis = options.pop("num_heads"), options.pop("mesh_axis")
        axis, default = self.mesh_axis or axis, self.weights_axis
        if axis is not None:
            axis.check(num_heads=heads, kv_heads=spec.num_kv_heads)
        elif default is not None and divides(default.size, spec.num_kv_heads, [heads]):
            axis = default
        return options if axis is None else options | {"mesh": axis.mesh, "head_axis": axis.name}


def check_length(batch: Batch, max_len: int | None) -> None:
    """Refuses a concrete batch that goes past a model's longest sequence."""
    if max_len is not None and checks.is_concrete(batch):
        checks.below("batch.positions", np.asarray(batch.positions), max_len, "the model's")


def _axis_of_weights(held: Any, name: str) -> MeshAxis | None:
    """The axis of that name in the mesh that the weights are on."""
    for x in jax.tree.leaves(nnx.state(held)):
        sharding = getattr(jax.typeof(x) if isinstance(x, jax.core.Tracer) else x, "sharding", None)
        if isinstance(sharding, NamedSharding) and sharding.mesh.shape.get(name, 1) > 1:
            return MeshAxis(sharding.mesh, name)
    return None


def _other_axes(program: Program) -> list[int]:
    hidden = program.hidden
    return [axis for axis in range(len(hidden.shape)) if axis not in hidden.token_axes]


def _paths(state: nnx.State) -> set[Any]:
    return {path for path, _ in nnx.to_flat_state(state)}
