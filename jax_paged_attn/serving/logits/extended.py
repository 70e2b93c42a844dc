"""A step in which some request wants more than a plain draw."""

import operator
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np

from jax_paged_attn.serving.execution.runner import ModelRunner, PendingStep
from jax_paged_attn.serving.execution.traced import StepArrays
from jax_paged_attn.serving.logits.programs import Programs
from jax_paged_attn.serving.logits.ranking import Ranking, top_dicts
from jax_paged_attn.serving.logits.redraw import Redraw, redrawn
from jax_paged_attn.serving.logits.scores import PromptScores
from jax_paged_attn.serving.sampling import Draws
from jax_paged_attn.serving.scheduling.continuation import Allocation, Continuation
from jax_paged_attn.serving.scheduling.output import SchedulerOutput

_NO_TOKEN = -1  # A draft that no draw equals.
_WANTS_MORE = operator.attrgetter("wants_more")


class _Place(NamedTuple):
    """Where a continuation is in a step."""

    continuation: Continuation
    positions: range  # In its own sequence.
    first_row: int  # In the batch.
    draws: range  # Empty for a partial prefill.


class ExtendedStep:
    """It follows the step with programs of its own, which read the step's hidden states and logits.

    Log-probabilities are launched at once. A constraint needs the tokens before it on the host, so
    `constrain` comes later: after the previous step is committed, and before the next is launched.
    The device meanwhile runs this step's layers.
    """

    def __init__(self, pending: PendingStep, arrays: StepArrays, programs: Programs) -> None:
        self.scheduled, self._pending, self._programs = pending.scheduled, pending, programs
        places, self._logits = list(_places(pending.scheduled)), arrays.logits
        self._scored: list[tuple[PromptScores, range]] = []
        self._scores = self._score(places, arrays.hidden)
        self._drawing = [place for place in places if place.draws]
        self._listed = [x for x in self._drawing if x.continuation.params.logprobs is not None]
        self._top = self._list_top() if self._listed else None

    def _score(self, places: list[_Place], hidden: jax.Array) -> Ranking | None:
        programs, rows, targets = self._programs, list[int](), list[int]()
        for continuation, positions, first_row, _ in places:
            scores = continuation.scores
            if scores and (wanted := scores.scored_by(positions.start, positions.stop)):
                offset = first_row + scores.first_row - positions.start
                rows += range(offset + wanted.start, offset + wanted.stop)
                targets += scores.targets[wanted.start : wanted.stop]
                self._scored.append((scores, wanted))
        if not rows:
            return None

        def logits_of(rows: np.ndarray) -> jax.Array:
            return programs.head(programs.weights.arrays, programs.take(hidden, rows))

        return Ranking(programs, logits_of, rows, targets, max(x.top for x, _ in self._scored))

    def _list_top(self) -> Ranking:
        programs, logits = self._programs, self._logits
        rows = [row for place in self._listed for row in place.draws]
        top = max(place.continuation.params.logprobs or 0 for place in self._listed)
        return Ranking(programs, lambda x: programs.take(logits, x), rows, [0] * len(rows), top)

    def constrain(
        self, runner: ModelRunner, running: Mapping[Continuation, Allocation]
    ) -> list[Continuation]:
        """Draws again for those with constraints. Ends those with no token left, and lists them."""
        redraws, ended = list[Redraw](), list[Continuation]()
        for continuation, _, _, draws in self._drawing:
            if continuation.constraint is None or continuation.finish_reason:
                continue
            allocation, drafts = running[continuation], self.scheduled.drafts.get(continuation, [])
            state = allocation.constraint_state
            if state is None or state.is_broken:
                state = continuation.constraint.start(continuation.tokens, continuation.prompt_len)
                allocation.constraint_state = state
            rules = state.rules(drafts)
            if not rules:
                continuation.error = state.why_no_token()
                continuation.finish_reason = "error" if continuation.error else "stop"
                ended.append(continuation)
            elif len(rules) < len(draws):  # The draw after this draft has no rule.
                drafts[len(rules) - 1] = _NO_TOKEN
            count = len(continuation.logprobs)
            redraws += [Redraw(draws[i], continuation, count + i, x) for i, x in enumerate(rules)]
        if redraws:
            words = redrawn(self._programs, self._pending.draws, self._logits, redraws)
            self._pending = runner.replace_draws(self._pending, words)
        return ended

    def wait(self) -> Draws:
        """As `PendingStep.wait`. It first gives the continuations their log-probabilities."""
        if self._scores:
            ranks, rows = self._scores.wait(), slice(0, 0)
            for scores, wanted in self._scored:
                rows = slice(rows.stop, rows.stop + len(wanted))
                own = ranks.logprobs[rows].tolist(), ranks.is_greedy[rows].tolist()
                scores.record(wanted, *own, top_dicts(ranks, rows, scores.top))
        if self._top:
            ranks, rows = self._top.wait(), slice(0, 0)
            for continuation, _, _, draws in self._listed:
                rows = slice(rows.stop, rows.stop + len(draws))
                top = top_dicts(ranks, rows, continuation.params.logprobs or 0)
                # Those of rejected drafts lie past the output's end, until a step replaces them.
                continuation.top_logprobs[len(continuation.logprobs) :] = top
        return self._pending.wait()


def needs_extension(scheduled: SchedulerOutput) -> bool:
    return any(map(_WANTS_MORE, scheduled.continuations))


def _places(scheduled: SchedulerOutput) -> Iterator[_Place]:
    """Of those that want more than a plain draw."""
    row = draw = 0
    for i, continuation in enumerate(scheduled.continuations):
        q_len, count = scheduled.q_lens.get(i, 1), 1 + len(scheduled.drafts.get(continuation, ()))
        if continuation.wants_more:
            kv_len, is_partial = scheduled.kv_lens[i], continuation in scheduled.partial_prefills
            draws = range(draw, draw if is_partial else draw + count)
            yield _Place(continuation, range(kv_len - q_len, kv_len), row, draws)
        row, draw = row + q_len, draw + count
