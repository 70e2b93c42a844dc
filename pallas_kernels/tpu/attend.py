"""The loop that decode and prefill share: one tile's queries against its KV blocks.

A block that every query sees whole is taken at once, with no mask. Any other is an edge: it is
taken `edge_kv` keys at a time under a mask, and its hidden parts are skipped.

Prefill is limited by the vector unit, so it takes whole blocks on trial: against the row maxima
that it already has, which saves finding new ones and rescaling. Floats make that exact enough
unless a sum nears overflow. Then the trial's sums are dropped and the block is taken as an edge.
Blocks come last first, so the maxima start from the keys nearest to the queries.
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
from pallas_kernels.tpu.config import SUBLANES, TPUConfig, units_per_trip
from pallas_kernels.tpu.fetch import Block, PageStream
from pallas_kernels.tpu.state import PER_LANE, Index, SoftmaxScratch
from pallas_kernels.tpu.units import Unit, fold_trips, staggered
from pallas_kernels.variant import At, Variant

_SCORES_AHEAD = 1 << 17  # Computed before their softmax is due.
_PIECES_AHEAD = 3


class Queries(NamedTuple):
    """A tile's queries as matmul rows. A unit has the query heads of `bundle` KV heads."""

    ref: Any  # [units, matmul rows, bundle * head_dim]
    bundle: int
    heads: int  # Query heads in a unit.
    rows: int  # Of each head, which lie one head after another.

    def options(self, variant: Variant, unit: Index) -> Variant:
        """The variant for one unit, with a value for each matmul row."""

        def per_head(ref: Any) -> jax.Array:
            if self.rows == 1:
                return ref[unit]
            heads = ref[unit][: self.heads, None]
            return jnp.broadcast_to(heads, (self.heads, self.rows, LANES)).reshape(-1, LANES)

        return variant.cut(
            per_head=per_head, per_row=lambda ref: jnp.concatenate([ref[...]] * self.heads)
        )


class _Keys(NamedTuple):
    block: Block
    offset: Index  # Of the first key, in the block.
    position: jax.Array
    size: int
    masked: bool

    def pieces(self, size: int) -> list["_Keys"]:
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
    tile: Tile
    queries: Queries
    stream: PageStream
    softmax: SoftmaxScratch  # With two sides, whole blocks are taken on trial.
    variant: Variant
    config: TPUConfig

    def run(self) -> Index:
        """Takes in all the tile's keys. Returns the side of `softmax` that holds the result."""
        first, last = self.stream.blocks(self.tile)
        on_trial = self.softmax.acc.shape[0] == 2
        size = self.config.block_kv

        def attend_block(nth: jax.Array, side: jax.Array) -> jax.Array:
            start = (last - nth) * size
            whole = _Keys(self.stream.next(self.tile, last - nth), 0, start, size, masked=False)
            clear = ~self.tile.needs_mask(start, size)
            if on_trial:
                clear &= nth > 0
                taken = lax.cond(clear, lambda: self._try(whole, side), lambda: jnp.int32(0))
                side ^= taken
                clear = taken == 1
            else:
                pl.when(clear)(lambda: self._update(whole, 0))
            pl.when(~clear)(lambda: self._edge(whole, side if on_trial else 0))
            return side

        side = lax.fori_loop(0, last + 1 - first, attend_block, jnp.int32(0))
        return side if on_trial else 0

    def result(self, side: Index, unit: Index) -> Attended:
        """A unit's rows, in float32, with the LSE in every lane."""
        state, variant = self.softmax.load(side, unit), self.queries.options(self.variant, unit)
        return variant.finish(state.output(PER_LANE), state.lse(PER_LANE), PER_LANE)

    def _edge(self, block: _Keys, side: Index) -> None:
        size = self.config.edge_kv

        @pl.loop(*self.tile.parts(block.position, block.size, size))
        def _(part: jax.Array) -> None:
            offset = pl.multiple_of(part * size, size)
            keys = block._replace(offset=offset, position=block.position + offset, size=size)
            self._update(keys._replace(masked=True), side)

    def _update(self, keys: _Keys, side: Index) -> None:
        size = min(keys.size, self.config.piece_kv or keys.size)

        def finish(work: tuple[_Keys, Unit], scored: _Scored) -> None:
            keys, unit = work
            state = self.softmax.load(side, unit.index).update(
                scored.logits,
                lambda acc, p: acc + self._values(scored.drop(p), keys, unit),
                PER_LANE,
            )
            self.softmax.store(side, unit.index, state)

        def trip(units: list[Unit], _: None) -> None:
            work = [(piece, unit) for piece in keys.pieces(size) for unit in units]
            ahead = min(_SCORES_AHEAD // (self._rows * size + 1), 8)
            ahead = _PIECES_AHEAD if size < keys.size else ahead
            staggered(work, ahead, lambda work: self._score(*work), finish)

        self._fold_units(keys, trip, None)

    def _try(self, keys: _Keys, side: jax.Array) -> jax.Array:
        """Writes the sums with this block to the other side. Returns 1 if they are safe, else 0."""
        shape = SUBLANES, LANES

        def trip(units: list[Unit], safe: jax.Array) -> jax.Array:
            largest = jnp.zeros(shape, jnp.float32)

            def weigh(unit: Unit) -> jax.Array:
                nonlocal largest
                state = self.softmax.load(side, unit.index)
                scored = self._score(keys, unit)
                p, total = state.weigh(scored.logits, PER_LANE)
                self.softmax.sum[1 - side, unit.index] = total
                largest = jnp.maximum(largest, total.reshape(-1, *shape).max(axis=0))
                return scored.drop(p).astype(self.config.dtype)

            def add(unit: Unit, p: jax.Array) -> None:
                acc = self.softmax.acc
                acc[1 - side, unit.index] = acc[side, unit.index] + self._values(p, keys, unit)

            staggered(units, 1, weigh, add)
            return safe & (largest.max() < SAFE_SUM).astype(jnp.int32)

        return self._fold_units(keys, trip, jnp.int32(1))

    def _fold_units(self, keys: _Keys, trip: Callable[..., Any], carry: Any) -> Any:
        units, scores = self.queries.ref.shape[0], self._rows * keys.size
        per_trip = units_per_trip(self._form, units, scores)
        return fold_trips(units, per_trip, trip, carry)

    def _score(self, keys: _Keys, unit: Unit) -> _Scored:
        shape = self._rows, keys.size
        stacked, rows = lax.broadcasted_iota(jnp.int32, shape, 0), jnp.int32(self.queries.rows)
        head, row = lax.div(stacked, rows), lax.rem(stacked, rows)
        at = At(
            self.tile.seq,
            unit.index * self.queries.heads + head,
            self.tile.position + row,
            keys.position + lax.broadcasted_iota(jnp.int32, shape, 1),
        )
        dots = self._matmul(self.queries.ref[unit.index], self._keys(keys, unit), 1)
        variant = self._options(keys, unit)
        at = variant.locate(at, dots, PER_LANE)
        logits = variant.logits(dots, at, PER_LANE)
        return _Scored(self.tile.mask(logits, at, variant) if keys.masked else logits, at, variant)

    def _options(self, keys: _Keys, unit: Unit) -> Variant:
        heads, columns = self.queries.heads, pl.ds(keys.offset, keys.size)

        def per_score(ref: Any) -> jax.Array:
            if ref.shape[0] == 1:
                return jnp.concatenate([ref[0, :, columns]] * heads)
            return ref[pl.ds(unit.index * heads, heads), :, columns].reshape(-1, keys.size)

        variant = self.queries.options(self.variant, unit.index)
        return dataclasses.replace(variant, per_score=jax.tree.map(per_score, keys.block.per_score))

    def _keys(self, keys: _Keys, unit: Unit) -> jax.Array:
        def load(ref: Any, dim: int) -> jax.Array:
            return self._load(ref, dim, keys, unit, self.config.dtype)

        block, form = keys.block, self._form
        k = load(block.k, form.head_dim)
        return jnp.concatenate([load(block.v, form.v_head_dim), k], axis=1) if form.latent else k

    def _values(self, p: jax.Array, keys: _Keys, unit: Unit) -> jax.Array:
        # Masked in float32, since older chips cannot select between 16-bit values.
        dtype = jnp.float32 if keys.masked else self.config.dtype
        v = self._load(keys.block.v, self._form.v_head_dim, keys, unit, dtype)
        if keys.masked:
            v = self.tile.zero_stale(v, keys.position + lax.broadcasted_iota(jnp.int32, v.shape, 0))
        return self._matmul(p, v, 0)

    def _load(self, ref: Any, dim: int, keys: _Keys, unit: Unit, dtype: Any) -> jax.Array:
        rows = pl.ds(keys.offset, keys.size)
        # All units share a latent.
        stored = ref[rows] if self._form.latent else unit.load(ref, self.queries.bundle * dim, rows)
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
