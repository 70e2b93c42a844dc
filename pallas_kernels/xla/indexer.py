"""The lightning indexer: each query's best keys, by a running top-k over spans of several blocks.

The scores of all heads are held for only one block at a time, and their sums for one span.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels.pages import Pages
from pallas_kernels.tiles import Sequences, Tile, plan_tiles
from pallas_kernels.variant import At, Variant
from pallas_kernels.xla.block import TileBlocks, XLAConfig

_SPAN_PER_CHOICE = 4  # Each span is sorted together with the best so far, which this amortises.


class _Best(NamedTuple):
    """Best first and, among equals, lowest position first. An empty place is `(-inf, -1)`."""

    scores: Float[Array, "rows top_k"]
    positions: Int[Array, "rows top_k"]

    def merge(self, scores: Float[Array, "rows keys"], start: jax.Array) -> "_Best":
        """Takes in later keys, from position `start` on. `top_k` keeps equals in their order."""
        top_k = self.scores.shape[1]
        best, where = lax.top_k(jnp.concatenate([self.scores, scores], axis=1), top_k)
        kept = jnp.take_along_axis(self.positions, where, axis=1, mode="clip")
        positions = jnp.where(where < top_k, kept, start + where - top_k)
        return _Best(best, jnp.where(best == -jnp.inf, -1, positions))


def choose_keys(
    q: Float[Array, "T H D"],
    weights: Float[Array, "T H"],
    old: Int[Array, "T top_k"],
    pages: Pages,
    seqs: Sequences,
    variant: Variant,
    config: XLAConfig,
) -> Int[Array, "T top_k"]:
    """Writes the best keys of each row of `seqs` into `old`, `decode_width` tiles at a time."""
    (tokens, top_k), block_q = old.shape, config.block_q
    tiles = plan_tiles(seqs, variant, tokens=tokens, block_q=block_q).longest_first()
    width, every = min(config.decode_width, tiles.capacity), tiles.all()

    def choose(tile: Tile) -> tuple[jax.Array, jax.Array]:
        rows = tile.base_row + jnp.arange(block_q)
        best = _choose_in_tile(q[rows], weights[rows], tile, pages, variant, config, top_k)
        return jnp.where(tile.owns(rows), rows, tokens), best

    def iteration(i: jax.Array, chosen: jax.Array) -> jax.Array:
        # Past the end the last tile repeats, or is padding that owns no row.
        some = jax.tree.map(lambda field: field[i * width + jnp.arange(width)], every)
        rows, best = jax.vmap(choose)(some)
        return chosen.at[rows].set(best, mode="drop")

    return lax.fori_loop(0, -(-tiles.count // width), iteration, old)


def _choose_in_tile(
    q: Float[Array, "rows H D"],
    weights: Float[Array, "rows H"],
    tile: Tile,
    pages: Pages,
    variant: Variant,
    config: XLAConfig,
    top_k: int,
) -> Int[Array, "rows top_k"]:
    (rows, heads, dim), size = q.shape, config.block_kv
    q = q.reshape(1, rows * heads, dim).astype(pages.format.matmul_dtype(q.dtype))
    row = jnp.arange(rows, dtype=jnp.int32)[:, None]
    blocks = TileBlocks(tile, row, row, jnp.zeros(1, jnp.int32), pages, config)
    first, stop = blocks.range
    span = -(-min(_SPAN_PER_CHOICE * top_k, pages.max_kv_len) // size)  # In blocks.

    def score(block: jax.Array) -> jax.Array:
        dots = blocks.dots(q, blocks.gather(block, q.dtype)[1]).reshape(rows, heads, size)
        sums = (weights.astype(jnp.float32)[..., None] * jnp.maximum(dots, 0)).sum(axis=1)
        # -0 must tie with 0, and no visible key may look like an empty place.
        sums = jnp.where(sums == 0, 0, jnp.fmax(sums, jnp.finfo(jnp.float32).min))
        at = At(tile.seq, jnp.int32(0), tile.base_position + row, blocks.positions(block))
        return tile.mask(sums, at, variant)

    def add_span(nth: jax.Array, best: _Best) -> _Best:
        start = first + nth * span
        scores = lax.fori_loop(
            0,
            jnp.minimum(span, stop - start),
            lambda i, x: lax.dynamic_update_slice_in_dim(x, score(start + i), i * size, axis=1),
            jnp.full((rows, span * size), -jnp.inf, jnp.float32),
        )
        return best.merge(scores, start * size)

    shape = rows, top_k
    empty = _Best(jnp.full(shape, -jnp.inf, jnp.float32), jnp.full(shape, -1, jnp.int32))
    return lax.fori_loop(0, -((first - stop) // span), add_span, empty).positions
