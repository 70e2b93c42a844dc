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
from pallas_kernels.tpu.config import DEPTH

# The cursor's entries: the next block to fetch, and the slots to fill and to read next.
_TILE, _BLOCK, _FILL_SLOT, _READ_SLOT = range(4)


class StreamScratch(NamedTuple):
    k: Any  # [DEPTH, block_kv, k_width]
    v: Any
    landed: Any  # A DMA semaphore per slot.
    cursor: Any

    @classmethod
    def types(cls, pages: Pages, block_kv: int) -> "StreamScratch":
        k, v = (pltpu.VMEM((DEPTH, block_kv, x.shape[-1]), x.dtype) for x in (pages.k, pages.v))
        return cls(k, v, pltpu.SemaphoreType.DMA((DEPTH,)), pltpu.SMEM((4,), jnp.int32))


@dataclasses.dataclass(frozen=True)
class PageStream:
    """The KV blocks of all tiles, in order, through a ring of `DEPTH` slots.

    The fetching runs `DEPTH - 1` blocks ahead of the reading and does not stop at the end of a
    tile, so only the very first block is waited for in full. The reader must call `next` once for
    each of `blocks(tile)`, for every tile in order; then no copy is in flight at the end.
    """

    pages: Pages
    tiles: Tiles
    scratch: StreamScratch

    @property
    def block_kv(self) -> int:
        return self.scratch.k.shape[1]

    def blocks(self, tile: Tile) -> tuple[jax.Array, jax.Array]:
        """A tile without keys gets one empty block, so the cursor never has to skip tiles."""
        first, stop = tile.blocks(self.block_kv)
        return first, jnp.maximum(stop, first + 1)

    def open(self) -> None:
        cursor = self.scratch.cursor
        cursor[_TILE] = cursor[_FILL_SLOT] = cursor[_READ_SLOT] = jnp.int32(0)
        cursor[_BLOCK] = self.blocks(self.tiles[0])[0]
        pl.loop(0, DEPTH - 1)(lambda _: self._prefetch())

    def next(self, tile: Tile, block: jax.Array) -> tuple[Any, Any]:
        """Refs to a block's K and V, good until the next call. Stale slots hold anything."""
        self._prefetch()  # Into the slot that the previous call handed out.
        slot = self._rotate(_READ_SLOT)
        self._for_each_copy(tile, block, slot, lambda copy: copy.wait())
        return self.scratch.k.at[slot], self.scratch.v.at[slot]

    def _prefetch(self) -> None:
        cursor = self.scratch.cursor
        index, block = cursor[_TILE], cursor[_BLOCK]

        @pl.when(index < self.tiles.count)
        def _() -> None:
            tile = self.tiles[index]
            self._for_each_copy(tile, block, self._rotate(_FILL_SLOT), lambda copy: copy.start())
            done = block + 1 == self.blocks(tile)[1]
            following = self.tiles[jnp.minimum(index + 1, self.tiles.capacity - 1)]
            cursor[_TILE] = jnp.where(done, index + 1, index)
            cursor[_BLOCK] = jnp.where(done, self.blocks(following)[0], block + 1)

    def _rotate(self, entry: int) -> jax.Array:
        slot = self.scratch.cursor[entry]
        self.scratch.cursor[entry] = jnp.where(slot == DEPTH - 1, 0, slot + 1)
        return slot

    def _for_each_copy(
        self, tile: Tile, block: jax.Array, slot: jax.Array, act: Callable[[Any], None]
    ) -> None:
        """A copy moves a page, or the part of one that lies in the block, for all heads."""
        chunk = self.pages.format.chunk(self.block_kv)
        start = block * self.block_kv
        keys = jnp.minimum(tile.key_stop - start, self.block_kv)

        @pl.loop(0, lax.div(keys + (chunk - 1), jnp.int32(chunk)))
        def _(i: jax.Array) -> None:
            page, row = self.pages.locate(tile.seq, start + i * chunk)
            source = page, pl.ds(pl.multiple_of(row, chunk), chunk)
            target = slot, pl.ds(pl.multiple_of(i * chunk, chunk), chunk)
            landed = self.scratch.landed.at[slot]
            for pool, ring in (self.pages.k, self.scratch.k), (self.pages.v, self.scratch.v):
                act(pltpu.make_async_copy(pool.at[source], ring.at[target], landed))
