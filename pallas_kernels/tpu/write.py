"""New rows written into the pool, in place.

A DMA moves whole memory tiles, of `ROW_TILE` slots; in this file "tile" means those. So the new
rows are cut into runs, each bound for consecutive slots of one tile. For a run that does not fill
its tile, the tile is read, merged with the run, and written back.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Int

from pallas_kernels.pages import LANES, Pair, pad_to_multiple
from pallas_kernels.tpu.config import ROW_TILE, Chip, load_rows
from pallas_kernels.tpu.launch import IN_HBM, call_options

_BUCKETS = 1024  # Of the hash table that spots two runs bound for one tile.


def write(
    pools: Pair, rows: Pair, slots: Int[Array, " T"], chip: Chip, *, block: int, interpret: bool
) -> Pair:
    """The pools with each of `rows` in its slot. A negative slot is skipped; the rest are valid."""
    tokens, in_flight = len(slots), 2 * block // ROW_TILE
    used = jnp.where(slots < 0, 0, jnp.arange(tokens, dtype=jnp.int32)).max() + 1
    rows = pad_to_multiple(rows[0], block), pad_to_multiple(rows[1], block)

    def kernel(
        slots: Any, run_stop: Any, rows: Pair, _: Pair, k: Any, v: Any, scratch: Any
    ) -> None:
        first = pl.program_id(0) * block
        stop = lax.min(first + block, jnp.int32(tokens))
        writer = _Writer(slots, run_stop, (k, v), scratch, first, stop)
        writer.stage(rows)
        lax.while_loop(lambda row: row < stop, writer.write_group, first)

    scratch = _Scratch(
        [pltpu.VMEM((x.shape[1] // LANES, block + 2 * ROW_TILE, LANES), jnp.uint32) for x in rows],
        [pltpu.VMEM((in_flight, ROW_TILE, x.shape[1]), x.dtype) for x in rows],
        pltpu.SMEM((in_flight,), jnp.int32),
        pltpu.SMEM((_BUCKETS,), jnp.int32),
        pltpu.SemaphoreType.DMA(()),
    )
    k, v = pl.pallas_call(
        kernel,
        jax.eval_shape(list, pools),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(lax.div(used + (block - 1), jnp.int32(block)),),
            in_specs=[
                tuple(pl.BlockSpec((block, x.shape[1]), lambda i, *_: (i, 0)) for x in rows),
                (IN_HBM, IN_HBM),
            ],
            out_specs=[IN_HBM, IN_HBM],
            scratch_shapes=[scratch],
        ),
        input_output_aliases={4: 0, 5: 1},
        name="paged_write",
        **call_options(chip, ("arbitrary",), interpret=interpret),
    )(slots, _run_stops(slots), rows, pools)
    return k, v


def _run_stops(slots: Int[Array, " T"]) -> Int[Array, " T"]:
    """For each row, the row after its run. Rows that are skipped form runs too."""

    def shifted(x: jax.Array, by: int) -> jax.Array:
        return jnp.pad(x, (0, by), constant_values=len(x))[by:]

    row, after = jnp.arange(len(slots), dtype=jnp.int32), shifted(slots, 1)
    goes_on = jnp.where(slots < 0, after < 0, (after == slots + 1) & (after % ROW_TILE > 0))
    stop = row + jnp.where(goes_on, ROW_TILE, 1)
    for by in 1, 2, 4, 8:
        stop = jnp.minimum(stop, shifted(stop, by))
    return stop


class _Scratch(NamedTuple):
    # The new rows as uint32, since only 32-bit loads can start on any row, between two margins.
    staged: Any
    tiles: Any  # One for each run in flight.
    run_start: Any  # The first row of each run in flight.
    # By a tile's hash, the last group that wrote it. A stale or shared entry ends a group early,
    # which is harmless.
    last_group: Any
    done: Any  # The DMA semaphore.


@dataclasses.dataclass(frozen=True)
class _Writer:
    """Writes rows `first` to `stop`, a group of runs at a time.

    A group's copies are in flight together, so no two of its runs may be bound for the same tile.
    """

    slots: Any
    run_stop: Any
    pools: Pair
    scratch: _Scratch
    first: jax.Array
    stop: jax.Array

    def stage(self, rows: Pair) -> None:
        size = load_rows(rows[0].dtype)

        @pl.loop(0, rows[0].shape[0] // size)
        def _(i: jax.Array) -> None:
            at = pl.multiple_of(i * size, size)
            for source, staged in zip(rows, self.scratch.staged, strict=True):
                columns = jnp.split(_to_uint32(source[pl.ds(at, size)]), staged.shape[0], axis=1)
                staged[:, pl.ds(at + ROW_TILE, size)] = jnp.stack(columns)

    def write_group(self, start: jax.Array) -> jax.Array:
        """Writes one group, from row `start`. Returns the row after it."""
        stop, runs, reads = self._open_group(start)
        pl.loop(0, reads)(lambda _: self._await_one())
        pl.loop(0, runs)(self._merge_and_store)
        pl.loop(0, runs)(lambda _: self._await_one())
        return stop

    def _open_group(self, start: jax.Array) -> tuple[jax.Array, ...]:
        """Lists a group's runs, and starts to read the tiles that they fill only in part.

        Returns the row after the group, the number of runs, and the number of reads.
        """
        scratch = self.scratch

        def bucket(row: jax.Array) -> jax.Array:
            slot = self.slots[lax.min(row, self.stop - 1)]
            return lax.div(slot, jnp.int32(ROW_TILE)) & (_BUCKETS - 1)

        def fits(carry: tuple[jax.Array, ...]) -> jax.Array:
            row, runs, _ = carry
            is_free = (runs == 0) | (scratch.last_group[bucket(row)] != start)
            return (row < self.stop) & (runs < scratch.run_start.shape[0]) & is_free

        def add(carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            row, runs, reads = carry
            slot, length = self.slots[row], self._length(row)
            scratch.run_start[runs], scratch.last_group[bucket(row)] = row, start
            is_partial = (slot >= 0) & (length < ROW_TILE)
            pl.when(is_partial)(lambda: self._copy(slot, runs, lambda pool, tile: (pool, tile)))
            return row + length, runs + jnp.int32(slot >= 0), reads + jnp.int32(is_partial)

        return lax.while_loop(fits, add, (start, jnp.int32(0), jnp.int32(0)))

    def _merge_and_store(self, run: jax.Array) -> None:
        row = self.scratch.run_start[run]
        slot = self.slots[row]
        offset = slot & (ROW_TILE - 1)
        for staged, tiles in zip(self.scratch.staged, self.scratch.tiles, strict=True):
            columns = staged[:, pl.ds(row - self.first + ROW_TILE - offset, ROW_TILE)]
            new = jnp.concatenate(list(columns), axis=1)
            nth = lax.broadcasted_iota(jnp.int32, new.shape, 0) - offset
            merged = jnp.where((nth >= 0) & (nth < self._length(row)), new, _to_uint32(tiles[run]))
            tiles[run] = _from_uint32(merged, tiles.dtype)
        self._copy(slot, run, lambda pool, tile: (tile, pool))

    def _length(self, row: jax.Array) -> jax.Array:
        return lax.min(self.run_stop[row], self.stop) - row

    def _copy(self, slot: jax.Array, run: jax.Array, direct: Callable[[Any, Any], Pair]) -> None:
        page_size = jnp.int32(self.pools[0].shape[1])
        top = pl.multiple_of(lax.rem(slot, page_size) & -ROW_TILE, ROW_TILE)
        for pool, tiles in zip(self.pools, self.scratch.tiles, strict=True):
            ends = direct(pool.at[lax.div(slot, page_size), pl.ds(top, ROW_TILE)], tiles.at[run])
            pltpu.make_async_copy(*ends, self.scratch.done).start()

    def _await_one(self) -> None:
        """Copies finish in any order, so only the last of these waits tells anything."""
        for tiles in self.scratch.tiles:
            pltpu.make_async_copy(tiles.at[0], tiles.at[0], self.scratch.done).wait()


def _unsigned(dtype: jnp.dtype) -> jnp.dtype:
    return jnp.dtype(f"uint{8 * dtype.itemsize}")


def _to_uint32(x: jax.Array) -> jax.Array:
    """The same bits, so that no value is rounded or flushed."""
    return lax.bitcast_convert_type(x, _unsigned(x.dtype)).astype(jnp.uint32)


def _from_uint32(x: jax.Array, dtype: jnp.dtype) -> jax.Array:
    return lax.bitcast_convert_type(x.astype(_unsigned(dtype)), dtype)
