"""Prefill: `block_q` rows per tile, read from Q and written to the output where they lie.

Windows lie on a fixed grid of rows. Sequences that share a window visit it one after the other,
while its output block stays in VMEM, and each fills in its own rows.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float

from pallas_kernels.pages import LANES, Pages, pad_to_multiple, round_up
from pallas_kernels.softmax import Attended
from pallas_kernels.tiles import Sequences, Tile, plan_tiles
from pallas_kernels.tpu.attend import PER_LANE, Queries, SoftmaxScratch, attend_tile
from pallas_kernels.tpu.config import Config
from pallas_kernels.tpu.fetch import PageStream
from pallas_kernels.tpu.launch import Blocked, launch
from pallas_kernels.variant import Variant


def prefill(
    q: Float[Array, "T Hq D"], pages: Pages, seqs: Sequences, variant: Variant, config: Config
) -> Attended:
    """Attends from the rows of `seqs`. Other rows of the result are undefined."""
    (tokens, q_heads, dim), form, block_q = q.shape, pages.format, config.block_q
    group = q_heads // form.kv_heads
    flat = pad_to_multiple(q.reshape(tokens, -1), block_q)

    def body(
        tile: Tile,
        stream: PageStream,
        q_ref: Any,
        out: Any,
        lse: Any,
        softmax: SoftmaxScratch,
        stacked: Any,
    ) -> None:
        for head in range(q_heads):
            rows = pl.ds(head % group * block_q, block_q)
            stacked[head // group, rows] = q_ref[:, pl.ds(head * dim, dim)]
        size = jnp.int32(block_q)
        queries = Queries(stacked, group, lambda row: (lax.div(row, size), lax.rem(row, size)))
        attend_tile(tile, queries, stream, softmax, variant, config)
        _write_out(tile, softmax, out, group)
        if lse is not None:
            _write_lse(tile, softmax, lse, group)

    out, lse = launch(
        body,
        Blocked(flat, block_q),
        Blocked(jax.ShapeDtypeStruct((len(flat), q_heads * form.v_head_dim), q.dtype), block_q),
        Blocked(jax.ShapeDtypeStruct((len(flat), round_up(q_heads, LANES)), jnp.float32), block_q),
        pages,
        plan_tiles(seqs, variant, tokens=tokens, block_q=block_q, align=block_q),
        config,
        block_of=lambda index, tile: lax.div(tile.window, jnp.int32(block_q)),
        scratch=(
            SoftmaxScratch.types(form, group * block_q),
            pltpu.VMEM((form.kv_heads, group * block_q, dim), q.dtype),
        ),
        name="paged_prefill",
    )
    return Attended(
        out[:tokens].reshape(tokens, q_heads, -1), None if lse is None else lse[:tokens, :q_heads]
    )


def _write_out(tile: Tile, softmax: SoftmaxScratch, out: Any, group: int) -> None:
    kv_heads, _, dim = softmax.acc.shape
    block_q = out.shape[0]
    owned = tile.owns(tile.window + lax.broadcasted_iota(jnp.int32, (block_q, dim), 0))
    for kv_head in range(kv_heads):
        stacked = softmax.load(kv_head).output(PER_LANE)
        for i in range(group):
            columns = pl.ds((kv_head * group + i) * dim, dim)
            new, old = stacked[i * block_q : (i + 1) * block_q], out[:, columns]
            out[:, columns] = jnp.where(owned, new, old.astype(jnp.float32)).astype(out.dtype)


def _write_lse(tile: Tile, softmax: SoftmaxScratch, lse: Any, group: int) -> None:
    """Puts head `h` in lane `h`."""
    block_q, merged = lse.shape[0], lse[...]
    owned = tile.owns(tile.window + lax.broadcasted_iota(jnp.int32, lse.shape, 0))
    lane = lax.broadcasted_iota(jnp.int32, lse.shape, 1)
    for kv_head in range(softmax.acc.shape[0]):
        stacked = softmax.load(kv_head).lse(PER_LANE)
        for i in range(group):
            new = PER_LANE.spread(stacked[i * block_q : (i + 1) * block_q], merged)
            merged = jnp.where(owned & (lane == kv_head * group + i), new, merged)
    lse[...] = merged
