"""Decode: the query heads of a KV head are the matmul rows, so K and V are read once for all."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pallas_kernels.gpu.attend import Rows, launch
from pallas_kernels.gpu.config import ROW_TILE, ROWS, Config
from pallas_kernels.pages import Pages, pad_to_multiple, round_up
from pallas_kernels.softmax import Attended
from pallas_kernels.tiles import Tile, Tiles
from pallas_kernels.variant import Variant


def decode(
    q: Float[Array, "tiles Hq D"], pages: Pages, tiles: Tiles, variant: Variant, config: Config
) -> Attended:
    """Attends from row `i` of `q` to the keys of tile `i`. Padding tiles give undefined rows."""
    (count, q_heads, dim), kv_heads = q.shape, pages.format.kv_heads
    group = q_heads // kv_heads
    rows_per_part = min(round_up(group, ROW_TILE), ROWS)
    parts = -(-group // rows_per_part)  # Above 1 only for groups of more than `ROWS` heads.
    stacked = q.reshape(count, kv_heads, group, dim).swapaxes(1, 2)
    stacked = pad_to_multiple(stacked, rows_per_part, axis=1).reshape(-1, kv_heads * dim)

    def rows_of(index: jax.Array, tile: Tile, part: jax.Array, consumer: jax.Array) -> Rows:
        kv_head, piece = lax.div(part, jnp.int32(parts)), lax.rem(part, jnp.int32(parts))
        row, head = (index * parts + piece) * rows_per_part, kv_head * group + piece * ROWS
        return Rows(
            kv_head, row, row, jnp.int32(rows_per_part), lambda i: (head + i, tile.position)
        )

    out, lse = launch(
        stacked,
        pages,
        tiles,
        variant,
        config,
        parts_per_kv_head=parts,
        rows_of=rows_of,
        q_rows=rows_per_part,
        out_rows=len(stacked),
        name="paged_decode",
    )
    out = out.reshape(count, parts * rows_per_part, kv_heads, -1)[:, :group].swapaxes(1, 2)
    if lse is not None:
        lse = lse.reshape(count, kv_heads, -1)[:, :, :group].reshape(count, q_heads)
    return Attended(out.reshape(count, q_heads, -1), lse)
