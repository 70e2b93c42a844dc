"""The matmuls of a block, one for each KV head or bundle of heads, and the loop over them."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.pages import LANES

T = TypeVar("T")
W = TypeVar("W")


@dataclasses.dataclass(frozen=True)
class Unit:
    """Place `nth` in a trip of a loop that unrolls `per_trip` units. No trip means no loop."""

    trip: jax.Array | None
    nth: int
    per_trip: int

    @property
    def index(self) -> jax.Array | int:
        return self.nth if self.trip is None else self.trip * self.per_trip + self.nth

    def columns(self, ref: Any, width: int) -> tuple[Any, int]:
        """A view of `ref`, and the static offset in it of this unit's `width` columns.

        Mosaic takes a traced column offset only on a lane boundary.
        """
        if self.trip is not None:
            span = self.per_trip * width
            ref = ref.at[:, pl.ds(pl.multiple_of(self.trip * span, LANES), span)]
        return ref, self.nth * width

    def load(self, ref: Any, width: int, rows: Any = slice(None)) -> jax.Array:
        view, offset = self.columns(ref, width)
        return view[rows, offset : offset + width]


def fold_trips(count: int, per_trip: int, body: Callable[[list[Unit], T], T], carry: T) -> T:
    """Calls `body(units, carry)` for `count` units, `per_trip` at a time."""

    def one(trip: jax.Array | None, carry: T) -> T:
        return body([Unit(trip, nth, per_trip) for nth in range(per_trip)], carry)

    return (
        one(None, carry) if count == per_trip else lax.fori_loop(0, count // per_trip, one, carry)
    )


def staggered(
    work: list[W], ahead: int, first: Callable[[W], T], second: Callable[[W, T], None]
) -> None:
    """Calls `second(item, first(item))` for each item, with `first` running `ahead` items early.

    The compiler keeps roughly to program order, so this is what feeds the MXU during a softmax.
    """
    pending = collections.deque(first(item) for item in work[:ahead])
    for nth, item in enumerate(work):
        if nth + ahead < len(work):
            pending.append(first(work[nth + ahead]))
        second(item, pending.popleft())
