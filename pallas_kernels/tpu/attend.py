"""The loop that decode and prefill share: one tile's queries against its KV blocks.

A block that every query sees in full is computed at once, with no mask. Any other is computed under
a mask, in subblocks of `block_kv_masked` keys, and those with no visible key are skipped.

Prefill is limited by the vector unit, so on unmasked blocks it uses an optimistic softmax: it
reuses the running maximum, which saves finding a new one and rescaling the accumulator. Floats make
that exact enough unless a sum nears overflow. Then the block's sums are discarded, and it is redone
on the masked path, which updates the maximum. Blocks come last first, so that the maximum starts
from the keys nearest to the queries.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.pages import LANES, PageFormat
from pallas_kernels.softmax import SAFE_SUM, Attended
from pallas_kernels.tiles import Tile
from pallas_kernels.tpu.config import SUBLANES, TPUConfig, units_to_unroll
from pallas_kernels.tpu.fetch import BlockRefs, PageStream
from pallas_kernels.tpu.state import PER_LANE, Index, SoftmaxScratch
from pallas_kernels.tpu.units import Unit, loop_over_units, software_pipeline
from pallas_kernels.variant import At, Variant

_SCORES_AHEAD = 1 << 17  # How many scores may be computed ahead of their softmax.
_SUBBLOCKS_AHEAD = 3


class Queries(NamedTuple):
    """A tile's queries as matmul rows, with one matrix for each `Unit`."""

    ref: Any  # [units, matmul rows, kv_heads_per_unit * head_dim]
    kv_heads_per_unit: int
    heads: int  # Query heads in a unit.
    rows: int  # Matmul rows for each query head. The heads are stacked one after another.

    def variant_for(self, variant: Variant, unit: Index) -> Variant:
        """The variant for one unit, with a value for each matmul row."""

        def per_head(ref: Any) -> jax.Array:
            if self.rows == 1:
                return ref[unit]
            heads = ref[unit][: self.heads, None]
            return jnp.broadcast_to(heads, (self.heads, self.rows, LANES)).reshape(-1, LANES)

        return variant.map_arrays(
            per_head=per_head, per_row=lambda ref: jnp.concatenate([ref[...]] * self.heads)
        )


class _KeySpan(NamedTuple):
    """`size` consecutive keys of a block that is in VMEM."""

    block: BlockRefs
    offset: Index  # Of the first key, in the block.
    position: jax.Array  # Of the first key, in the sequence.
    size: int
    masked: bool

    def subblocks(self, size: int) -> list["_KeySpan"]:
        if size == self.size:
            return [self]
        return [
            self._replace(offset=self.offset + start, position=self.position + start, size=size)
            for start in range(0, self.size, size)
        ]


class _Scored(NamedTuple):
    logits: jax.Array
    at: At
    variant: Variant

    def drop(self, weights: jax.Array) -> jax.Array:
        return self.variant.drop(weights, self.at, PER_LANE)


@dataclasses.dataclass(frozen=True)
class TileAttention:
    """One tile's attention, from queries in VMEM to a finished softmax in `softmax`."""

    tile: Tile
    queries: Queries
    stream: PageStream
    softmax: SoftmaxScratch  # With two buffers, unmasked blocks use the optimistic softmax.
    variant: Variant
    config: TPUConfig

    def run(self) -> Index:
        """Attends to all the tile's keys. Returns the buffer of `softmax` that has the result."""
        first, last = self.stream.blocks(self.tile)
        is_optimistic = self.softmax.acc.shape[0] == 2
        size = self.config.block_kv

        def attend_block(nth: jax.Array, buffer: jax.Array) -> jax.Array:
            start = (last - nth) * size
            whole = _KeySpan(self.stream.next(self.tile, last - nth), 0, start, size, masked=False)
            unmasked = ~self.tile.needs_mask(start, size)
            if is_optimistic:
                unmasked &= nth > 0  # The first block has no maximum to reuse.
                accepted = lax.cond(
                    unmasked,
                    lambda: self._update_optimistically(whole, buffer),
                    lambda: jnp.int32(0),
                )
                buffer ^= accepted
                unmasked = accepted == 1
            else:
                pl.when(unmasked)(lambda: self._update(whole, 0))
            pl.when(~unmasked)(lambda: self._update_masked(whole, buffer if is_optimistic else 0))
            return buffer

        buffer = lax.fori_loop(0, last + 1 - first, attend_block, jnp.int32(0))
        return buffer if is_optimistic else 0

    def result(self, buffer: Index, unit: Index) -> Attended:
        """A unit's rows, in float32, with the LSE in every lane."""
        state = self.softmax.load(buffer, unit)
        variant = self.queries.variant_for(self.variant, unit)
        return variant.finish(state.output(PER_LANE), state.lse(PER_LANE), PER_LANE)

    def _update_masked(self, block: _KeySpan, buffer: Index) -> None:
        size = self.config.block_kv_masked

        @pl.loop(*self.tile.subblocks(block.position, block.size, size))
        def _(index: jax.Array) -> None:
            offset = pl.multiple_of(index * size, size)
            keys = block._replace(offset=offset, position=block.position + offset, size=size)
            self._update(keys._replace(masked=True), buffer)

    def _update(self, keys: _KeySpan, buffer: Index) -> None:
        """The ordinary online softmax, with later QK matmuls issued ahead of each unit's PV."""
        size = min(keys.size, self.config.block_kv_compute or keys.size)

        def finish(work: tuple[_KeySpan, Unit], scored: _Scored) -> None:
            keys, unit = work
            state = self.softmax.load(buffer, unit.index).update(
                scored.logits,
                lambda acc, p: acc + self._weighted_values(scored.drop(p), keys, unit),
                PER_LANE,
            )
            self.softmax.store(buffer, unit.index, state)

        def iteration(units: list[Unit], _: None) -> None:
            work = [(subblock, unit) for subblock in keys.subblocks(size) for unit in units]
            ahead = min(_SCORES_AHEAD // (self._rows * size + 1), 8)
            ahead = _SUBBLOCKS_AHEAD if size < keys.size else ahead
            software_pipeline(work, ahead, lambda work: self._score(*work), finish)

        self._loop_over_units(keys, iteration, None)

    def _update_optimistically(self, keys: _KeySpan, buffer: jax.Array) -> jax.Array:
        """Adds the block into the other buffer. Returns 1 if those sums are safe, else 0."""
        shape = SUBLANES, LANES

        def iteration(units: list[Unit], safe: jax.Array) -> jax.Array:
            largest = jnp.zeros(shape, jnp.float32)

            def weights(unit: Unit) -> jax.Array:
                nonlocal largest
                state = self.softmax.load(buffer, unit.index)
                scored = self._score(keys, unit)
                p, total = state.optimistic_weights(scored.logits, PER_LANE)
                self.softmax.sum[1 - buffer, unit.index] = total
                largest = jnp.maximum(largest, total.reshape(-1, *shape).max(axis=0))
                return scored.drop(p).astype(self.config.dtype)

            def add(unit: Unit, p: jax.Array) -> None:
                acc = self.softmax.acc[buffer, unit.index] + self._weighted_values(p, keys, unit)
                self.softmax.acc[1 - buffer, unit.index] = acc

            software_pipeline(units, 1, weights, add)
            return safe & (largest.max() < SAFE_SUM).astype(jnp.int32)

        return self._loop_over_units(keys, iteration, jnp.int32(1))

    def _loop_over_units(self, keys: _KeySpan, iteration: Callable[..., Any], carry: Any) -> Any:
        units, scores = self.queries.ref.shape[0], self._rows * keys.size
        unroll = units_to_unroll(self._form, units, scores)
        return loop_over_units(units, unroll, iteration, carry)

    def _score(self, keys: _KeySpan, unit: Unit) -> _Scored:
        shape = self._rows, keys.size
        stacked, rows = lax.broadcasted_iota(jnp.int32, shape, 0), jnp.int32(self.queries.rows)
        head, row = lax.div(stacked, rows), lax.rem(stacked, rows)
        at = At(
            self.tile.seq,
            unit.index * self.queries.heads + head,
            self.tile.base_position + row,
            keys.position + lax.broadcasted_iota(jnp.int32, shape, 1),
        )
        dots = self._matmul(self.queries.ref[unit.index], self._load_keys(keys, unit), 1)
        variant = self._variant_for(keys, unit)
        at = variant.locate(at, dots, PER_LANE)
        logits = variant.logits(dots, at, PER_LANE)
        return _Scored(self.tile.mask(logits, at, variant) if keys.masked else logits, at, variant)

    def _variant_for(self, keys: _KeySpan, unit: Unit) -> Variant:
        heads, columns = self.queries.heads, pl.ds(keys.offset, keys.size)

        def per_score(ref: Any) -> jax.Array:
            if ref.shape[0] == 1:
                return jnp.concatenate([ref[0, :, columns]] * heads)
            return ref[pl.ds(unit.index * heads, heads), :, columns].reshape(-1, keys.size)

        variant = self.queries.variant_for(self.variant, unit.index)
        return dataclasses.replace(variant, per_score=jax.tree.map(per_score, keys.block.per_score))

    def _load_keys(self, keys: _KeySpan, unit: Unit) -> jax.Array:
        def load(ref: Any, dim: int) -> jax.Array:
            return self._load(ref, dim, keys, unit, self.config.dtype)

        block, form = keys.block, self._form
        k = load(block.k, form.head_dim)
        return jnp.concatenate([load(block.v, form.v_head_dim), k], axis=1) if form.latent else k

    def _weighted_values(self, p: jax.Array, keys: _KeySpan, unit: Unit) -> jax.Array:
        # Masked in float32, since older chips cannot select between 16-bit values.
        dtype = jnp.float32 if keys.masked else self.config.dtype
        v = self._load(keys.block.v, self._form.v_head_dim, keys, unit, dtype)
        if keys.masked:
            v = self.tile.zero_stale(v, keys.position + lax.broadcasted_iota(jnp.int32, v.shape, 0))
        return self._matmul(p, v, 0)

    def _load(self, ref: Any, dim: int, keys: _KeySpan, unit: Unit, dtype: Any) -> jax.Array:
        rows, width = pl.ds(keys.offset, keys.size), self.queries.kv_heads_per_unit * dim
        # All units share a latent.
        stored = ref[rows] if self._form.latent else unit.load(ref, width, rows)
        return self._form.widened(stored, dtype, widens_8_bit=self.config.chip.widens_8_bit)

    def _matmul(self, a: jax.Array, b: jax.Array, b_axis: int) -> jax.Array:
        dims, dtype = (((1,), (b_axis,)), ((), ())), self.config.dtype
        return lax.dot_general(
            a.astype(dtype), b.astype(dtype), dims, self.config.precision, jnp.float32
        )

    @property
    def _rows(self) -> int:
        return self.softmax.max.shape[1]

    @property
    def _form(self) -> PageFormat:
        return self.stream.pages.format
