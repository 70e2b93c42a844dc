"""From a block's dot products to its softmax weights."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.gpu.rows import PackedRows
from pallas_kernels.softmax import LOWEST, PER_ROW, Softmax
from pallas_kernels.tiles import Tile
from pallas_kernels.variant import At, Variant

_LARGEST_FOLDED = 4.0  # A larger factor could overflow, times `LOWEST`.
_COARSE_LOGIT = 2.0**22  # From here on, float32 has steps of 0.5 or more.


class Totals(NamedTuple):
    """Each row's largest score so far, and the sum of its weights."""

    max: jax.Array
    sum: jax.Array  # A `partial_sum`.


class Weights(NamedTuple):
    totals: Totals
    decay: jax.Array  # For each row: the factor on the earlier blocks' weights.
    p: jax.Array  # The block's own, in float32.

    def rescaled(self, acc: jax.Array) -> jax.Array:
        return acc * PER_ROW.broadcast(self.decay, acc)


@dataclasses.dataclass(frozen=True)
class Scorer:
    """The online softmax of some rows over a tile's keys, but for the product with V.

    Where the logits are only a multiple of the dot products, the dot products themselves are the
    scores, and that factor is folded into the exponent. One FMA then scales and subtracts.
    """

    tile: Tile
    rows: PackedRows
    variant: Variant  # From `rows.options`.
    block_kv: int
    # The rows again, at a key. A kernel that is short of registers finds them anew for each mask.
    rows_at: Callable[[jax.Array], PackedRows] | None = None
    slack: float = 0.0  # A row's `max` may fall this far behind, in base-2 logits.

    def nothing_seen(self) -> Totals:
        return Totals(*(self.rows.layout.full(self.rows.rows.shape, x) for x in (LOWEST, 0)))

    def weigh(self, block: jax.Array, dots: jax.Array, before: Totals) -> Weights:
        scores = self._scores(block * self.block_kv, dots)
        top = jnp.maximum(before.max, PER_ROW.max(scores))
        if self.slack:
            is_behind = top - before.max > self.slack / (self._folded or 1)
            top = jnp.where(is_behind, top, before.max)
        if self._folded is None:
            decay, exponent = before.max - top, scores - PER_ROW.broadcast(top, scores)
        else:
            factor = _exact_where_coarse(self._folded, top)
            decay = (before.max - top) * factor
            exponent = scores * PER_ROW.broadcast(factor, scores)
            exponent -= PER_ROW.broadcast(top * factor, scores)
        decay, p = jnp.exp2(decay), jnp.exp2(exponent)
        totals = Totals(top, decay * before.sum + self.rows.layout.stats.partial_sum(p))
        return Weights(totals, decay, self.variant.drop(p, self._at(block * self.block_kv, p)))

    def softmax(self, totals: Totals, acc: jax.Array) -> Softmax:
        top = totals.max if self._folded is None else totals.max * self._folded
        return Softmax(top, self.rows.layout.stats.total(totals.sum), acc)

    @property
    def _folded(self) -> float | None:
        factor = self.variant.constant_factor
        return factor if factor is not None and 0 < factor < _LARGEST_FOLDED else None

    def _scores(self, start: jax.Array, dots: jax.Array) -> jax.Array:
        variant = self.variant.map_arrays(per_score=lambda ref: self._block_of(ref, start))
        scores = dots if self._folded else variant.logits(dots, self._at(start, dots))

        def masked() -> jax.Array:
            own = dataclasses.replace(self, rows=self.rows_at(start)) if self.rows_at else self
            return self.tile.mask(scores, own._at(start, scores), variant)

        if variant.mask_mod or variant.max_keys:  # Every block is masked, so a branch is no gain.
            return masked()
        return lax.cond(self.tile.needs_mask(start, self.block_kv), masked, lambda: scores)

    def _at(self, start: jax.Array, like: jax.Array) -> At:
        tile, rows = self.tile, self.rows
        position = rows.token + (tile.base_position - tile.base_row)
        head, position = (PER_ROW.broadcast(x, like) for x in (rows.head, position))
        at = At(tile.seq, head, position, start + rows.layout.iota(like.shape, 1))
        return self.variant.locate(at, like)

    def _block_of(self, ref: Any, start: jax.Array) -> jax.Array:
        """From a bias or a mask, which has a row for each token, or for each token and head."""
        rows, keys = self.rows, pl.ds(pl.multiple_of(start, self.block_kv), self.block_kv)
        places = rows.token if ref.shape[0] == rows.sizes.tokens else rows.in_q
        return rows.layout.gather(ref.at[:, keys], places)


def _exact_where_coarse(factor: float, top: jax.Array) -> jax.Array:
    """The factor for each row, or a power of two near it for a row with enormous scores.

    The FMA does not round its product, but `top * factor` is rounded, so the largest score's
    exponent is that rounding error and not 0. With enormous scores that would overflow. A power of
    two leaves no error, and float32 keeps too little of such scores' differences for it to matter.
    """
    near = 2.0 ** math.floor(math.log2(factor))
    return jnp.where(abs(top) < _COARSE_LOGIT / factor, factor, near).astype(jnp.float32)
