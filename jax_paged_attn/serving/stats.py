"""An engine's counters."""

import dataclasses


@dataclasses.dataclass(kw_only=True, slots=True)
class EngineStats:
    """What an engine has done since it was made, and what it holds now.

    Attributes:
        steps: Batches run.
        seconds: Spent in steps, with any compilation that warm-up did not do.
        computed_tokens: Tokens run through the model, recomputed ones and drafts included.
        generated_tokens: New tokens.
        prefix_query_tokens: Tokens that requests had when they started, or started again.
        prefix_hit_tokens: Those among them that came from the prefix cache or from a sibling.
        copied_pages: Pages copied so that one of `n` continuations could write to its own.
        offloaded_pages: Pages and states copied to host memory.
        restored_pages: Pages and states copied back, for a prefix hit.
        preemptions: Times that a request gave up its pages to an older one.
        encoder_runs: Inputs run through the model's encoder.
        draft_tokens: Tokens guessed by speculative decoding.
        accepted_draft_tokens: Those among them that were right.
        peak_used_pages: The most that `used_pages` has been.
        used_pages: Pages that requests hold.
        cached_pages: Free pages that still hold a prefix.
        running: Continuations that hold pages.
        waiting: Continuations in the queue.
    """

    steps: int = 0
    seconds: float = 0.0
    computed_tokens: int = 0
    generated_tokens: int = 0
    prefix_query_tokens: int = 0
    prefix_hit_tokens: int = 0
    copied_pages: int = 0
    offloaded_pages: int = 0
    restored_pages: int = 0
    preemptions: int = 0
    encoder_runs: int = 0
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    peak_used_pages: int = 0
    used_pages: int = 0
    cached_pages: int = 0
    running: int = 0
    waiting: int = 0

    @property
    def tokens_per_second(self) -> float:
        """New tokens, over the time spent in steps."""
        return self.generated_tokens / self.seconds if self.seconds else 0.0
