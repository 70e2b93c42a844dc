"""Decode: one query per tile, whose heads are the matmul rows."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels.pages import LANES, Pages, pad_to_multiple
from pallas_kernels.softmax import Attended
from pallas_kernels.tiles import Tile, Tiles
from pallas_kernels.tpu.attend import PER_LANE, Queries, SoftmaxScratch, attend_tile
from pallas_kernels.tpu.config import SUBLANES, Config
from pallas_kernels.tpu.fetch import PageStream
from pallas_kernels.tpu.launch import Blocked, launch
from pallas_kernels.variant import Variant


def decode(
    q: Float[Array, "tiles Hq D"], pages: Pages, tiles: Tiles, variant: Variant, config: Config
) -> Attended:
    """Attends from row `i` of `q` to the keys of tile `i`. Padding tiles give undefined rows."""
    (count, q_heads, _), form = q.shape, pages.format
    group = q_heads // form.kv_heads
    stacked = pad_to_multiple(q.reshape(count, form.kv_heads, group, -1), SUBLANES, axis=2)

    def body(
        tile: Tile, stream: PageStream, q_ref: Any, out: Any, lse: Any, softmax: SoftmaxScratch
    ) -> None:
        queries = Queries(q_ref.at[0], group, split_row=lambda row: (row, jnp.zeros_like(row)))
        attend_tile(tile, queries, stream, softmax, variant, config)
        for head in range(form.kv_heads):
            state = softmax.load(head)
            out[0, head] = state.output(PER_LANE).astype(out.dtype)
            if lse is not None:
                lse[0, head] = state.lse(PER_LANE)

    out, lse = launch(
        body,
        Blocked(stacked, 1),
        Blocked(jax.ShapeDtypeStruct((*stacked.shape[:3], form.v_head_dim), q.dtype), 1),
        Blocked(jax.ShapeDtypeStruct((*stacked.shape[:3], LANES), jnp.float32), 1),
        pages,
        tiles,
        config,
        block_of=lambda index, tile: index,
        scratch=(SoftmaxScratch.types(form, stacked.shape[2]),),
        name="paged_decode",
    )
    return Attended(
        out[:, :, :group].reshape(count, q_heads, -1),
        None if lse is None else lse[:, :, :group, 0].reshape(count, q_heads),
    )
