"""The forward pass in XLA: split-KV decode, and prefill a tile at a time."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.pages import Pages, pad_to_multiple
from pallas_kernels.softmax import LOWEST, Attended, Softmax
from pallas_kernels.tiles import Sequences, Tile, Tiles, plan_tiles
from pallas_kernels.variant import Variant
from pallas_kernels.xla.block import TileBlocks, XLAConfig, in_whole_blocks, stack, unstack
from pallas_kernels.xla.split_kv import split_kv_decode

_CPU_SCORES = 384 * 1024  # The most scores in a step: with their exponentials, two cores' L2.


def decode(
    q: Float[Array, "T Hq D"],
    old: Attended,
    pages: Pages,
    seqs: Sequences,
    variant: Variant,
    config: XLAConfig,
) -> Attended:
    """Split-KV decode. Writes the result for each sequence's last row into `old`."""
    return split_kv_decode(
        functools.partial(_attend_splits, pages, in_whole_blocks(variant, config), config),
        q,
        old,
        seqs,
        variant,
        block_kv=config.block_kv,
        max_kv_len=pages.max_kv_len,
        target=config.decode_width,
    )


def _attend_splits(
    pages: Pages, variant: Variant, config: XLAConfig, q: Float[Array, "tiles Hq D"], splits: Tiles
) -> Attended:
    """The output and LSE of each split, before `Variant.finish`.

    One split is too little work for an iteration of the loop, so `decode_width` of them share it.
    They all run as long as the longest, so they are sorted by length.
    """
    width, every = min(config.decode_width, splits.capacity), splits.all()
    order = jnp.argsort(every.key_start - every.key_stop, stable=True)  # Padding stays last.
    fields = jnp.stack(every)[:, order]

    def attend(split: Tile) -> Attended:
        tile = split._replace(base_row=split.row_start)
        out, lse = _attend_tile(q[split.base_row][None], pages, tile, variant, config)
        return Attended(out[0], lse[0])

    def iteration(i: jax.Array, result: Attended) -> Attended:
        first = jnp.minimum(i * width, splits.capacity - width)
        rows = jax.vmap(attend)(Tile(*lax.dynamic_slice_in_dim(fields, first, width, axis=1)))
        return jax.tree.map(
            lambda x, new: lax.dynamic_update_slice_in_dim(x, new, first, 0), result, rows
        )

    empty = _empty((splits.capacity, q.shape[1]), pages, jnp.float32)
    done = lax.fori_loop(0, -(-splits.count // width), iteration, empty)
    return jax.tree.map(lambda x: x[jnp.argsort(order)], done)


def plan_tiles_in_bounds(seqs: Sequences, variant: Variant, tokens: int, block_q: int) -> Tiles:
    """Tiles that do not overrun Q, once it is padded to at least `block_q` rows."""
    tiles = plan_tiles(seqs, variant, tokens=tokens, block_q=block_q)
    return tiles.kept_in_bounds(max(tokens, block_q), block_q)


def prefill(
    q: Float[Array, "T Hq D"], pages: Pages, seqs: Sequences, variant: Variant, config: XLAConfig
) -> Attended:
    """Attends from the rows of `seqs`. Other rows of the result are undefined."""
    tokens, block_q = len(q), config.block_q
    q, variant = pad_to_multiple(q, max(tokens, block_q)), in_whole_blocks(variant, config)
    tiles = plan_tiles_in_bounds(seqs, variant, tokens, block_q)

    def attend(i: jax.Array, result: Attended) -> Attended:
        tile = tiles[i]
        rows = lax.dynamic_slice_in_dim(q, tile.base_row, block_q)
        out, lse = _attend_tile(rows, pages, tile, variant, config)
        new = variant.map_arrays(per_head=lambda x: jnp.broadcast_to(x, lse.shape)).finish(out, lse)
        return jax.tree.map(functools.partial(put_owned, tile), result, new)

    result = lax.fori_loop(0, tiles.count, attend, _empty(q.shape[:2], pages, config.out_dtype))
    return jax.tree.map(lambda x: x[:tokens], result)


def where_owned(tile: Tile, rows: jax.Array, others: jax.Array | float) -> jax.Array:
    """`rows` where the tile owns them, and elsewhere `others`."""
    owned = tile.owns(tile.base_row + jnp.arange(len(rows)))
    return jnp.where(lax.broadcast_in_dim(owned, rows.shape, (0,)), rows, others)


def put_owned(tile: Tile, whole: jax.Array, rows: jax.Array) -> jax.Array:
    """Stores into `whole` those of the tile's `rows` that it owns."""
    old = lax.dynamic_slice_in_dim(whole, tile.base_row, len(rows))
    new = where_owned(tile, rows.astype(whole.dtype), old)
    return lax.dynamic_update_slice_in_dim(whole, new, tile.base_row, 0)


def _attend_tile(
    q: Float[Array, "rows Hq D"], pages: Pages, tile: Tile, variant: Variant, config: XLAConfig
) -> tuple[jax.Array, jax.Array]:
    """A tile's output and LSE, before `Variant.finish`."""
    (rows, q_heads, _), kv_heads = q.shape, pages.format.kv_heads
    together = _heads_together(rows * q_heads // kv_heads, kv_heads, config)

    def attend(part: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        queries, row, head, kv_head = part
        return _attend_heads(queries, TileBlocks(tile, row, head, kv_head, pages, config), variant)

    stacked = (stack(x, kv_heads) for x in (q, *jnp.indices((rows, q_heads), jnp.int32)))
    whole = *stacked, jnp.arange(kv_heads, dtype=jnp.int32)
    if together == kv_heads:
        out, lse = attend(whole)
    else:
        parts = tuple(x.reshape(-1, together, *x.shape[1:]) for x in whole)
        out, lse = (x.reshape(kv_heads, *x.shape[2:]) for x in lax.map(attend, parts))
    return unstack(out, rows), unstack(lse, rows)


def _attend_heads(
    q: Float[Array, "heads rows D"], blocks: TileBlocks, variant: Variant
) -> tuple[jax.Array, jax.Array]:
    """The online softmax of some KV heads over a tile's blocks."""
    form = blocks.pages.format
    q = q.astype(form.matmul_dtype(q.dtype))

    def attend_block(block: jax.Array, state: Softmax) -> Softmax:
        k, v = blocks.gather(block, q.dtype)
        dots = blocks.latent_dots(q, k, v) if form.latent else blocks.dots(q, k)
        if form.has_token_scales:
            k_scales, v_scales = blocks.token_scales(block, q.dtype)
            dots *= k_scales
        block_variant = blocks.variant_for(variant, block)
        at = blocks.at(block, block_variant, dots)

        def add_values(acc: jax.Array, p: jax.Array) -> jax.Array:
            p = p * v_scales if form.has_token_scales else p
            return acc + blocks.config.einsum(
                "hqk,hkd->hqd", block_variant.drop(p, at).astype(q.dtype), v
            )

        return state.update(
            blocks.tile.mask(block_variant.logits(dots, at), at, block_variant), add_values
        )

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
