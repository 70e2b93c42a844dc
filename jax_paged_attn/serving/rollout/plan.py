"""The static sizes of a rollout."""

import dataclasses

from jax_paged_attn.common.limits import MAX_SEQS

DEFAULT_PREFILL_TOKENS = 2048


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """For one replica. A prompt is prefilled in the queue, and its rows then decode in slots."""

    prompts: int
    n: int  # The rows that share one prompt's pages.
    longest_prompt: int
    max_new_tokens: int
    page_size: int
    windows: tuple[int | None, ...] = (None,)  # Of the caches, widest first. Each has a pool.
    has_layer_windows: bool = True  # Whether a layer's cache takes the layer's window.
    max_num_seqs: int | None
    max_num_batched_tokens: int | None

    @property
    def rows(self) -> int:
        return self.prompts * self.n

    @property
    def slots(self) -> int:
        """How many rows decode at once. The allocator has the queue's sequences too."""
        limits = self.rows, self.max_num_seqs, self.max_num_batched_tokens, MAX_SEQS // 2
        return min(limit for limit in limits if limit is not None)

    @property
    def refills(self) -> bool:
        return self.slots < self.rows

    @property
    def queue(self) -> int:
        """How many prompts can be prefilled ahead of their rows."""
        return min(self.prompts, self.slots)

    @property
    def prefill_tokens(self) -> int:
        budget = self.max_num_batched_tokens or DEFAULT_PREFILL_TOKENS
        return min(budget, self.queue * self.longest_prompt)

    @property
    def max_pages(self) -> int:
        return self._shared_pages + self._own_pages

    @property
    def num_pages(self) -> int:
        """Enough for the longest outcome, so no row ever waits for a page.

        A prefill step runs only when a slot is free and the next prompt is not ready. So beyond
        one prompt for each slot, the queue holds at most the tokens of one such step.
        """
        ahead = self.prefill_tokens // self.page_size
        shared = min(self.prompts * self._shared_pages, self.slots * self._shared_pages + ahead)
        # Without refills, a queued prompt's last page is one that its waiting rows do not use yet.
        partly_filled = self.queue if self.refills else 0
        return shared + partly_filled + self.slots * self._own_pages

    @property
    def pages_by_window(self) -> dict[int | None, int]:
        """Each slot holds a window, and so may the prompt that they started from.

        The rest of the queue holds the tokens of one prefill step, in partly filled pages.
        """
        ahead = self.prefill_tokens // self.page_size + self.queue + 1

        def pages(window: int) -> int:
            each = -(-(window - 1) // self.page_size) + 1
            return min((self.slots + 1) * each + ahead, self.num_pages)

        return {window: pages(window) if window else self.num_pages for window in self.windows}

    @property
    def _shared_pages(self) -> int:
        """The full pages of the longest prompt."""
        return self.longest_prompt // self.page_size

    @property
    def _own_pages(self) -> int:
        """For the rest of a prompt, and a row's new tokens. The last of those is never written."""
        return 1 + -(-(self.max_new_tokens - 1) // self.page_size)
