"""What each running continuation holds of every kind of cache."""

from jax_paged_attn.serving.config.limits import Limits
from jax_paged_attn.serving.scheduling.continuation import Allocation, Continuation
from jax_paged_attn.serving.scheduling.encoder_pages import EncoderPages
from jax_paged_attn.serving.scheduling.host_tier import HostTier
from jax_paged_attn.serving.scheduling.keys import page_keys
from jax_paged_attn.serving.scheduling.kind import CachedPrefix, CacheKind
from jax_paged_attn.serving.scheduling.output import SchedulerOutput
from jax_paged_attn.serving.scheduling.pages import PageTable, TableEdit
from jax_paged_attn.serving.scheduling.states import StateRows


class KVCacheManager:
    """Keeps the kinds of cache in step: a prefix is a hit, and a token has room, only in all."""

    def __init__(self, limits: Limits, *, prefix_caching: bool) -> None:
        self.limits, self._prefix_caching = limits, prefix_caching
        self.free_request_slots = list(reversed(range(limits.max_seqs)))
        self._edits: dict[tuple[int, int], int] = {}
        self.host = host = HostTier(limits.host) if limits.host else None
        self.tables = [PageTable(limits, i, self._edits, host) for i in range(len(limits.pools))]
        self.states = StateRows(limits, host) if limits.num_states else None
        self.encoder = EncoderPages(limits, prefix_caching) if limits.encoder else None
        self.kinds: list[CacheKind] = [*self.tables, *filter(None, [self.states, self.encoder])]
        self.pool = self.tables[0].pool  # The widest window's, which the engine's counters are of.
        self._windowed = [table for table in self.tables if table.sizes.span]

    def take_edits(self) -> list[TableEdit]:
        """The changes since the last call."""
        edits = [TableEdit(*entry, page) for entry, page in self._edits.items()]
        self._edits.clear()
        return edits

    def complete(self, scheduled: SchedulerOutput) -> None:
        """Adds what must run before the step, and where its states and encoder outputs are."""
        if self.host:
            scheduled.saves, scheduled.loads = self.host.take_transfers()
        if scheduled.admitted:
            for index, table in enumerate(self.tables):
                if table.copies:
                    scheduled.copies[index], table.copies = table.copies, []
        if self.states:
            scheduled.state_rows = self.states.take_rows(scheduled.request_slots)
        if self.encoder:
            scheduled.encoder_runs = self.encoder.take_runs()
            scheduled.encoder_rows = self.encoder.rows(scheduled.request_slots)

    def forget(self) -> None:
        """Empties the prefix cache."""
        for kind in self.kinds:
            kind.pool.forget()
        if self.host:
            self.host.forget()

    def cached_prefix(self, continuation: Continuation) -> CachedPrefix:
        """The longest in the prefix cache that leaves the tokens whose logits it needs."""
        size = self.limits.page_size
        most = continuation.first_needed_row // size if self._prefix_caching else 0
        keys, counts, longest = page_keys(continuation, most, size), list(range(1, most + 1)), []
        for kind in self.kinds:
            counts = counts and kind.hits(keys, counts)
            longest.append(counts[-1] * size if counts else 0)
        return CachedPrefix(longest[-1], matched=longest[0])

    def prefix_of(
        self, continuation: Continuation, sibling: Allocation, length: int
    ) -> CachedPrefix | None:
        """A running sibling's first `length` tokens, if it has all of them that matters."""
        prefix = CachedPrefix(length, sibling)
        is_there = all(kind.can_share(continuation, prefix) for kind in self.kinds)
        return prefix if is_there and sibling.num_computed >= length else None

    def has_room(self, continuation: Continuation, prefix: CachedPrefix) -> bool:
        return all(kind.has_room(continuation, prefix) for kind in self.kinds)

    def allocate(self, continuation: Continuation, prefix: CachedPrefix) -> Allocation:
        allocation = Allocation(
            request_slot=self.free_request_slots.pop(),
            num_computed=prefix.length,
            num_cached_pages=prefix.length // self.limits.page_size,
            is_cacheable=prefix.sibling.is_cacheable if prefix.sibling else self._prefix_caching,
        )
        if allocation.is_cacheable or (len(continuation.siblings) > 1 and not prefix.sibling):
            last_rows = continuation.prompt_len - 1, len(continuation.tokens) - 1
            ends = prefix.matched, continuation.first_needed_row, *last_rows
            size = self.limits.page_size
            allocation.checkpoints = sorted({end - end % size for end in (prefix.length, *ends)})
        for kind in self.kinds:
            kind.start(continuation, allocation, prefix)
        return allocation

    def reserve(self, continuation: Continuation, allocation: Allocation, tokens: int) -> int:
        """Makes room for up to `tokens` more, and says for how many: 0 if a pool is full."""
        length = allocation.num_computed + tokens
        for kind in self.kinds:
            length = kind.reach(allocation, length)
        if length > allocation.num_computed:
            for kind in self.kinds:
                kind.grow(continuation, allocation, length)
        return length - allocation.num_computed

    def cache_full_pages(self, continuation: Continuation, allocation: Allocation) -> None:
        """Offers its full pages to the prefix cache.

        Pages that this step fills count too, since a layer writes before it attends.
        """
        full = min(allocation.num_computed, len(continuation.tokens)) // self.limits.page_size
        if allocation.is_cacheable and full > allocation.num_cached_pages:
            keys = page_keys(continuation, full, self.limits.page_size)
            for kind in self.kinds:
                kind.publish(allocation, keys, full)
            allocation.num_cached_pages = full

    def free_behind_windows(
        self, continuation: Continuation, allocation: Allocation, position: int
    ) -> None:
        """Frees the pages that no query from `position` on sees."""
        if self._windowed:
            self.cache_full_pages(continuation, allocation)
            for table in self._windowed:
                table.trim(allocation, position)

    def free(self, continuation: Continuation, allocation: Allocation) -> None:
        self.cache_full_pages(continuation, allocation)
        for kind in self.kinds:
            kind.free(continuation, allocation)
        self.free_request_slots.append(allocation.request_slot)
