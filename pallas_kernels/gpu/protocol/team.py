"""How a thread block's consumers keep in step."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.protocol.memory import SharedMemory


class Team:
    """A lone consumer, which has nobody to wait for."""

    member: Any = 0  # This consumer's index.

    def await_turn(self) -> None:
        """Comes before a consumer issues matmuls."""

    def pass_turn(self) -> None:
        """Comes once they are issued."""

    def meet(self) -> None:
        """Waits for the consumers that have the same rows."""


@dataclasses.dataclass(frozen=True)
class Pair(Team):
    """Two consumers that take turns at the tensor cores, so one's softmax hides under the other's
    matmuls. This is FlashAttention-3's ping-pong. Both must take the same number of turns."""

    member: Any = dataclasses.field()
    memory: SharedMemory

    @contextlib.contextmanager
    def taking_turns(self) -> Iterator["Pair"]:
        pl.when(self.member == 1)(self.pass_turn)
        yield self
        pl.when(self.member == 0)(self.await_turn)  # Rule 1.

    def await_turn(self) -> None:
        plgpu.barrier_wait(self.memory.turn.at[self.member])

    def pass_turn(self) -> None:
        plgpu.barrier_arrive(self.memory.turn.at[1 - self.member])

    def meet(self) -> None:
        if self.memory.meeting is not None:
            plgpu.barrier_arrive(self.memory.meeting)
            plgpu.barrier_wait(self.memory.meeting)
