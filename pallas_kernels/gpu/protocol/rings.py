"""The pipeline that brings one tile's KV blocks, for one KV head, through shared memory.

It is a ring buffer of `config.stages` stages, each with room for one block. A consumer calls
`open`, then `acquire` and `release` for each of `blocks`, then `close`.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.config import ROWS, GPUConfig
from pallas_kernels.gpu.protocol.memory import (
    SharedMemory,
    copies_per_block,
    first_without_hoisting,
)
from pallas_kernels.pages import PageFormat, Pages
from pallas_kernels.tiles import Tile

_LATENT_STRIP = 128


def iota(shape: tuple[int, ...], axis: int) -> jax.Array:
    """In the layout of a matmul's result, which wgmma and mma share."""
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=plgpu.Layout.WGMMA)


@dataclasses.dataclass(frozen=True)
class Ring(abc.ABC):
    pages: Pages
    tile: Tile
    kv_head: jax.Array
    warpgroup: jax.Array
    memory: SharedMemory
    config: GPUConfig

    @property
    def blocks(self) -> tuple[jax.Array, jax.Array]:
        return self.tile.blocks(self.config.block_kv)

    @abc.abstractmethod
    def open(self) -> None: ...

    def acquire(self, block: jax.Array) -> tuple[Any, Any]:
        """Waits for a block. Returns refs to its K and V, with the stale slots of V zeroed."""
        self._await(block)
        stage, start = self._stage(block), block * self.config.block_kv
        if self.memory.wide_k is not None:
            return self._widen(stage, start)

        @pl.when(self.tile.has_stale_keys(start, self.config.block_kv) & (self.warpgroup == 0))
        def _zero_stale_v() -> None:
            @pl.loop(0, self.config.block_kv // ROWS)
            def _(i: jax.Array) -> None:
                @self._for_each_strip
                def _(columns: Any) -> None:
                    v = self.memory.v.at[stage, pl.ds(i * ROWS, ROWS), columns]
                    v[...] = self.tile.zero_stale(v[...], start + i * ROWS + iota(v.shape, 0))

            if self.config.arch.wgmma:
                plgpu.commit_smem()  # Rule 3.

        return self.memory.k.at[stage], self.memory.v.at[stage]

    def take_turn(self) -> None:  # noqa: B027
        """Called before and after each softmax, where two consumers swap roles."""

    @abc.abstractmethod
    def release(self, block: jax.Array) -> None: ...

    def close(self) -> None:  # noqa: B027
        pass

    @abc.abstractmethod
    def _await(self, block: jax.Array) -> None: ...

    def _widen(self, stage: jax.Array, start: jax.Array) -> tuple[Any, Any]:
        """Converts an 8-bit block into a second buffer, since the matmuls take 16-bit operands.

        Rule 2 holds since there is one consumer, whose warps Mosaic synchronises before each store.
        """
        self._widen_k(stage)
        self._for_each_strip(functools.partial(self._widen_v, stage, start))
        if self.config.arch.wgmma:
            plgpu.commit_smem()  # Rule 3, for the wgmma and for the stage's next copy.
        return first_without_hoisting(self.memory.wide_k, stage), first_without_hoisting(
            self.memory.wide_v, stage
        )

    def _widen_k(self, stage: jax.Array) -> None:
        for offset in range(0, self.config.block_kv, ROWS):
            rows = pl.ds(offset, ROWS)
            self.memory.wide_k[0, rows] = self._widened(self.memory.k.at[stage, rows])

    def _widen_v(self, stage: jax.Array, start: jax.Array, columns: Any) -> None:
        for offset in range(0, self.config.block_kv, ROWS):
            v = self._widened(self.memory.v.at[stage, pl.ds(offset, ROWS), columns])
            v = self.tile.zero_stale(v, start + offset + iota(v.shape, 0))
            self.memory.wide_v[0, pl.ds(offset, ROWS), columns] = v

    def _widened(self, ref: Any) -> jax.Array:
        stored = plgpu.load(ref, layout=plgpu.Layout.WGMMA, optimized=False)
        return self.pages.format.widened(
            stored, self.config.dtype, widens_8_bit=self.config.arch.widens_8_bit
        )

    def _for_each_strip(self, body: Callable[[Any], None], first: Any = 0, step: int = 1) -> None:
        """Loops over V's columns, in strips that fit in registers beside the accumulator."""
        form = self.pages.format
        if not form.latent:
            return body(slice(None))
        pl.loop(first, form.v_head_dim // _LATENT_STRIP, step=step)(
            lambda i: body(pl.ds(i * _LATENT_STRIP, _LATENT_STRIP))
        )

    def _stage(self, block: jax.Array) -> jax.Array:
        return lax.rem(block, jnp.int32(self.config.stages))

    def _copies(self, block: jax.Array) -> list[tuple[Any, Any]]:
        """The source and target of each copy that fills a block's stage. This reads the table."""
        form, block_kv = self.pages.format, self.config.block_kv
        stage, chunk = self._stage(block), form.chunk(block_kv)
        # Waits count copies statically, so outside the range its nearest chunk is fetched again.
        first, last = (
            lax.div(x, jnp.int32(chunk)) for x in (self.tile.key_start, self.tile.key_stop - 1)
        )
        copies = []
        for offset in range(0, block_kv, chunk):
            index = lax.clamp(first, block * (block_kv // chunk) + offset // chunk, last)
            page, row = self.pages.locate(self.tile.seq, index, chunk)
            rows = pl.ds(row if chunk == form.page_size else pl.multiple_of(row, chunk), chunk)
            for pool, ring in (self.pages.k, self.memory.k), (self.pages.v, self.memory.v):
                dim = ring.shape[-1]
                source = pool.at[page, rows, pl.ds(self.kv_head * dim, dim)]
                copies.append((source, ring.at[stage, pl.ds(offset, chunk)]))
        return copies

    def _fill_first(self, count: int, fill: Callable[[jax.Array], None]) -> None:
        first, stop = self.blocks
        pl.loop(first, jnp.minimum(first + count, stop))(fill)


class TmaRing(Ring):
    """A lone consumer refills each stage as it leaves it."""

    def open(self) -> None:
        self._fill_first(self.config.stages, self._fill)

    def release(self, block: jax.Array) -> None:
        if not self.config.arch.wgmma:
            plgpu.commit_smem()  # Rule 3: mma's operands were ordinary loads.
        following = block + self.config.stages
        # Mosaic holds a copy back until all four warps have reached it, and so left the stage.
        pl.when(following < self.blocks[1])(lambda: self._fill(following))

    def _await(self, block: jax.Array) -> None:
        plgpu.barrier_wait(self.memory.kv_landed.at[self._stage(block)])

    def _fill(self, block: jax.Array) -> None:
        self._start(block, self._copies(block))

    def _start(self, block: jax.Array, copies: list[tuple[Any, Any]]) -> None:
        for source, target in copies:
            plgpu.copy_gmem_to_smem(source, target, self.memory.kv_landed.at[self._stage(block)])


class SharedRing(TmaRing):
    """A producer fills the stages for two consumers, in FlashAttention-3's ping-pong schedule.

    The consumers meet at a barrier twice a block, and the second runs one meeting behind the first.
    So while one is in its softmax, the other is in its matmuls. That lag also puts the first one's
    zeroing of stale V before the second one's PV. It needs two stages: the first waits for a block
    while the second still holds the one before.
    """

    def produce(self) -> None:
        @pl.loop(*self.blocks)
        def _(block: jax.Array) -> None:
            copies = self._copies(block)  # Before the wait, which hides the table's latency.

            @pl.when(block - self.config.stages >= self.blocks[0])
            def _() -> None:
                plgpu.barrier_wait(self.memory.released.at[self._stage(block)])  # Rule 2.

            self._start(block, copies)

    def open(self) -> None:
        pl.when(self.warpgroup == 1)(self.take_turn)

    def take_turn(self) -> None:
        self._sync_consumers()

    def release(self, block: jax.Array) -> None:
        @pl.when(block + self.config.stages < self.blocks[1])  # Rule 1: only if it will be awaited.
        def _() -> None:
            plgpu.barrier_arrive(self.memory.released.at[self._stage(block)])

    def close(self) -> None:
        pl.when(self.warpgroup == 0)(self.take_turn)
        if self.config.shares_rows:
            self._sync_consumers()  # Rule 2: the output will overwrite the stages.

    def _sync_consumers(self) -> None:
        plgpu.barrier_arrive(self.memory.turn)
        plgpu.barrier_wait(self.memory.turn)


class WideningRing(SharedRing):
    """Two consumers of an 8-bit latent. Only one widened block fits, so they run in lockstep."""

    def take_turn(self) -> None:
        pass

    def _widen(self, stage: jax.Array, start: jax.Array) -> tuple[Any, Any]:
        self._sync_consumers()  # Rule 2: both are done with the block before.
        pl.when(self.warpgroup == 0)(lambda: self._widen_k(stage))
        self._for_each_strip(functools.partial(self._widen_v, stage, start), self.warpgroup, 2)
        plgpu.commit_smem()  # Rule 3, for the wgmma and for the stage's next copy.
        self._sync_consumers()
        return first_without_hoisting(self.memory.wide_k, stage), first_without_hoisting(
            self.memory.wide_v, stage
        )


class CpAsyncRing(Ring):
    """A lone consumer on a chip without TMA. Copies finish in order, and are awaited by count."""

    def open(self) -> None:
        self._fill_first(self.config.stages - 1, self._fill)

    def release(self, block: jax.Array) -> None:
        """Nothing: the stage is refilled after the next wait, which also synchronises the warps."""

    def _await(self, block: jax.Array) -> None:
        later = self.config.stages - 2  # Blocks in flight behind this one, except near the end.
        copies = copies_per_block(self.pages, self.config)
        stop = self.blocks[1]
        lax.cond(block + later < stop, lambda: self._wait(later * copies), lambda: self._wait(0))
        pl.when(block + later + 1 < stop)(lambda: self._fill(block + later + 1))

    def _fill(self, block: jax.Array) -> None:
        for source, target in self._copies(block):
            plgpu.copy_gmem_to_smem(source, target, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)

    def _wait(self, pending: int) -> None:
        plgpu.wait_gmem_to_smem(pending)


class _SynchronousRing(CpAsyncRing):
    """A stand-in, since the interpreter lacks cp.async. It checks values and stages, not waits."""

    def _fill(self, block: jax.Array) -> None:
        for source, target in self._copies(block):
            target[...] = source[...]

    def _wait(self, pending: int) -> None:
        pass


def ring_type(config: GPUConfig, form: PageFormat) -> type[Ring]:
    if config.has_producer and form.dtype.itemsize == 1:
        return WideningRing
    if config.arch.tma:
        return SharedRing if config.has_producer else TmaRing
    return _SynchronousRing if config.interpret else CpAsyncRing
