"""Decode: the query heads of a KV head are the matmul rows, so K and V are read once for all.

The kernel computes a float32 result for each KV split, and XLA merges them.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from pallas_kernels.gpu.attend import Consumer, QueryRows, load_per_row
from pallas_kernels.gpu.config import ROW_TILE, ROWS, GPUConfig
from pallas_kernels.gpu.launch import launch
from pallas_kernels.gpu.protocol.matmuls import rows_from
from pallas_kernels.pages import Pages, pad_to_multiple, round_up
from pallas_kernels.softmax import Attended
from pallas_kernels.split_kv import split_kv_decode
from pallas_kernels.tiles import Sequences, Tiles
from pallas_kernels.variant import Variant


def decode(
    q: Float[Array, "T Hq D"],
    old: Attended,
    pages: Pages,
    seqs: Sequences,
    variant: Variant,
    config: GPUConfig,
) -> Attended:
    """Split-KV decode. Writes the result for each sequence's last row into `old`."""
    head_slices = pages.format.kv_heads * -(-q.shape[1] // pages.format.kv_heads // ROWS)
    return split_kv_decode(
        functools.partial(_attend_splits, pages, variant, config),
        q,
        old,
        seqs,
        variant,
        block_kv=config.block_kv,
        max_kv_len=pages.max_kv_len,
        target=config.split_target(head_slices),
    )


def _attend_splits(
    pages: Pages, variant: Variant, config: GPUConfig, q: Float[Array, "tiles Hq D"], splits: Tiles
) -> Attended:
    """The output and LSE of each split, before `Variant.finish`."""
    (_, q_heads, dim), form = q.shape, pages.format
    group = q_heads // form.kv_heads
    rows = min(round_up(group, ROW_TILE), ROWS)
    slices_per_kv_head = -(-group // rows)  # Above 1 only for groups of more than `ROWS` heads.
    head_slices = form.kv_heads * slices_per_kv_head
    stacked = pad_to_multiple(q.reshape(len(q), form.kv_heads, group, dim), rows, axis=2)
    # mma always loads `ROWS` rows, running on into the next slice's. Those results are dropped.
    loaded = rows if config.arch.wgmma else ROWS
    stacked = jnp.pad(stacked.reshape(-1, dim), ((0, loaded - rows), (0, 0)))
    before_finish = variant.per_head._replace(sink=None, out_factor=None)
    variant = dataclasses.replace(variant, per_head=before_finish).map_arrays(
        per_head=lambda x: pad_to_multiple(x.reshape(form.kv_heads, group), ROWS, axis=1).ravel()
    )

    def body(consumer: Consumer, q_ref: Any, variant: Variant, out: Any, lse: Any) -> None:
        split, head_slice = consumer.ring.tile, consumer.head_slice
        head = consumer.ring.kv_head * group
        head += lax.rem(head_slice, jnp.int32(slices_per_kv_head)) * ROWS
        own_rows = q_ref.at[rows_from((split.base_row * head_slices + head_slice) * rows, loaded)]
        variant = variant.map_arrays(per_head=lambda ref: load_per_row(ref, head_slice * ROWS))
        state = consumer.attend(
            QueryRows(own_rows, lambda i: (head + i, split.base_position), variant)
        )
        consumer.matmuls.stage_out(state.output())
        for i in range(rows // ROW_TILE):
            row_tile = pl.ds(i * ROW_TILE, ROW_TILE)
            consumer.matmuls.store_out(
                i, out.at[consumer.index, head_slice, row_tile, consumer.columns()]
            )
        consumer.store_lse(lse, state.lse())

    count = splits.capacity
    out, lse = launch(
        body,
        stacked,
        [
            jax.ShapeDtypeStruct((count, head_slices, rows, form.v_head_dim), jnp.float32),
            jax.ShapeDtypeStruct((count, head_slices, ROWS), jnp.float32),
        ],
        pages,
        splits,
        variant,
        config,
        slices_per_kv_head=slices_per_kv_head,
        by_kv_head=False,  # A token's heads lie side by side, so they are best read together.
        name="paged_decode",
    )
    out = out.reshape(count, form.kv_heads, -1, form.v_head_dim)[:, :, :group]
    lse = lse.reshape(count, form.kv_heads, -1)[:, :, :group]
    return Attended(out.reshape(count, q_heads, -1), lse.reshape(count, q_heads))
