"""A work item's KV blocks as a consumer sees them: in 16 bits, with the stale slots of V zeroed."""

import abc
import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.config import GPUConfig
from pallas_kernels.gpu.protocol.blocks import widen, zero_stale
from pallas_kernels.gpu.protocol.fetch import Located, Reading, Source, fetch_from
from pallas_kernels.gpu.protocol.memory import (
    OPERANDS,
    K,
    SharedMemory,
    V,
    copies_per_stage,
    shared_stages,
)


@dataclasses.dataclass(frozen=True)
class Ring(abc.ABC):
    """After `open`, a consumer must read the K and the V of each of `blocks`, each in order."""

    source: Source

    @property
    def blocks(self) -> tuple[jax.Array, jax.Array]:
        return self.source.blocks

    def open(self) -> None:  # noqa: B027
        pass

    @abc.abstractmethod
    def reading(self, block: jax.Array) -> tuple[Reading, Reading]:
        """For K and for V."""


class OwnRing(Ring):
    """A lone consumer prepares the blocks itself, and reads a block's K before its V."""

    def open(self) -> None:
        fetch_from(self.source).open()

    def reading(self, block: jax.Array) -> tuple[Reading, Reading]:
        k, v = fetch_from(self.source).reading(block)
        return self._prepared(K, block, k), self._prepared(V, block, v)

    @contextlib.contextmanager
    def _prepared(self, operand: int, block: jax.Array, fetched: Reading) -> Iterator[Any]:
        if self.source.config.wide_stages:
            yield _widen_and_clean(self.source, operand, block, fetched)
        else:
            with fetched as ref:
                _clean(self.source, operand, block, ref)
                yield ref


class SharedRing(Ring):
    """Two consumers take the blocks from a producer, which runs `produce`."""

    def reading(self, block: jax.Array) -> tuple[Reading, Reading]:
        return self._reading(K, block), self._reading(V, block)

    @contextlib.contextmanager
    def _reading(self, operand: int, block: jax.Array) -> Iterator[Any]:
        memory, stage = self.source.memory, _shared_stage(self.source, block)
        plgpu.barrier_wait((memory.widened or memory.landed)[operand].at[stage])
        yield (memory.wide or memory.fetched)[operand].at[stage]
        plgpu.barrier_arrive(memory.released[operand].at[stage])


def release_all(memory: SharedMemory, config: GPUConfig) -> None:
    """Each consumer starts with this, so that a stage's first use is like any other."""
    for barriers in memory.released:
        for stage in range(shared_stages(config)):
            plgpu.barrier_arrive(barriers.at[stage])


def await_all_released(memory: SharedMemory, config: GPUConfig) -> None:
    """The producer ends with this. Rule 1."""
    for barriers in memory.released:
        for stage in range(shared_stages(config)):
            plgpu.barrier_wait(barriers.at[stage])


def produce(source: Source) -> None:
    """Fills the stages of a `SharedRing` for one work item."""
    if source.config.wide_stages:
        fetch_from(source).open()
    fill = _widen_block if source.config.wide_stages else _copy_block
    pl.loop(*source.blocks)(lambda block: fill(source, block))


def _copy_block(source: Source, block: jax.Array) -> None:
    located = source.locate(block)  # Before the waits, which hide the table's latency.
    _await_released(source, K, block)
    source.start_tma(K, located)
    _await_released(source, V, block)
    lax.cond(
        _is_stale(source, block),
        lambda: _copy_stale_v(source, located),
        lambda: source.start_tma(V, located),
    )


def _copy_stale_v(source: Source, located: Located) -> None:
    """The producer waits for the copies itself, cleans the block, and arrives in their place."""
    block, own_barrier = located.block, source.memory.stale_landed
    source.start_tma(V, located, own_barrier)
    plgpu.barrier_wait(own_barrier)
    zero_stale(source.fetched(V, block), block, source.tile, source.config)
    for _ in range(copies_per_stage(source.config)):
        plgpu.barrier_arrive(source.landed(V, block))


def _widen_block(source: Source, block: jax.Array) -> None:
    for operand, fetched in zip(OPERANDS, fetch_from(source).reading(block), strict=True):
        _await_released(source, operand, block)
        _widen_and_clean(source, operand, block, fetched)
        plgpu.barrier_arrive(source.memory.widened[operand].at[_shared_stage(source, block)])


def _await_released(source: Source, operand: int, block: jax.Array) -> None:
    plgpu.barrier_wait(source.memory.released[operand].at[_shared_stage(source, block)])  # Rule 2.


def _widen_and_clean(source: Source, operand: int, block: jax.Array, fetched: Reading) -> Any:
    wide = source.memory.wide[operand].at[_shared_stage(source, block)]
    with fetched as stored:
        widen(stored, wide, source.config)
    _clean(source, operand, block, wide)
    return wide


def _clean(source: Source, operand: int, block: jax.Array, ref: Any) -> None:
    """Stale keys are masked, so only V needs it."""
    if operand == V:
        pl.when(_is_stale(source, block))(
            lambda: zero_stale(ref, block, source.tile, source.config)
        )


def _is_stale(source: Source, block: jax.Array) -> jax.Array:
    return source.tile.has_stale_keys(block * source.config.block_kv, source.config.block_kv)


def _shared_stage(source: Source, block: jax.Array) -> jax.Array:
    return source.stage(block, shared_stages(source.config))
