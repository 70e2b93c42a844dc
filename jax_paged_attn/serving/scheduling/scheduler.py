"""Which tokens run in each step, and in which pages. Plain Python, with no device code."""

import collections
import itertools
from collections.abc import Sequence

from jax_paged_attn.serving.config.limits import Limits
from jax_paged_attn.serving.scheduling.continuation import Allocation, Continuation
from jax_paged_attn.serving.scheduling.drafts import propose
from jax_paged_attn.serving.scheduling.kind import CachedPrefix
from jax_paged_attn.serving.scheduling.kv_manager import KVCacheManager
from jax_paged_attn.serving.scheduling.output import DecodeBatch, SchedulerOutput
from jax_paged_attn.serving.stats import EngineStats


class Scheduler:
    """Continuous batching with chunked prefill, first come, first served.

    Pages are taken as they are needed. When they run out, the youngest continuation goes back to
    the head of the queue, to be recomputed; so the oldest always makes progress.

    A step may be scheduled before the one ahead of it is committed, unless there are drafts.
    """

    def __init__(
        self,
        limits: Limits,
        stats: EngineStats,
        *,
        prefix_caching: bool = True,
        can_copy: bool = True,
    ) -> None:
        self.limits, self._stats = limits, stats
        self._shares_partial_pages = can_copy and not limits.num_states
        self.kv_manager = KVCacheManager(limits, prefix_caching=prefix_caching)
        self.waiting: collections.OrderedDict[Continuation, None] = collections.OrderedDict()
        self.running: dict[Continuation, Allocation] = {}  # Oldest first.
        self.decode_batch = DecodeBatch(limits.max_seqs)  # Those of `running` that are decoding.
        self._preempted: list[Continuation] = []  # For the step that is being scheduled.
        self._prefilled: list[Continuation] = []  # Those that had a chunk in the last step.
        self._is_blocked = False  # Whether this step leaves much of a prompt for a later one.

    def add(self, continuation: Continuation) -> None:
        self.waiting[continuation] = None

    def remove(self, continuation: Continuation) -> None:
        """Forgets a continuation and frees its pages."""
        self.waiting.pop(continuation, None)
        if allocation := self.running.pop(continuation, None):
            self.decode_batch.leave(allocation)
            self.kv_manager.free(continuation, allocation)

    def forget_prefixes(self) -> None:
        """Empties the prefix cache, and keeps the running requests' pages out of it for good."""
        self.kv_manager.forget()
        for allocation in self.running.values():
            allocation.is_cacheable, allocation.checkpoints = False, ()

    def schedule(self) -> SchedulerOutput:
        """Spends the token budget in order of admission.

        A continuation is admitted only when all before it have had their prompt scheduled, but for
        its last page at most. So decodes come first, and a long prompt never stalls them.
        """
        stats, self._is_blocked = self._stats, False
        if self._prefilled:
            self._free_behind_chunks()
        for continuation, allocation in self.decode_batch.at_limit():
            if continuation in self.running:  # An older one may just have preempted it.
                self._allocate_next_page(continuation, allocation)
        scheduled = self.decode_batch.advance()
        for continuation in list(self.running)[len(scheduled.continuations) :]:
            if continuation in self.running:
                self._schedule_tokens(scheduled, continuation, self.running[continuation])
        scheduled.preempted, self._preempted = self._preempted, []
        if not scheduled.preempted:
            self._admit_waiting(scheduled)
        if scheduled.partial_prefills:
            self._put_prefills_last(scheduled)
        self.kv_manager.complete(scheduled)
        stats.steps += bool(scheduled.tokens)
        stats.computed_tokens += len(scheduled.tokens)
        stats.preemptions += len(scheduled.preempted)
        stats.encoder_runs += len(scheduled.encoder_runs)
        stats.copied_pages += sum(map(len, scheduled.copies.values()))
        stats.offloaded_pages += len(scheduled.saves)
        stats.restored_pages += len(scheduled.loads)
        used = self.limits.num_pages - self.kv_manager.pool.num_free
        stats.peak_used_pages = max(stats.peak_used_pages, used)
        return scheduled

    def _free_behind_chunks(self) -> None:
        """Before anyone asks for a page, since a window's pool has room for one step's chunks."""
        prefilled, self._prefilled = self._prefilled, []
        for continuation in prefilled:
            if allocation := self.running.get(continuation):
                # A sibling may still want to start within its last page.
                last_page = (allocation.num_computed - 1) // self.limits.page_size
                position = last_page * self.limits.page_size
                self.kv_manager.free_behind_windows(continuation, allocation, position)

    def _put_prefills_last(self, scheduled: SchedulerOutput) -> None:
        """One that stopped at a checkpoint counts as younger than those that have overtaken it.

        Decodes are scheduled first, and only what is not yet scheduled can be preempted.
        """
        if self.limits.num_states:
            for continuation in filter(scheduled.partial_prefills.__contains__, self._prefilled):
                self.running[continuation] = self.running.pop(continuation)

    def _allocate_next_page(self, continuation: Continuation, allocation: Allocation) -> None:
        """For a decode that has filled its last page, or reached its greatest length."""
        if allocation.num_computed + 1 >= continuation.max_len:  # Its last token is on the way.
            self.remove(continuation)
        elif self._reserve_or_preempt(continuation, allocation, 1):
            self._set_decode_limit(continuation, allocation, allocation.num_computed + 1)

    def _set_decode_limit(
        self, continuation: Continuation, allocation: Allocation, reserved: int
    ) -> None:
        """Lets it decode, with no further look, as far as its pages and its length allow."""
        room = self.limits.pages_for(reserved) * self.limits.page_size
        self.decode_batch.set_limit(allocation, min(room, continuation.max_len - 1))

    def _reserve_or_preempt(
        self, continuation: Continuation, allocation: Allocation, tokens: int
    ) -> int:
        """Reserves pages for as many of `tokens` as it can, and returns that count.

        It preempts younger continuations to get at least one, and returns 0 if it is the youngest.
        """
        self.kv_manager.free_behind_windows(continuation, allocation, allocation.num_computed)
        while not (size := self.kv_manager.reserve(continuation, allocation, tokens)):
            if self._preempt_youngest() is continuation:
                break
        return size

    def _schedule_tokens(
        self, scheduled: SchedulerOutput, continuation: Continuation, allocation: Allocation
    ) -> None:
        """Schedules as many of a continuation's known tokens as fit, and then any drafts."""
        start, known = allocation.num_computed, len(continuation.tokens)
        budget = 1 + self._spare_tokens(scheduled)
        size = self._reserve_or_preempt(continuation, allocation, min(known - start, budget))
        if not size:
            return
        tokens = continuation.tokens[start : start + size]
        if size > 1 or start + size < known:
            self._prefilled.append(continuation)
        if start + size < known:
            scheduled.partial_prefills.add(continuation)
            is_paused = self.limits.num_states and start + size in allocation.checkpoints
            self._is_blocked |= not is_paused or known - start - size > self.limits.page_size
        elif drafts := self._drafts(continuation, allocation, size, budget - size):
            scheduled.drafts[continuation] = drafts
            tokens += drafts
        scheduled.add(continuation, allocation.request_slot, start, tokens)

        allocation.num_computed += len(tokens)
        self.kv_manager.cache_full_pages(continuation, allocation)
        if allocation.prefilled_at is None and allocation.num_computed >= continuation.prompt_len:
            allocation.prefilled_at = self._stats.steps
        if allocation.num_computed == known and not self.limits.max_drafts:
            self.decode_batch.join(continuation, allocation, draw=len(scheduled.continuations) - 1)
            self._set_decode_limit(continuation, allocation, known)

    def _spare_tokens(self, scheduled: SchedulerOutput) -> int:
        """What is left of the budget, after a token for each running continuation not yet in it."""
        owed = len(self.running) - len(scheduled.continuations)
        return self.limits.max_tokens - len(scheduled.tokens) - owed

    def _drafts(
        self, continuation: Continuation, allocation: Allocation, size: int, spare: int
    ) -> list[int]:
        """Guesses to follow its next `size` tokens. They take only spare budget and free pages."""
        most = min(
            self.limits.max_drafts, spare, continuation.max_len - len(continuation.tokens) - 1
        )
        drafts = propose(continuation, most) if most > 0 else []
        if not drafts:
            return []
        return drafts[
            : self.kv_manager.reserve(continuation, allocation, size + len(drafts)) - size
        ]

    def _preempt_youngest(self) -> Continuation:
        victim = next(reversed(self.running))
        self.remove(victim)
        self.add(victim)
        self.waiting.move_to_end(victim, last=False)
        self._preempted.append(victim)
        return victim

    def _admit_waiting(self, scheduled: SchedulerOutput) -> None:
        most = len(self.kv_manager.free_request_slots)
        for continuation in list(itertools.islice(self.waiting, most)):
            if self._is_blocked or len(scheduled.tokens) == self.limits.max_tokens:
                return
            if (prefix := self._best_prefix(continuation)) is None:
                continue  # It waits a step, and no later one takes its request slot.
            if not self.kv_manager.has_room(continuation, prefix):
                return
            del self.waiting[continuation]
            allocation = self.kv_manager.allocate(continuation, prefix)
            self.running[continuation] = allocation
            self._stats.prefix_query_tokens += len(continuation.tokens)
            self._stats.prefix_hit_tokens += prefix.length
            scheduled.admitted.append(len(scheduled.continuations))
            self._schedule_tokens(scheduled, continuation, allocation)

    def _best_prefix(self, continuation: Continuation) -> CachedPrefix | None:
        """The prefix to reuse, from the prefix cache or from another of the request's `n`.

        None means wait: this step is still prefilling such a sibling, whose pages can then be
        shared, or it is making the snapshot that a longer prefix lacks.
        """
        cached = self.kv_manager.cached_prefix(continuation)
        if cached.matched > cached.length and self._is_making_snapshot(
            continuation, cached.matched
        ):
            return None
        length = continuation.prompt_len - 1
        if not self._shares_partial_pages:
            length -= length % self.limits.page_size
        if cached.length >= length:
            return cached
        siblings, running = continuation.siblings, self.running
        fewer = siblings if len(siblings) < len(running) else running
        any_running = any_ready = False
        for allocation in (running[c] for c in fewer if c.siblings is siblings and c in running):
            any_running = True
            is_ready = allocation.prefilled_at not in (None, self._stats.steps)
            any_ready |= is_ready
            # Full pages can be shared in the step that fills them, but a copy is made before it.
            if (is_ready or not length % self.limits.page_size) and (
                prefix := self.kv_manager.prefix_of(continuation, allocation, length)
            ):
                return prefix
        return None if any_running and not any_ready else cached

    def _is_making_snapshot(self, continuation: Continuation, length: int) -> bool:
        """Whether a chunk of this step ends with the state after its first `length` tokens."""
        if not self.limits.num_states:
            return False
        page = slice(length // self.limits.page_size - 1, length // self.limits.page_size)
        return any(
            other in self.running
            and self.running[other].num_computed == length
            and other.page_keys[page] == continuation.page_keys[page]
            for other in self._prefilled
        )

    def commit(
        self,
        scheduled: SchedulerOutput,
        tokens: Sequence[int],
        logprobs: Sequence[float],
        sampling_logprobs: Sequence[float],
    ) -> list[Continuation]:
        """Hands out a step's draws, and returns the continuations that gained a token."""
        grown = []
        draws = zip(tokens, logprobs, sampling_logprobs, strict=True)
        drafted, discarded = scheduled.drafts, scheduled.partial_prefills
        for continuation, (token, logprob, sampling_logprob) in zip(
            scheduled.continuations, draws, strict=False
        ):
            if continuation.finish_reason or (discarded and continuation in discarded):
                for _ in drafted.get(continuation, ()):
                    next(draws)
                continue
            continuation.append(token, logprob, sampling_logprob)
            if drafted and continuation in drafted:
                drafts = drafted[continuation]
                self._verify(continuation, drafts, list(itertools.islice(draws, len(drafts))))
            grown.append(continuation)
            if continuation.finish_reason:
                self.remove(continuation)
        self._stats.generated_tokens += len(grown)
        return grown

    def _verify(
        self, continuation: Continuation, drafts: list[int], draws: list[tuple[int, float, float]]
    ) -> None:
        """Accepts drafts while each equals the token sampled before it, and appends the next.

        A draw depends only on the seed, the position and the logits, so drafts change no output.
        """
        self._stats.draft_tokens += len(drafts)
        for draft, draw in zip(drafts, draws, strict=True):
            if continuation.finish_reason or continuation.tokens[-1] != draft:
                break
            continuation.append(*draw)
            self._stats.accepted_draft_tokens += 1
            self._stats.generated_tokens += 1
        self.running[continuation].num_computed = len(continuation.tokens) - 1
