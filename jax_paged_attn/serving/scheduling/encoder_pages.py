"""The pages that hold the K and V of each running request's encoder output."""

import array

import numpy as np

from jax_paged_attn.serving.config.limits import Limits
from jax_paged_attn.serving.scheduling.continuation import Allocation, Continuation, EncoderInput
from jax_paged_attn.serving.scheduling.keys import root_key
from jax_paged_attn.serving.scheduling.kind import CachedPrefix, CacheKind
from jax_paged_attn.serving.scheduling.output import EncoderRun
from jax_paged_attn.serving.scheduling.pool import PagePool


class EncoderPages(CacheKind):
    """An input's pages are written once, and shared by every continuation that has that input.

    They stay listed when they are freed. Only a request that has never started can evict them, and
    it waits behind all that have. So a preempted request finds its own, and is not encoded again.
    """

    def __init__(self, limits: Limits, prefix_caching: bool) -> None:
        self.pool, self._limits = PagePool(limits.num_encoder_pages), limits
        self._prefix_caching = prefix_caching
        # By request slot: the encoder's positions, and then the pages that hold them.
        self._rows = np.zeros((limits.max_seqs, 1 + limits.encoder_width), np.int32)
        self._runs: list[EncoderRun] = []

    def take_runs(self) -> list[EncoderRun]:
        """What the encoder must write before the next step."""
        runs, self._runs = self._runs, []
        return runs

    def rows(self, request_slots: "array.array[int]") -> np.ndarray:
        return self._rows.take(request_slots, axis=0)

    def hits(self, keys: list[bytes], counts: list[int]) -> list[int]:
        return counts  # The keys depend on the input, and the encoder can always run again.

    def can_share(self, continuation: Continuation, prefix: CachedPrefix) -> bool:
        return True

    def has_room(self, continuation: Continuation, prefix: CachedPrefix) -> bool:
        keys = self._keys(continuation)
        return len(keys) <= self.pool.num_free or bool(self._find(keys))

    def start(
        self, continuation: Continuation, allocation: Allocation, prefix: CachedPrefix
    ) -> None:
        keys, given = self._keys(continuation), _input_of(continuation)
        for page in (pages := self._find(keys)):
            self.pool.share(page)
        if not pages:
            for key in keys:
                self.pool.withdraw(key)  # What an eviction has left of them is no use.
            pages = [self.pool.allocate() for _ in keys]
            for page, key in zip(pages, keys, strict=True):
                self.pool.cache_page(page, key)
            self._runs.append(EncoderRun(given.array, pages))
        self._rows[allocation.request_slot, : 1 + len(pages)] = given.positions, *pages

    def reach(self, allocation: Allocation, length: int) -> int:
        return length

    def grow(self, continuation: Continuation, allocation: Allocation, length: int) -> None:
        pass

    def free(self, continuation: Continuation, allocation: Allocation) -> None:
        positions, *pages = self._rows[allocation.request_slot].tolist()
        for page in pages[: self._limits.pages_for(positions)]:
            self.pool.release(page)

    def _keys(self, continuation: Continuation) -> list[bytes]:
        owner = root_key(continuation) if self._prefix_caching else b"%d" % continuation.request_id
        count = self._limits.pages_for(_input_of(continuation).positions)
        return [owner + column.to_bytes(4) for column in range(count)]

    def _find(self, keys: list[bytes]) -> list[int]:
        """All of an input's pages, or none."""
        pages = [page for page in map(self.pool.find, keys) if page is not None]
        return pages if len(pages) == len(keys) else []


def _input_of(continuation: Continuation) -> EncoderInput:
    assert continuation.encoder_input is not None
    return continuation.encoder_input
