"""Online softmax, and the merge of partial results."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

# The running maximum starts finite, so that a row with no visible key never forms inf - inf.
LOWEST = -1e38
SAFE_SUM = 2.0**60  # Weights that sum to less leave room in float32 to multiply them by V.


class RowStats:
    """The layout of a per-row statistic, such as the running maximum: here, a plain vector.

    The TPU kernels use a subclass that repeats each value across the lanes.
    """

    def max(self, x: jax.Array) -> jax.Array:
        return x.max(axis=-1)

    def partial_sum(self, x: jax.Array) -> jax.Array:
        """Sums as far as is cheap. `total` completes it, once per tile."""
        return x.sum(axis=-1)

    def total(self, partial: jax.Array) -> jax.Array:
        return partial

    def broadcast(self, stat: jax.Array, like: jax.Array) -> jax.Array:
        """Repeats each row's value across the columns of `like`."""
        return lax.broadcast_in_dim(stat, like.shape, tuple(range(stat.ndim)))


PER_ROW = RowStats()


class Softmax(NamedTuple):
    """The online softmax's state: running maximum, sum of weights, and weighted sum of values.

    All are float32. They start as `(LOWEST, 0, 0)`.
    """

    max: jax.Array
    sum: jax.Array
    acc: jax.Array

    def update(
        self,
        logits: jax.Array,
        add_values: Callable[[jax.Array, jax.Array], jax.Array],
        stats: RowStats = PER_ROW,
    ) -> "Softmax":
        """Takes in a block of base-2 logits. `add_values(acc, p)` returns `acc + p @ v`."""
        top = jnp.maximum(self.max, stats.max(logits))
        decay = jnp.exp2(self.max - top)
        p = jnp.exp2(logits - stats.broadcast(top, logits))
        total = decay * self.sum + stats.partial_sum(p)
        return Softmax(top, total, add_values(self.acc * stats.broadcast(decay, self.acc), p))

    def optimistic_weights(
        self, logits: jax.Array, stats: RowStats = PER_ROW
    ) -> tuple[jax.Array, jax.Array]:
        """A block's weights and the new `sum`, against the old `max`. They may overflow."""
        p = jnp.exp2(logits - stats.broadcast(self.max, logits))
        return p, self.sum + stats.partial_sum(p)

    def output(self, stats: RowStats = PER_ROW) -> jax.Array:
        """The weighted mean of the values, or 0 for a row that saw no key."""
        # A row that saw a key has a total of at least 1, from its largest logit.
        return self.acc * stats.broadcast(1 / jnp.maximum(stats.total(self.sum), 0.5), self.acc)

    def lse(self, stats: RowStats = PER_ROW) -> jax.Array:
        """The natural logarithm of the normaliser, or -inf for a row that saw no key."""
        return self.max * math.log(2) + jnp.log(stats.total(self.sum))


class Attended(NamedTuple):
    """A kernel's result. `lse` lacks the last axis of `out`, and is None unless asked for."""

    out: jax.Array
    lse: jax.Array | None

    def keep(self, rows: jax.Array) -> "Attended":
        """Keeps the rows in the mask. The others get 0 and -inf, as if they saw no key."""
        lse = None if self.lse is None else jnp.where(rows[:, None], self.lse, -jnp.inf)
        return Attended(jnp.where(rows[:, None, None], self.out, 0), lse)


def merge(outs: jax.Array, lses: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Combines float32 results over disjoint sets of keys, stacked along the first axis."""
    top = jnp.maximum(lses.max(axis=0), LOWEST)
    weights = jnp.exp(lses - top)
    total = weights.sum(axis=0)
    outs = jnp.where(jnp.isneginf(lses)[..., None], 0, outs)  # An empty part may hold NaN.
    out = (outs * weights[..., None]).sum(axis=0) / jnp.maximum(total, 0.5)[..., None]
    return out, top + jnp.log(total)
