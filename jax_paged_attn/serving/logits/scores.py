"""The log-probabilities of a prompt's own tokens, as the steps of its prefill give them."""

import dataclasses
from collections.abc import Sequence


@dataclasses.dataclass(eq=False, slots=True)
class PromptScores:
    """One for a request, which its `n` continuations share.

    Until it is complete, each prefill of the request starts at or before `first_row`.
    """

    first_row: int  # The position whose logits score the first target.
    targets: Sequence[int]
    top: int = 0  # How many of the likeliest tokens to list for each.
    logprobs: list[float] = dataclasses.field(default_factory=list)
    is_greedy: list[bool] = dataclasses.field(default_factory=list)
    top_logprobs: list[dict[int, float]] = dataclasses.field(default_factory=list)

    @property
    def is_complete(self) -> bool:
        return len(self.logprobs) == len(self.targets)

    def scored_by(self, start: int, stop: int) -> range:
        """The targets that are still wanted from the positions `start` to `stop`."""
        wanted = 0 if self.is_complete else len(self.targets)
        return range(max(start - self.first_row, 0), min(stop - self.first_row, wanted))

    def record(
        self,
        targets: range,
        logprobs: list[float],
        is_greedy: list[bool],
        top_logprobs: list[dict[int, float]],
    ) -> None:
        if not self.is_complete:  # Or else a caller may have read it.
            place = slice(targets.start, targets.stop)
            self.is_greedy[place], self.top_logprobs[place] = is_greedy, top_logprobs
            self.logprobs[place] = logprobs  # Last, so that an interrupt leaves it incomplete.
