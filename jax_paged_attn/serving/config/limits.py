"""The sizes that an engine is built for."""

import dataclasses

from jax_paged_attn.common.encoder_spec import EncoderSpec

# Upper limits on a caller's sizes. Each is checked before any memory is allocated.
MAX_N = 2**16
MAX_REQUEST_TOKENS = 2**28  # `n` times the prompt's length, since each continuation has a copy.
MAX_CALL_CONTINUATIONS, MAX_CALL_TOKENS = 2**22, 2**30  # Over all the prompts of a call.
MAX_PAGES = 2**26
MAX_EMBED_DIM = 2**20
MAX_DRAFTS = 2**10
MAX_TOP_LOGPROBS = 2**10
MAX_GRAMMAR_CHARACTERS = 2**16
MAX_SCHEMA_DEPTH = 2**9  # Through its references.
MAX_ROLLOUT_TOKENS = 2**28  # In all rows, prompts included.


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class Pool:
    """The pages of all the caches that declare one `sliding_window`, or none."""

    window: int | None
    span: int | None  # How many keys a query sees: the window, or else `Engine`'s promise.
    num_pages: int
    page_size: int

    @property
    def name(self) -> str:
        return "full attention" if self.window is None else f"sliding_window={self.window}"

    @property
    def window_pages(self) -> int:
        """The most that one query's keys lie in. Only for a pool with a `span`."""
        assert self.span is not None
        return -(-(self.span - 1) // self.page_size) + 1

    def first_visible_page(self, position: int) -> int:
        """No query from `position` on sees a page before this one."""
        return max(position - self.span + 1, 0) // self.page_size if self.span else 0

    def pages_to_reach(self, length: int) -> int:
        """The fewest pages with which a continuation can get to `length`, a token at a time."""
        pages = -(-length // self.page_size)
        return min(pages, self.window_pages) if self.span else pages


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class HostLimits:
    """Of the prefix cache's tier in host memory. Bytes are those of one device's shards."""

    nbytes: int
    page_bytes: tuple[int, ...]  # Of a page of each pool, and then of a state.


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class Limits:
    pools: tuple[Pool, ...]  # Widest window first.
    host: HostLimits | None = None
    page_size: int
    max_seqs: int
    max_tokens: int  # In a step.
    max_len: int  # Of a continuation, prompt included.
    num_states: int = 0  # Rows of each `StateCache`, if the model has any.
    max_drafts: int = 0  # For each continuation in a step.
    encoder: EncoderSpec | None = None
    num_encoder_pages: int = 0

    @property
    def encoder_width(self) -> int:
        """The pages that the encoder's longest output takes; 0 without an encoder."""
        return self.pages_for(self.encoder._max_positions) if self.encoder else 0

    @property
    def num_pages(self) -> int:
        """Of the widest pool."""
        return self.pools[0].num_pages

    @property
    def pages_by_window(self) -> dict[int | None, int]:
        return {pool.window: pool.num_pages for pool in self.pools}

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)
