"""What the scheduler asks of the device in one step, and the decodes that it starts from."""

import array
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jax_paged_attn.serving.scheduling.continuation import Allocation, Continuation
from jax_paged_attn.serving.scheduling.host_tier import Transfer


def _ints() -> "array.array[int]":
    """Unlike a list, it goes to and from NumPy as one block."""
    return array.array("i")


class EncoderRun(NamedTuple):
    array: np.ndarray
    pages: list[int]  # For its K and V.


@dataclasses.dataclass(slots=True)
class SchedulerOutput:
    """One step's batch. Each continuation samples after its known tokens, and after each draft."""

    continuations: list[Continuation] = dataclasses.field(default_factory=list)
    request_slots: "array.array[int]" = dataclasses.field(default_factory=_ints)
    kv_lens: "array.array[int]" = dataclasses.field(default_factory=_ints)
    q_lens: dict[int, int] = dataclasses.field(default_factory=dict)  # By index, where not 1.
    # The indices of those that start in this step, or start again after a preemption.
    admitted: list[int] = dataclasses.field(default_factory=list)
    drafts: dict[Continuation, list[int]] = dataclasses.field(default_factory=dict)
    # Those whose prompt goes on in a later step, and whose samples are therefore discarded.
    partial_prefills: set[Continuation] = dataclasses.field(default_factory=set)
    preempted: list[Continuation] = dataclasses.field(default_factory=list)

    # Packed. `~i` stands for the previous step's draw `i`, which the host may not have seen yet.
    tokens: "array.array[int]" = dataclasses.field(default_factory=_ints)
    embeds: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)  # By row.
    # Pages to copy before the step runs, as `(src, dst)`, by the index of their pool.
    copies: dict[int, list[tuple[int, int]]] = dataclasses.field(default_factory=dict)
    # To host memory and back, in that order, and before the copies.
    saves: Sequence[Transfer] = ()
    loads: Sequence[Transfer] = ()
    state_rows: np.ndarray | None = None  # `[2, seqs]`: the rows that each writes, and reads.
    encoder_runs: Sequence[EncoderRun] = ()  # To make before the step runs.
    encoder_rows: np.ndarray | None = None  # For each: its encoder's positions, and their pages.

    def add(
        self, continuation: Continuation, request_slot: int, start: int, tokens: list[int]
    ) -> None:
        """Runs `tokens` from position `start`."""
        if continuation.embeds:
            for offset in range(len(tokens)):
                if (embed := continuation.embeds.get(start + offset)) is not None:
                    self.embeds[len(self.tokens) + offset] = embed
        if len(tokens) > 1:
            self.q_lens[len(self.continuations)] = len(tokens)
        self.continuations.append(continuation)
        self.request_slots.append(request_slot)
        self.kv_lens.append(start + len(tokens))
        self.tokens.extend(tokens)


class DecodeBatch:
    """The continuations that simply take one token a step, which is nearly all of them.

    They advance together, as arrays, so a step spends Python time only on those at a page's end.

    A member's `Allocation.num_computed` is out of date, except just after `at_limit` or `leave`.
    """

    def __init__(self, max_seqs: int) -> None:
        self.continuations: list[Continuation] = []  # Oldest first.
        self._allocations: list[Allocation] = []
        self._request_slots = np.zeros(0, np.int32)
        # By request slot: the tokens computed, how many its pages allow, and the index of its
        # latest draw.
        self._num_computed, self._limit, self._draw = np.zeros((3, max_seqs), np.int32)

    def join(self, continuation: Continuation, allocation: Allocation, draw: int) -> None:
        self.continuations.append(continuation)
        self._allocations.append(allocation)
        request_slot = allocation.request_slot
        self._request_slots = np.concatenate([self._request_slots, [request_slot]], dtype=np.int32)
        self._num_computed[request_slot], self._draw[request_slot] = allocation.num_computed, draw

    def leave(self, allocation: Allocation) -> None:
        if allocation in self._allocations:
            index = self._allocations.index(allocation)
            del self.continuations[index], self._allocations[index]
            others = self._request_slots != allocation.request_slot
            self._request_slots = self._request_slots[others]
            allocation.num_computed = self._num_computed.item(allocation.request_slot)

    def set_limit(self, allocation: Allocation, length: int) -> None:
        self._limit[allocation.request_slot] = length

    def at_limit(self) -> list[tuple[Continuation, Allocation]]:
        """Those that have come to the length that they were allowed."""
        (indices,) = (self._num_computed >= self._limit).take(self._request_slots).nonzero()
        at_limit = [(self.continuations[i], self._allocations[i]) for i in indices.tolist()]
        for _, allocation in at_limit:
            allocation.num_computed = self._num_computed.item(allocation.request_slot)
        return at_limit

    def advance(self) -> SchedulerOutput:
        """A step that feeds each its latest draw."""
        scheduled, request_slots = SchedulerOutput(self.continuations.copy()), self._request_slots
        self._num_computed[request_slots] = kv_lens = self._num_computed.take(request_slots) + 1
        scheduled.request_slots.frombytes(request_slots.tobytes())
        scheduled.kv_lens.frombytes(kv_lens.tobytes())
        scheduled.tokens.frombytes((~self._draw.take(request_slots)).tobytes())
        self._draw[request_slots] = np.arange(len(request_slots))
        return scheduled
