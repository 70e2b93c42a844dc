"""What a backward pass divides by, to have the forward pass's weights again.

The LSE is `max + log(sum)` in float32, and so the larger the scores, the less of `log(sum)` is left
in it: nothing, under a bias of -1e9. Such rows get their two terms computed again, and kept apart.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.softmax import LOWEST, PER_ROW, RowStats
from pallas_kernels.variant import LOG2_E

_PRECISE_LSE = 128  # Below this, an LSE's rounding changes a weight by about 1e-5 at most.


def is_coarse(lse: jax.Array) -> jax.Array:
    """Whether an LSE is too large to give its row's weights."""
    return jnp.isfinite(lse) & (abs(lse) > _PRECISE_LSE)


class Normaliser(NamedTuple):
    """A weight is `exp2(logit - shift - log_sum)`. Each field has a value for each query."""

    shift: jax.Array
    log_sum: jax.Array

    @classmethod
    def from_lse(cls, lse: jax.Array) -> "Normaliser":
        """With `log_sum` 0. A row that saw no key gets weights of 0."""
        return cls(jnp.where(lse == -jnp.inf, jnp.inf, lse * LOG2_E), jnp.zeros_like(lse))

    def weights(self, logits: jax.Array, stats: RowStats = PER_ROW) -> jax.Array:
        # Huge logits can be whole units off, where a compiler has rounded them in another order.
        below_max = jnp.minimum(logits - stats.broadcast(self.shift, logits), 0)
        return jnp.exp2(below_max - stats.broadcast(self.log_sum, logits))


class Recount(NamedTuple):
    """The online softmax's running maximum and sum, with no values."""

    max: jax.Array
    sum: jax.Array

    @classmethod
    def start(cls, zeros: jax.Array, sink: Any) -> "Recount":
        """Before any key. `sink` is None, or broadcasts against `zeros`."""
        if sink is None:
            return cls(zeros + LOWEST, zeros)
        logit = zeros + sink * LOG2_E
        top = jnp.maximum(logit, LOWEST)
        return cls(top, jnp.exp2(logit - top))

    def update(self, logits: jax.Array) -> "Recount":
        """Takes in a block of base-2 logits, with -inf for the hidden ones."""
        top = jnp.maximum(self.max, PER_ROW.max(logits))
        p = jnp.exp2(logits - PER_ROW.broadcast(top, logits))
        return Recount(top, jnp.exp2(self.max - top) * self.sum + PER_ROW.partial_sum(p))

    def normaliser(self) -> Normaliser:
        # A row that saw a key has a sum of at least 1, from its largest logit.
        return Normaliser(self.max, jnp.log(jnp.maximum(self.sum, 1)) * LOG2_E)


def sink_weights(sink: jax.Array, normaliser: Normaliser) -> jax.Array:
    """The share of each row that goes to its sink. `sink` broadcasts against the rows."""
    logits = jnp.broadcast_to(sink * LOG2_E, normaliser.shift.shape)
    return normaliser.weights(logits)
