"""Which of a pool's pages are held, which are free, and which hold a known prefix."""

import collections


class PagePool:
    """Reference-counted pages, in constant time. A `StateCache`'s rows are counted the same way.

    A page that is cached under a key keeps its contents when its count falls to 0, and can be found
    again until it is evicted to hold something else. The least recently used is evicted first.
    """

    def __init__(self, num_pages: int) -> None:
        self.ref_counts = [0] * num_pages
        self.num_free = num_pages
        self._unused = list(reversed(range(num_pages)))  # Free, and holding no prefix.
        self._evictable = collections.OrderedDict[int, None]()  # Free, and oldest first.
        self._by_key: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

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
        self.num_free -= 1
        return page

    def share(self, page: int) -> None:
        if not self.ref_counts[page]:
            del self._evictable[page]
            self.num_free -= 1
        self.ref_counts[page] += 1

    def release(self, page: int, *, evict_first: bool = False) -> None:
        self.ref_counts[page] -= 1
        if self.ref_counts[page]:
            return
        self.num_free += 1
        if page not in self._key_of:
            self._unused.append(page)
            return
        self._evictable[page] = None
        if evict_first:
            self._evictable.move_to_end(page, last=False)

    def cache_page(self, page: int, key: bytes) -> None:
        """Lists a full page under its key, unless one in use has that. It is not written again."""
        if key in self._by_key:
            self.withdraw(key)
        if key not in self._by_key:
            self._by_key[key], self._key_of[page] = page, key

    def withdraw(self, key: bytes) -> None:
        """Forgets what is listed under a key, unless it is in use."""
        page = self._by_key.get(key)
        if page is not None and not self.ref_counts[page]:
            del self._by_key[key], self._key_of[page], self._evictable[page]
            self._unused.append(page)

    def forget(self) -> None:
        """Withdraws every key. This alone takes time in proportion to the pool."""
        self._unused += self._evictable
        self._evictable, self._by_key, self._key_of = collections.OrderedDict(), {}, {}

    def find(self, key: bytes) -> int | None:
        return self._by_key.get(key)
