"""The attention layer for Flax Linen models."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx
from jax.typing import DTypeLike

from jax_paged_attn import nn
from jax_paged_attn._split import Mesh
from jax_paged_attn.backends.selection import Implementation
from jax_paged_attn.batch import Batch
from jax_paged_attn.cache import KVCache
from pallas_kernels.variant import At, Window

__all__ = ["PagedAttention"]


class PagedAttention(linen.Module):
    """`jpa.nn.PagedAttention`, with the same fields, methods and tree of parameters.

    The cache is an argument and a result, not a variable. With `deterministic=False`, dropout
    draws from the `"dropout"` stream.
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

    def setup(self) -> None:
        def initial(key: jax.Array, name: str) -> Any:
            return nnx.to_pure_dict(nnx.state(self._build(key)))[name]

        graph, state = nnx.split(self._abstract())
        params = {name: self.param(str(name), initial, name) for name in state}
        nnx.replace_by_pure_dict(state, linen.FrozenDict(params).unfreeze())
        self._merged = lambda: nnx.merge(graph, state, copy=True)

    def __call__(
        self, x: jax.Array, cache: KVCache | None, batch: Batch, **options: Any
    ) -> tuple[jax.Array, KVCache | None]:
        return self._merged()(x, cache, batch, **self._with_rng(**options))

    def write(self, x: jax.Array, cache: KVCache | None, batch: Batch, **options: Any) -> Any:
        return self._merged().write(x, cache, batch, **options)

    def attend(self, x: jax.Array, cache: Any, batch: Batch, **options: Any) -> jax.Array:
        return self._merged().attend(x, cache, batch, **self._with_rng(**options))

    @linen.nowrap
    def init_cache(self, **sizes: Any) -> KVCache:
        """Needs no parameters, so it can be called on the module itself."""
        return self._abstract().init_cache(**sizes)

    @linen.nowrap
    def _with_rng(self, deterministic: bool = True, **options: Any) -> dict[str, Any]:
        if deterministic or not options.get("dropout_rate", self.dropout_rate):
            return options
        return options | {"dropout_rng": self.make_rng("dropout")}

    @linen.nowrap
    def _build(self, key: jax.Array | int) -> nn.PagedAttention:
        names = {field.name for field in dataclasses.fields(PagedAttention)} - {"parent", "name"}
        return nn.PagedAttention(**{x: getattr(self, x) for x in names}, rngs=nnx.Rngs(key))

    @linen.nowrap
    def _abstract(self) -> nn.PagedAttention:
        return nnx.eval_shape(lambda: self._build(0))
