"""The attention layer."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float

from jax_paged_attn import _checks
from jax_paged_attn.backends.selection import Implementation, named_backend
from jax_paged_attn.batch import Batch
from jax_paged_attn.cache import KVCache
from jax_paged_attn.ops.attention import paged_attention
from jax_paged_attn.ops.kv import write_kv
from jax_paged_attn.ops.rope import apply_rope, rope_frequencies


class PagedAttention(nnx.Module):
    """Self-attention over a paged cache: a fused QKV projection, RoPE and an output projection.

    The columns of `qkv.kernel` are all query heads, then all key heads, then all value heads.

    Args:
        features: The width of the input and the output.
        num_heads: Query heads.
        num_kv_heads: A divisor of `num_heads`; all of them by default.
        head_dim: `features // num_heads` by default.
        v_head_dim: `head_dim` by default.
        use_bias: Whether the projections have biases.
        use_out_bias: Overrides `use_bias` for the output projection.
        qk_norm: Whether each query and key head goes through an RMS norm, before RoPE.
        norm_epsilon: Of those norms.
        rope_base: As `apply_rope`'s `base`. None turns RoPE off.
        rope_frequencies: As `apply_rope`'s `frequencies`, in place of `rope_base`.
        scale: As in `paged_attention`.
        is_causal: As in `paged_attention`.
        dtype: Of the computation and, by default, the cache. Defaults to `param_dtype`.
        param_dtype: Of the parameters.
        implementation: As in `paged_attention`.
        rngs: For the initial parameters.
    """

    def __init__(
        self,
        features: int,
        *,
        num_heads: int,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        v_head_dim: int | None = None,
        use_bias: bool = False,
        use_out_bias: bool | None = None,
        qk_norm: bool = False,
        norm_epsilon: float = 1e-6,
        rope_base: float | None = 10000.0,
        rope_frequencies: Sequence[float] | np.ndarray | None = None,
        scale: float | None = None,
        is_causal: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ) -> None:
        def size(name: str, value: int | None, default: int) -> int:
            return _checks.integer(name, default if value is None else value)

        self.features = _checks.integer("features", features)
        self.num_heads = _checks.integer("num_heads", num_heads)
        self.num_kv_heads = size("num_kv_heads", num_kv_heads, num_heads)
        self.head_dim = size("head_dim", head_dim, features // num_heads)
        self.v_head_dim = size("v_head_dim", v_head_dim, self.head_dim)
        if num_heads % self.num_kv_heads:
            raise ValueError(f"num_kv_heads {num_kv_heads} must divide num_heads {num_heads}")
        self.rope_frequencies = _frequencies(self.head_dim, rope_base, rope_frequencies)
        self.scale = None if scale is None else _checks.positive_number("scale", scale)
        self.is_causal = is_causal
        self.dtype = _checks.float_dtype("dtype", param_dtype if dtype is None else dtype)
        self.implementation = named_backend(implementation)

        def linear(inputs: int, outputs: int, bias: bool) -> nnx.Linear:
            return projection(inputs, outputs, bias, self.dtype, param_dtype, rngs)

        def norm() -> nnx.RMSNorm:
            return nnx.RMSNorm(
                self.head_dim,
                epsilon=norm_epsilon,
                dtype=self.dtype,
                param_dtype=param_dtype,
                rngs=rngs,
            )

        kv_width = self.num_kv_heads * (self.head_dim + self.v_head_dim)
        self.qkv = linear(features, num_heads * self.head_dim + kv_width, use_bias)
        out_bias = use_bias if use_out_bias is None else use_out_bias
        self.out = linear(num_heads * self.v_head_dim, features, out_bias)
        self.q_norm = norm() if qk_norm else None
        self.k_norm = norm() if qk_norm else None

    def init_cache(
        self,
        *,
        num_pages: int,
        page_size: int,
        dtype: DTypeLike | None = None,
        num_layers: int | None = None,
    ) -> KVCache:
        """An empty cache for this layer or, with `num_layers`, for a stack of layers like it."""
        return KVCache.create(
            num_pages=num_pages,
            page_size=page_size,
            num_kv_heads=self.num_kv_heads,
            head_dim=self.head_dim,
            v_head_dim=self.v_head_dim,
            dtype=self.dtype if dtype is None else dtype,
            num_layers=num_layers,
        )

    def __call__(
        self,
        x: Float[Array, "T features"],
        cache: KVCache,
        batch: Batch,
        *,
        layer: ArrayLike | None = None,
    ) -> tuple[Float[Array, "T features"], KVCache]:
        """Writes this step's K and V, then attends. Returns the output and the new cache."""
        _checks.instance("batch", batch, Batch)
        _checks.float_array("x", x, tokens=batch.max_tokens, features=self.features)
        q, k, v = self._project(x, batch)
        cache = write_kv(cache, k, v, batch, layer, self.implementation)
        out = paged_attention(
            q,
            cache,
            batch,
            scale=self.scale,
            is_causal=self.is_causal,
            layer=layer,
            implementation=self.implementation,
        )
        return self.out(out.reshape(len(x), self.num_heads * self.v_head_dim)), cache

    def _project(self, x: jax.Array, batch: Batch) -> tuple[jax.Array, jax.Array, jax.Array]:
        ends = np.cumsum([self.num_heads, self.num_kv_heads]) * self.head_dim
        q, k, v = jnp.split(self.qkv(x), ends, axis=-1)
        q = q.reshape(len(x), self.num_heads, self.head_dim)
        k = k.reshape(len(x), self.num_kv_heads, self.head_dim)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        if self.rope_frequencies is not None:
            q, k = (
                apply_rope(y, batch.positions, frequencies=self.rope_frequencies) for y in (q, k)
            )
        return q, k, v.reshape(len(x), self.num_kv_heads, self.v_head_dim)


def projection(
    inputs: int, outputs: int, bias: bool, dtype: DTypeLike, param_dtype: DTypeLike, rngs: nnx.Rngs
) -> nnx.Linear:
    """A linear layer in which float32 means float32, on accelerators too."""
    return nnx.Linear(
        inputs,
        outputs,
        use_bias=bias,
        dtype=dtype,
        param_dtype=param_dtype,
        precision=matmul_precision(dtype),
        rngs=rngs,
    )


def matmul_precision(dtype: DTypeLike) -> str | None:
    return "highest" if jnp.dtype(dtype) == jnp.float32 else None


def _frequencies(
    head_dim: int, base: float | None, given: Sequence[float] | np.ndarray | None
) -> tuple[float, ...] | None:
    """A tuple, so that it is part of the layer's static definition and not of its state."""
    if given is None and base is None:
        return None
    if head_dim % 2:
        raise ValueError(
            f"RoPE needs an even head_dim, got {head_dim}; rope_base=None turns it off"
        )
    if given is None:
        given = rope_frequencies(head_dim, _checks.positive_number("rope_base", base))
    speeds = np.asarray(given, np.float32)
    _checks.float_array("rope_frequencies", speeds, pairs=head_dim // 2)
    return tuple(speeds.tolist())
