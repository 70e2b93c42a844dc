"""The sizes that an engine is built for."""

import dataclasses

# Upper limits on a caller's sizes. Each is checked before any memory is allocated.
MAX_N = 2**16
MAX_REQUEST_TOKENS = 2**28  # `n` times the prompt's length, since each continuation has a copy.
MAX_CALL_CONTINUATIONS, MAX_CALL_TOKENS = 2**22, 2**30  # Over all the prompts of a call.
MAX_PAGES = 2**26
MAX_EMBED_DIM = 2**20
MAX_DRAFTS = 2**10
MAX_ROLLOUT_TOKENS = 2**28  # In all rows, prompts included.


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class Limits:
    num_pages: int
    page_size: int
    max_seqs: int
    max_tokens: int  # In a step.
    max_len: int  # Of a continuation, prompt included.
    window: int | None = None
    max_drafts: int = 0  # For each continuation in a step.

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def first_visible_page(self, position: int) -> int:
        """No query from `position` on sees a page before this one."""
        return max(position - self.window + 1, 0) // self.page_size if self.window else 0

    def pages_to_reach(self, length: int) -> int:
        """The fewest pages with which a continuation can get to `length`, a token at a time."""
        pages = self.pages_for(length)
        return min(pages, self.pages_for(self.window - 1) + 1) if self.window else pages
