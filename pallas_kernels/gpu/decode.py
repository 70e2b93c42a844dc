"""Decode: the query heads of a KV head are the matmul rows, so K and V are read once for all.

Long sequences are split along their keys, and the float32 pieces merged by their LSE.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from pallas_kernels.gpu.attend import Consumer
from pallas_kernels.gpu.config import ROW_TILE, ROWS, Config
from pallas_kernels.gpu.launch import launch
from pallas_kernels.gpu.protocol.cores import rows_from
from pallas_kernels.pages import Pages, pad_to_multiple, round_up
from pallas_kernels.softmax import Attended
from pallas_kernels.splits import split_keys
from pallas_kernels.tiles import Tiles
from pallas_kernels.variant import Variant


def decode(
    q: Float[Array, "tiles Hq D"], pages: Pages, tiles: Tiles, variant: Variant, config: Config
) -> Attended:
    """Attends from row `i` of `q` to the keys of tile `i`. Padding tiles give undefined rows."""
    (_, q_heads, dim), form = q.shape, pages.format
    group = q_heads // form.kv_heads
    rows = min(round_up(group, ROW_TILE), ROWS)
    parts_per_kv_head = -(-group // rows)  # Above 1 only for groups of more than `ROWS` heads.
    parts = form.kv_heads * parts_per_kv_head
    stacked = pad_to_multiple(q.reshape(len(q), form.kv_heads, group, dim), rows, axis=2)
    # mma loads `ROWS` rows, its own and then its neighbours'. Their results are dropped.
    loaded = rows if config.arch.wgmma else ROWS
    stacked = jnp.pad(stacked.reshape(-1, dim), ((0, loaded - rows), (0, 0)))
    splits = split_keys(
        tiles,
        block_kv=config.block_kv,
        max_kv_len=pages.max_kv_len,
        target=config.split_target(parts),
    )

    def body(consumer: Consumer, q_ref: Any, out: Any, lse: Any) -> None:
        piece, part = consumer.ring.tile, consumer.part
        head = consumer.ring.kv_head * group + lax.rem(part, jnp.int32(parts_per_kv_head)) * ROWS
        own_rows = q_ref.at[rows_from((piece.window * parts + part) * rows, loaded)]
        state = consumer.attend(own_rows, lambda i: (head + i, piece.position), variant)
        consumer.cores.stage_out(state.output())
        for i in range(rows // ROW_TILE):
            consumer.cores.store_out(i, out.at[consumer.index, part, pl.ds(i * ROW_TILE, ROW_TILE)])
        lse[consumer.index, part] = state.lse()

    count = splits.pieces.capacity
    out, lse = launch(
        body,
        stacked,
        [
            jax.ShapeDtypeStruct((count, parts, rows, form.v_head_dim), jnp.float32),
            jax.ShapeDtypeStruct((count, parts, ROWS), jnp.float32),
        ],
        pages,
        splits.pieces,
        config,
        parts_per_kv_head=parts_per_kv_head,
        by_kv_head=False,  # A token's heads lie side by side, so they are best read together.
        name="paged_decode",
    )
    out = out.reshape(count, form.kv_heads, -1, form.v_head_dim)[:, :, :group]
    lse = lse.reshape(count, form.kv_heads, -1)[:, :, :group]
    return splits.merge(Attended(out.reshape(count, q_heads, -1), lse.reshape(count, q_heads)))
