"""Blackwell's matmuls, whose operands and results lie in tensor memory (TMEM).

Its 512 columns hold each consumer's P and output, and one block of scores. The consumers take turns
with that block, so one's softmax runs under the other's matmuls.
"""

import dataclasses
from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.protocol.matmuls import QueryBuffer
from pallas_kernels.gpu.protocol.team import Team
from pallas_kernels.gpu.registers import RowLayout
from pallas_kernels.softmax import PER_ROW

_RESCALED_COLUMNS = 64  # At once.


@dataclasses.dataclass(frozen=True)
class Tcgen05(QueryBuffer):
    """A matmul runs from its `start_` to its `finish_`, and may read its operands until then."""

    @property
    def layout(self) -> RowLayout:
        return RowLayout.of_tensor_memory(self.config.interpret)

    def start_qk(self, k: Any, team: Team) -> None:
        team.await_turn()
        done = self.memory.tmem.qk_done.at[self.consumer]
        plgpu.tcgen05_mma(self.memory.tmem.dots, self._own_q(), k.T, done, accumulate=False)

    def finish_qk(self, team: Team) -> jax.Array:
        plgpu.barrier_wait(self.memory.tmem.qk_done.at[self.consumer])
        dots = self._load(self.memory.tmem.dots)
        plgpu.wait_load_tmem()  # Rule 2.
        team.pass_turn()
        return dots

    def put_p(self, p: jax.Array) -> None:
        """The last PV must have finished."""
        plgpu.async_store_tmem(self._own(self.memory.tmem.p), p.astype(self.config.value_dtype))
        plgpu.commit_tmem()  # Rule 6.

    def start_pv(self, v: Any, *, accumulate: jax.Array) -> None:
        tmem = self.memory.tmem
        done = tmem.pv_done.at[self.consumer]
        plgpu.tcgen05_mma(self._own(tmem.acc), self._own(tmem.p), v, done, accumulate=accumulate)

    def finish_pv(self) -> None:
        plgpu.barrier_wait(self.memory.tmem.pv_done.at[self.consumer])

    def rescale(self, decay: jax.Array) -> None:
        """Multiplies each row of the output so far. The last PV must have finished."""
        for first in range(0, self.config.consumer_columns, _RESCALED_COLUMNS):
            strip = self._own(self.memory.tmem.acc, first, _RESCALED_COLUMNS)
            acc = self._load(strip)
            plgpu.wait_load_tmem()  # Rule 2.
            plgpu.async_store_tmem(strip, acc * PER_ROW.broadcast(decay, acc))
        plgpu.commit_tmem()  # Rule 6.

    def output(self) -> jax.Array:
        acc = self._load(self._own(self.memory.tmem.acc))
        plgpu.wait_load_tmem()  # Rule 2, for the next work item.
        return acc

    def relayout(self, out: jax.Array, layout: RowLayout) -> jax.Array:
        """With a row for each thread, only stores of 16 bytes are free of bank conflicts."""
        return super().relayout(plgpu.layout_cast(out, plgpu.Layout.TCGEN05_TMEM_NATIVE(8)), layout)

    def _load(self, ref: Any) -> jax.Array:
        return plgpu.async_load_tmem(ref, layout=self.layout.layout)

    def _own(self, ref: Any, first: int = 0, count: int | None = None) -> Any:
        """This consumer's half of the columns, or `count` of them."""
        half = ref.shape[1] // 2
        start = pl.multiple_of(self.consumer * half + first, count or half)
        return ref.at[:, pl.ds(start, count or half)]
