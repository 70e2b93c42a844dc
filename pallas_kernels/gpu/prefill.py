"""Prefill: a thread block takes `block_q` rows of one query head, read and written where they lie.

A store moves `ROW_TILE` aligned rows at once, and two neighbouring sequences can share such a row
tile. The sequence that owns its first row stores it to the output. A sequence that starts further
in stores it to a small side buffer, `starts`, and XLA then moves those few rows across.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels.gpu.attend import Consumer, QueryRows, load_per_row
from pallas_kernels.gpu.config import ROW_TILE, ROWS, GPUConfig
from pallas_kernels.gpu.launch import launch
from pallas_kernels.gpu.protocol.matmuls import rows_from
from pallas_kernels.pages import Pages, by_head_in_blocks, pad_to_multiple
from pallas_kernels.softmax import Attended
from pallas_kernels.tiles import Sequences, Tiles, plan_tiles
from pallas_kernels.variant import Variant


def prefill(
    q: Float[Array, "T Hq D"], pages: Pages, seqs: Sequences, variant: Variant, config: GPUConfig
) -> Attended:
    """Attends from the rows of `seqs`. Other rows of the result are undefined."""
    (tokens, q_heads, dim), v_dim = q.shape, pages.format.v_head_dim
    flat = pad_to_multiple(
        q.reshape(tokens, -1), ROW_TILE if tokens > config.block_q else config.block_q
    )
    tiles = plan_tiles(seqs, variant, tokens=tokens, block_q=config.block_q, align=ROW_TILE)
    tiles = tiles.kept_in_bounds(len(flat), config.block_q).longest_first()

    variant = variant.map_arrays(
        per_row=lambda x: pad_to_multiple(x, len(flat)),
        per_score=lambda x: by_head_in_blocks(x, len(flat), config.block_kv),
    )

    def body(
        consumer: Consumer, q_ref: Any, variant: Variant, out: Any, starts: Any, *lse: Any
    ) -> None:
        tile, head, matmuls = consumer.ring.tile, consumer.head_slice, consumer.matmuls
        offset = consumer.first_row
        first, columns = tile.base_row + offset, consumer.columns(head)
        own_rows = q_ref.at[rows_from(first, ROWS), pl.ds(head * dim, dim)]
        variant = variant.map_arrays(
            per_head=lambda ref: ref[head], per_row=lambda ref: load_per_row(ref, first)
        )

        def per_score(ref: Any, keys: Any) -> jax.Array:
            block = ref.at[head if ref.shape[0] > 1 else 0, rows_from(first, ROWS), keys]
            return plgpu.load(block, layout=plgpu.Layout.WGMMA, optimized=False)

        rows = QueryRows(
            own_rows, lambda i: (head, tile.base_position + offset + i), variant, per_score
        )
        state = consumer.attend(rows)
        result = variant.finish(state.output(), state.lse())
        matmuls.stage_out(result.out)

        @pl.loop(0, ROWS // ROW_TILE)
        def _(i: jax.Array) -> None:
            row = first + i * ROW_TILE

            @pl.when(tile.owns(row))
            def _() -> None:
                matmuls.store_out(i, out.at[rows_from(row, ROW_TILE), columns])

            @pl.when((row < tile.row_start) & (tile.row_start < row + ROW_TILE))
            def _() -> None:
                matmuls.store_out(i, starts.at[tile.seq, :, columns])

        for ref in lse:
            assert result.lse is not None
            consumer.store_lse(ref, result.lse)

    out_types = [
        jax.ShapeDtypeStruct((len(flat), q_heads * v_dim), config.out_dtype),
        jax.ShapeDtypeStruct((len(seqs.q_len), ROW_TILE, q_heads * v_dim), config.out_dtype),
    ]
    if config.with_lse:
        out_types.append(
            jax.ShapeDtypeStruct((tiles.capacity, q_heads, config.block_q), jnp.float32)
        )
    out, starts, *lse = launch(
        body,
        flat,
        out_types,
        pages,
        tiles,
        variant,
        config,
        slices_per_kv_head=q_heads // pages.format.kv_heads,
        by_kv_head=True,  # One head's K and V stay in L2 while all its tiles read them.
        name="paged_prefill",
    )
    out = _move_starts(out, starts, seqs)[:tokens].reshape(tokens, q_heads, v_dim)
    return Attended(out, _by_row(lse[0], tiles, tokens) if lse else None)


def _move_starts(out: jax.Array, starts: jax.Array, seqs: Sequences) -> jax.Array:
    """Copies each sequence's first, unaligned rows from the side buffer into the output."""
    first, q_len = seqs.first_row[:, None], seqs.q_len[:, None]
    row = first // ROW_TILE * ROW_TILE + jnp.arange(ROW_TILE)
    moved = (first % ROW_TILE > 0) & (row >= first) & (row < first + q_len)
    return out.at[jnp.where(moved, row, len(out))].set(starts, mode="drop")


def _by_row(lse: Float[Array, "tiles Hq block_q"], tiles: Tiles, tokens: int) -> jax.Array:
    """From the LSE of each tile to `[tokens, Hq]`."""
    every = tiles.all()
    row = every.base_row + jnp.arange(lse.shape[2])[:, None]
    result = jnp.zeros((tokens, lse.shape[1]), jnp.float32)
    return result.at[jnp.where(every.owns(row), row, tokens)].set(
        lse.transpose(2, 0, 1), mode="drop"
    )
