"""The scheduler and the runner in step, and how they get over a failure."""

import contextlib
import time
import warnings
from collections.abc import Callable, Iterator

import numpy as np

from jax_paged_attn.serving.checks.kv_audit import Audit
from jax_paged_attn.serving.config.limits import Limits
from jax_paged_attn.serving.execution.runner import Flight, Runner
from jax_paged_attn.serving.request import RequestOutput
from jax_paged_attn.serving.scheduling.generation import Generation, Inbox
from jax_paged_attn.serving.scheduling.plan import Plan
from jax_paged_attn.serving.scheduling.scheduler import Scheduler
from jax_paged_attn.serving.stats import EngineStats

Receipt = tuple[Generation, int]  # One whose output is on its way, and its `shown` before that.


class Loop:
    """All that matters is in `requests`: pages, queues and caches can be rebuilt from its tokens.

    So no operation needs to undo itself. If one is cut short, at whatever line, the next begins
    by rebuilding the rest. Call the methods that change it within a `transaction`.
    """

    def __init__(
        self, runner: Runner, limits: Limits, *, prefix_caching: bool, check_kv: bool
    ) -> None:
        self.runner, self.stats = runner, EngineStats()
        self.requests: dict[int, list[Generation]] = {}  # Until their ends have been reported.
        self.watchers: list[Callable[[Plan, Scheduler], None]] = []  # Told of each step's launch.
        self._limits, self._prefix_caching, self._check_kv = limits, prefix_caching, check_kv
        self.inbox: Inbox = {}  # Of the requests from `add_request`.
        self._torn = False
        self.restart()

    @property
    def is_idle(self) -> bool:
        """Whether a `restart` would throw no request's work away."""
        return not (self.scheduler.running or self._flight)

    def restart(self) -> None:
        """Forgets what the pages hold, and queues every unfinished generation again."""
        self._flight: Flight | None = None
        self._audit = Audit(self._limits) if self._check_kv else None
        self.scheduler = Scheduler(
            self._limits,
            self.stats,
            prefix_caching=self._prefix_caching,
            can_copy=self.runner.can_copy,
        )
        for siblings in self.requests.values():
            for generation in siblings:
                if not generation.finish_reason:
                    self.scheduler.add(generation)

    def _mend(self) -> None:
        if not self._torn:
            return
        self.runner.release_pool()  # A failed step may have consumed it.
        generations = [generation for group in self.requests.values() for generation in group]
        for generation in generations:
            generation.repair()
        self.restart()
        self._notify([g for g in generations if g.finish_reason and not g.end_reported])
        self._forget_ended(generations)
        self._torn = False

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        self._mend()
        self._torn = True
        yield
        self._torn = False

    def add(self, siblings: list[Generation], inbox: Inbox) -> None:
        for generation in siblings:
            generation.inbox = inbox
            self.scheduler.add(generation)
        self.requests[siblings[0].request_id] = siblings

    def abort(self, request_id: int) -> list[Generation]:
        """Returns those of its generations whose ends had not been reported."""
        ended = [g for g in self.requests.get(request_id, ()) if not g.end_reported]
        for generation in ended:
            generation.finish_reason = generation.finish_reason or "abort"
            self.scheduler.remove(generation)
        self._notify(ended)
        self._mark_reported(ended)
        return ended

    def advance(self, overlap: bool) -> None:
        """Commits a step, and puts its news in the inboxes. `overlap` first launches the next."""
        started = time.perf_counter()
        flight, self._flight = self._flight or self._launch(), None
        # Drafts and the audit need the newest tokens on the host.
        if flight and overlap and not (self._limits.max_drafts or self._audit):
            self._flight = self._launch()
        self._notify(self._commit(flight) if flight else [])
        self.stats.seconds += time.perf_counter() - started

    def report(self, news: list[Generation], receipts: list[Receipt]) -> list[RequestOutput]:
        """Takes `news` out of the loop's own inbox. With `receipts`, `take_back` can undo that."""
        receipts += [(generation, generation.shown) for generation in news]
        outputs = list(map(Generation.output, news))
        self._mark_reported(news)
        return outputs

    def take_back(self, receipts: list[Receipt]) -> None:
        """For outputs that never reached the caller."""
        for generation, shown in receipts:
            generation.shown, generation.end_reported = shown, False
            self.requests[generation.request_id] = generation.siblings
            self.inbox[generation] = None

    def _notify(self, news: list[Generation]) -> None:
        for generation in news:
            generation.inbox[generation] = None
        # A call holds its own generations, so the loop need not wait for it to read their ends.
        self._mark_reported([g for g in news if g.finish_reason and g.inbox is not self.inbox])

    def _mark_reported(self, news: list[Generation]) -> None:
        for generation in news:
            self.inbox.pop(generation, None)
        ended = [generation for generation in news if generation.finish_reason]
        for generation in ended:
            generation.end_reported = True
        self._forget_ended(ended)

    def _forget_ended(self, generations: list[Generation]) -> None:
        for request_id, siblings in {g.request_id: g.siblings for g in generations}.items():
            # They start in order, so one that is still going is soonest found from the end.
            if all(sibling.end_reported for sibling in reversed(siblings)):
                self.requests.pop(request_id, None)
        if not self.requests:
            self._flight = None

    def _launch(self) -> Flight | None:
        plan = self.scheduler.schedule()
        if not plan.tokens:
            return None
        flight = self.runner.launch(plan, self.scheduler.tables.take_edits())
        for watcher in self.watchers:
            watcher(plan, self.scheduler)
        if self._audit:
            self._audit.check(plan, self.runner)
        return flight

    def _commit(self, flight: Flight) -> list[Generation]:
        tokens, logprobs, sampling_logprobs = flight.wait()
        grown = self.scheduler.commit(
            flight.plan, tokens.tolist(), logprobs.tolist(), sampling_logprobs.tolist()
        )
        for generation in grown if np.isnan(logprobs).any() else ():
            if np.isnan(generation.logprobs[-1]):
                warnings.warn(
                    f"the logits of request {generation.request_id} hold NaN, so its tokens mean "
                    "nothing; try a wider dtype, and run `jax-paged-attn check`",
                    RuntimeWarning,
                    stacklevel=7,
                )
        return grown
