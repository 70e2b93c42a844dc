"""Which pages each continuation holds, which are free, and which hold a known prefix."""

import array
import collections
import hashlib
from typing import NamedTuple

from jax_paged_attn.serving.config.limits import Limits
from jax_paged_attn.serving.scheduling.continuation import Allocation, Continuation


class PagePool:
    """Reference-counted pages, in constant time.

    A page that is cached under a key keeps its contents when its count falls to 0, and can be found
    again until it is evicted to hold something else. The least recently used is evicted first.
    """

    def __init__(self, num_pages: int) -> None:
        self.ref_counts = [0] * num_pages
        self._unused = list(reversed(range(num_pages)))  # Free, and holding no prefix.
        self._evictable = collections.OrderedDict[int, None]()  # Free, and oldest first.
        self._by_key: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._unused) + len(self._evictable)

    @property
    def num_evictable(self) -> int:
        """Free pages that still hold a prefix."""
        return len(self._evictable)

    def allocate(self) -> int:
        if self._unused:
            page = self._unused.pop()
        else:
            page, _ = self._evictable.popitem(last=False)
            del self._by_key[self._key_of.pop(page)]
        self.ref_counts[page] = 1
        return page

    def share(self, page: int) -> None:
        self._evictable.pop(page, None)
        self.ref_counts[page] += 1

    def release(self, page: int) -> None:
        self.ref_counts[page] -= 1
        if self.ref_counts[page]:
            return
        if page in self._key_of:
            self._evictable[page] = None
        else:
            self._unused.append(page)

    def cache_page(self, page: int, key: bytes) -> None:
        """Lists a full page under its key, unless another has that. It is never written again."""
        if key not in self._by_key:
            self._by_key[key], self._key_of[page] = page, key

    def forget(self) -> None:
        """Withdraws every key. This alone takes time in proportion to the pool."""
        self._unused += self._evictable
        self._evictable, self._by_key, self._key_of = collections.OrderedDict(), {}, {}

    def find(self, key: bytes) -> int | None:
        return self._by_key.get(key)


def page_keys(continuation: Continuation, count: int, page_size: int) -> list[bytes]:
    """At least `count` keys, each a digest of all that its page's K and V depend on.

    That is the salt, and every token and embedding up to the page's end. The weights are left
    out, since the engine empties the cache when they change.
    """
    keys = continuation.page_keys
    if len(keys) >= count:
        return keys
    key, first = keys[-1] if keys else _root(continuation), len(keys) * page_size
    tokens = array.array("i", continuation.tokens[first : count * page_size])
    for start in range(0, len(tokens), page_size):
        content = key + tokens[start : start + page_size].tobytes()
        if continuation.embeds:
            for offset in range(page_size):
                if (embed := continuation.embeds.get(first + start + offset)) is not None:
                    content += offset.to_bytes(4) + embed.tobytes()
        key = hashlib.blake2b(content, digest_size=32).digest()
        keys.append(key)
    return keys


def _root(continuation: Continuation) -> bytes:
    return hashlib.blake2b(ascii(continuation.params.cache_salt).encode(), digest_size=32).digest()


class TableEdit(NamedTuple):
    """A change to the page table on the device."""

    request_slot: int
    column: int
    page: int


class CachedPrefix(NamedTuple):
    """Leading tokens whose K and V are already in the pool."""

    length: int
    pages: list[int]  # Those behind the window are -1. The last may be only partly the prefix's.


class KVCacheManager:
    """The page tables of the running continuations, over one `PagePool`.

    A page that several of them share is full, and so is never written.
    """

    def __init__(self, limits: Limits, *, prefix_caching: bool) -> None:
        self.limits, self._prefix_caching = limits, prefix_caching
        self.pool = PagePool(limits.num_pages)
        self.free_request_slots = list(reversed(range(limits.max_seqs)))
        self.edits: dict[tuple[int, int], int] = {}  # By request slot and column.

    def take_edits(self) -> list[TableEdit]:
        """The changes since the last call."""
        edits, self.edits = self.edits, {}
        return [TableEdit(*entry, page) for entry, page in edits.items()]

    def cached_prefix(self, continuation: Continuation) -> CachedPrefix:
        """The longest in the prefix cache that leaves a token to compute, for its logits."""
        size = self.limits.page_size
        most = (len(continuation.tokens) - 1) // size if self._prefix_caching else 0
        found: list[int] = []
        usable = after_gap = 0
        for key in page_keys(continuation, most, size)[:most]:
            page = self.pool.find(key)
            if page is None and not self.limits.window:
                break
            found.append(-1 if page is None else page)
            if page is None:
                after_gap = len(found)
            elif after_gap <= self.limits.first_visible_page(len(found) * size):
                usable = len(found)
        return self._visible(usable * size, found)

    def prefix_of(self, allocation: Allocation, length: int) -> CachedPrefix | None:
        """A running continuation's first `length` tokens, if it still has those that matter."""
        if allocation.first_kept_page > self.limits.first_visible_page(length):
            return None
        return self._visible(length, allocation.pages)

    def _visible(self, length: int, pages: list[int]) -> CachedPrefix:
        first = self.limits.first_visible_page(length)
        return CachedPrefix(length, [-1] * first + pages[first : self.limits.pages_for(length)])

    def has_room(self, continuation: Continuation, prefix: CachedPrefix) -> bool:
        """Whether the free pages would take it from `prefix` to the end of its tokens."""
        shared = [p for p in prefix.pages[: prefix.length // self.limits.page_size] if p >= 0]
        new = max(self.limits.pages_to_reach(len(continuation.tokens)) - len(shared), 1)
        return new + sum(not self.pool.ref_counts[page] for page in shared) <= self.pool.num_free

    def allocate(self, prefix: CachedPrefix, copies: list[tuple[int, int]]) -> Allocation:
        """Shares the prefix's full pages. A partial one is about to be written, so it is copied."""
        whole = prefix.length // self.limits.page_size
        pages = prefix.pages[:whole]
        first_kept_page = pages.count(-1)
        for page in pages[first_kept_page:]:
            self.pool.share(page)
        for partial in prefix.pages[whole:]:
            pages.append(self.pool.allocate())
            copies.append((partial, pages[-1]))
        request_slot = self.free_request_slots.pop()
        self.edits.update(((request_slot, column), page) for column, page in enumerate(pages))
        return Allocation(request_slot, pages, prefix.length, first_kept_page, whole)

    def reserve(self, allocation: Allocation, tokens: int) -> int:
        """Makes room for up to `tokens` more, and says for how many the free pages sufficed."""
        size, pages = self.limits.page_size, allocation.pages
        while len(pages) * size < allocation.num_computed + tokens and self.pool.num_free:
            self.edits[allocation.request_slot, len(pages)] = page = self.pool.allocate()
            pages.append(page)
        return min(tokens, len(pages) * size - allocation.num_computed)

    def cache_full_pages(self, continuation: Continuation, allocation: Allocation) -> None:
        """Offers its full pages to the prefix cache.

        Pages that this step fills count too, since a layer writes before it attends.
        """
        full = min(allocation.num_computed, len(continuation.tokens)) // self.limits.page_size
        if self._prefix_caching and full > allocation.num_cached_pages:
            keys = page_keys(continuation, full, self.limits.page_size)
            for column in range(max(allocation.num_cached_pages, allocation.first_kept_page), full):
                self.pool.cache_page(allocation.pages[column], keys[column])
            allocation.num_cached_pages = full

    def free_behind_window(self, continuation: Continuation, allocation: Allocation) -> None:
        first_visible = self.limits.first_visible_page(allocation.num_computed)
        for column in range(allocation.first_kept_page, first_visible):
            self.cache_full_pages(continuation, allocation)
            self.pool.release(allocation.pages[column])
            self.edits[allocation.request_slot, column] = allocation.pages[column] = -1
            allocation.first_kept_page = column + 1

    def free(self, continuation: Continuation, allocation: Allocation) -> None:
        self.cache_full_pages(continuation, allocation)
        # A page is no use without those before it, so the last should be evicted first.
        for page in reversed(allocation.pages[allocation.first_kept_page :]):
            self.pool.release(page)
        self.free_request_slots.append(allocation.request_slot)
