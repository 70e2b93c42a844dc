"""One decoder for Llama, SmolLM2, Qwen2 and Qwen3."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jax_paged_attn import _checks
from jax_paged_attn.backends.selection import Implementation
from jax_paged_attn.batch import Batch
from jax_paged_attn.cache import KVCache
from jax_paged_attn.models.config import DecoderConfig
from jax_paged_attn.nn.attention import PagedAttention, matmul_precision, projection


def _norm(config: DecoderConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> nnx.RMSNorm:
    return nnx.RMSNorm(
        config.hidden_size, epsilon=config.norm_epsilon, dtype=dtype, param_dtype=dtype, rngs=rngs
    )


def _with_embeds(x: jax.Array, embeds: jax.Array | None, mask: jax.Array | None) -> jax.Array:
    if embeds is None:
        if mask is not None:
            raise ValueError("embed_mask chooses rows of embeds, but embeds is None")
        return x
    _checks.float_array("embeds", embeds, tokens=len(x), hidden=x.shape[1])
    chosen = np.ones(len(x), bool) if mask is None else _checks.bool_array("embed_mask", mask, 1)
    if len(chosen) != len(x):
        raise ValueError(f"embed_mask has {len(chosen)} rows, but the batch has {len(x)}")
    return jnp.where(chosen[:, None], embeds.astype(x.dtype), x)


class _Block(nnx.Module):
    def __init__(
        self,
        config: DecoderConfig,
        dtype: DTypeLike,
        implementation: Implementation,
        rngs: nnx.Rngs,
    ) -> None:
        hidden, inner = config.hidden_size, config.intermediate_size
        self.attention_norm = _norm(config, dtype, rngs)
        self.attention = PagedAttention(
            hidden,
            num_heads=config.num_heads,
            num_kv_heads=config.num_kv_heads,
            head_dim=config.head_dim,
            use_bias=config.qkv_bias,
            use_out_bias=config.out_bias,
            qk_norm=config.qk_norm,
            norm_epsilon=config.norm_epsilon,
            rope_base=config.rope_base,
            rope_frequencies=config.rope_frequencies,
            param_dtype=dtype,
            implementation=implementation,
            rngs=rngs,
        )
        self.mlp_norm = _norm(config, dtype, rngs)
        self.gate_up = projection(hidden, 2 * inner, config.mlp_bias, dtype, dtype, rngs)
        self.down = projection(inner, hidden, config.mlp_bias, dtype, dtype, rngs)

    def __call__(self, x: jax.Array, cache: KVCache, batch: Batch) -> tuple[jax.Array, KVCache]:
        attended, cache = self.attention(self.attention_norm(x), cache, batch)
        x = x + attended
        gate, up = jnp.split(self.gate_up(self.mlp_norm(x)), 2, axis=-1)
        return x + self.down(jax.nn.silu(gate) * up), cache


class Decoder(nnx.Module):
    """A pre-norm transformer with RoPE and SwiGLU. `from_pretrained` gives one with weights."""

    def __init__(
        self,
        config: DecoderConfig,
        *,
        dtype: DTypeLike = jnp.bfloat16,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ) -> None:
        def table() -> nnx.Embed:
            return nnx.Embed(config.vocab_size, config.hidden_size, param_dtype=dtype, rngs=rngs)

        self.config = config
        self.dtype = _checks.float_dtype("dtype", dtype)
        self.embed = table()
        self.layers = nnx.List(
            [_Block(config, dtype, implementation, rngs) for _ in range(config.num_layers)]
        )
        self.norm = _norm(config, dtype, rngs)
        self.unembed = None if config.tie_embeddings else table()

    def init_caches(
        self, *, num_pages: int, page_size: int, dtype: DTypeLike | None = None
    ) -> list[KVCache]:
        """An empty cache for each layer, in the model's dtype by default."""
        return [
            layer.attention.init_cache(num_pages=num_pages, page_size=page_size, dtype=dtype)
            for layer in self.layers
        ]

    def __call__(
        self,
        token_ids: Int[Array, " T"],
        caches: Sequence[KVCache],
        batch: Batch,
        *,
        embeds: Float[Array, "T hidden"] | None = None,
        embed_mask: Bool[Array, " T"] | None = None,
    ) -> tuple[Float[Array, "T hidden"], list[KVCache]]:
        """The final hidden state of every row, and the caches with this step written.

        Rows where `embed_mask` is true take their input from `embeds`, not from their token.
        Without a mask, all rows do.
        """
        ids = _checks.int_array("token_ids", token_ids, 1)
        if len(ids) != batch.max_tokens:
            raise ValueError(f"token_ids has {len(ids)} rows, but the batch has {batch.max_tokens}")
        if _checks.is_concrete(ids, batch):
            real = ids[: np.asarray(batch.cu_q_lens)[-1]]
            _checks.below("token_ids", real, self.config.vocab_size, "the model's tokens")
        _checks.instance("caches", caches, Sequence)
        if len(caches) != len(self.layers):
            raise ValueError(f"caches has {len(caches)} entries for {len(self.layers)} layers")
        x, written = _with_embeds(self.embed(ids), embeds, embed_mask), []
        for layer, cache in zip(self.layers, caches, strict=True):
            x, cache = layer(x, cache, batch)
            written.append(cache)
        return self.norm(x), written

    def logits(self, hidden: Float[Array, "*B hidden"]) -> Float[Array, "*B vocab"]:
        """In float32."""
        table = self.embed if self.unembed is None else self.unembed
        return jnp.einsum(
            "...d,vd->...v",
            hidden,
            table.embedding[...],
            precision=matmul_precision(self.dtype),
            preferred_element_type=jnp.float32,
        )
