"""Decode and prefill."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.pages import Pages, pad_to_multiple
from pallas_kernels.softmax import LOWEST, Attended, Softmax
from pallas_kernels.splits import decode_in_pieces
from pallas_kernels.tiles import Sequences, Tile, Tiles, plan_tiles
from pallas_kernels.variant import Variant
from pallas_kernels.xla.block import Blocks, XLAConfig, in_whole_blocks, stack, unstack

_CPU_SCORES = 384 * 1024  # The most scores in a step: with their exponentials, two cores' L2.


def decode(
    q: Float[Array, "T Hq D"],
    old: Attended,
    pages: Pages,
    seqs: Sequences,
    variant: Variant,
    config: XLAConfig,
) -> Attended:
    """`old`, with the result for the last row of each of `seqs` filled in."""
    return decode_in_pieces(
        functools.partial(_attend_pieces, pages, in_whole_blocks(variant, config), config),
        q,
        old,
        seqs,
        variant,
        block_kv=config.block_kv,
        max_kv_len=pages.max_kv_len,
        target=config.decode_width,
    )


def _attend_pieces(
    pages: Pages, variant: Variant, config: XLAConfig, q: Float[Array, "tiles Hq D"], pieces: Tiles
) -> Attended:
    """One piece is too little work for a trip of the loop, so several share it.

    They all run as long as the longest, so pieces of like length go together.
    """
    width, every = min(config.decode_width, pieces.capacity), pieces.all()
    order = jnp.argsort(every.key_start - every.key_stop, stable=True)  # Padding stays last.
    fields = jnp.stack(every)[:, order]

    def attend(piece: Tile) -> Attended:
        tile = piece._replace(window=piece.row_start)
        out, lse = _attend_tile(q[piece.window][None], pages, tile, variant, config)
        return Attended(out[0], lse[0])

    def trip(i: jax.Array, result: Attended) -> Attended:
        first = jnp.minimum(i * width, pieces.capacity - width)
        rows = jax.vmap(attend)(Tile(*lax.dynamic_slice_in_dim(fields, first, width, axis=1)))
        return jax.tree.map(
            lambda x, new: lax.dynamic_update_slice_in_dim(x, new, first, 0), result, rows
        )

    empty = _empty((pieces.capacity, q.shape[1]), pages, jnp.float32)
    done = lax.fori_loop(0, -(-pieces.count // width), trip, empty)
    return jax.tree.map(lambda x: x[jnp.argsort(order)], done)


def plan_windows(seqs: Sequences, variant: Variant, tokens: int, block_q: int) -> Tiles:
    """Tiles whose windows lie within the rows, if there are `block_q` rows or more."""
    tiles = plan_tiles(seqs, variant, tokens=tokens, block_q=block_q)
    return tiles.within(max(tokens, block_q), block_q)


def prefill(
    q: Float[Array, "T Hq D"], pages: Pages, seqs: Sequences, variant: Variant, config: XLAConfig
) -> Attended:
    """Attends from the rows of `seqs`. Other rows of the result are undefined."""
    tokens, block_q = len(q), config.block_q
    q, variant = pad_to_multiple(q, max(tokens, block_q)), in_whole_blocks(variant, config)
    tiles = plan_windows(seqs, variant, tokens, block_q)

    def attend(i: jax.Array, result: Attended) -> Attended:
        tile = tiles[i]
        rows = lax.dynamic_slice_in_dim(q, tile.window, block_q)
        out, lse = _attend_tile(rows, pages, tile, variant, config)
        new = variant.cut(per_head=lambda x: jnp.broadcast_to(x, lse.shape)).finish(out, lse)
        return jax.tree.map(functools.partial(put_owned, tile), result, new)

    result = lax.fori_loop(0, tiles.count, attend, _empty(q.shape[:2], pages, config.out_dtype))
    return jax.tree.map(lambda x: x[:tokens], result)


def where_owned(tile: Tile, rows: jax.Array, others: jax.Array | float) -> jax.Array:
    owned = tile.owns(tile.window + jnp.arange(len(rows)))
    return jnp.where(lax.broadcast_in_dim(owned, rows.shape, (0,)), rows, others)


def put_owned(tile: Tile, whole: jax.Array, rows: jax.Array) -> jax.Array:
    """Stores those of a window's rows that are the tile's."""
    old = lax.dynamic_slice_in_dim(whole, tile.window, len(rows))
    new = where_owned(tile, rows.astype(whole.dtype), old)
    return lax.dynamic_update_slice_in_dim(whole, new, tile.window, 0)


def _attend_tile(
    q: Float[Array, "rows Hq D"], pages: Pages, tile: Tile, variant: Variant, config: XLAConfig
) -> tuple[jax.Array, jax.Array]:
    """The output and the LSE, unfinished."""
    (rows, q_heads, _), kv_heads = q.shape, pages.format.kv_heads
    together = _heads_together(rows * q_heads // kv_heads, kv_heads, config)

    def attend(part: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        queries, row, head, kv_head = part
        return _attend_heads(queries, Blocks(tile, row, head, kv_head, pages, config), variant)

    stacked = (stack(x, kv_heads) for x in (q, *jnp.indices((rows, q_heads), jnp.int32)))
    whole = *stacked, jnp.arange(kv_heads, dtype=jnp.int32)
    if together == kv_heads:
        out, lse = attend(whole)
    else:
        parts = tuple(x.reshape(-1, together, *x.shape[1:]) for x in whole)
        out, lse = (x.reshape(kv_heads, *x.shape[2:]) for x in lax.map(attend, parts))
    return unstack(out, rows), unstack(lse, rows)


def _attend_heads(
    q: Float[Array, "heads rows D"], blocks: Blocks, variant: Variant
) -> tuple[jax.Array, jax.Array]:
    """The online softmax of some KV heads over a tile's blocks."""
    form = blocks.pages.format
    q = q.astype(form.matmul_dtype(q.dtype))

    def attend_block(block: jax.Array, state: Softmax) -> Softmax:
        k, v = blocks.gather(block, q.dtype)
        dots = blocks.latent_dots(q, k, v) if form.latent else blocks.dots(q, k)
        options = blocks.options(variant, block)
        at = blocks.at(block, options, dots)

        def add_values(acc: jax.Array, p: jax.Array) -> jax.Array:
            return acc + blocks.config.einsum(
                "hqk,hkd->hqd", options.drop(p, at).astype(q.dtype), v
            )

        return state.update(blocks.tile.mask(options.logits(dots, at), at, options), add_values)

    zeros = jnp.zeros(q.shape[:2], jnp.float32)
    start = Softmax(zeros + LOWEST, zeros, jnp.zeros((*zeros.shape, form.v_head_dim), jnp.float32))
    state = lax.fori_loop(*blocks.range, attend_block, start)
    return state.output(), state.lse()


def _heads_together(rows: int, heads: int, config: XLAConfig) -> int:
    """All KV heads; but on a CPU, only as many as keep their scores in cache."""
    most = max(_CPU_SCORES // (rows * config.block_kv), 1) if config.for_cpu else heads
    return max(n for n in range(1, min(most, heads) + 1) if heads % n == 0)


def _empty(rows_and_heads: tuple[int, ...], pages: Pages, dtype: DTypeLike) -> Attended:
    out = jnp.zeros((*rows_and_heads, pages.format.v_head_dim), dtype)
    return Attended(out, jnp.zeros(rows_and_heads, jnp.float32))
