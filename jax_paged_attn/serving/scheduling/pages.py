"""The page tables of the caches that have one sliding window, or none."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

from jax_paged_attn.serving.config.limits import Limits
from jax_paged_attn.serving.scheduling.continuation import Allocation, Continuation
from jax_paged_attn.serving.scheduling.host_tier import HostTier
from jax_paged_attn.serving.scheduling.kind import CachedPrefix, CacheKind
from jax_paged_attn.serving.scheduling.pool import PagePool


class TableEdit(NamedTuple):
    """A change to the page tables on the device, which lie one below another."""

    row: int  # The table's index times `max_seqs`, plus the request slot.
    column: int
    page: int


class PageTable(CacheKind):
    """A page that several request slots share is full, and so is never written.

    Entries behind the window are left as they are on the device, since no query reads them.
    """

    def __init__(
        self, limits: Limits, index: int, edits: dict[tuple[int, int], int], host: HostTier | None
    ) -> None:
        """For `limits.pools[index]`. It puts its changes in `edits`, by row and column."""
        self.sizes, self._page_size = limits.pools[index], limits.page_size
        self.pool = PagePool(self.sizes.num_pages, host, index)
        self._first_row, self._edits = index * limits.max_seqs, edits
        self.pages: dict[int, list[int]] = {}  # By request slot. Those behind the window are -1.
        self._first_kept: dict[int, int] = {}
        self.copies: list[tuple[int, int]] = []  # To make before the next step, as `(src, dst)`.

    def hits(self, keys: list[bytes], counts: list[int]) -> list[int]:
        """Under a window, a prefix needs only its last pages."""
        usable, after_gap, wanted = [], 0, set(counts)
        for count, key in enumerate(keys[: counts[-1]], 1):
            if not self.pool.has(key):
                if not self.sizes.span:
                    break
                after_gap = count
            if count in wanted and after_gap <= self._first_visible(count * self._page_size):
                usable.append(count)
        return usable

    def can_share(self, continuation: Continuation, prefix: CachedPrefix) -> bool:
        assert prefix.sibling is not None
        return self._first_kept[prefix.sibling.request_slot] <= self._first_visible(prefix.length)

    def has_room(self, continuation: Continuation, prefix: CachedPrefix) -> bool:
        shared = self._full_pages(continuation, prefix)
        new = max(self.sizes.pages_to_reach(len(continuation.tokens)) - len(shared), 1)
        unheld = sum(page is None or not self.pool.ref_counts[page] for page in shared)
        return new + unheld <= self.pool.num_free

    def start(
        self, continuation: Continuation, allocation: Allocation, prefix: CachedPrefix
    ) -> None:
        """Shares the prefix's full pages. A partial one is about to be written, so it is copied."""
        found, first = self._full_pages(continuation, prefix), self._first_visible(prefix.length)
        for page in found:  # Before any is allocated, which could evict one of these.
            if page is not None:
                self.pool.share(page)
        pages = [
            self._restored(continuation.page_keys[column]) if page is None else page
            for column, page in enumerate(found, first)
        ]
        if prefix.sibling and prefix.length % self._page_size:
            partial = self.pages[prefix.sibling.request_slot][prefix.length // self._page_size]
            pages.append(self.pool.allocate())
            self.copies.append((partial, pages[-1]))
        slot = allocation.request_slot
        self.pages[slot], self._first_kept[slot] = [-1] * first + pages, first
        row = self._first_row + slot
        self._edits.update(((row, column), page) for column, page in enumerate(pages, first))

    def trim(self, allocation: Allocation, position: int) -> None:
        slot = allocation.request_slot
        pages = self.pages[slot]
        for column in range(self._first_kept[slot], self._first_visible(position)):
            # Or one long prompt would push out every window that a later request could start from.
            self.pool.release(pages[column], evict_first=not self._is_wanted(allocation, column))
            pages[column], self._first_kept[slot] = -1, column + 1

    def reach(self, allocation: Allocation, length: int) -> int:
        pages = len(self.pages[allocation.request_slot]) + self.pool.num_free
        return min(length, pages * self._page_size)

    def grow(self, continuation: Continuation, allocation: Allocation, length: int) -> None:
        slot = allocation.request_slot
        pages = self.pages[slot]
        while len(pages) * self._page_size < length:
            self._edits[self._first_row + slot, len(pages)] = page = self.pool.allocate()
            pages.append(page)

    def publish(self, allocation: Allocation, keys: list[bytes], stop: int) -> None:
        pages = self.pages[allocation.request_slot]
        for column in range(allocation.num_cached_pages, stop):
            if pages[column] >= 0:
                self.pool.cache_page(pages[column], keys[column])

    def free(self, continuation: Continuation, allocation: Allocation) -> None:
        slot = allocation.request_slot
        # A page is no use without those before it, so the last should be evicted first.
        for page in reversed(self.pages.pop(slot)[self._first_kept.pop(slot) :]):
            self.pool.release(page)

    def _restored(self, key: bytes) -> int:
        page = self.pool.restore(key)
        self.pool.cache_page(page, key)
        return page

    def _first_visible(self, position: int) -> int:
        return self.sizes.first_visible_page(position)

    def _is_wanted(self, allocation: Allocation, column: int) -> bool:
        """Whether a request that starts at one of its checkpoints would read the page."""
        checkpoints = allocation.checkpoints
        after = bisect.bisect_right(checkpoints, column * self._page_size)
        return after < len(checkpoints) and self._first_visible(checkpoints[after]) <= column

    def _full_pages(self, continuation: Continuation, prefix: CachedPrefix) -> Sequence[int | None]:
        """The prefix's, from the first that is still visible. None is one in host memory."""
        columns = slice(self._first_visible(prefix.length), prefix.length // self._page_size)
        if prefix.sibling:
            return self.pages[prefix.sibling.request_slot][columns]
        return list(map(self.pool.find, continuation.page_keys[columns]))
