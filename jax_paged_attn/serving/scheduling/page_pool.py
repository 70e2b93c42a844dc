"""Which pages are in use, and which hold a known prefix. Operations take constant time."""

import collections


class PagePool:
    """Reference-counted pages.

    A page that was published under a key keeps its contents when its last holder lets go, and
    can be found again until it is needed for something else. The least recently used goes first.
    """

    def __init__(self, num_pages: int) -> None:
        self.holders = [0] * num_pages
        self._blank = list(reversed(range(num_pages)))
        self._idle: collections.OrderedDict[int, None] = collections.OrderedDict()  # Oldest first.
        self._by_key: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._idle)

    @property
    def num_idle(self) -> int:
        """Free pages that still hold a prefix."""
        return len(self._idle)

    def allocate(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._by_key[self._key_of.pop(page)]
        self.holders[page] = 1
        return page

    def share(self, page: int) -> None:
        self._idle.pop(page, None)
        self.holders[page] += 1

    def release(self, page: int) -> None:
        self.holders[page] -= 1
        if self.holders[page]:
            return
        if page in self._key_of:
            self._idle[page] = None
        else:
            self._blank.append(page)

    def publish(self, page: int, key: bytes) -> None:
        """Offers a full page, which must never be written again. The first with a key stays."""
        if key not in self._by_key:
            self._by_key[key], self._key_of[page] = page, key

    def forget(self) -> None:
        """Withdraws every key. This alone takes time in proportion to the pool."""
        self._blank += self._idle
        self._idle, self._by_key, self._key_of = collections.OrderedDict(), {}, {}

    def find(self, key: bytes) -> int | None:
        return self._by_key.get(key)
