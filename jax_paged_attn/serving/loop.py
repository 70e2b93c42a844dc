"""The scheduler and the runner in step, and how they get over a failure."""

import contextlib
import time
import warnings
from collections.abc import Callable, Iterator

import numpy as np

from jax_paged_attn.serving.audit import Audit
from jax_paged_attn.serving.generation import Generation
from jax_paged_attn.serving.limits import Limits
from jax_paged_attn.serving.plan import Plan
from jax_paged_attn.serving.request import RequestOutput
from jax_paged_attn.serving.runner import Flight, Runner
from jax_paged_attn.serving.scheduler import Scheduler
from jax_paged_attn.serving.stats import EngineStats


class Loop:
    """All that matters is in `requests`: pages, queues and caches can be rebuilt from its tokens.

    So no operation needs to undo itself. If one is cut short, at whatever line, the next begins
    by rebuilding the rest.
    """

    def __init__(
        self, runner: Runner, limits: Limits, *, prefix_caching: bool, check_kv: bool
    ) -> None:
        self.runner, self.stats = runner, EngineStats()
        self.requests: dict[int, list[Generation]] = {}  # Until their ends have been reported.
        self.watchers: list[Callable[[Plan, Scheduler], None]] = []  # Told of each step's launch.
        self._limits, self._prefix_caching, self._check_kv = limits, prefix_caching, check_kv
        self._unreported: list[Generation] = []
        self._torn = False
        self.restart()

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

    def mend(self) -> None:
        if not self._torn:
            return
        self.runner.release_pool()  # A failed step may have consumed it.
        generations = [generation for group in self.requests.values() for generation in group]
        for generation in generations:
            generation.repair()
        self._unreported = [g for g in generations if g.finish_reason and not g.end_reported]
        self.restart()
        self._forget_ended(generations)
        self._torn = False

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        self.mend()
        self._torn = True
        yield
        self._torn = False

    def add(self, siblings: list[Generation]) -> None:
        self.requests[siblings[0].request_id] = siblings
        for generation in siblings:
            self.scheduler.add(generation)

    def abort(self, request_id: int) -> list[Generation]:
        """Returns those of its generations whose ends had not been reported."""
        ended = [g for g in self.requests.pop(request_id, ()) if not g.end_reported]
        for generation in ended:
            generation.finish_reason = generation.finish_reason or "abort"
            self.scheduler.remove(generation)
        self._unreported = [g for g in self._unreported if g.request_id != request_id]
        if not self.requests:
            self._flight = None
        return ended

    def step(self, overlap: bool) -> list[RequestOutput]:
        """If this raises, the next call reports what it would have."""
        news: list[Generation] = []
        outputs: list[RequestOutput] = []
        try:
            with self.transaction():
                news = self._advance(overlap)
                outputs.extend(map(Generation.output, news))
                self._mark_reported(news)
                return outputs
        except BaseException:
            self._torn = True
            for generation, output in zip(news, outputs, strict=False):
                generation.take_back(output)
                self.requests[generation.request_id] = generation.siblings
            raise

    def step_quietly(self) -> None:
        """For a caller that reads the generations themselves, once they have ended."""
        with self.transaction():
            self._mark_reported(self._advance(overlap=True))

    def _advance(self, overlap: bool) -> list[Generation]:
        """Commits a step, and returns those with news. `overlap` first launches the one after."""
        started = time.perf_counter()
        flight, self._flight = self._flight or self._launch(), None
        # Drafts and the audit need the newest tokens on the host.
        if flight and overlap and not (self._limits.max_drafts or self._audit):
            self._flight = self._launch()
        grown = self._commit(flight) if flight else []
        self.stats.seconds += time.perf_counter() - started
        return self._unreported + grown

    def _mark_reported(self, generations: list[Generation]) -> None:
        ended = [generation for generation in generations if generation.finish_reason]
        self._unreported = []
        for generation in ended:
            generation.end_reported = True
        self._forget_ended(ended)

    def _forget_ended(self, generations: list[Generation]) -> None:
        for generation in generations:
            if all(sibling.end_reported for sibling in generation.siblings):
                self.requests.pop(generation.request_id, None)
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
                    stacklevel=5,
                )
        return grown
