"""Which tokens run in each step, and in which pages. Plain Python, with no device code."""

import collections
import itertools
from collections.abc import Sequence

from jax_paged_attn.serving.config.limits import Limits
from jax_paged_attn.serving.scheduling.decode_batch import Decoders
from jax_paged_attn.serving.scheduling.drafts import propose
from jax_paged_attn.serving.scheduling.generation import Generation, Placement
from jax_paged_attn.serving.scheduling.kv_manager import PageTables, Prefix
from jax_paged_attn.serving.scheduling.plan import Plan
from jax_paged_attn.serving.stats import EngineStats


class Scheduler:
    """Continuous batching with chunked prefill, first come, first served.

    Pages are taken as they are needed. When they run out, the youngest generation goes back to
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
        self.limits, self._stats, self._can_copy = limits, stats, can_copy
        self.tables = PageTables(limits, prefix_caching=prefix_caching)
        self.waiting: collections.OrderedDict[Generation, None] = collections.OrderedDict()
        self.running: dict[Generation, Placement] = {}  # Oldest first.
        self.decoders = Decoders(limits.max_seqs)  # The oldest few of them.
        self._preempted: list[Generation] = []  # For the step that is being scheduled.

    def add(self, generation: Generation) -> None:
        self.waiting[generation] = None

    def remove(self, generation: Generation) -> None:
        """Forgets a generation and frees its pages."""
        self.waiting.pop(generation, None)
        if place := self.running.pop(generation, None):
            self.decoders.leave(place)
            self.tables.vacate(generation, place)

    def forget_prefixes(self) -> None:
        """Keeps all that has been computed so far from any later request."""
        self.tables.pool.forget()
        for place in self.running.values():
            place.published = self.limits.pages_for(self.limits.max_len)

    def schedule(self) -> Plan:
        """Spends the token budget in order of admission.

        A generation is admitted only when all before it have had their whole prompt scheduled, so
        decodes come first and a long prompt never stalls them.
        """
        stats = self._stats
        for generation, place in self.decoders.due():
            if generation in self.running:  # An older one may just have preempted it.
                self._turn_page(generation, place)
        plan = self.decoders.advance()
        for generation in list(self.running)[len(plan.generations) :]:
            if generation in self.running:
                self._extend(plan, generation, self.running[generation])
        plan.preempted, self._preempted = self._preempted, []
        if not plan.preempted:
            self._admit_waiting(plan)
        stats.steps += bool(plan.tokens)
        stats.computed_tokens += len(plan.tokens)
        stats.preemptions += len(plan.preempted)
        stats.copied_pages += len(plan.copies)
        used = self.limits.num_pages - self.tables.pool.num_free
        stats.peak_used_pages = max(stats.peak_used_pages, used)
        return plan

    def _turn_page(self, generation: Generation, place: Placement) -> None:
        if place.cached + 1 >= generation.max_len:  # Its last token is on the way.
            self.remove(generation)
        elif self._make_room(generation, place, 1):
            self._allow(generation, place)

    def _allow(self, generation: Generation, place: Placement) -> None:
        room = len(place.pages) * self.limits.page_size
        self.decoders.allow(place, min(room, generation.max_len - 1))

    def _make_room(self, generation: Generation, place: Placement, tokens: int) -> int:
        """For some of `tokens`, at the cost of younger generations. 0 if it had to yield itself."""
        if self.limits.window:
            self.tables.free_behind_window(generation, place)
        while not (size := self.tables.reserve(place, tokens)):
            if self._preempt_youngest() is generation:
                break
        return size

    def _extend(self, plan: Plan, generation: Generation, place: Placement) -> None:
        """Schedules as many of a generation's known tokens as fit, and then any drafts."""
        start, known, budget = place.cached, len(generation.tokens), 1 + self._spare_tokens(plan)
        if not (size := self._make_room(generation, place, min(known - start, budget))):
            return
        tokens = generation.tokens[start : start + size]
        if start + size < known:
            plan.partway.add(generation)
        elif drafts := self._drafts(generation, place, size, budget - size):
            plan.drafts[generation] = drafts
            tokens += drafts
        plan.add(generation, place.seat, start, tokens)

        place.cached += len(tokens)
        self.tables.publish(generation, place)
        if place.prefilled_at is None and place.cached >= generation.prompt_len:
            place.prefilled_at = self._stats.steps
        if place.cached == known and not self.limits.max_drafts:
            self.decoders.join(generation, place, draw=len(plan.generations) - 1)
            self._allow(generation, place)

    def _spare_tokens(self, plan: Plan) -> int:
        """What is left of the budget, after a token for each running generation not yet in it."""
        owed = len(self.running) - len(plan.generations)
        return self.limits.max_tokens - len(plan.tokens) - owed

    def _drafts(self, generation: Generation, place: Placement, size: int, spare: int) -> list[int]:
        """Guesses to follow its next `size` tokens. They take only spare budget and free pages."""
        most = min(self.limits.max_drafts, spare, generation.max_len - len(generation.tokens) - 1)
        drafts = propose(generation, most) if most > 0 else []
        return drafts and drafts[: self.tables.reserve(place, size + len(drafts)) - size]

    def _preempt_youngest(self) -> Generation:
        victim = next(reversed(self.running))
        self.remove(victim)
        self.add(victim)
        self.waiting.move_to_end(victim, last=False)
        self._preempted.append(victim)
        return victim

    def _admit_waiting(self, plan: Plan) -> None:
        for generation in list(itertools.islice(self.waiting, len(self.tables.free_seats))):
            if plan.partway or len(plan.tokens) == self.limits.max_tokens:
                return
            if (prefix := self._best_prefix(generation)) is None:
                continue  # It keeps its claim to a seat.
            if not self.tables.has_room(generation, prefix):
                return
            del self.waiting[generation]
            self.running[generation] = place = self.tables.place(prefix, plan.copies)
            self._stats.prefix_query_tokens += len(generation.tokens)
            self._stats.prefix_hit_tokens += prefix.length
            plan.admitted.append(len(plan.generations))
            self._extend(plan, generation, place)

    def _best_prefix(self, generation: Generation) -> Prefix | None:
        """From the prefix cache or a sibling. None if this very step makes a sibling's."""
        cached = self.tables.cached_prefix(generation)
        length = generation.prompt_len - 1
        if not self._can_copy:
            length -= length % self.limits.page_size
        if cached.length >= length:
            return cached
        siblings, running = generation.siblings, self.running
        fewer = siblings if len(siblings) < len(running) else running
        any_running = any_ready = False
        for place in (running[g] for g in fewer if g.siblings is siblings and g in running):
            any_running = True
            if place.prefilled_at != self._stats.steps:
                any_ready = True
                if prefix := self.tables.prefix_of(place, length):
                    return prefix
        return None if any_running and not any_ready else cached

    def commit(
        self,
        plan: Plan,
        tokens: Sequence[int],
        logprobs: Sequence[float],
        sampling_logprobs: Sequence[float],
    ) -> list[Generation]:
        """Hands out a step's draws, and returns the generations that gained a token."""
        grown = []
        draws = zip(tokens, logprobs, sampling_logprobs, strict=True)
        drafted, partway = plan.drafts, plan.partway
        for generation, (token, logprob, sampling_logprob) in zip(
            plan.generations, draws, strict=False
        ):
            if generation.finish_reason or (partway and generation in partway):
                continue
            generation.append(token, logprob, sampling_logprob)
            if drafted and generation in drafted:
                drafts = drafted[generation]
                self._verify(generation, drafts, list(itertools.islice(draws, len(drafts))))
            grown.append(generation)
            if generation.finish_reason:
                self.remove(generation)
        self._stats.generated_tokens += len(grown)
        return grown

    def _verify(
        self, generation: Generation, drafts: list[int], draws: list[tuple[int, float, float]]
    ) -> None:
        """Keeps each draw whose draft was the token before it.

        A draw depends only on the seed, the position and the logits, so drafts change no output.
        """
        self._stats.draft_tokens += len(drafts)
        for draft, draw in zip(drafts, draws, strict=True):
            if generation.finish_reason or generation.tokens[-1] != draft:
                break
            generation.append(*draw)
            self._stats.accepted_draft_tokens += 1
            self._stats.generated_tokens += 1
        self.running[generation].cached = len(generation.tokens) - 1
