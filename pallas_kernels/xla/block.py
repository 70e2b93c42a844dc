"""One tile's queries against one block of keys: the parts that both passes are built from."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels.pages import Pages, pad_to_multiple
from pallas_kernels.tiles import Tile
from pallas_kernels.variant import At, Variant

_FEW_ROWS = 32


@dataclasses.dataclass(frozen=True)
class XLAConfig:
    block_q: int
    block_kv: int  # Whole pages.
    precision: lax.Precision
    out_dtype: jnp.dtype
    decode_width: int = 1  # KV splits in one iteration of decode's loop.
    for_cpu: bool = False  # Whether to arrange gathers and matmuls as XLA's CPU compiler likes.

    def einsum(self, spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.einsum(spec, a, b, precision=self.precision, preferred_element_type=jnp.float32)


def stack(x: jax.Array, kv_heads: int) -> jax.Array:
    """Makes a KV head's query heads the rows of one matmul: `[rows, Hq]` to `[Hkv, rows*group]`."""
    rows, q_heads, *tail = x.shape
    x = x.reshape(rows, kv_heads, q_heads // kv_heads, *tail).swapaxes(0, 1)
    return x.reshape(kv_heads, -1, *tail)


def unstack(x: jax.Array, rows: int) -> jax.Array:
    kv_heads, _, *tail = x.shape
    return x.reshape(kv_heads, rows, -1, *tail).swapaxes(0, 1).reshape(rows, -1, *tail)


def in_whole_blocks(variant: Variant, config: XLAConfig) -> Variant:
    """Pads the mask and the bias to a multiple of `block_kv` keys."""
    return variant.map_arrays(per_score=lambda x: pad_to_multiple(x, config.block_kv, axis=2))


class TileBlocks(NamedTuple):
    """A tile's KV blocks, for some or all of the KV heads."""

    tile: Tile
    row: Int[Array, "heads rows"]  # Each matmul row's row in the tile, and its query head.
    head: Int[Array, "heads rows"]
    kv_heads: Int[Array, " heads"]
    pages: Pages
    config: XLAConfig

    @property
    def range(self) -> tuple[jax.Array, jax.Array]:
        return self.tile.blocks(self.config.block_kv)

    def positions(self, block: jax.Array) -> jax.Array:
        return block * self.config.block_kv + jnp.arange(self.config.block_kv, dtype=jnp.int32)

    def page_ids(self, block: jax.Array) -> jax.Array:
        """The block's pages. For one outside the tile's key range, the nearest inside stands in."""
        size = self.pages.format.page_size
        first_keys = jnp.clip(
            self.positions(block)[::size], self.tile.key_start, self.tile.key_stop - 1
        )
        return self.pages.page(self.tile.seq, lax.div(first_keys, jnp.int32(size)))

    def gather(self, block: jax.Array, dtype: Any) -> tuple[jax.Array, jax.Array]:
        """K and V as `[heads, keys, dim]`, with the stale slots of V zeroed."""
        form, ids = self.pages.format, self.page_ids(block)

        def load(pool: jax.Array, dim: int) -> jax.Array:
            if not dim:
                return jnp.zeros((len(self.kv_heads), self.config.block_kv, 0), dtype)
            if self.config.for_cpu:
                return form.values(_gather_by_head(pool, ids, self.kv_heads, dim)).astype(dtype)
            stored = pool.at[ids].get(mode="promise_in_bounds", wrap_negative_indices=False)
            return form.heads(stored.reshape(-1, pool.shape[-1]), dim).swapaxes(0, 1).astype(dtype)

        v = load(self.pages.v, form.v_head_dim)
        return load(self.pages.k, form.head_dim), self.tile.zero_stale(
            v, self.positions(block)[:, None]
        )

    def token_scales(self, block: jax.Array, dtype: Any) -> tuple[jax.Array, jax.Array]:
        """The factors on the block's dot products and on its weights, as `[heads, 1, keys]`."""
        form, scales = self.pages.format, self.pages.token_scales
        assert scales is not None
        of_pages = scales[self.page_ids(block)].reshape(-1, 2, form.kv_heads, form.page_size)
        k, v = of_pages.transpose(1, 2, 0, 3).reshape(2, form.kv_heads, 1, -1)[:, self.kv_heads]
        return k, self.tile.zero_stale(v * form.weight_gain(dtype), self.positions(block))

    def dots(self, q: Float[Array, "heads rows D"], k: Float[Array, "heads keys D"]) -> jax.Array:
        if self.config.for_cpu and q.shape[1] < _FEW_ROWS:
            # A CPU matmul repacks its right operand, so that should be the small one. Without
            # the barrier XLA would swap the operands back.
            keys_first = self.config.einsum("hkd,hdq->hkq", k, q.swapaxes(1, 2))
            return lax.optimization_barrier(keys_first).swapaxes(1, 2)
        return self.config.einsum("hqd,hkd->hqk", q, k)

    def latent_dots(self, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        """`dots` for a latent cache, as two matmuls, which spares joining the latent to `k`."""
        q_latent, q_rope = jnp.split(q, [v.shape[-1]], axis=-1)
        return self.dots(q_latent, v) + self.dots(q_rope, k)

    def score_index(self, whole: jax.Array, block: jax.Array) -> tuple[Any, ...]:
        """The block's index in a per-score array whose last axis is reshaped into blocks."""
        row = jnp.minimum(self.tile.base_row + self.row, len(whole) - 1)
        return row, self.head if whole.shape[1] > 1 else 0, block

    def variant_for(self, variant: Variant, block: jax.Array) -> Variant:
        """The variant with its arrays narrowed to these rows and this block."""

        def per_score(x: jax.Array) -> jax.Array:
            return x.reshape(*x.shape[:2], -1, self.config.block_kv)[self.score_index(x, block)]

        return variant.map_arrays(
            per_head=lambda x: x[self.head],
            per_row=lambda x: x[self.tile.base_row + self.row],
            per_score=per_score,
        )

    def at(self, block: jax.Array, variant: Variant, dots: jax.Array) -> At:
        q_pos = self.tile.base_position + self.row[..., None]
        return variant.locate(
            At(self.tile.seq, self.head[..., None], q_pos, self.positions(block)), dots
        )


def _gather_by_head(pool: jax.Array, ids: jax.Array, heads: jax.Array, dim: int) -> jax.Array:
    """Takes each head's columns of each page, which spares a CPU the transposition."""
    corners = jnp.stack(jnp.broadcast_arrays(ids, dim * heads[:, None]), axis=-1)
    axes = lax.GatherDimensionNumbers(
        offset_dims=(2, 3), collapsed_slice_dims=(0,), start_index_map=(0, 2)
    )
    slabs = lax.gather(pool, corners, axes, (1, pool.shape[1], dim), mode="promise_in_bounds")
    return slabs.reshape(len(heads), -1, dim)
