"""Pages copied from HBM to VMEM, ahead of the compute that needs them."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.pages import Pages
from pallas_kernels.tiles import Tile, Tiles
from pallas_kernels.tpu.config import STAGES, TPUConfig
from pallas_kernels.variant import PerScore

# The cursor's entries: the next block to fetch, and the stages to fill and to read next.
_TILE, _BLOCK, _FILL_STAGE, _READ_STAGE = range(4)


class StreamScratch(NamedTuple):
    k: Any  # [STAGES, block_kv, k_width]
    v: Any
    per_score: PerScore  # [STAGES, heads, block_q, block_kv]
    landed: Any  # A DMA semaphore per stage.
    cursor: Any

    @classmethod
    def types(cls, pages: Pages, per_score: PerScore, config: TPUConfig) -> "StreamScratch":
        def ring(x: Any, *shape: int) -> Any:
            return pltpu.VMEM((STAGES, *shape), x.dtype)

        return cls(
            ring(pages.k, config.block_kv, pages.k.shape[-1]),
            ring(pages.v, config.block_kv, pages.v.shape[-1]),
            jax.tree.map(lambda x: ring(x, len(x), config.block_q, config.block_kv), per_score),
            pltpu.SemaphoreType.DMA((STAGES,)),
            pltpu.SMEM((4,), jnp.int32),
        )


class BlockRefs(NamedTuple):
    """Refs to one KV block in VMEM, and to its part of the mask and the bias."""

    k: Any
    v: Any
    per_score: PerScore


@dataclasses.dataclass(frozen=True)
class PageStream:
    """The KV blocks of consecutive tiles, each tile's from last to first, through a ring buffer.

    The fetching runs `STAGES - 1` blocks ahead of the reading and does not stop at the end of a
    tile, so only the very first block is waited for in full. The reader must call `next` once for
    each of `blocks(tile)`, for every tile in order; then no copy is in flight at the end.
    """

    pages: Pages
    per_score: PerScore  # As [heads, rows, keys], in whole blocks.
    tiles: Tiles
    stop_tile: jax.Array
    scratch: StreamScratch
    unroll: bool  # Whether to unroll a whole block's copies. An interpreter compiles that slowly.

    @property
    def block_kv(self) -> int:
        return self.scratch.k.shape[1]

    def blocks(self, tile: Tile) -> tuple[jax.Array, jax.Array]:
        """A tile's first and last block. A tile without keys gets one too, so none is skipped."""
        first, stop = tile.blocks(self.block_kv)
        return first, lax.max(stop - 1, first)

    def open(self, first_tile: jax.Array) -> None:
        cursor = self.scratch.cursor
        cursor[_FILL_STAGE] = cursor[_READ_STAGE] = jnp.int32(0)
        self._seek(first_tile)
        pl.loop(0, STAGES - 1)(lambda _: self._prefetch(in_loop=False))

    def next(self, tile: Tile, block: jax.Array) -> BlockRefs:
        """Waits for the block, which is valid until the next call. Stale slots hold anything."""
        self._prefetch(in_loop=True)  # Into the stage that the previous call handed out.
        stage = self._rotate(_READ_STAGE)
        k, v = self.scratch.k.at[stage], self.scratch.v.at[stage]

        def await_whole() -> None:  # A semaphore counts bytes, so one wait serves many copies.
            for ring in k, v:
                pltpu.make_async_copy(ring, ring, self.scratch.landed.at[stage]).wait()

        def await_part() -> None:
            self._for_each_chunk(tile, block, stage, lambda copy: copy.wait())

        lax.cond(tile.has_stale_keys(block * self.block_kv, self.block_kv), await_part, await_whole)
        for copy in self._per_score_copies(tile, block, stage):
            copy.wait()
        return BlockRefs(k, v, jax.tree.map(lambda ring: ring.at[stage], self.scratch.per_score))

    def _seek(self, index: jax.Array) -> None:
        """Points the prefetch at the last block of tile `index`."""
        cursor = self.scratch.cursor
        cursor[_TILE] = index
        cursor[_BLOCK] = self.blocks(self.tiles[lax.min(index, self.tiles.capacity - 1)])[1]

    def _prefetch(self, in_loop: bool) -> None:
        cursor = self.scratch.cursor
        index, block = cursor[_TILE], cursor[_BLOCK]

        @pl.when(index < self.stop_tile)
        def _() -> None:
            tile, stage = self.tiles[index], self._rotate(_FILL_STAGE)

            def start(whole: bool) -> None:
                self._for_each_chunk(tile, block, stage, lambda copy: copy.start(), whole)

            if in_loop:  # The unrolled form for whole blocks is worth its code size only there.
                stale = tile.has_stale_keys(block * self.block_kv, self.block_kv)
                lax.cond(stale, lambda: start(whole=False), lambda: start(whole=True))
            else:
                start(whole=False)
            for copy in self._per_score_copies(tile, block, stage):
                copy.start()
            cursor[_BLOCK] = block - 1
            pl.when(block == self.blocks(tile)[0])(lambda: self._seek(index + 1))

    def _rotate(self, entry: int) -> jax.Array:
        """Returns the stage in that entry of the cursor, and advances it."""
        stage = self.scratch.cursor[entry]
        self.scratch.cursor[entry] = lax.select(stage == STAGES - 1, jnp.int32(0), stage + 1)
        return stage

    def _per_score_copies(self, tile: Tile, block: jax.Array, stage: jax.Array) -> list[Any]:
        def copy(whole: Any, ring: Any) -> Any:
            _, _, rows, keys = ring.shape
            part = (
                pl.ds(pl.multiple_of(tile.base_row, rows), rows),
                pl.ds(pl.multiple_of(block * keys, keys), keys),
            )
            return pltpu.make_async_copy(
                whole.at[:, *part], ring.at[stage], self.scratch.landed.at[stage]
            )

        return list(map(copy, *map(jax.tree.leaves, (self.per_score, self.scratch.per_score))))

    def _for_each_chunk(
        self,
        tile: Tile,
        block: jax.Array,
        stage: jax.Array,
        act: Callable[[Any], None],
        whole: bool = False,
    ) -> None:
        """Acts on each DMA of a block: a page, or its part in the block, for all heads."""
        chunk = self.pages.format.chunk(self.block_kv)
        start = block * self.block_kv

        def one(i: jax.Array) -> None:
            page, row = self.pages.locate(tile.seq, block * (self.block_kv // chunk) + i, chunk)
            source = page, pl.ds(row, chunk)
            target = stage, pl.ds(pl.multiple_of(i * chunk, chunk), chunk)
            landed = self.scratch.landed.at[stage]
            for pool, ring in (self.pages.k, self.scratch.k), (self.pages.v, self.scratch.v):
                act(pltpu.make_async_copy(pool.at[source], ring.at[target], landed))

        if whole:
            pl.loop(0, self.block_kv // chunk, unroll=self.unroll)(one)
        else:
            pl.loop(*tile.subblocks(start, self.block_kv, chunk))(one)
