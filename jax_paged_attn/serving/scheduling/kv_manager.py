"""Each running generation's pages: how it finds, gains, shares and loses them."""

from typing import NamedTuple

from jax_paged_attn.serving.config.limits import Limits
from jax_paged_attn.serving.prefix import page_keys
from jax_paged_attn.serving.scheduling.generation import Generation, Placement
from jax_paged_attn.serving.scheduling.page_pool import PagePool


class Prefix(NamedTuple):
    """Leading tokens whose K and V are already in the pool."""

    length: int
    pages: list[int]  # Those behind the window are -1. The last may be only partly the prefix's.


class PageTables:
    """A page that has several holders is full, and so is never written."""

    def __init__(self, limits: Limits, *, prefix_caching: bool) -> None:
        self.limits, self._prefix_caching = limits, prefix_caching
        self.pool = PagePool(limits.num_pages)
        self.free_seats = list(reversed(range(limits.max_seqs)))
        self.edits: dict[tuple[int, int], int] = {}  # By seat and column, for the device's table.

    def take_edits(self) -> list[tuple[int, int, int]]:
        """Each `(seat, column, page)` that has changed since the last call."""
        edits, self.edits = self.edits, {}
        return [(*place, page) for place, page in edits.items()]

    def cached_prefix(self, generation: Generation) -> Prefix:
        """The longest in the prefix cache that leaves a token to compute, for its logits."""
        size = self.limits.page_size
        most = (len(generation.tokens) - 1) // size if self._prefix_caching else 0
        found: list[int] = []
        usable = after_gap = 0
        for key in page_keys(generation, most, size)[:most]:
            page = self.pool.find(key)
            if page is None and not self.limits.window:
                break
            found.append(-1 if page is None else page)
            if page is None:
                after_gap = len(found)
            elif after_gap <= self.limits.first_visible_page(len(found) * size):
                usable = len(found)
        return self._visible(usable * size, found)

    def prefix_of(self, place: Placement, length: int) -> Prefix | None:
        """A running generation's first `length` tokens, if it still has those that matter."""
        if place.freed > self.limits.first_visible_page(length):
            return None
        return self._visible(length, place.pages)

    def _visible(self, length: int, pages: list[int]) -> Prefix:
        first = self.limits.first_visible_page(length)
        return Prefix(length, [-1] * first + pages[first : self.limits.pages_for(length)])

    def has_room(self, generation: Generation, prefix: Prefix) -> bool:
        """Whether the free pages would take it from `prefix` to the end of its tokens."""
        shared = [p for p in prefix.pages[: prefix.length // self.limits.page_size] if p >= 0]
        new = max(self.limits.pages_to_reach(len(generation.tokens)) - len(shared), 1)
        return new + sum(not self.pool.holders[page] for page in shared) <= self.pool.num_free

    def place(self, prefix: Prefix, copies: list[tuple[int, int]]) -> Placement:
        """Shares the prefix's full pages. A partial one is about to be written, so it is copied."""
        whole = prefix.length // self.limits.page_size
        pages = prefix.pages[:whole]
        freed = pages.count(-1)
        for page in pages[freed:]:
            self.pool.share(page)
        for partial in prefix.pages[whole:]:
            pages.append(self.pool.allocate())
            copies.append((partial, pages[-1]))
        place = Placement(self.free_seats.pop(), pages, prefix.length, freed, published=whole)
        self.edits.update(((place.seat, column), page) for column, page in enumerate(pages))
        return place

    def reserve(self, place: Placement, tokens: int) -> int:
        """Makes room for up to `tokens` more, and says for how many the free pages sufficed."""
        size, pages = self.limits.page_size, place.pages
        while len(pages) * size < place.cached + tokens and self.pool.num_free:
            self.edits[place.seat, len(pages)] = page = self.pool.allocate()
            pages.append(page)
        return min(tokens, len(pages) * size - place.cached)

    def publish(self, generation: Generation, place: Placement) -> None:
        """Offers its full pages to the prefix cache.

        Pages that this step fills count too, since a layer writes before it attends.
        """
        full = min(place.cached, len(generation.tokens)) // self.limits.page_size
        if self._prefix_caching and full > place.published:
            keys = page_keys(generation, full, self.limits.page_size)
            for column in range(max(place.published, place.freed), full):
                self.pool.publish(place.pages[column], keys[column])
            place.published = full

    def free_behind_window(self, generation: Generation, place: Placement) -> None:
        while place.freed < self.limits.first_visible_page(place.cached):
            self.publish(generation, place)
            self.pool.release(place.pages[place.freed])
            self.edits[place.seat, place.freed] = place.pages[place.freed] = -1
            place.freed += 1

    def vacate(self, generation: Generation, place: Placement) -> None:
        self.publish(generation, place)
        # A page is no use without those before it, so the last should be evicted first.
        for page in reversed(place.pages[place.freed :]):
            self.pool.release(page)
        self.free_seats.append(place.seat)
