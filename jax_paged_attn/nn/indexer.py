"""The part of `LatentAttention` that chooses each token's keys."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jax_paged_attn.backends.selection import Implementation
from jax_paged_attn.batch import Batch
from jax_paged_attn.cache import LatentCache
from jax_paged_attn.nn.interception import shielded
from jax_paged_attn.nn.linear import apply, projection
from jax_paged_attn.nn.yarn import Rope
from jax_paged_attn.ops.indexer import lightning_index
from jax_paged_attn.ops.latent import write_latent


class Indexer(nnx.Module):
    """DeepSeek-V3.2's lightning indexer, without its constant factors and its Hadamard rotation.

    Neither changes the order of the scores.
    """

    def __init__(
        self,
        features: int,
        q_features: int,
        *,
        heads: int,
        dim: int,
        top_k: int,
        rope: Rope,
        interleaved: bool,
        dtype: DTypeLike,
        param_dtype: DTypeLike,
        rngs: nnx.Rngs,
    ) -> None:
        self.heads, self.dim, self.top_k = heads, dim, top_k
        self.rope, self.interleaved = nnx.static(rope), interleaved
        self.q = projection(q_features, heads * dim, False, dtype, param_dtype, rngs)
        self.k = projection(features, dim, False, dtype, param_dtype, rngs)
        self.k_norm = nnx.LayerNorm(
            dim, dtype=dtype, param_dtype=param_dtype, use_fast_variance=False, rngs=rngs
        )
        self.weights = projection(features, heads, False, dtype, param_dtype, rngs)

    def __call__(
        self,
        x: Float[Array, "T features"],
        q_input: Float[Array, "T q_features"],
        cache: LatentCache | None,
        batch: Batch,
        *,
        layer: Any,
        implementation: Implementation,
        **options: Any,
    ) -> tuple[Int[Array, "T top_k"], LatentCache | None]:
        """The positions that each row chose, and the cache with this step's keys written.

        `options` are `is_causal` and the window.
        """
        q = apply("indexer.q", self.q, q_input, self.heads * self.dim)
        q = self._rotated(q.reshape(len(x), self.heads, self.dim), batch)
        k = self._rotated(self.k_norm(self.k(x))[:, None], batch)[:, 0]
        if cache is None:
            (keys, batch), layer = _as_pages_of_one(jax.lax.stop_gradient(k), batch), None
        else:
            keys = cache = write_latent(cache, k, None, batch, layer, implementation)
        assert batch.page_table is not None
        top_k = min(self.top_k, batch.page_table.shape[1] * keys.page_size)
        weights = self.weights(x)
        choose = shielded(lightning_index)
        return choose(q, weights, keys, batch, top_k=top_k, layer=layer, **options), cache

    def _rotated(self, x: jax.Array, batch: Batch) -> jax.Array:
        turning, rest = jnp.split(x, [2 * len(self.rope.frequencies)], axis=-1)
        turned = self.rope(turning, batch.positions, interleaved=self.interleaved)
        return jnp.concatenate([turned, rest], axis=-1)


def _as_pages_of_one(k: Float[Array, "T D"], batch: Batch) -> tuple[LatentCache, Batch]:
    """Views packed keys as a cache with pages of one token, and gives the batch for it."""
    table = batch.cu_q_lens[:-1, None] + jnp.arange(len(k), dtype=jnp.int32)
    paged = Batch.from_arrays(batch.cu_q_lens, batch.q_lens, table, page_size=1, max_tokens=len(k))
    return LatentCache.from_pages(k[:, None], k[:, None, :0]), paged
