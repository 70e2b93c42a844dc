"""From a block's two products, QK and dP, to its weights and the gradient of QK."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters.partial_eval import dce_jaxpr

from pallas_kernels import mods
from pallas_kernels.gpu.backward.positions import Positions
from pallas_kernels.normaliser import Normaliser
from pallas_kernels.softmax import PER_ROW, RowStats
from pallas_kernels.variant import At, Variant


class _ColumnStats(RowStats):
    """For transposed scores, in which a query is a column."""

    def broadcast(self, stat: jax.Array, like: jax.Array) -> jax.Array:
        return lax.broadcast_in_dim(stat, like.shape, (1,) * stat.ndim)


class Weights(NamedTuple):
    p: jax.Array
    derivative: jax.Array | None  # Of a score by its `dot(q, k)`; None if that is a constant.
    by_slope: Any  # Of a score by its head's ALiBi slope, if asked for.


@dataclasses.dataclass(frozen=True)
class Scores:
    """A block of one head's scores, with the queries as its rows or as its columns."""

    variant: Variant  # Whose `per_head` has scalars.
    seq: jax.Array
    head: jax.Array
    positions: Positions
    masked: bool
    transposed: bool

    @property
    def at(self) -> At:
        held, streamed = self.positions.of_scores()
        return At(self.seq, self.head, *((streamed, held) if self.transposed else (held, streamed)))

    @property
    def stats(self) -> RowStats:
        return _ColumnStats() if self.transposed else PER_ROW

    def masked_logits(self, dots: jax.Array) -> jax.Array:
        at = self.variant.locate(self.at, dots)
        return jnp.where(self._seen(dots), mods.for_gpu(_logits)(self.variant, dots, at), -jnp.inf)

    def weigh(self, dots: jax.Array, normaliser: Normaliser, *, by_slope: bool = False) -> Weights:
        operands = self.variant, dots, self.variant.locate(self.at, dots)
        if _constant_derivative(self.variant) is None:
            logits, derivative = mods.for_gpu(_with_derivative)(*operands)
        else:
            logits, derivative = mods.for_gpu(_logits)(*operands), None
        if not self.masked:
            p = jnp.exp2(logits - self.stats.broadcast(normaliser.shift, logits))
        else:
            seen = self._seen(dots)
            p = normaliser.weights(jnp.where(seen, logits, -jnp.inf), self.stats)
            if self.transposed:  # A stale query's normaliser may be NaN.
                p = _zero_unless(seen, p)
        return Weights(p, derivative, mods.for_gpu(_by_slope)(*operands) if by_slope else None)

    def pull_back(
        self, weights: Weights, d_kept: jax.Array, delta: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The weights that dropout kept, and the gradient of the scores."""
        p, delta = weights.p, self.stats.broadcast(delta, d_kept)
        if not self.variant.dropout_rate:
            return p, p * (d_kept - delta)
        kept = self.variant.drop(p, self.at)
        return kept, kept * d_kept - p * delta

    def to_dots(self, weights: Weights, d_scores: jax.Array) -> jax.Array:
        """The gradient of `dot(q, k)`, but for `left_over_factor`."""
        derivative = weights.derivative
        return self._hide(weights, d_scores if derivative is None else d_scores * derivative)

    def to_slope(self, weights: Weights, d_scores: jax.Array) -> jax.Array:
        """Each query's part of the gradient of the ALiBi slope."""
        return self._hide(weights, d_scores * weights.by_slope).sum(axis=1)

    def _hide(self, weights: Weights, x: jax.Array) -> jax.Array:
        """A zero weight does not stop NaN, from a stale row or from a hidden score's derivative."""
        return _zero_unless(weights.p != 0, x) if self.masked else x

    def _seen(self, dots: jax.Array) -> jax.Array:
        """The tile's own rows need no bounds, since nothing is stored for those outside them."""
        variant, at = self.variant, self.variant.locate(self.at, dots)
        in_range = self.positions.in_range(variant.transposed() if self.transposed else variant)
        return mods.for_gpu(Variant.apply_masks)(variant, in_range, at, dots)


def _zero_unless(keep: jax.Array, x: jax.Array) -> jax.Array:
    # Else the compiler selects after the rounding to 16 bits, which it then cannot do in pairs.
    return lax.optimization_barrier(jnp.where(keep, x, 0))


def left_over_factor(variant: Variant) -> Any:
    """A derivative that is the same for all scores is applied once, to their sum."""
    constant = _constant_derivative(variant)
    return 1 if constant is None else mods.for_gpu(constant)()


def _logits(variant: Variant, dots: jax.Array, at: At) -> jax.Array:
    return variant.logits(dots, at)


def _with_derivative(variant: Variant, dots: jax.Array, at: At) -> tuple[jax.Array, jax.Array]:
    """Base-2 logits, and the derivative of the natural ones. They are elementwise in `dots`."""
    tangent = jnp.full_like(dots, math.log(2))
    return jax.jvp(lambda x: variant.logits(x, at), (dots,), (tangent,))


def _by_slope(variant: Variant, dots: jax.Array, at: At) -> jax.Array:
    def logits(slope: jax.Array) -> jax.Array:
        per_head = variant.per_head._replace(slope=slope)
        return dataclasses.replace(variant, per_head=per_head).logits(dots, at)

    return jax.jvp(logits, (variant.per_head.slope,), (jnp.float32(math.log(2)),))[1]


def _constant_derivative(variant: Variant) -> Callable[[], jax.Array] | None:
    """A function that gives the scores' derivative, if that depends on no array."""
    index: Any = jax.ShapeDtypeStruct((), jnp.int32)
    scalars = jax.tree.map(lambda x: jax.ShapeDtypeStruct((), x.dtype), variant)
    traced = jax.make_jaxpr(_with_derivative)(
        scalars, jax.ShapeDtypeStruct((), jnp.float32), At(*[index] * len(At._fields))
    )
    jaxpr, needs = dce_jaxpr(traced.jaxpr, [False, True])
    return None if any(needs) else lambda: jax.core.eval_jaxpr(jaxpr, traced.consts)[0]
