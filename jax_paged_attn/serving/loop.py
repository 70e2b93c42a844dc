"""The loop between the scheduler and the model runner, and its recovery from a failure."""

import contextlib
import time
import warnings
from collections.abc import Callable, Iterator

import numpy as np

from jax_paged_attn.serving.checks.kv_audit import KVAudit
from jax_paged_attn.serving.config.limits import Limits
from jax_paged_attn.serving.execution.runner import ModelRunner, PendingStep
from jax_paged_attn.serving.logits.extended import ExtendedStep, needs_extension
from jax_paged_attn.serving.logits.programs import Programs
from jax_paged_attn.serving.request import RequestOutput
from jax_paged_attn.serving.scheduling.continuation import Continuation, Inbox
from jax_paged_attn.serving.scheduling.output import SchedulerOutput
from jax_paged_attn.serving.scheduling.scheduler import Scheduler
from jax_paged_attn.serving.stats import EngineStats

# Continuations whose outputs are on their way, and the `num_reported_pieces` of each before that.
Receipt = tuple[list[Continuation], list[int]]


class EngineLoop:
    """Schedules a step, launches it, and hands out its tokens.

    The only state that matters is `requests`: pages, queues and caches can be rebuilt from their
    tokens. So no operation needs to undo itself. If an exception cuts one short, at whatever line,
    the next begins by rebuilding the rest. Call the methods that change it within a `transaction`.
    """

    def __init__(
        self, runner: ModelRunner, limits: Limits, *, prefix_caching: bool, check_kv: bool
    ) -> None:
        self.runner, self.stats = runner, EngineStats()
        self.requests: dict[int, list[Continuation]] = {}  # Until their ends have been reported.
        # Called as each step is launched.
        self.watchers: list[Callable[[SchedulerOutput, Scheduler], None]] = []
        self._limits, self._prefix_caching, self._check_kv = limits, prefix_caching, check_kv
        self.inbox: Inbox = {}  # Of the requests from `add_request`.
        self._needs_recovery = False
        self._programs: Programs | None = None
        self.restart()

    @property
    def is_idle(self) -> bool:
        """Whether a `restart` would throw no request's work away."""
        return not (self.scheduler.running or self._pending)

    def restart(self) -> None:
        """Forgets what the pages hold, and queues every unfinished continuation again."""
        self._pending: PendingStep | ExtendedStep | None = None
        self._audit = KVAudit(self._limits) if self._check_kv else None
        self.scheduler = Scheduler(
            self._limits,
            self.stats,
            prefix_caching=self._prefix_caching,
            can_copy=self.runner.can_copy,
        )
        for siblings in self.requests.values():
            for continuation in siblings:
                if not continuation.finish_reason:
                    self.scheduler.add(continuation)

    def _recover(self) -> None:
        """Rebuilds everything from `requests`, if the last transaction did not reach its end."""
        if not self._needs_recovery:
            return
        self.runner.release_pool()  # A failed step may have consumed it.
        continuations = [continuation for group in self.requests.values() for continuation in group]
        for continuation in continuations:
            continuation.repair()
        self.restart()
        self._notify([c for c in continuations if c.finish_reason and not c.end_reported])
        self._forget_ended(continuations)
        self._needs_recovery = False

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        self._recover()
        self._needs_recovery = True
        yield
        self._needs_recovery = False

    def add(self, siblings: list[Continuation], inbox: Inbox) -> None:
        for continuation in siblings:
            continuation.inbox = inbox
            self.scheduler.add(continuation)
        self.requests[siblings[0].request_id] = siblings

    def abort(self, request_id: int) -> list[Continuation]:
        """Returns those of its continuations whose ends had not been reported."""
        ended = [c for c in self.requests.get(request_id, ()) if not c.end_reported]
        for continuation in ended:
            continuation.finish_reason = continuation.finish_reason or "abort"
            self.scheduler.remove(continuation)
        self._notify(ended)
        self._mark_reported(ended)
        return ended

    def advance(self, overlap: bool) -> None:
        """Commits a step, and fills the inboxes. `overlap` first launches the next."""
        started = time.perf_counter()
        pending, self._pending = self._pending or self._launch(), None
        if isinstance(pending, ExtendedStep):
            ended = pending.constrain(self.runner, self.scheduler.running)
            for continuation in ended:
                self.scheduler.remove(continuation)
            self._notify(ended)
        # Drafts and the audit need the newest tokens on the host.
        if pending and overlap and not (self._limits.max_drafts or self._audit):
            self._pending = self._launch()
        self._notify(self._commit(pending) if pending else [])
        self.stats.seconds += time.perf_counter() - started

    def report(self, updated: list[Continuation], receipts: list[Receipt]) -> list[RequestOutput]:
        """Returns the outputs of `updated`, and removes those from the loop's inbox.

        It appends to `receipts` what `take_back` needs to undo that.
        """
        receipts.append((updated, [continuation.num_reported_pieces for continuation in updated]))
        outputs = list(map(Continuation.output, updated))
        self._mark_reported(updated)
        return outputs

    def take_back(self, receipts: list[Receipt]) -> None:
        """For outputs that never reached the caller."""
        for continuations, counts in receipts:
            for continuation, count in zip(continuations, counts, strict=True):
                continuation.num_reported_pieces, continuation.end_reported = count, False
                self.requests[continuation.request_id] = continuation.siblings
                self.inbox[continuation] = None

    def _notify(self, updated: list[Continuation]) -> None:
        """Puts each continuation that has grown or ended in the inbox of whoever reads it."""
        for continuation in updated:
            continuation.inbox[continuation] = None
        # A `Submission` holds its own, so the loop need not wait for it to read their ends.
        self._mark_reported([c for c in updated if c.finish_reason and c.inbox is not self.inbox])

    def _mark_reported(self, updated: list[Continuation]) -> None:
        if len(updated) == len(self.inbox) and updated == list(self.inbox):  # As after most steps.
            self.inbox.clear()
        else:
            for continuation in updated:
                self.inbox.pop(continuation, None)
        ended = [continuation for continuation in updated if continuation.finish_reason]
        for continuation in ended:
            continuation.end_reported = True
        self._forget_ended(ended)

    def _forget_ended(self, continuations: list[Continuation]) -> None:
        for request_id, siblings in {c.request_id: c.siblings for c in continuations}.items():
            # They start in order, so one that is still going is soonest found from the end.
            if all(sibling.end_reported for sibling in reversed(siblings)):
                self.requests.pop(request_id, None)
        if not self.requests:
            self._pending = None

    def _launch(self) -> PendingStep | ExtendedStep | None:
        scheduled = self.scheduler.schedule()
        if not scheduled.tokens:
            return None
        pending, arrays = self.runner.launch(scheduled, self.scheduler.kv_manager.take_edits())
        for watcher in self.watchers:
            watcher(scheduled, self.scheduler)
        if self._audit:
            self._audit.check(scheduled, self.runner)
        if not needs_extension(scheduled):
            return pending
        if self._programs is None or self._programs.weights is not self.runner.weights:
            self._programs = Programs(self.runner.weights)
        return ExtendedStep(pending, arrays, self._programs)

    def _commit(self, pending: PendingStep | ExtendedStep) -> list[Continuation]:
        draws = pending.wait()
        grown = self.scheduler.commit(
            pending.scheduled,
            draws.tokens.tolist(),
            draws.logprobs.tolist(),
            draws.sampling_logprobs.tolist(),
        )
        if np.isnan(np.asarray(draws.logprobs)).any():
            _warn_of_nan(grown)
        return grown


def _warn_of_nan(grown: list[Continuation]) -> None:
    for continuation in grown:
        if np.isnan(continuation.logprobs[-1]):
            warnings.warn(
                f"the logits of request {continuation.request_id} hold NaN, so its tokens mean "
                "nothing; try a wider dtype, and run `jax-paged-attn check`",
                RuntimeWarning,
                stacklevel=8,  # The caller of `generate`.
            )
