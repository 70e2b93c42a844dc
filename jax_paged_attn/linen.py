"""The attention layer for Flax Linen models."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from flax import linen, nnx
from jax.typing import ArrayLike, DTypeLike

from jax_paged_attn import nn
from jax_paged_attn.backends.selection import Implementation
from jax_paged_attn.batch import Batch
from jax_paged_attn.cache import KVCache
from jax_paged_attn.common import checks
from jax_paged_attn.common.keywords import shows_options, suggests_keywords
from jax_paged_attn.common.modes import standard_modes
from jax_paged_attn.nn import interception
from jax_paged_attn.nn.arguments import CallKeywords
from jax_paged_attn.nn.attention import Tables
from jax_paged_attn.sharding.axis import Mesh
from pallas_kernels.variant import At, Window

__all__ = ["PagedAttention"]
_PROJECTIONS = "out", "qkv"


class _CallKeywords(CallKeywords, total=False):
    layer: ArrayLike | None
    rope_tables: Tables
    deterministic: bool | None


class PagedAttention(linen.Module):
    """`jpa.nn.PagedAttention`, with the same fields, methods and tree of parameters.

    The cache is an argument and a result, not a variable. With `deterministic=False`, dropout
    draws from the `"dropout"` stream. Without a mesh, `qkv` and `out` are `linen.Dense` modules.
    """

    features: int
    num_heads: int
    num_kv_heads: int | None = None
    head_dim: int | None = None
    v_head_dim: int | None = None
    use_bias: bool = False
    use_out_bias: bool | None = None
    qk_norm: bool = False
    norm_epsilon: float = 1e-6
    shares_kv: bool = False
    rope_base: float | None = 10000.0
    rope_frequencies: Sequence[float] | None = None
    rope_interleaved: bool = False
    rotary_dim: int | None = None
    scale: float | None = None
    is_causal: bool = True
    sliding_window: int | None = None
    local_window_size: Window | int | None = None
    logits_soft_cap: float | None = None
    alibi_slopes: Sequence[float] | None = None
    sqrt_alibi: bool = False
    use_sinks: bool = False
    score_mod: Callable[[jax.Array, At], jax.Array] | None = None
    mask_mod: Callable[[At], jax.Array] | None = None
    dropout_rate: float = 0.0
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    implementation: Implementation = None
    mesh: Mesh | None = None
    head_axis: str = "model"

    @standard_modes()
    def setup(self) -> None:
        def initial(key: jax.Array, name: str) -> Any:
            return nnx.to_pure_dict(nnx.state(self._build(key)))[name]

        abstract = self._abstract()
        graph, state = nnx.split(abstract)
        params, projections = {}, {}
        for name in map(str, state):
            if name not in _PROJECTIONS:
                params[name] = self.param(name, initial, name)
                continue
            if self.is_mutable_collection("params") and not self.has_variable("params", name):
                # Now, so that whichever method initialises the layer makes all of it.
                self.put_variable("params", name, initial(self.make_rng("params"), name))
            projections[name] = self._projection(getattr(abstract, name))
            setattr(self, name, projections[name])
        nnx.replace_by_pure_dict(state, linen.FrozenDict(params).unfreeze())
        self._parts = lambda: (nnx.merge(graph, state, copy=True), projections)

    @linen.nowrap
    def _projection(self, like: Any) -> linen.Module:
        """A module of its own, where `linen.intercept_methods` and qwix look for one."""
        if self.mesh is not None:
            shapes = nnx.to_pure_dict(nnx.state(like))
            return _ShardedWeights(tuple((key, x.shape) for key, x in shapes.items()))
        return linen.Dense(
            like.out_features,
            use_bias=like.use_bias,
            dtype=like.dtype,
            param_dtype=self.param_dtype,
            precision=like.precision,
        )

    @linen.nowrap
    def _merged(self, method: str) -> nn.PagedAttention:
        """The NNX layer, with these parameters."""
        layer, projections = self._parts()
        for name, module in projections.items():
            stored: Any = self.get_variable("params", name, {})
            if any(map(interception.is_adapter, stored)) and not interception.is_active():
                raise interception.left_out(f"PagedAttention.{method}")
            if self.mesh is None:
                setattr(layer, name, nnx.static(functools.partial(module)))
            else:
                nnx.update(getattr(layer, name), module())
        return layer

    @shows_options
    def __call__(
        self, x: jax.Array, cache: KVCache | None, batch: Batch, **options: Unpack[_CallKeywords]
    ) -> tuple[jax.Array, KVCache | None]:
        return self._merged("__call__")(x, cache, batch, **self._with_rng(**options))

    def write(
        self,
        x: jax.Array,
        cache: KVCache | None,
        batch: Batch,
        *,
        layer: ArrayLike | None = None,
        rope_tables: Tables = None,
    ) -> Any:
        return self._merged("write").write(x, cache, batch, layer=layer, rope_tables=rope_tables)

    @shows_options
    def attend(
        self, x: jax.Array, cache: Any, batch: Batch, **options: Unpack[_CallKeywords]
    ) -> jax.Array:
        return self._merged("attend").attend(x, cache, batch, **self._with_rng(**options))

    @linen.nowrap
    def init_cache(self, **sizes: Any) -> KVCache:
        """Needs no parameters, so it can be called on the module itself."""
        return self._abstract().init_cache(**sizes)

    @linen.nowrap
    def _with_rng(self, deterministic: bool | None = None, **options: Any) -> dict[str, Any]:
        """`deterministic` decides, if it is given, and otherwise `dropout_rng` does."""
        if deterministic is None:
            return {"dropout_rng": None} | options
        if checks.loose_flag("deterministic", deterministic):
            return options | {"dropout_rng": None}
        has_rng = options.get("dropout_rng") is not None
        if has_rng or not options.get("dropout_rate", self.dropout_rate):
            return options
        return options | {"dropout_rng": self.make_rng("dropout")}

    @linen.nowrap
    def _build(self, key: jax.Array | int) -> nn.PagedAttention:
        names = {field.name for field in dataclasses.fields(PagedAttention)} - {"parent", "name"}
        return nn.PagedAttention(**{x: getattr(self, x) for x in names}, rngs=nnx.Rngs(key))

    @linen.nowrap
    def _abstract(self) -> nn.PagedAttention:
        return nnx.eval_shape(lambda: self._build(0))


# Linen writes the constructor from the fields, so it cannot be decorated where it is defined.
PagedAttention.__init__ = suggests_keywords(PagedAttention.__init__)  # type: ignore[method-assign]


class _ShardedWeights(linen.Module):
    """The parameters of a projection that is sharded over a mesh."""

    shapes: tuple[tuple[str, tuple[int, ...]], ...]

    @linen.compact
    def __call__(self) -> dict[str, jax.Array]:
        if interception.has_rule("dot_general"):
            raise ValueError(
                f"a qwix rule covers {'/'.join(self.path)}, but qwix cannot adapt a Linen layer "
                "that has mesh=; give the mesh to init_cache alone, or use jpa.nn.PagedAttention"
            )
        return {name: self.param(name, linen.initializers.zeros, x) for name, x in self.shapes}
