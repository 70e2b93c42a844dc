"""A consumer's loop on Blackwell, where the scores, P and the output are in tensor memory."""

import contextlib
import dataclasses

import jax
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.gpu.attend import Consumer
from pallas_kernels.gpu.protocol.tcgen05 import Tcgen05
from pallas_kernels.gpu.scores import Scorer, Totals

# As in FlashAttention-4, a row keeps its old maximum until a weight would pass 2 to this power.
# So after a few blocks the output is seldom rescaled, which here means a trip through registers.
_SLACK = 8.0


@dataclasses.dataclass(frozen=True)
class TmemConsumer(Consumer[Tcgen05]):
    def _all_blocks(self, scorer: Scorer) -> tuple[Totals, jax.Array]:
        first, stop = self.ring.blocks
        scorer = dataclasses.replace(scorer, slack=_SLACK)
        return lax.cond(first < stop, lambda: self._overlapped(scorer), lambda: self._empty(scorer))

    def _overlapped(self, scorer: Scorer) -> tuple[Totals, jax.Array]:
        """A block's QK is issued ahead of the previous block's PV, under which its softmax runs."""
        ring, team, matmuls, (first, stop) = self.ring, self.team, self.matmuls, self.ring.blocks

        def trip(block: jax.Array, totals: Totals) -> Totals:
            with ring.reading(block - 1)[1] as v, contextlib.ExitStack() as holding_k:
                matmuls.start_qk(holding_k.enter_context(ring.reading(block)[0]), team)
                matmuls.start_pv(v, accumulate=block - 1 > first)
                dots = matmuls.finish_qk(team)
                holding_k.close()
                weights = scorer.weigh(block, dots, totals)
                matmuls.finish_pv()
            matmuls.put_p(weights.p)
            has_moved = matmuls.layout.any(weights.decay < 1)
            pl.when(has_moved)(lambda: matmuls.rescale(weights.decay))
            return weights.totals

        with ring.reading(first)[0] as k:
            matmuls.start_qk(k, team)
            dots = matmuls.finish_qk(team)
        weights = scorer.weigh(first, dots, scorer.nothing_seen())
        matmuls.put_p(weights.p)
        totals = lax.fori_loop(first + 1, stop, trip, weights.totals)
        with ring.reading(stop - 1)[1] as v:
            matmuls.start_pv(v, accumulate=stop - 1 > first)
            matmuls.finish_pv()
        return totals, matmuls.output()
