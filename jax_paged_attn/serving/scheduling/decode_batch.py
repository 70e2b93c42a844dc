"""The generations that simply take one token a step, which is nearly all of them."""

import numpy as np

from jax_paged_attn.serving.scheduling.generation import Generation, Placement
from jax_paged_attn.serving.scheduling.plan import Plan


class Decoders:
    """They move on together, as arrays, so a step spends time only on those at a page's end.

    A member's `Placement.cached` is out of date, except just after `due` or `leave`.
    """

    def __init__(self, max_seqs: int) -> None:
        self.generations: list[Generation] = []  # Oldest first.
        self._places: list[Placement] = []
        self._seats = np.zeros(0, np.int32)
        # By seat: the tokens cached, how many its pages allow, and its place in the latest draws.
        self._cached, self._until, self._draw = np.zeros((3, max_seqs), np.int32)

    def join(self, generation: Generation, place: Placement, draw: int) -> None:
        self.generations.append(generation)
        self._places.append(place)
        self._seats = np.concatenate([self._seats, [place.seat]], dtype=np.int32)
        self._cached[place.seat], self._draw[place.seat] = place.cached, draw

    def leave(self, place: Placement) -> None:
        if place in self._places:
            index = self._places.index(place)
            del self.generations[index], self._places[index]
            self._seats = self._seats[self._seats != place.seat]
            place.cached = self._cached.item(place.seat)

    def allow(self, place: Placement, length: int) -> None:
        self._until[place.seat] = length

    def due(self) -> list[tuple[Generation, Placement]]:
        """Those that have come to the length that they were allowed."""
        (indices,) = (self._cached >= self._until).take(self._seats).nonzero()
        due = [(self.generations[i], self._places[i]) for i in indices.tolist()]
        for _, place in due:
            place.cached = self._cached.item(place.seat)
        return due

    def advance(self) -> Plan:
        """A plan that feeds each its latest draw."""
        plan, seats = Plan(self.generations.copy()), self._seats
        self._cached[seats] = kv_lens = self._cached.take(seats) + 1
        plan.seats.frombytes(seats.tobytes())
        plan.kv_lens.frombytes(kv_lens.tobytes())
        plan.tokens.frombytes((~self._draw.take(seats)).tobytes())
        self._draw[seats] = np.arange(len(seats))
        return plan
