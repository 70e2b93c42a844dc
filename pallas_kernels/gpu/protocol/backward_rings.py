"""A backward kernel's shared memory, and the pipeline that fills it.

The tile's two arrays come once. Blocks of the other two then pass through a ring buffer, one for
each step. A consumer calls `open`, and then `acquire` and `release` for each step.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.backward.config import STATISTICS, KernelConfig
from pallas_kernels.gpu.config import ROWS
from pallas_kernels.gpu.protocol.memory import swizzled

Copy = tuple[Any, Any]  # A source and a target.


class BackwardMemory(NamedTuple):
    """Refs to a thread block's buffers and barriers. One that it has no use for is None."""

    held: Any  # Two of [consumers, ROWS, dim].
    streamed: Any  # Two of [stages, block, dim].
    statistics: Any = None  # [stages, STATISTICS, block], where TMA streams the queries.
    # The rest are barriers.
    held_landed: Any = None  # Per consumer: completed by TMA.
    landed: Any = None  # Per stage: completed by TMA, awaited by the consumers.
    released: Any = None  # Per stage: completed by the consumers, awaited by the producer.
    meeting: Any = None  # Completed and awaited by the consumers.


def scratch_types(config: KernelConfig, *, streams_queries: bool) -> dict[str, Any]:
    """What to allocate, by the fields of `BackwardMemory`."""
    arch, stages, consumers, dtype = config.arch, config.stages, config.consumers, config.dtype
    types: dict[str, Any] = {
        "held": [swizzled((consumers, ROWS, dim), dtype) for dim in config.dims],
        "streamed": [swizzled((stages, config.block, dim), dtype) for dim in config.dims],
    }
    if arch.tma:
        if streams_queries:
            types["statistics"] = plgpu.SMEM((stages, STATISTICS, config.block), jnp.float32)
        types["held_landed"] = plgpu.Barrier(num_arrivals=2, num_barriers=consumers)
        types["landed"] = plgpu.Barrier(num_arrivals=2 + streams_queries, num_barriers=stages)
    if config.has_producer:
        types["released"] = plgpu.Barrier(num_arrivals=consumers, num_barriers=stages)
        types["meeting"] = plgpu.Barrier(num_arrivals=consumers)
    return types


class Streamed(NamedTuple):
    """Refs to what one step reads."""

    arrays: Any  # Two of [block, dim].
    statistics: Any = None  # [STATISTICS, block], if the arrays have a row for each query.


@dataclasses.dataclass(frozen=True)
class BackwardRing(abc.ABC):
    source: Callable[[jax.Array], Streamed]  # Where a step's block lies in global memory.
    steps: jax.Array
    warpgroup: jax.Array
    memory: BackwardMemory
    config: KernelConfig

    @abc.abstractmethod
    def open(self, held: list[Any]) -> None:
        """Brings this consumer's rows from `held`, and starts on the first blocks."""

    def acquire(self, step: jax.Array) -> Streamed:
        self._await(step)
        stage, statistics = self._stage(step), self.memory.statistics
        return Streamed(
            [ring.at[stage] for ring in self.memory.streamed],
            self.source(step).statistics if statistics is None else statistics.at[stage],
        )

    @abc.abstractmethod
    def release(self, step: jax.Array) -> None: ...

    @abc.abstractmethod
    def _await(self, step: jax.Array) -> None: ...

    def _stage(self, step: jax.Array) -> jax.Array:
        stages = self.config.stages
        is_power_of_two = stages.bit_count() == 1
        return step & (stages - 1) if is_power_of_two else lax.rem(step, jnp.int32(stages))

    def _held_copies(self, held: list[Any]) -> list[Copy]:
        targets = (buffer.at[self.warpgroup] for buffer in self.memory.held)
        return list(zip(held, targets, strict=True))

    def _copies(self, step: jax.Array) -> list[Copy]:
        source, stage = self.source(step), self._stage(step)
        copies = list(zip(source.arrays, (x.at[stage] for x in self.memory.streamed), strict=True))
        if self.memory.statistics is not None:
            copies.append((source.statistics, self.memory.statistics.at[stage]))
        return copies


class TmaBackwardRing(BackwardRing):
    """A lone consumer refills each stage as it leaves it."""

    def open(self, held: list[Any]) -> None:
        landed = self.memory.held_landed.at[self.warpgroup]
        for source, target in self._held_copies(held):
            plgpu.copy_gmem_to_smem(source, target, landed)
        if not self.config.has_producer:
            pl.loop(0, jnp.minimum(self.config.stages, self.steps))(self._fill)
        plgpu.barrier_wait(landed)

    def release(self, step: jax.Array) -> None:
        following = step + self.config.stages

        @pl.when(following < self.steps)
        def _() -> None:
            self._fence_loads()
            # Mosaic holds a copy back until all four warps have reached it, and so left the stage.
            self._fill(following)

    def _fence_loads(self) -> None:
        """Rule 3: the statistics and mma's operands are read by ordinary loads."""
        if self.memory.statistics is not None or not self.config.arch.wgmma:
            plgpu.commit_smem()

    def _await(self, step: jax.Array) -> None:
        plgpu.barrier_wait(self.memory.landed.at[self._stage(step)])

    def _fill(self, step: jax.Array) -> None:
        for source, target in self._copies(step):
            plgpu.copy_gmem_to_smem(source, target, self.memory.landed.at[self._stage(step)])


class SharedBackwardRing(TmaBackwardRing):
    """A producer fills the stages for two consumers."""

    def produce(self) -> None:
        @pl.loop(0, self.steps)
        def _(step: jax.Array) -> None:
            @pl.when(step >= self.config.stages)
            def _() -> None:
                plgpu.barrier_wait(self.memory.released.at[self._stage(step)])  # Rule 2.

            self._fill(step)

    def release(self, step: jax.Array) -> None:
        @pl.when(step + self.config.stages < self.steps)  # Rule 1: only if it will be awaited.
        def _() -> None:
            self._fence_loads()
            plgpu.barrier_arrive(self.memory.released.at[self._stage(step)])


class CpAsyncBackwardRing(BackwardRing):
    """A lone consumer on a chip without TMA. Copies finish in order, and are awaited by count."""

    def open(self, held: list[Any]) -> None:
        # Nothing would await the tile's copies if there were no step. Rule 5.
        pl.when(self.steps > 0)(lambda: self._start(self._held_copies(held)))
        pl.loop(0, jnp.minimum(self.config.stages - 1, self.steps))(self._fill)
        self._await_all_before(jnp.int32(0))

    def release(self, step: jax.Array) -> None:
        """Nothing: the stage is refilled after the next wait, which also synchronises the warps."""

    def _await(self, step: jax.Array) -> None:
        self._await_all_before(step + 1)
        following = step + self.config.stages - 1
        pl.when(following < self.steps)(lambda: self._fill(following))

    def _await_all_before(self, step: jax.Array) -> None:
        later = self.config.stages - 2  # Blocks in flight from `step` on, except near the end.
        lax.cond(step + later <= self.steps, lambda: self._wait(2 * later), lambda: self._wait(0))

    def _fill(self, step: jax.Array) -> None:
        self._start(self._copies(step))

    def _start(self, copies: list[Copy]) -> None:
        for source, target in copies:
            plgpu.copy_gmem_to_smem(source, target, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)

    def _wait(self, pending: int) -> None:
        plgpu.wait_gmem_to_smem(pending)


class _SynchronousBackwardRing(CpAsyncBackwardRing):
    """A stand-in, since the interpreter lacks cp.async. It checks values and stages, not waits."""

    def _start(self, copies: list[Copy]) -> None:
        for source, target in copies:
            target[...] = source[...]

    def _wait(self, pending: int) -> None:
        pass


def ring_type(config: KernelConfig) -> type[BackwardRing]:
    if config.arch.tma:
        return SharedBackwardRing if config.has_producer else TmaBackwardRing
    return _SynchronousBackwardRing if config.interpret else CpAsyncBackwardRing
