"""The first kernel: a thread block holds a tile of one head's queries, and streams their keys.

It also gives what is summed along the keys: each row's normaliser, where the LSE was too coarse for
that, and its part of the gradient of the ALiBi slope.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool

from pallas_kernels.gpu.backward.config import STATISTICS, KernelConfig
from pallas_kernels.gpu.backward.launch import Operands, Warpgroup, aligned, head_rows, launch
from pallas_kernels.gpu.backward.plan import Block, Side, plan
from pallas_kernels.gpu.backward.scores import Scores, left_over_factor
from pallas_kernels.gpu.config import ROWS
from pallas_kernels.gpu.protocol.backward_matmuls import BackwardMatmuls
from pallas_kernels.gpu.protocol.backward_rings import BackwardRing, Streamed
from pallas_kernels.normaliser import Normaliser, Recount


class RowSums(NamedTuple):
    """Each array is `[Hq, T]`, and flat in the kernel."""

    normaliser: Normaliser
    d_slope: Any  # None without ALiBi.


def query_gradients(
    operands: Operands,
    queries: Side,
    keys: Side,
    recounts: Bool[Array, " seqs"],
    group: int,
    config: KernelConfig,
) -> tuple[jax.Array, RowSums]:
    """dQ as `[T, Hq, D]`, and the sums for each row."""
    heads, has_slopes = len(operands.statistics), operands.variant.per_head.slope is not None
    tiles = plan(queries, keys, operands.variant, recounts, config)
    per_row: Any = jax.ShapeDtypeStruct((heads * queries.rows,), jnp.float32)
    d_q_type: Any = jax.ShapeDtypeStruct((queries.rows * heads, config.dims[0]), config.dtype)
    d_q, sums = launch(
        functools.partial(_kernel, group),
        operands,
        (d_q_type, RowSums(Normaliser(per_row, per_row), per_row if has_slopes else None)),
        tiles,
        config,
        heads=heads,
        heads_per_pass=group,  # One head's K and V stay in L2 while all its tiles read them.
        streams_queries=False,
        name="ragged_dq",
    )
    return d_q.reshape(queries.rows, heads, -1), jax.tree.map(lambda x: x.reshape(heads, -1), sums)


def _kernel(group: int, own: Warpgroup, refs: Operands, outs: tuple[Any, RowSums]) -> None:
    tile, config = own.tile, own.config
    recount_steps = tile.recounts * tile.blocks  # A recount streams the keys once before the rest.

    def block_at(turn: jax.Array) -> Block:
        return tile.block(turn, config.block, len(refs.keys[0]))

    def source(step: jax.Array) -> Streamed:
        block = block_at(jnp.where(step < tile.blocks, step, step - tile.blocks))
        kv_head = lax.div(own.head, jnp.int32(group))
        return Streamed(head_rows(refs.keys, aligned(block.row, block.size), kv_head, config))

    def consume(ring: BackwardRing, matmuls: BackwardMatmuls) -> None:
        variant = refs.variant.map_arrays(per_head=lambda ref: ref[own.head])
        has_slopes = variant.per_head.slope is not None
        held = matmuls.hold(has_room=config.accumulates_both)
        statistics = refs.statistics.at[own.head, :, aligned(own.first_row, ROWS)]
        *from_lse, delta = (
            plgpu.load(statistics.at[i], layout=own.layout.per_row, optimized=False)
            for i in range(STATISTICS)
        )

        def scores_of(block: Block, masked: bool) -> Scores:
            positions = own.positions(block)
            return Scores(variant, tile.seq, own.head, positions, masked, transposed=False)

        def recount(turn: jax.Array, so_far: Recount) -> Recount:
            block = block_at(turn)
            dots = matmuls.product(held(block, True)[0], ring.acquire(turn).arrays[0])
            ring.release(turn)
            return so_far.update(scores_of(block, True).masked_logits(dots))

        zeros = own.layout.full((ROWS,), 0)
        start = Recount.start(zeros, variant.per_head.sink)
        normaliser = lax.cond(
            tile.recounts > 0,
            lambda: lax.fori_loop(0, tile.blocks, recount, start).normaliser(),
            lambda: Normaliser(*from_lse),
        )

        def add_block(masked: bool, turn: jax.Array, sums: tuple[Any, Any]) -> tuple[Any, Any]:
            (d_q, d_slope), block = sums, block_at(turn)
            scores = scores_of(block, masked)
            k, v = ring.acquire(recount_steps + turn).arrays
            if masked:
                matmuls.zero_stale([k], block)
            weigh = functools.partial(scores.weigh, normaliser=normaliser, by_slope=has_slopes)
            weights, d_kept = matmuls.products(held(block, masked), [k, v], weigh)
            _, d_scores = scores.pull_back(weights, d_kept, delta)
            if has_slopes:
                d_slope += scores.to_slope(weights, d_scores)
            (d_q,) = matmuls.accumulate([d_q], [scores.to_dots(weights, d_scores)], [k])
            ring.release(recount_steps + turn)
            return d_q, d_slope

        initial = own.layout.full((ROWS, config.dims[0]), 0), zeros if has_slopes else None
        d_q, d_slope = own.fold(add_block, initial, variant)
        own.store(matmuls, 0, d_q * left_over_factor(variant), outs[0])
        jax.tree.map(own.store_per_row, RowSums(normaliser, d_slope), outs[1])

    own.run(refs.queries, source, recount_steps + tile.blocks, consume)
