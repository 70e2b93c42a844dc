"""Tiled attention in plain XLA, for any device.

Loops over tiles and KV blocks have traced bounds, so cost follows the real lengths. Only one block
of pages is gathered at a time.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.pages import Pages
from pallas_kernels.softmax import LOWEST, Attended, Softmax
from pallas_kernels.splits import split_keys
from pallas_kernels.tiles import Sequences, Tile, Tiles, plan_tiles
from pallas_kernels.variant import At, Variant


@dataclasses.dataclass(frozen=True)
class Config:
    block_q: int
    block_kv: int
    precision: lax.Precision
    decode_width: int = 1  # Decode tiles in one trip of the loop.


def decode(
    q: Float[Array, "tiles Hq D"], pages: Pages, tiles: Tiles, variant: Variant, config: Config
) -> Attended:
    """Attends from row `i` of `q` to the keys of tile `i`."""
    if config.decode_width > 1:
        return _decode_side_by_side(q, pages, tiles, variant, config)

    def attend(i: jax.Array, result: Attended) -> Attended:
        new = _attend_tile(lax.dynamic_slice_in_dim(q, i, 1), pages, tiles[i], variant, config)
        return _put_rows(result, new, i)

    return lax.fori_loop(0, tiles.count, attend, _empty(q.shape[:2], pages, q.dtype))


def _decode_side_by_side(
    q: jax.Array, pages: Pages, tiles: Tiles, variant: Variant, config: Config
) -> Attended:
    """For accelerators, where each trip of a loop costs as much as a great deal of arithmetic.

    Tiles that share a trip run as long as the longest, so long ones are split first.
    """
    block_kv, width = _block_kv(pages, config), config.decode_width
    splits = split_keys(tiles, block_kv=block_kv, max_kv_len=pages.max_kv_len, target=width)
    pieces, width = splits.pieces, min(width, splits.pieces.capacity)

    def attend(index: jax.Array) -> Attended:
        piece = pieces[index]
        row = _attend_tile(q[piece.window][None], pages, piece, variant, config)
        return jax.tree.map(lambda x: x[0], row)

    def trip(i: jax.Array, result: Attended) -> Attended:
        first = jnp.minimum(i * width, pieces.capacity - width)
        return _put_rows(
            result, jax.vmap(attend)(first + jnp.arange(width, dtype=jnp.int32)), first
        )

    empty = _empty((pieces.capacity, q.shape[1]), pages, jnp.float32)
    return splits.merge(lax.fori_loop(0, -(-pieces.count // width), trip, empty))


def prefill(
    q: Float[Array, "T Hq D"], pages: Pages, seqs: Sequences, variant: Variant, config: Config
) -> Attended:
    """Attends from the rows of `seqs`. Other rows of the result are undefined."""
    tokens = len(q)
    block_q = min(config.block_q, tokens)
    tiles = plan_tiles(seqs, variant, tokens=tokens, block_q=block_q).within(tokens, block_q)

    def attend(i: jax.Array, result: Attended) -> Attended:
        tile = tiles[i]
        window = tile.window
        rows = lax.dynamic_slice_in_dim(q, window, block_q)
        new = _attend_tile(rows, pages, tile, variant, config)
        owned = tile.owns(window + jnp.arange(block_q))

        def merged(whole: jax.Array, part: jax.Array) -> jax.Array:
            old = lax.dynamic_slice_in_dim(whole, window, block_q)
            return jnp.where(lax.broadcast_in_dim(owned, part.shape, (0,)), part, old)

        return _put_rows(result, jax.tree.map(merged, result, new), window)

    return lax.fori_loop(0, tiles.count, attend, _empty(q.shape[:2], pages, q.dtype))


def _attend_tile(
    q: Float[Array, "rows Hq D"], pages: Pages, tile: Tile, variant: Variant, config: Config
) -> Attended:
    (rows, q_heads, _), form = q.shape, pages.format
    group = q_heads // form.kv_heads
    block_kv = _block_kv(pages, config)
    dtype = jnp.promote_types(q.dtype, form.dtype)
    einsum = functools.partial(
        jnp.einsum, precision=config.precision, preferred_element_type=jnp.float32
    )

    # The query heads of a KV head become rows of one matmul: [kv_heads, rows * group, ...].
    def by_kv_head(x: jax.Array) -> jax.Array:
        x = x.reshape(rows, form.kv_heads, group, -1).swapaxes(0, 1)
        return x.reshape(form.kv_heads, rows * group, -1)

    def by_row(x: jax.Array) -> jax.Array:
        x = x.reshape(form.kv_heads, rows, group, -1).swapaxes(0, 1)
        return x.reshape(rows, q_heads, -1)

    queries = by_kv_head(q).astype(dtype)
    row, head = (by_kv_head(index) for index in jnp.indices((rows, q_heads), jnp.int32))

    def attend_block(block: jax.Array, state: Softmax) -> Softmax:
        kv_pos = block * block_kv + jnp.arange(block_kv, dtype=jnp.int32)
        k, v = (x.astype(dtype) for x in _gather(pages, tile, kv_pos))
        v = tile.zero_stale(v, kv_pos[:, None])
        at = At(tile.seq, head, tile.position + row, kv_pos)
        logits = variant.logits(einsum("hqd,hkd->hqk", queries, k), at)
        return state.update(
            variant.mask(logits, at, tile.kv_len),
            lambda acc, p: acc + einsum("hqk,hkd->hqd", p.astype(dtype), v),
        )

    zeros = jnp.zeros(queries.shape[:2], jnp.float32)
    start = Softmax(zeros + LOWEST, zeros, jnp.zeros((*zeros.shape, form.v_head_dim), jnp.float32))
    state = lax.fori_loop(*tile.blocks(block_kv), attend_block, start)
    return Attended(by_row(state.output()), by_row(state.lse())[..., 0])


def _block_kv(pages: Pages, config: Config) -> int:
    """Whole pages: at least one, and no more than a sequence can have."""
    page_size = pages.format.page_size
    return min(max(config.block_kv // page_size, 1), pages.max_pages) * page_size


def _gather(pages: Pages, tile: Tile, kv_pos: jax.Array) -> tuple[jax.Array, jax.Array]:
    """K and V at a block of positions, as `[kv_heads, keys, dim]`."""
    form = pages.format
    ids, _ = pages.locate(tile.seq, jnp.minimum(kv_pos[:: form.page_size], tile.key_stop - 1))

    def load(pool: jax.Array, dim: int) -> jax.Array:
        stored = pool.at[ids].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return form.heads(stored.reshape(len(kv_pos), -1), dim).swapaxes(0, 1)

    return load(pages.k, form.head_dim), load(pages.v, form.v_head_dim)


def _empty(rows_and_heads: tuple[int, ...], pages: Pages, dtype: DTypeLike) -> Attended:
    out = jnp.zeros((*rows_and_heads, pages.format.v_head_dim), dtype)
    return Attended(out, jnp.zeros(rows_and_heads, jnp.float32))


def _put_rows(result: Attended, rows: Attended, start: jax.Array) -> Attended:
    def put(whole: jax.Array, part: jax.Array) -> jax.Array:
        return lax.dynamic_update_slice_in_dim(whole, part.astype(whole.dtype), start, 0)

    return jax.tree.map(put, result, rows)
