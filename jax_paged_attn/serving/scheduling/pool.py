"""Which of a pool's pages are held, which are free, and which hold a known prefix."""

import collections

from jax_paged_attn.serving.scheduling.host_tier import HostTier


class PagePool:
    """Reference-counted pages, in constant time. A `StateCache`'s rows are counted the same way.

    A page that is cached under a key keeps its contents when its count falls to 0, and can be found
    again until it is evicted to hold something else. The least recently used is evicted first.
    """

    def __init__(self, num_pages: int, host: HostTier | None = None, kind: int = 0) -> None:
        """Evicted pages go to `host`, which knows this pool as `kind`."""
        self._host, self._kind = host, kind
        self.ref_counts = [0] * num_pages
        self.num_free = num_pages
        self._unused = list(reversed(range(num_pages)))  # Free, and holding no prefix.
        # Free, and oldest first, with whether each is worth a place in host memory.
        self._evictable = collections.OrderedDict[int, bool]()
        self._by_key: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def num_evictable(self) -> int:
        """Free pages that still hold a prefix."""
        return len(self._evictable)

    @property
    def next_free(self) -> int:
        """What `allocate` would return."""
        return self._unused[-1] if self._unused else next(iter(self._evictable))

    def allocate(self) -> int:
        if self._unused:
            page = self._unused.pop()
        else:
            page, is_wanted = self._evictable.popitem(last=False)
            del self._by_key[key := self._key_of.pop(page)]
            if self._host and is_wanted:
                self._host.save(self._kind, page, key)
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
        self._evictable[page] = not evict_first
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

    def has(self, key: bytes) -> bool:
        """Here or in host memory."""
        return key in self._by_key or bool(self._host and self._host.has(self._kind, key))

    def restore(self, key: bytes) -> int:
        """Allocates a page, which will get what host memory has under the key."""
        assert self._host is not None
        self._host.load(self._kind, page := self.allocate(), key)
        return page

    def find(self, key: bytes) -> int | None:
        return self._by_key.get(key)
