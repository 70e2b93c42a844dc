"""Copies of a work item's pages into shared memory, by the warpgroup that then reads them.

K and V each have a ring of `config.stages` stages, with room for one block in a stage. So even with
one stage, V is on its way while K is multiplied, and the next K while V is.
"""

import abc
import contextlib
import dataclasses
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.config import ROW_TILE, GPUConfig
from pallas_kernels.gpu.protocol.memory import (
    OPERANDS,
    K,
    SharedMemory,
    V,
    copies_per_stage,
    unhoisted,
)
from pallas_kernels.pages import Pages
from pallas_kernels.tiles import Tile

Reading = AbstractContextManager[Any]  # Waits for a stage and gives its ref, and then gives it up.


class Located(NamedTuple):
    """A block, with the page and the first row of each of its chunks."""

    block: jax.Array
    chunks: list[tuple[jax.Array, Any]]


@dataclasses.dataclass(frozen=True)
class Source:
    """The KV blocks of one work item, and their places in the pool and in shared memory."""

    pages: Pages
    tile: Tile
    kv_head: jax.Array
    blocks_done: jax.Array  # By this thread block, in its earlier items.
    memory: SharedMemory
    config: GPUConfig

    @property
    def blocks(self) -> tuple[jax.Array, jax.Array]:
        return self.tile.blocks(self.config.block_kv)

    def stage(self, block: jax.Array, stages: int) -> jax.Array:
        """The rings turn on from one item to the next."""
        if stages == 1:
            return unhoisted(0, block)
        return (block + (self.blocks_done - self.blocks[0])) & (stages - 1)

    def locate(self, block: jax.Array) -> Located:
        """Reads the page table. Any block may be asked for, but the item must have keys."""
        block_kv = self.config.block_kv
        chunk = self.pages.format.chunk(block_kv)
        # Waits count copies statically, so outside the range its nearest chunk is fetched again.
        first, last = (
            lax.div(x, jnp.int32(chunk)) for x in (self.tile.key_start, self.tile.key_stop - 1)
        )
        count = block_kv // chunk
        indices = (lax.clamp(first, block * count + i, last) for i in range(count))
        return Located(block, [self.pages.locate(self.tile.seq, i, chunk) for i in indices])

    def copies(self, operand: int, located: Located) -> Iterator[tuple[Any, Any]]:
        """The source and the target of each copy that fills a stage."""
        pool, ring = (self.pages.k, self.pages.v)[operand], self.memory.fetched[operand]
        form, dim = self.pages.format, ring.shape[-1]
        stage, chunk = self.stage(located.block, self.config.stages), form.chunk(ring.shape[1])
        for i, (page, row) in enumerate(located.chunks):
            rows = pl.ds(row if isinstance(row, int) else pl.multiple_of(row, ROW_TILE), chunk)
            source = pool.at[page, rows, pl.ds(self.kv_head * dim, dim)]
            yield source, ring.at[stage, pl.ds(i * chunk, chunk)]

    def fetched(self, operand: int, block: jax.Array) -> Any:
        return self.memory.fetched[operand].at[self.stage(block, self.config.stages)]

    def landed(self, operand: int, block: jax.Array) -> Any:
        return self.memory.landed[operand].at[self.stage(block, self.config.stages)]

    def start_tma(self, operand: int, located: Located, barrier: Any = None) -> None:
        barrier = self.landed(operand, located.block) if barrier is None else barrier
        for source, target in self.copies(operand, located):
            plgpu.copy_gmem_to_smem(source, target, barrier)


@dataclasses.dataclass(frozen=True)
class Fetch(abc.ABC):
    """After `open`, each block must be read in order, and its K before its V.

    Mosaic holds a copy back until all four warps have reached it, and so have left the stage.
    """

    source: Source

    @abc.abstractmethod
    def open(self) -> None: ...

    @abc.abstractmethod
    def reading(self, block: jax.Array) -> tuple[Reading, Reading]:
        """For K and for V. The page table is read now, so the waits hide its latency."""

    @abc.abstractmethod
    def _start(self, operand: int, located: Located) -> None: ...

    def _start_if_any(self, operand: int, located: Located) -> None:
        pl.when(located.block < self.source.blocks[1])(lambda: self._start(operand, located))


class TmaFetch(Fetch):
    """A stage is refilled as soon as it is left."""

    def open(self) -> None:
        first, stop = self.source.blocks

        @pl.loop(first, jnp.minimum(first + self.source.config.stages, stop))
        def _(block: jax.Array) -> None:
            located = self.source.locate(block)
            for operand in OPERANDS:
                self._start(operand, located)

    def reading(self, block: jax.Array) -> tuple[Reading, Reading]:
        following = self.source.locate(block + self.source.config.stages)
        return self._reading(K, block, following), self._reading(V, block, following)

    @contextlib.contextmanager
    def _reading(self, operand: int, block: jax.Array, following: Located) -> Iterator[Any]:
        plgpu.barrier_wait(self.source.landed(operand, block))
        yield self.source.fetched(operand, block)
        if self.source.config.wide_stages or not self.source.config.arch.wgmma:
            plgpu.commit_smem()  # Rule 3, after ordinary loads and after a widened block's stores.
        self._start_if_any(operand, following)

    def _start(self, operand: int, located: Located) -> None:
        self.source.start_tma(operand, located)


class CpAsyncFetch(Fetch):
    """For a chip without TMA. Copies finish in order, and are awaited by their count.

    A stage is refilled after the next wait, which is for the other operand.
    """

    def open(self) -> None:
        (first, stop), last = self.source.blocks, self.source.config.stages - 1

        @pl.loop(first, jnp.minimum(first + last + 1, stop))
        def _(block: jax.Array) -> None:
            located = self.source.locate(block)
            self._start(K, located)
            pl.when(block < first + last)(lambda: self._start(V, located))

    def reading(self, block: jax.Array) -> tuple[Reading, Reading]:
        v_due, k_due = (self.source.locate(block + self.source.config.stages - i) for i in (1, 0))
        return self._reading(K, block, v_due), self._reading(V, block, k_due)

    @contextlib.contextmanager
    def _reading(self, operand: int, block: jax.Array, other_due: Located) -> Iterator[Any]:
        later = self.source.config.stages - 1  # Blocks in flight behind it, except near the end.
        if later:
            pending = 2 * later * copies_per_stage(self.source.config)
            is_full = block + later < self.source.blocks[1]
            lax.cond(is_full, lambda: self._wait(pending), lambda: self._wait(0))
        else:
            self._wait(0)
        self._start_if_any(1 - operand, other_due)
        yield self.source.fetched(operand, block)

    def _start(self, operand: int, located: Located) -> None:
        for source, target in self.source.copies(operand, located):
            plgpu.copy_gmem_to_smem(source, target, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)

    def _wait(self, pending: int) -> None:
        plgpu.wait_gmem_to_smem(pending)


class _SynchronousFetch(CpAsyncFetch):
    """A stand-in, since the interpreter lacks cp.async. It checks values and stages, not waits."""

    def _start(self, operand: int, located: Located) -> None:
        for source, target in self.source.copies(operand, located):
            target[...] = source[...]

    def _wait(self, pending: int) -> None:
        pass


def fetch_from(source: Source) -> Fetch:
    if source.config.arch.tma:
        return TmaFetch(source)
    return _SynchronousFetch(source) if source.config.interpret else CpAsyncFetch(source)
