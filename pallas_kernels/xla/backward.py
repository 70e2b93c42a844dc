"""The gradients of attention, tile by tile, with each block's weights computed again.

Nothing of size queries x keys is stored. The derivative of a variant comes from `jax.vjp` of the
very functions that the forward pass traces.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, Float

from pallas_kernels.normaliser import Normaliser, Recount, is_coarse, sink_weights
from pallas_kernels.pages import Pages, pad_to_multiple
from pallas_kernels.tiles import Sequences, Tile
from pallas_kernels.variant import Variant
from pallas_kernels.xla.block import TileBlocks, XLAConfig, in_whole_blocks, stack, unstack
from pallas_kernels.xla.forward import plan_tiles_in_bounds, put_owned, where_owned


class Gradients(NamedTuple):
    """In float32. Each is None if its option is off."""

    q: Any
    k: Any  # [pages, page_size, kv_heads, dim]
    v: Any
    bias: Any
    slopes: Any
    sinks: Any
    tables: Any  # Of the float arrays that `score_mod` closes over: a tuple, empty or of a dict.


class _RowInputs(NamedTuple):
    q: jax.Array
    d_out: jax.Array
    lse: jax.Array
    delta: jax.Array  # FlashAttention's D: rowsum(out * d_out), less the LSE's cotangent.


def backward(
    q: Float[Array, "T Hq D"],
    result: tuple[jax.Array, jax.Array],
    cotangents: tuple[jax.Array, jax.Array],
    pages: Pages,
    seqs: Sequences,
    variant: Variant,
    config: XLAConfig,
) -> Gradients:
    """`result` is `(out, lse)`. Rows outside `seqs` count for nothing, whatever they hold."""
    (out, lse), (d_out, d_lse), tokens, form = result, cotangents, len(q), pages.format
    delta = (
        jnp.einsum(
            "thd,thd->th", out, d_out, precision="highest", preferred_element_type=jnp.float32
        )
        - d_lse
    )
    rows = _RowInputs(q, d_out, lse, delta)
    rows = jax.tree.map(lambda x: pad_to_multiple(x, max(tokens, config.block_q)), rows)
    bias, variant = variant.per_score.bias, in_whole_blocks(variant, config)
    tiles = plan_tiles_in_bounds(seqs, variant, tokens, config.block_q)

    def zeros(x: Any, *tail: int) -> Any:
        return (
            None if x is None else jnp.zeros(x.shape[:2] + tail if tail else x.shape, jnp.float32)
        )

    blocked_bias = jax.tree.map(
        lambda x: x.reshape(*x.shape[:2], -1, config.block_kv), variant.per_score.bias
    )
    initial = Gradients(
        zeros(rows.q),
        zeros(pages.k, form.kv_heads, form.head_dim),
        zeros(pages.v, form.kv_heads, form.v_head_dim),
        bias=zeros(blocked_bias),
        slopes=zeros(variant.per_head.slope),
        sinks=zeros(variant.per_head.sink),
        tables=jax.tree.map(zeros, _tables(variant)),
    )
    total = lax.fori_loop(
        0,
        tiles.count,
        lambda i, so_far: _add_tile(so_far, rows, tiles[i], pages, variant, config),
        initial,
    )
    if bias is not None:
        total = total._replace(bias=total.bias.reshape(*bias.shape[:2], -1)[..., : bias.shape[2]])
    return total._replace(q=total.q[:tokens])


def _tables(variant: Variant) -> tuple[Any, ...]:
    return () if variant.score_mod is None else variant.score_mod.args[:1]


def _add_tile(
    total: Gradients,
    whole: _RowInputs,
    tile: Tile,
    pages: Pages,
    variant: Variant,
    config: XLAConfig,
) -> Gradients:
    kv_heads, block_q = pages.format.kv_heads, config.block_q
    tile_rows = _RowInputs(
        *(where_owned(tile, lax.dynamic_slice_in_dim(x, tile.base_row, block_q), 0) for x in whole)
    )
    rows = _RowInputs(*(stack(x, kv_heads) for x in tile_rows))
    row, head = (stack(x, kv_heads) for x in jnp.indices(tile_rows.lse.shape, jnp.int32))
    blocks = TileBlocks(tile, row, head, jnp.arange(kv_heads, dtype=jnp.int32), pages, config)
    normaliser = lax.cond(
        is_coarse(rows.lse).any(),
        lambda: _recount(rows.q, blocks, variant),
        lambda: Normaliser.from_lse(rows.lse),
    )
    if (sink := variant.per_head.sink) is not None:
        terms = unstack(sink_weights(sink[head], normaliser) * rows.delta, block_q)
        total = total._replace(sinks=total.sinks - where_owned(tile, terms, 0).sum(axis=0))

    summed = lax.fori_loop(
        *blocks.range,
        lambda block, so_far: _add_block(so_far, rows, normaliser, blocks, block, variant),
        total._replace(q=jnp.zeros(rows.q.shape, jnp.float32)),
    )
    return summed._replace(q=put_owned(tile, total.q, unstack(summed.q, block_q)))


def _recount(q: jax.Array, blocks: TileBlocks, variant: Variant) -> Normaliser:
    """The tile's normalisers, from its scores."""
    q = q.astype(blocks.pages.format.matmul_dtype(q.dtype))

    def add_block(block: jax.Array, so_far: Recount) -> Recount:
        dots = blocks.dots(q, blocks.gather(block, q.dtype)[0])
        block_variant = blocks.variant_for(variant, block)
        at = blocks.at(block, block_variant, dots)
        return so_far.update(blocks.tile.mask(block_variant.logits(dots, at), at, block_variant))

    sink = jax.tree.map(lambda x: x[blocks.head], variant.per_head.sink)
    start = Recount.start(jnp.zeros(q.shape[:2], jnp.float32), sink)
    return lax.fori_loop(*blocks.range, add_block, start).normaliser()


def _add_block(
    total: Gradients,
    rows: _RowInputs,
    normaliser: Normaliser,
    blocks: TileBlocks,
    block: jax.Array,
    variant: Variant,
) -> Gradients:
    """Adds one KV block's gradients. `total.q` has only the tile's rows, stacked."""
    tile, einsum = blocks.tile, blocks.config.einsum
    dtype = blocks.pages.format.matmul_dtype(rows.q.dtype)
    q, d_out = rows.q.astype(dtype), rows.d_out.astype(dtype)
    k, v = blocks.gather(block, dtype)
    k = tile.zero_stale(k, blocks.positions(block)[:, None])
    dots, block_variant = blocks.dots(q, k), blocks.variant_for(variant, block)
    at = blocks.at(block, block_variant, dots)
    seen = block_variant.visible(at, tile.key_start, tile.key_stop, dots)
    seen &= tile.owns(tile.base_row + blocks.row[..., None])

    def logits(dots: jax.Array, bias: Any, slope: Any, tables: Any) -> jax.Array:
        # A hidden score's derivative may be NaN. This select stops that from reaching the inputs.
        dots, bias = jax.tree.map(lambda x: jnp.where(seen, x, 0), (dots, bias))
        mod = block_variant.score_mod
        changed = dataclasses.replace(
            block_variant,
            score_mod=mod and Partial(mod.func, *tables, *mod.args[1:]),
            per_head=block_variant.per_head._replace(slope=slope),
            per_score=block_variant.per_score._replace(bias=bias),
        )
        return changed.logits(dots, at)

    scores, pull_back = jax.vjp(
        logits,
        dots,
        block_variant.per_score.bias,
        block_variant.per_head.slope,
        _tables(block_variant),
    )
    p = normaliser.weights(jnp.where(seen, scores, -jnp.inf))
    kept = block_variant.drop(p, at)
    d_scores = kept * einsum("hqd,hkd->hqk", d_out, v) - p * rows.delta[..., None]
    d_dots, d_bias, d_slope, d_tables = pull_back(d_scores * math.log(2))

    def add_pages(pool: jax.Array, weights: jax.Array, x: jax.Array) -> jax.Array:
        new = einsum("hqk,hqd->khd", weights.astype(dtype), x)
        new = tile.zero_stale(new, blocks.positions(block)[:, None, None])
        return pool.at[blocks.page_ids(block)].add(new.reshape(-1, *pool.shape[1:]))

    return total._replace(
        q=total.q + einsum("hqk,hkd->hqd", d_dots.astype(dtype), k),
        k=add_pages(total.k, d_dots, q),
        v=add_pages(total.v, kept, d_out),
        bias=jax.tree.map(
            lambda x, d: x.at[blocks.score_index(x, block)].add(d), total.bias, d_bias
        ),
        slopes=jax.tree.map(lambda x, d: x.at[blocks.head].add(d), total.slopes, d_slope),
        tables=jax.tree.map(jnp.add, total.tables, d_tables),
    )
