"""A consumer warpgroup's work on one split: its rows against the KV blocks, and their results."""

import abc
import contextlib
import dataclasses
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.gpu.config import ROWS, GPUConfig
from pallas_kernels.gpu.plan import Split
from pallas_kernels.gpu.protocol.matmuls import MatmulOps, QueryBuffer, Wgmma
from pallas_kernels.gpu.protocol.memory import unhoisted
from pallas_kernels.gpu.protocol.rings import Ring
from pallas_kernels.gpu.protocol.team import Team
from pallas_kernels.gpu.registers import RowLayout
from pallas_kernels.gpu.rows import PackedRows, QuerySizes, Results
from pallas_kernels.gpu.scores import Scorer, Totals, Weights
from pallas_kernels.gpu.token_scales import weigher
from pallas_kernels.softmax import Softmax
from pallas_kernels.variant import Variant

Matmuls = TypeVar("Matmuls", bound=QueryBuffer)
_VECTOR_BYTES = 16  # The most that a thread loads or stores at once.


@dataclasses.dataclass(frozen=True)
class Consumer(abc.ABC, Generic[Matmuls]):
    split: Split
    kv_head: jax.Array
    sizes: QuerySizes
    ring: Ring
    matmuls: Matmuls
    team: Team
    config: GPUConfig

    def attend(self, q: Any, variant: Variant, results: Results) -> None:
        """All three are refs, or hold refs."""
        self.ring.open()
        self._load_q(q)
        rows = self._own_rows(self.matmuls.layout)
        scorer = Scorer(self.split.tile, rows, rows.options(variant), self.config.block_kv)
        if self.config.consumer_rows > ROWS and not self.config.async_matmuls:
            scorer = dataclasses.replace(
                scorer, rows_at=lambda key: self._afresh(key)._own_rows(rows.layout)
            )
        softmax = scorer.softmax(*self._all_blocks(scorer))
        self._afresh(self.split.tile.key_stop)._store(softmax, variant, results)

    @abc.abstractmethod
    def _all_blocks(self, scorer: Scorer) -> tuple[Totals, jax.Array]:
        """The rows' totals, and their weighted sums of V."""

    def _empty(self, scorer: Scorer) -> tuple[Totals, jax.Array]:
        shape = self.config.consumer_rows, self.config.consumer_columns
        return scorer.nothing_seen(), self.matmuls.layout.full(shape, 0)

    def _load_q(self, q: Any) -> None:
        """Each consumer brings an equal part of the tile's rows into shared memory."""
        count = self.config.block_q // self.config.consumers
        first, layout = self.team.member * count, self._contiguous(q)
        rows = PackedRows.of(self.split.tile, first, count, self.kv_head, self.sizes, layout)
        self.matmuls.put_q(layout.gather(q, rows.in_q), first, self.team)

    def _afresh(self, step: jax.Array) -> "Consumer[Matmuls]":
        """The same, but the compiler cannot tell, and so holds no row's address in the loop."""
        tile = self.split.tile
        tile = tile._replace(row_start=unhoisted(tile.row_start, step))
        return dataclasses.replace(self, split=self.split._replace(tile=tile))

    def _store(self, softmax: Softmax, variant: Variant, results: Results) -> None:
        rows = self._own_rows(self.matmuls.layout)

        def finish() -> None:
            self._store_finished(rows, softmax, rows.options(variant), results)

        if results.partial_out is None:
            return finish()
        lax.cond(self.split.parts > 1, lambda: self._store_partial(rows, softmax, results), finish)

    def _store_finished(
        self, rows: PackedRows, softmax: Softmax, variant: Variant, results: Results
    ) -> None:
        out, lse = variant.finish(softmax.output(), softmax.lse())
        if results.lse is not None:
            self._store_lse(rows, results.lse, rows.in_q, lse)
        if self.matmuls.can_relayout(out.shape, results.out.dtype):
            rows = self._own_rows(self._contiguous(results.out))
            out = self.matmuls.relayout(out.astype(results.out.dtype), rows.layout)
        rows.store(self._own_columns(results.out), rows.in_q, out)

    def _store_partial(self, rows: PackedRows, softmax: Softmax, results: Results) -> None:
        place = (
            self.split.first_partial + (rows.rows - self.split.tile.row_start) * self.split.parts
        )
        place = place * self.sizes.kv_heads + self.kv_head
        self._store_lse(rows, results.partial_lse, place, softmax.lse())
        rows.store(self._own_columns(results.partial_out), place, softmax.output())

    def _store_lse(self, rows: PackedRows, ref: Any, places: jax.Array, lse: Any) -> None:
        is_first_with_them = not self.config.shares_rows or self.team.member == 0
        pl.when(is_first_with_them)(lambda: rows.store(ref, places, lse))

    def _own_rows(self, layout: RowLayout) -> PackedRows:
        count = self.config.consumer_rows
        first = 0 if self.config.shares_rows else self.team.member * count
        return PackedRows.of(self.split.tile, first, count, self.kv_head, self.sizes, layout)

    def _own_columns(self, ref: Any) -> Any:
        width = self.config.consumer_columns
        return ref.at[:, pl.ds(self.team.member * width, width)] if self.config.shares_rows else ref

    def _contiguous(self, ref: Any) -> RowLayout:
        per_lane = _VECTOR_BYTES // jnp.dtype(ref.dtype).itemsize
        return RowLayout.contiguous(ref.shape[1], per_lane, self.config.interpret)


class RegisterConsumer(Consumer[MatmulOps]):
    """Its output so far is in registers."""

    def _all_blocks(self, scorer: Scorer) -> tuple[Totals, jax.Array]:
        state, (first, stop) = self._empty(scorer), self.ring.blocks
        if self.config.overlaps_blocks:
            return lax.cond(first < stop, lambda: self._overlapped(scorer, *state), lambda: state)
        return lax.fori_loop(
            first, stop, lambda block, state: self._serial(scorer, block, *state), state
        )

    def _serial(
        self, scorer: Scorer, block: jax.Array, totals: Totals, acc: jax.Array
    ) -> tuple[Totals, jax.Array]:
        """One block. Another warpgroup's matmuls must keep the tensor cores busy in its softmax."""
        reading_k, reading_v = self.ring.reading(block)
        weigh = weigher(scorer, self.ring.source, block)
        with contextlib.ExitStack() as holding_v:
            latent = [holding_v.enter_context(reading_v)] if self.config.form.latent else []
            with reading_k as k:
                self.team.await_turn()
                dots = self.matmuls.qk(block, [*latent, k], issued=self.team.pass_turn)
            weights = weigh(dots, totals)
            acc, p = weights.rescaled(acc), self.matmuls.as_operand(weights.p)
            (v,) = latent or [holding_v.enter_context(reading_v)]
            return weights.totals, self.matmuls.add_pv(acc, p, self._own_columns(v))

    def _overlapped(
        self, scorer: Scorer, totals: Totals, acc: jax.Array
    ) -> tuple[Totals, jax.Array]:
        """All the blocks, of which there must be one, in FlashAttention-3's order.

        A block's QK and the previous block's PV are issued together, in one turn. So its softmax
        runs under that PV, and then under the other consumer's matmuls.
        """
        ring, team, matmuls, (first, stop) = self.ring, self.team, self.matmuls, self.ring.blocks
        assert isinstance(matmuls, Wgmma)

        def weigh(block: jax.Array, dots: jax.Array, totals: Totals) -> Weights:
            weights = matmuls.computed_by_now(weigher(scorer, ring.source, block)(dots, totals))
            team.await_turn()  # The compiler cannot move the wait for PV up past this.
            return weights

        def trip(block: jax.Array, state: tuple[Totals, jax.Array, jax.Array]) -> Any:
            totals, acc, p = state
            with ring.reading(block - 1)[1] as v, contextlib.ExitStack() as holding_k:
                k = holding_k.enter_context(ring.reading(block)[0])

                def under_pv(dots: jax.Array) -> Weights:
                    holding_k.close()
                    return weigh(block, dots, totals)

                weights, acc = matmuls.qk_and_pv(block, k, (acc, p, v), team.pass_turn, under_pv)
            return weights.totals, weights.rescaled(acc), matmuls.as_operand(weights.p)

        with ring.reading(first)[0] as k:
            team.await_turn()
            dots = matmuls.qk(first, [k], issued=team.pass_turn)
        weights = weigh(first, dots, totals)
        state = weights.totals, acc, matmuls.as_operand(weights.p)
        totals, acc, p = lax.fori_loop(first + 1, stop, trip, state)
        with ring.reading(stop - 1)[1] as v:
            return totals, matmuls.add_pv(acc, p, v, issued=team.pass_turn)
