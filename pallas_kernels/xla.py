"""Tiled attention in plain XLA, for any device.

Loops over tiles and KV blocks have traced bounds, so cost follows the real lengths. Only one block
of pages is gathered at a time.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pallas_kernels.pages import Pages
from pallas_kernels.softmax import LOWEST, Attended, Softmax
from pallas_kernels.splits import split_keys
from pallas_kernels.tiles import Sequences, Tile, Tiles, plan_tiles
from pallas_kernels.variant import At, Variant

_FEW_ROWS = 32
_CPU_SCORES = 384 * 1024  # The most scores in a step: with their exponentials, two cores' L2.


@dataclasses.dataclass(frozen=True)
class Config:
    block_q: int
    block_kv: int
    precision: lax.Precision
    decode_width: int = 1  # Decode tiles in one trip of the loop.
    for_cpu: bool = False  # Whether to arrange gathers and matmuls as XLA's CPU compiler likes.


def decode(
    q: Float[Array, "tiles Hq D"], pages: Pages, tiles: Tiles, variant: Variant, config: Config
) -> Attended:
    """Attends from row `i` of `q` to the keys of tile `i`.

    One tile is too little work for a trip of the loop, so several share it. They all run as long
    as the longest, so long tiles are split, and pieces of like length go together.
    """
    block_kv, width = _block_kv(pages, config), config.decode_width
    splits = split_keys(tiles, block_kv=block_kv, max_kv_len=pages.max_kv_len, target=width)
    pieces, width = splits.pieces, min(width, splits.pieces.capacity)
    every = pieces.all()
    order = jnp.argsort(every.key_start - every.key_stop, stable=True)  # Padding stays last.
    fields = jnp.stack(every)[:, order]

    def attend(piece: Tile) -> Attended:
        row = _attend_tile(q[piece.window][None], pages, piece, variant, config)
        return jax.tree.map(lambda x: x[0], row)

    def trip(i: jax.Array, result: Attended) -> Attended:
        first = jnp.minimum(i * width, pieces.capacity - width)
        chosen = Tile(*lax.dynamic_slice_in_dim(fields, first, width, axis=1))
        return _put_rows(result, jax.vmap(attend)(chosen), first)

    empty = _empty((pieces.capacity, q.shape[1]), pages, jnp.float32)
    done = lax.fori_loop(0, -(-pieces.count // width), trip, empty)
    return splits.merge(jax.tree.map(lambda x: x[jnp.argsort(order)], done))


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
    (rows, q_heads, _), kv_heads = q.shape, pages.format.kv_heads
    group = q_heads // kv_heads
    together = _heads_together(rows * group, pages, config)

    # The query heads of a KV head become rows of one matmul: [parts, together, rows * group, ...].
    def by_kv_head(x: jax.Array) -> jax.Array:
        x = x.reshape(rows, kv_heads, group, -1).swapaxes(0, 1)
        return x.reshape(kv_heads // together, together, rows * group, -1)

    def by_row(x: jax.Array) -> jax.Array:
        x = x.reshape(kv_heads, rows, group, -1).swapaxes(0, 1)
        return x.reshape(rows, q_heads, -1)

    def attend(part: tuple[jax.Array, ...]) -> Attended:
        queries, row, head = part
        at = functools.partial(At, tile.seq, head, tile.position + row)
        return _attend_heads(queries, head[:, 0, 0] // group, at, pages, tile, variant, config)

    parts = tuple(map(by_kv_head, (q, *jnp.indices((rows, q_heads), jnp.int32))))
    whole = together == kv_heads
    out, lse = attend(tuple(x[0] for x in parts)) if whole else lax.map(attend, parts)
    assert lse is not None
    return Attended(by_row(out), by_row(lse)[..., 0])


def _attend_heads(
    queries: Float[Array, "heads rows D"],
    kv_heads: Int[Array, " heads"],
    at_keys: Callable[[jax.Array], At],
    pages: Pages,
    tile: Tile,
    variant: Variant,
    config: Config,
) -> Attended:
    """The online softmax of some KV heads over a tile's blocks."""
    block_kv, form = _block_kv(pages, config), pages.format
    dtype = jnp.promote_types(queries.dtype, form.dtype)
    queries = queries.astype(dtype)
    einsum = functools.partial(
        jnp.einsum, precision=config.precision, preferred_element_type=jnp.float32
    )

    def dots(k: jax.Array) -> jax.Array:
        if config.for_cpu and queries.shape[1] < _FEW_ROWS:
            # A CPU matmul repacks its right operand, so that should be the small one. Without
            # the barrier XLA would swap the operands back.
            keys_first = einsum("hkd,hdq->hkq", k, queries.swapaxes(1, 2))
            return lax.optimization_barrier(keys_first).swapaxes(1, 2)
        return einsum("hqd,hkd->hqk", queries, k)

    def attend_block(block: jax.Array, state: Softmax) -> Softmax:
        kv_pos = block * block_kv + jnp.arange(block_kv, dtype=jnp.int32)
        k, v = (x.astype(dtype) for x in _gather(pages, tile, kv_pos, kv_heads, config))
        v = tile.zero_stale(v, kv_pos[:, None])
        at = at_keys(kv_pos)
        return state.update(
            variant.mask(variant.logits(dots(k), at), at, tile.kv_len),
            lambda acc, p: acc + einsum("hqk,hkd->hqd", p.astype(dtype), v),
        )

    zeros = jnp.zeros(queries.shape[:2], jnp.float32)
    start = Softmax(zeros + LOWEST, zeros, jnp.zeros((*zeros.shape, form.v_head_dim), jnp.float32))
    state = lax.fori_loop(*tile.blocks(block_kv), attend_block, start)
    return Attended(state.output(), state.lse())


def _block_kv(pages: Pages, config: Config) -> int:
    """Whole pages: at least one, and no more than a sequence can have."""
    page_size = pages.format.page_size
    return min(max(config.block_kv // page_size, 1), pages.max_pages) * page_size


def _heads_together(rows: int, pages: Pages, config: Config) -> int:
    """All KV heads; but on a CPU, only as many as keep their scores in cache."""
    heads = pages.format.kv_heads
    most = max(_CPU_SCORES // (rows * _block_kv(pages, config)), 1) if config.for_cpu else heads
    return max(n for n in range(1, min(most, heads) + 1) if heads % n == 0)


def _gather(
    pages: Pages, tile: Tile, kv_pos: jax.Array, kv_heads: jax.Array, config: Config
) -> tuple[jax.Array, jax.Array]:
    """K and V at a block of positions, as `[kv_heads, keys, dim]`."""
    form = pages.format
    ids, _ = pages.locate(tile.seq, jnp.minimum(kv_pos[:: form.page_size], tile.key_stop - 1))

    def load(pool: jax.Array, dim: int) -> jax.Array:
        if config.for_cpu:
            return form.values(_gather_by_head(pool, ids, kv_heads, dim))
        stored = pool.at[ids].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return form.heads(stored.reshape(len(kv_pos), -1), dim).swapaxes(0, 1)

    return load(pages.k, form.head_dim), load(pages.v, form.v_head_dim)


def _gather_by_head(pool: jax.Array, ids: jax.Array, heads: jax.Array, dim: int) -> jax.Array:
    """Takes each head's columns of each page, which spares a CPU the transposition."""
    corners = jnp.stack(jnp.broadcast_arrays(ids, dim * heads[:, None]), axis=-1)
    axes = lax.GatherDimensionNumbers(
        offset_dims=(2, 3), collapsed_slice_dims=(0,), start_index_map=(0, 2)
    )
    slabs = lax.gather(pool, corners, axes, (1, pool.shape[1], dim), mode="promise_in_bounds")
    return slabs.reshape(len(heads), -1, dim)


def _empty(rows_and_heads: tuple[int, ...], pages: Pages, dtype: DTypeLike) -> Attended:
    out = jnp.zeros((*rows_and_heads, pages.format.v_head_dim), dtype)
    return Attended(out, jnp.zeros(rows_and_heads, jnp.float32))


def _put_rows(result: Attended, rows: Attended, start: jax.Array) -> Attended:
    def put(whole: jax.Array, part: jax.Array) -> jax.Array:
        return lax.dynamic_update_slice_in_dim(whole, part.astype(whole.dtype), start, 0)

    return jax.tree.map(put, result, rows)
