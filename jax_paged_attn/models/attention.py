"""A `Decoder`'s softmax attention."""

import jax
import jax.numpy as jnp
from jax import lax

from jax_paged_attn.models.kinds import AttentionLayer
from jax_paged_attn.models.parts import Parts
from jax_paged_attn.nn.attention import Packed, PagedAttention
from jax_paged_attn.nn.placement import Part
from jax_paged_attn.sharding.axis import cache_mesh


class DecoderAttention(PagedAttention):
    """`PagedAttention`, as an `AttentionLayer` describes it.

    With `output_gate`, each query head's columns of `qkv` are followed by those of its gate. With
    `v_from_k`, `qkv` has no columns for V.
    """

    def __init__(self, parts: Parts, kind: AttentionLayer, *, shares_kv: bool) -> None:
        config, rotary_dim = parts.config, 2 * len(kind.rope_frequencies or ())
        self.v_from_k, self.output_gate = kind.v_from_k, kind.output_gate
        self.v_norm_epsilon = config.norm_epsilon if kind.v_norm else None
        super().__init__(
            config.hidden_size,
            num_heads=config.num_heads,
            num_kv_heads=kind.num_kv_heads,
            head_dim=kind.head_dim,
            use_bias=config.qkv_bias,
            use_out_bias=config.out_bias,
            qk_norm=config.qk_norm,
            norm_epsilon=config.norm_epsilon,
            shares_kv=shares_kv,
            rope_base=config.rope_base,
            rope_frequencies=kind.rope_frequencies,
            rotary_dim=None if rotary_dim in (0, kind.head_dim) else rotary_dim,
            scale=config.attention_scale,
            sliding_window=kind.sliding_window,
            dtype=parts.dtype,
            param_dtype=parts.param_dtype,
            implementation=parts.implementation,
            rngs=parts.rngs,
            **cache_mesh(parts.mesh_axis, None, None),
        )
        if config.qk_norm and config.float32_norms:
            self.q_norm = parts.norm(self.head_dim)
            self.k_norm = None if shares_kv else parts.norm(self.head_dim)

    @property
    def _parts(self) -> list[Part]:
        q, *kv = super()._parts
        gated = Part(q.units, 2 * q.width)
        return [gated if self.output_gate else q, *(kv[:1] if self.v_from_k else kv)]

    def _q_heads(self, queries: jax.Array) -> jax.Array:
        if not self.output_gate:
            return super()._q_heads(queries)
        q = self._beside_gates(queries)[:, :, 0]
        return q if self.q_norm is None else self.q_norm(q)

    def _kv_heads(self, k: jax.Array, v: jax.Array | None = None) -> Packed:
        k, v = super()._kv_heads(k, k if v is None else v)
        if self.v_norm_epsilon is None:
            return k, v
        wide = v.astype(jnp.float32)
        mean_square = jnp.mean(wide * wide, axis=-1, keepdims=True)
        return k, (wide * lax.rsqrt(mean_square + self.v_norm_epsilon)).astype(v.dtype)

    def _output(self, heads: jax.Array, queries: jax.Array) -> jax.Array:
        if self.output_gate:
            heads *= jax.nn.sigmoid(self._beside_gates(queries)[:, :, 1])
        return super()._output(heads, queries)

    def _beside_gates(self, queries: jax.Array) -> jax.Array:
        """`[tokens, heads, 2, head_dim]`: each head's query, and then its gate."""
        heads = queries.shape[1] // (2 * self.head_dim)
        return queries.reshape(len(queries), heads, 2, self.head_dim)
