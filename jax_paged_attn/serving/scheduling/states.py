"""The rows of a model's `StateCache`s: one for each running continuation, and snapshots."""

import array

import numpy as np

from jax_paged_attn.serving.config.limits import Limits
from jax_paged_attn.serving.scheduling.continuation import Allocation, Continuation
from jax_paged_attn.serving.scheduling.host_tier import HostTier
from jax_paged_attn.serving.scheduling.keys import page_keys
from jax_paged_attn.serving.scheduling.kind import CachedPrefix, CacheKind
from jax_paged_attn.serving.scheduling.pool import PagePool


class StateRows(CacheKind):
    """A snapshot is a row that a step left at the end of a page, listed under that page's key.

    Nothing is copied: the next step reads the snapshot and writes another row. Since a step reads
    before it writes, a snapshot need not be held for that, but it cannot serve the step that makes
    it. A continuation keeps those at its checkpoints and the latest of the others.
    """

    def __init__(self, limits: Limits, host: HostTier | None) -> None:
        self.pool = PagePool(limits.num_states, host, len(limits.pools))
        self._page_size = limits.page_size
        # By request slot: the row that its next step writes, and the one that it reads.
        self._rows = np.zeros((2, limits.max_seqs), np.int32)
        self._settled: dict[int, int] = {}  # The last length that was looked at for a snapshot.
        self._latest: dict[int, bytes] = {}  # The key of the snapshot that its next will replace.
        self._replaceable: set[bytes] = set()  # Those of `_latest` that no other has come to.

    def take_rows(self, request_slots: "array.array[int]") -> np.ndarray:
        """For a step: the rows that each writes and reads, as `[2, seqs]`."""
        rows = self._rows.take(request_slots, axis=1)
        self._rows[1] = self._rows[0]
        return rows

    def hits(self, keys: list[bytes], counts: list[int]) -> list[int]:
        return [count for count in counts if self.pool.has(keys[count - 1])]

    def can_share(self, continuation: Continuation, prefix: CachedPrefix) -> bool:
        return self.pool.has(self._key(continuation, prefix.length))

    def has_room(self, continuation: Continuation, prefix: CachedPrefix) -> bool:
        """A load from host memory precedes the step, so it waits if the step reads its row."""
        if not self.pool.num_free:
            return False
        loads = prefix.length and self.pool.find(self._key(continuation, prefix.length)) is None
        return not (loads and self.pool.next_free in self._rows[1, list(self._settled)])

    def start(
        self, continuation: Continuation, allocation: Allocation, prefix: CachedPrefix
    ) -> None:
        key = self._key(continuation, prefix.length) if prefix.length else None
        source, slot = None if key is None else self._keep(key), allocation.request_slot
        row = self.pool.restore(key) if key and source is None else self.pool.allocate()
        self._rows[:, slot] = row, row if source is None else source
        self._settled[slot] = prefix.length

    def reach(self, allocation: Allocation, length: int) -> int:
        """A chunk must end at a checkpoint, or there would be no state from there."""
        for checkpoint in allocation.checkpoints:
            if allocation.num_computed < checkpoint < length:
                return checkpoint
        return length

    def grow(self, continuation: Continuation, allocation: Allocation, length: int) -> None:
        if (key := self._new_snapshot(continuation, allocation)) is None:
            return
        slot = allocation.request_slot
        if (replaced := self._latest.pop(slot, None)) in self._replaceable:
            self._replaceable.remove(replaced)
            self.pool.withdraw(replaced)
        if not self.pool.num_free:
            return
        row, self._rows[0, slot] = self._rows.item(0, slot), self.pool.allocate()
        self.pool.cache_page(row, key)
        self.pool.release(row)
        if allocation.num_computed not in allocation.checkpoints:
            self._latest[slot] = key
            self._replaceable.add(key)

    def free(self, continuation: Continuation, allocation: Allocation) -> None:
        slot = allocation.request_slot
        row = self._rows.item(0, slot)
        if key := self._new_snapshot(continuation, allocation):
            self.pool.cache_page(row, key)
        elif slot in self._latest:
            self._keep(self._latest[slot])  # It is where the conversation's next turn will start.
        self.pool.release(row)
        self._replaceable.discard(self._latest.pop(slot, b""))
        del self._settled[slot]

    def _new_snapshot(self, continuation: Continuation, allocation: Allocation) -> bytes | None:
        """The key for its state as it is now, if that is wanted and not yet listed."""
        length, slot = allocation.num_computed, allocation.request_slot
        if length % self._page_size or not self._settled[slot] < length <= len(continuation.tokens):
            return None
        self._settled[slot] = length
        if not (allocation.is_cacheable or length in allocation.checkpoints):
            return None
        key = self._key(continuation, length)
        return key if self._keep(key) is None else None

    def _keep(self, key: bytes) -> int | None:
        """A snapshot's row, if there is one. It now counts as just used, and is not replaced."""
        if (row := self.pool.find(key)) is not None:
            self._replaceable.discard(key)
            self.pool.share(row)
            self.pool.release(row)
        return row

    def _key(self, continuation: Continuation, length: int) -> bytes:
        count = length // self._page_size
        return page_keys(continuation, count, self._page_size)[count - 1]
