"""Prefill: a thread block takes `block_q` rows of one query head.

TMA moves whole row tiles, and neighbouring sequences can share one. That is harmless for reading
Q, but their stores would collide. So sequence `s` stores its rows `s` row tiles further down, and
XLA closes the gaps.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels.gpu.attend import Rows, launch
from pallas_kernels.gpu.config import ROW_TILE, ROWS, Config
from pallas_kernels.pages import Pages, round_up
from pallas_kernels.softmax import Attended
from pallas_kernels.tiles import Sequences, Tile, plan_tiles, segment_of
from pallas_kernels.variant import Variant


def prefill(
    q: Float[Array, "T Hq D"], pages: Pages, seqs: Sequences, variant: Variant, config: Config
) -> Attended:
    """Attends from the rows of `seqs`. Other rows of the result are undefined."""
    tokens, q_heads, _ = q.shape
    tiles = plan_tiles(seqs, variant, tokens=tokens, block_q=config.block_q, align=ROW_TILE)
    padded = round_up(tokens, ROW_TILE)
    flat = jnp.pad(q.reshape(tokens, -1), ((0, padded - tokens + config.block_q), (0, 0)))

    def rows_of(index: jax.Array, tile: Tile, head: jax.Array, consumer: jax.Array) -> Rows:
        row, position = tile.window + consumer * ROWS, tile.position + consumer * ROWS
        out_row = row + tile.seq * ROW_TILE
        return Rows(head, row, out_row, tile.row_stop - row, lambda i: (head, position + i))

    out, lse = launch(
        flat,
        pages,
        tiles,
        variant,
        config,
        parts_per_kv_head=q_heads // pages.format.kv_heads,
        rows_of=rows_of,
        q_rows=ROWS,
        out_rows=padded + (len(seqs.q_len) - 1) * ROW_TILE,
        name="paged_prefill",
    )
    row, every = jnp.arange(tokens, dtype=jnp.int32), tiles.all()
    index = segment_of(jnp.where(every.row_stop > 0, every.row_stop, tokens), row)
    out = out.at[row + every.seq[index] * ROW_TILE].get(mode="clip")
    if lse is not None:
        lse = lse.at[index, :, row - every.window[index]].get(mode="clip")
    return Attended(out.reshape(tokens, q_heads, -1), lse)
