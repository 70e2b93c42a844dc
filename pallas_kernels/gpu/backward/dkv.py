"""The second kernel: a thread block holds a tile of one KV head's keys, and streams their queries.

The scores are transposed, so that P and dS are left operands as they lie in registers. A block of
queries comes once for each head of the group, and those are summed in the accumulators.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool

from pallas_kernels.gpu.backward.config import KernelConfig
from pallas_kernels.gpu.backward.launch import Operands, Warpgroup, aligned, head_rows, launch
from pallas_kernels.gpu.backward.plan import Block, Side, plan
from pallas_kernels.gpu.backward.scores import Scores, Weights, left_over_factor
from pallas_kernels.gpu.config import ROWS
from pallas_kernels.gpu.protocol.backward_matmuls import BackwardMatmuls
from pallas_kernels.gpu.protocol.backward_rings import BackwardRing, Streamed
from pallas_kernels.normaliser import Normaliser

_K, _V = 0, 1
_PER_COLUMN = plgpu.Layout.WGMMA.reduce(0)
# With more, L2 cannot keep the queries that they stream. With fewer, the last pass's longest tiles
# start so late that the other multiprocessors wait for them.
_HEADS_PER_PASS = 4


def key_gradients(
    operands: Operands,
    queries: Side,
    keys: Side,
    recounts: Bool[Array, " seqs"],
    group: int,
    config: KernelConfig,
) -> list[jax.Array]:
    """dK and dV, as `[S, Hkv * dim]`."""
    heads = len(operands.statistics) // group
    tiles = plan(keys, queries, operands.variant.transposed(), recounts, config)
    types = [jax.ShapeDtypeStruct((keys.rows * heads, dim), config.dtype) for dim in config.dims]
    gradients: dict[int, Any] = {}
    for wanted in [(_K, _V)] if config.accumulates_both else [(_K,), (_V,)]:
        gradients |= launch(
            functools.partial(_kernel, group),
            operands,
            {i: types[i] for i in wanted},
            tiles,
            config,
            heads=heads,
            heads_per_pass=math.gcd(heads, _HEADS_PER_PASS),
            streams_queries=True,
            name="ragged_d" + "".join("kv"[i] for i in wanted),
        )
    return [gradients[i].reshape(keys.rows, -1) for i in (_K, _V)]


def _kernel(group: int, own: Warpgroup, refs: Operands, outs: dict[int, Any]) -> None:
    tile, config = own.tile, own.config

    def locate(step: jax.Array) -> tuple[Block, jax.Array]:
        """A step's block, and its query head."""
        turn, member = lax.div(step, jnp.int32(group)), lax.rem(step, jnp.int32(group))
        return tile.block(turn, config.block, len(refs.queries[0])), own.head * group + member

    def source(step: jax.Array) -> Streamed:
        block, head = locate(step)
        rows = aligned(block.row, block.size)
        return Streamed(
            head_rows(refs.queries, rows, head, config), refs.statistics.at[head, :, rows]
        )

    def consume(ring: BackwardRing, matmuls: BackwardMatmuls) -> None:
        held = matmuls.hold(has_room=False)

        def add_block(masked: bool, step: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
            (block, head), (q_and_d_out, statistics) = locate(step), ring.acquire(step)
            variant = refs.variant.map_arrays(per_head=lambda ref: ref[head])
            scores = Scores(variant, tile.seq, head, own.positions(block), masked, transposed=True)
            rights = [q_and_d_out[i] for i in outs]
            if masked:
                matmuls.zero_stale(rights, block)

            def per_query(i: int) -> jax.Array:
                return plgpu.load(statistics.at[i], layout=_PER_COLUMN, optimized=False)

            def weigh(dots: jax.Array) -> Weights:
                return scores.weigh(dots, Normaliser(per_query(0), per_query(1)))

            if _K in outs:
                weights, d_kept = matmuls.products(held(block, masked), q_and_d_out, weigh)
                kept, d_scores = scores.pull_back(weights, d_kept, per_query(2))
                lefts = {_K: scores.to_dots(weights, d_scores), _V: kept}
            else:
                weights = weigh(matmuls.product(held(block, masked)[0], q_and_d_out[0]))
                lefts = {_V: variant.drop(weights.p, scores.at)}
            sums = matmuls.accumulate(sums, [lefts[i] for i in outs], rights)
            ring.release(step)
            return sums

        initial = [own.layout.full((ROWS, config.dims[i]), 0) for i in outs]
        sums = own.fold(add_block, initial, refs.variant, repeats=group)
        for (i, out), total in zip(outs.items(), sums, strict=True):
            own.store(matmuls, i, total * left_over_factor(refs.variant) if i == _K else total, out)

    own.run(refs.keys, source, tile.blocks * group, consume)
