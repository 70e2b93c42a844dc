"""Every asynchronous operation of the GPU kernels, with the waits and fences that order them.

The interpreter and the compiler both miss a lost wgmma wait or `commit_smem`, so all of them stay
in this file. The rules that it follows:

1. Every completion of a barrier is awaited, by every warpgroup that ever waits on that barrier,
   before the barrier can complete again. None is left unawaited at the end.
2. A buffer is overwritten only after the wgmmas that read it have finished. Both matmuls here
   return only once they have.
3. `commit_smem` stands between ordinary accesses to a buffer and TMA's or wgmma's.
4. TMA rows start on multiples of `ROW_TILE`, and columns on multiples of the swizzle's width.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import compat
from pallas_kernels.gpu.config import ROW_TILE, ROWS, Config
from pallas_kernels.pages import PageFormat, Pages
from pallas_kernels.tiles import Tile


def iota(shape: tuple[int, ...], axis: int) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=plgpu.Layout.WGMMA)


def _swizzled(shape: tuple[int, ...], dtype: jnp.dtype) -> Any:
    swizzle = math.gcd(128, shape[-1] * dtype.itemsize)
    tiling = plgpu.TilingTransform((ROW_TILE, swizzle // dtype.itemsize))
    return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(swizzle)))


class RingScratch(NamedTuple):
    k: Any  # [stages, block_kv, head_dim]
    v: Any
    k_landed: Any  # Per slot; completed by the producer's copies, awaited by the consumers.
    v_landed: Any
    released: Any  # Per slot; completed by the consumers, awaited by the producer.
    cleaned: Any  # Completed and awaited by the consumers.

    @classmethod
    def types(cls, form: PageFormat, config: Config) -> "RingScratch":
        slots = config.stages, config.block_kv
        copies = config.block_kv // form.chunk(config.block_kv)
        landed = plgpu.Barrier(num_arrivals=copies, num_barriers=config.stages)
        return cls(
            _swizzled((*slots, form.head_dim), form.dtype),
            _swizzled((*slots, form.v_head_dim), form.dtype),
            landed,
            landed,
            plgpu.Barrier(num_arrivals=config.consumers, num_barriers=config.stages),
            plgpu.Barrier(num_arrivals=config.consumers),
        )


@dataclasses.dataclass(frozen=True)
class PageRing:
    """One tile's KV blocks for one KV head, from the producer to the consumers.

    The producer calls `fill` for each of `blocks`; each consumer calls `keys`, `values` and
    `release` for each. A lone consumer fills the first `stages` blocks, and `release` the rest.
    """

    pages: Pages
    tile: Tile
    kv_head: jax.Array
    scratch: RingScratch
    config: Config

    @property
    def blocks(self) -> tuple[jax.Array, jax.Array]:
        return self.tile.blocks(self.config.block_kv)

    def _slot(self, block: jax.Array) -> jax.Array:
        return lax.rem(block, jnp.int32(self.config.stages))

    def fill(self, block: jax.Array) -> None:
        form, ring, block_kv = self.pages.format, self.scratch, self.config.block_kv
        slot, chunk = self._slot(block), form.chunk(block_kv)
        # A barrier's arrival count is static, so past the end the last chunk is fetched again.
        last = lax.div(self.tile.key_stop - 1, jnp.int32(chunk)) * chunk
        sources = [
            self.pages.locate(self.tile.seq, jnp.minimum(block * block_kv + row, last))
            for row in range(0, block_kv, chunk)
        ]

        @pl.when(block - self.config.stages >= self.blocks[0])
        def _await_previous_readers() -> None:
            plgpu.barrier_wait(ring.released.at[slot])

        for pool, buffer, landed in (
            (self.pages.k, ring.k, ring.k_landed),
            (self.pages.v, ring.v, ring.v_landed),
        ):
            dim = buffer.shape[-1]
            for i, (page, row) in enumerate(sources):
                rows = pl.ds(0 if chunk == form.page_size else pl.multiple_of(row, chunk), chunk)
                source = pool.at[page, rows, pl.ds(self.kv_head * dim, dim)]
                target = buffer.at[slot, pl.ds(i * chunk, chunk)]
                plgpu.copy_gmem_to_smem(source, target, landed.at[slot])

    def keys(self, block: jax.Array) -> Any:
        slot = self._slot(block)
        plgpu.barrier_wait(self.scratch.k_landed.at[slot])
        return self.scratch.k.at[slot]

    def values(self, block: jax.Array, consumer: jax.Array) -> Any:
        """The block's V, with stale slots zeroed."""
        slot, start = self._slot(block), block * self.config.block_kv
        v = self.scratch.v.at[slot]
        plgpu.barrier_wait(self.scratch.v_landed.at[slot])

        @pl.when(self.tile.has_stale_keys(start, self.config.block_kv))
        def _clean() -> None:
            @pl.when(consumer == 0)
            def _() -> None:
                for row in range(0, self.config.block_kv, ROWS):
                    part = v.at[pl.ds(row, ROWS)]
                    part[...] = self.tile.zero_stale(part[...], start + row + iota(part.shape, 0))
                plgpu.commit_smem()

            # All arrive, not only the cleaner, so that it cannot lap the others (rule 1).
            plgpu.barrier_arrive(self.scratch.cleaned)
            plgpu.barrier_wait(self.scratch.cleaned)

        return v

    def release(self, block: jax.Array) -> None:
        @pl.when(block + self.config.stages < self.blocks[1])  # Only if the producer will wait.
        def _() -> None:
            plgpu.barrier_arrive(self.scratch.released.at[self._slot(block)])
            if not self.config.has_producer:
                self.fill(block + self.config.stages)


class RowScratch(NamedTuple):
    """Each consumer's own buffers, through which Q arrives and the output leaves."""

    q: Any  # [consumers, ROWS, head_dim]
    out: Any  # None where Q's buffer serves.
    q_landed: Any

    @classmethod
    def types(cls, form: PageFormat, config: Config) -> "RowScratch":
        q, out = (
            _swizzled((config.consumers, ROWS, dim), form.dtype)
            for dim in (form.head_dim, form.v_head_dim)
        )
        shared = form.head_dim == form.v_head_dim
        return cls(q, None if shared else out, plgpu.Barrier(num_barriers=config.consumers))

    def load_q(self, consumer: jax.Array, source: Any) -> Any:
        """Rows past the end of `source` keep what they held; rows never mix, so that is safe."""
        target = self.q.at[consumer, pl.ds(0, source.shape[0])]
        plgpu.copy_gmem_to_smem(source, target, self.q_landed.at[consumer])
        plgpu.barrier_wait(self.q_landed.at[consumer])
        return self.q.at[consumer]

    def store_out(
        self, consumer: jax.Array, out: jax.Array, target: Any, first_row: jax.Array, rows: Any
    ) -> None:
        """Writes the row tiles that cover the first `rows` rows of `out`, from `first_row` on."""
        buffer = (self.q if self.out is None else self.out).at[consumer]
        buffer[...] = out.astype(buffer.dtype)
        plgpu.commit_smem()

        @pl.loop(0, lax.div(jnp.clip(rows, 0, ROWS) + (ROW_TILE - 1), jnp.int32(ROW_TILE)))
        def _(i: jax.Array) -> None:
            row = i * ROW_TILE
            destination = pl.ds(pl.multiple_of(first_row + row, ROW_TILE), ROW_TILE)
            plgpu.copy_smem_to_gmem(buffer.at[pl.ds(row, ROW_TILE)], target.at[destination])

        plgpu.wait_smem_to_gmem(0)


class TensorCores:
    """The two matmuls of attention, by wgmma."""

    def qk(self, q: Any, k: Any) -> jax.Array:
        def multiply(acc: Any) -> jax.Array:
            plgpu.wgmma(acc, q, k.T)
            return acc[...]  # Awaits the wgmma.

        return pl.run_scoped(multiply, plgpu.ACC((ROWS, k.shape[0]), jnp.float32))

    def add_pv(self, acc: jax.Array, p: jax.Array, v: Any) -> jax.Array:
        """P stays in registers. `run_state` awaits the wgmma before it returns."""
        weights = p.astype(v.dtype)
        return pl.run_state(lambda ref: plgpu.wgmma(ref, weights, v))(plgpu.ACC.init(acc))


class _PlainPV(TensorCores):
    """A stand-in for interpreters without wgmma from registers. It checks values, not waits."""

    def add_pv(self, acc: jax.Array, p: jax.Array, v: Any) -> jax.Array:
        values = v[...]
        plgpu.commit_smem()  # Unlike wgmma's reads, this load needs a fence before the refill.
        return acc + jnp.dot(p.astype(v.dtype), values, preferred_element_type=jnp.float32)


def tensor_cores(config: Config) -> TensorCores:
    stand_in = config.interpret and not compat.INTERPRETS_WGMMA_FROM_REGISTERS
    return _PlainPV() if stand_in else TensorCores()
