"""What a query sees, and how its scores change.

Every tiled backend traces these same functions, so an attention option is written here once:
as a step in `logits`, as a rule in `visible`, and, where it hides whole blocks, in `key_range`.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

LOG2_E = math.log2(math.e)


class At(NamedTuple):
    """Where each score sits. Every field is int32 and broadcasts against the scores."""

    seq: jax.Array
    head: jax.Array  # The query head.
    q_pos: jax.Array
    kv_pos: jax.Array


class KeyRange(NamedTuple):
    """The keys of a run of queries, as half-open ranges of positions."""

    start: jax.Array  # No query sees a key outside [start, stop): those are never fetched.
    stop: jax.Array
    clear_start: jax.Array  # Every query sees every key in here: those need no mask.
    clear_stop: jax.Array


@dataclasses.dataclass(frozen=True)
class Variant:
    """The static options of an attention call."""

    scale: float
    is_causal: bool = True

    def logits(self, dots: jax.Array, at: At) -> jax.Array:
        """Turns `dot(q, k)` into logits in base 2, the base that the chips exponentiate in."""
        return dots * (self.scale * LOG2_E)

    def visible(self, at: At, kv_len: jax.Array) -> jax.Array:
        """Which keys each query sees."""
        visible = at.kv_pos < kv_len
        if self.is_causal:
            visible &= at.kv_pos <= at.q_pos
        return visible

    def key_range(self, first_pos: jax.Array, last_pos: jax.Array, kv_len: jax.Array) -> KeyRange:
        """Bounds `visible` for the queries at `first_pos` to `last_pos`, both included."""
        zero = jnp.zeros_like(kv_len)
        if self.is_causal:
            stop, clear_stop = (jnp.clip(pos + 1, 0, kv_len) for pos in (last_pos, first_pos))
            return KeyRange(zero, stop, zero, clear_stop)
        return KeyRange(zero, kv_len, zero, kv_len)

    def mask(self, logits: jax.Array, at: At, kv_len: jax.Array) -> jax.Array:
        """Hides keys by selection, not by addition, so that a NaN key is hidden too."""
        return jnp.where(self.visible(at, kv_len), logits, -jnp.inf)
