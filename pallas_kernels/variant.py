"""What a query sees, and how its scores change.

Every tiled backend traces these same functions, so an attention option is written here once:
as a step in `logits`, as a rule in `visible`, and, where it hides whole blocks, in `key_range`.
An option that is off is None, and leaves no trace.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree import static

from pallas_kernels import dropout
from pallas_kernels.softmax import LOWEST, PER_ROW, Attended, RowStats

LOG2_E = math.log2(math.e)
_NOT_ON_SCORES = (
    *("is_causal", "window", "skips_prefix", "always_masks"),
    *("mask_mod", "origin", "per_row"),
)
Window = tuple[int | None, int | None]  # How far a query sees to its left and its right.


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
    unmasked_start: jax.Array  # Every query sees every key in here: those need no mask.
    unmasked_stop: jax.Array


class PerHead(NamedTuple):
    """The options' arrays that have a value for each query head, as `[Hq]`."""

    score_factor: Any = None  # On the scores: the scales of Q and K.
    slope: Any = None  # ALiBi's.
    sink: Any = None
    out_factor: Any = None  # On the output: the scale of V, over that of the output.
    seed: Any = None  # For dropout.
    head: Any = None  # Its number among all heads, where the call has a shard of them.


class PerRow(NamedTuple):
    """Each query row's sequence and position, as `[T]`, where a tile mixes several sequences."""

    seq: Any = None
    q_pos: Any = None


class PerScore(NamedTuple):
    """The options' arrays that have a value for each score, as `[T, Hq or 1, keys]`."""

    bias: Any = None
    mask: Any = None  # 0 hides a key.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Variant:
    """The options of an attention call.

    A kernel takes it as an operand, and with `map_arrays` narrows its arrays to the block at hand.
    """

    scale: float = static()
    is_causal: bool = static(default=True)
    window: Window = static(default=(None, None))
    logits_soft_cap: float | None = static(default=None)
    sqrt_alibi: bool = static(default=False)
    dropout_rate: float = static(default=0.0)
    max_keys: int | None = static(default=None)  # The width of `per_score`; later keys are hidden.
    skips_prefix: bool = static(default=False)  # Whether sequences have a `kv_start`.
    always_masks: bool = static(default=False)  # Whether every block takes the masked path.
    score_mod: Any = None  # Each is a `Partial`, whose arguments are arrays that it closed over.
    mask_mod: Any = None
    origin: Any = None  # `[seqs]`: the position of each first key, where that is not 0.
    per_head: PerHead = PerHead()  # noqa: RUF009
    per_row: PerRow = PerRow()  # noqa: RUF009
    per_score: PerScore = PerScore()  # noqa: RUF009

    def map_arrays(self, **parts: Callable[[Any], Any] | None) -> "Variant":
        """Applies a function to each array of `per_head`, `per_row` or `per_score`.

        None in place of a function drops those arrays. The methods below expect `per_head` and
        `per_row` laid out as row statistics, and `per_score` as the scores are.
        """
        changed = {
            name: jax.tree.map(take or (lambda _: None), getattr(self, name))
            for name, take in parts.items()
        }
        return dataclasses.replace(self, **changed)

    def locate(self, at: At, like: jax.Array, stats: RowStats = PER_ROW) -> At:
        """Corrects `at` for rows from outside their tile's sequence, and for a shard of heads."""
        fields = self.per_row._asdict() | {"head": self.per_head.head}
        given = {name: x for name, x in fields.items() if x is not None}
        return at._replace(**{name: stats.broadcast(x, like) for name, x in given.items()})

    def logits(self, dots: jax.Array, at: At, stats: RowStats = PER_ROW) -> jax.Array:
        """Turns `dot(q, k)` into logits in base 2, the base that the chips exponentiate in."""
        heads, cap = self.per_head, self.logits_soft_cap
        # The change of base is folded into the constants, unless a mod must see plain scores.
        unit = LOG2_E if self.score_mod is None else 1.0
        factor = self.scale * (unit if cap is None else 1 / cap)
        if heads.score_factor is None:
            scores = dots * factor
        else:
            scores = dots * stats.broadcast(heads.score_factor * factor, dots)
        if cap is not None:
            scores = jnp.tanh(scores) * (cap * unit)
        if heads.slope is not None:
            distance = abs(at.q_pos - at.kv_pos).astype(jnp.float32)
            distance = jnp.sqrt(distance) if self.sqrt_alibi else distance
            scores -= stats.broadcast(heads.slope * unit, dots) * distance
        if self.per_score.bias is not None:
            scores += self.per_score.bias.astype(jnp.float32) * unit
        if self.score_mod is not None:
            changed = self.score_mod(scores, _for_mod(self._from_origin(at), dots))
            scores = jnp.broadcast_to(changed, dots.shape).astype(jnp.float32) * LOG2_E
        return scores

    @property
    def constant_factor(self) -> float | None:
        """The number that `logits` multiplies by, or None if it may do more than that."""
        others = self.per_head._replace(sink=None, out_factor=None, seed=None, head=None)
        on_scores = dataclasses.replace(
            self, per_head=others, **{name: getattr(Variant, name) for name in _NOT_ON_SCORES}
        )
        plain: object = jax.tree.structure(Variant(self.scale))
        return self.scale * LOG2_E if plain == jax.tree.structure(on_scores) else None

    def visible(
        self, at: At, key_start: jax.Array, key_stop: jax.Array, like: jax.Array
    ) -> jax.Array:
        """Which keys each query sees, given its tile's range."""
        left, right = self._causal_window
        visible = at.kv_pos < key_stop
        if self.skips_prefix:
            visible &= at.kv_pos >= key_start
        if left is not None:
            visible &= at.kv_pos >= at.q_pos - left
        if right is not None:
            visible &= at.kv_pos <= (at.q_pos + right if right else at.q_pos)
        return self.apply_masks(visible, at, like)

    def apply_masks(self, visible: jax.Array, at: At, like: jax.Array) -> jax.Array:
        """Narrows `visible` by the rules that one query's `key_range` does not express."""
        if self.per_score.mask is not None:
            visible &= self.per_score.mask.astype(jnp.int32) != 0
        if self.mask_mod is not None:
            visible &= self.mask_mod(_for_mod(self._from_origin(at), like))
        return visible

    def key_range(self, first_pos: jax.Array, last_pos: jax.Array, kv_len: jax.Array) -> KeyRange:
        """Bounds `visible` for the queries at `first_pos` to `last_pos`, both included."""
        if self.max_keys is not None:
            kv_len = jnp.minimum(kv_len, self.max_keys)
        (left, right), zero = self._causal_window, jnp.zeros_like(kv_len)
        start, stop, unmasked_start, unmasked_stop = zero, kv_len, zero, kv_len
        if right is not None:
            stop, unmasked_stop = (
                jnp.clip(p + (right + 1), 0, kv_len) for p in (last_pos, first_pos)
            )
        if left is not None:
            start, unmasked_start = (jnp.clip(p - left, 0, stop) for p in (first_pos, last_pos))
        if self.always_masks or self.mask_mod is not None or self.max_keys is not None:
            unmasked_stop = zero
        return KeyRange(start, stop, unmasked_start, unmasked_stop)

    def transposed(self) -> "Variant":
        """For `key_range` alone, which then bounds the queries that see a run of keys."""
        left, right = self._causal_window
        return dataclasses.replace(self, is_causal=False, window=(right, left))

    def drop(self, weights: jax.Array, at: At, stats: RowStats = PER_ROW) -> jax.Array:
        """Applies dropout to the weights that multiply V. The normaliser sums them all."""
        if not self.dropout_rate:
            return weights
        seed, at = stats.broadcast(self.per_head.seed, weights), self._from_origin(at)
        kept = dropout.keeps(seed, at.seq, at.q_pos, at.kv_pos, self.dropout_rate)
        return jnp.where(kept, weights * (1 / (1 - self.dropout_rate)), 0)

    def finish(self, out: jax.Array, lse: jax.Array, stats: RowStats = PER_ROW) -> Attended:
        """Applies sinks and the output's scale: once to a row, after all its keys."""
        factor, sink = self.per_head.out_factor, self.per_head.sink
        if sink is not None:
            top = jnp.maximum(jnp.maximum(lse, sink), LOWEST)
            own = jnp.exp(lse - top)
            total = own + jnp.exp(sink - top)
            share, lse = own / jnp.maximum(total, 0.5), top + jnp.log(total)
            factor = share if factor is None else factor * share
        return Attended(out if factor is None else out * stats.broadcast(factor, out), lse)

    def _from_origin(self, at: At) -> At:
        if self.origin is None:
            return at
        origin = self.origin[at.seq]
        return at._replace(q_pos=at.q_pos - origin, kv_pos=at.kv_pos - origin)

    @property
    def _causal_window(self) -> Window:
        """`window` with causality folded in, as a right bound of 0."""
        return self.window[0], 0 if self.is_causal else self.window[1]


def _for_mod(at: At, scores: jax.Array) -> At:
    """Broadcasts scalar fields: a TPU's scalar unit lacks most of what a user's mod might call."""
    return At(*(lax.broadcast(x, scores.shape) if x.ndim == 0 else x for x in at))
