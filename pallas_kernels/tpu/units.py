"""The units of a KV block, and the loop over them.

A unit is the heads that share one QK and one PV matmul: a KV head with its query heads, several KV
heads fused in decode, or some of a latent's query heads in prefill.
"""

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
    """The `nth` of the `unroll` units in one iteration of the loop."""

    iteration: jax.Array | None  # None if the loop is unrolled in full.
    nth: int
    unroll: int

    @property
    def index(self) -> jax.Array | int:
        return self.nth if self.iteration is None else self.iteration * self.unroll + self.nth

    def columns(self, ref: Any, width: int) -> tuple[Any, int]:
        """A view of `ref`, and the static offset in it of this unit's `width` columns.

        Mosaic takes a traced column offset only on a lane boundary.
        """
        if self.iteration is not None:
            span = self.unroll * width
            ref = ref.at[:, pl.ds(pl.multiple_of(self.iteration * span, LANES), span)]
        return ref, self.nth * width

    def load(self, ref: Any, width: int, rows: Any = slice(None)) -> jax.Array:
        view, offset = self.columns(ref, width)
        return view[rows, offset : offset + width]


def loop_over_units(count: int, unroll: int, body: Callable[[list[Unit], T], T], carry: T) -> T:
    """Calls `body(units, carry)` for `count` units, `unroll` at a time."""

    def one(iteration: jax.Array | None, carry: T) -> T:
        return body([Unit(iteration, nth, unroll) for nth in range(unroll)], carry)

    return one(None, carry) if count == unroll else lax.fori_loop(0, count // unroll, one, carry)


def software_pipeline(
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
