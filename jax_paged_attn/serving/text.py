"""A continuation's text, decoded as it grows."""

from collections.abc import Sequence
from typing import NamedTuple

from jax_paged_attn.serving.detokenizer import Detokenizer, Window
from jax_paged_attn.serving.stops import StopSearch


class _Progress(NamedTuple):
    """It changes in one assignment, so that an interrupt cannot leave it half changed."""

    tokens_read: int
    window: Window | None  # None before the first token.
    search: StopSearch
    num_pieces: int


class Text:
    """The text before the first stop string, as pieces that are only ever added to."""

    def __init__(self, detokenizer: Detokenizer, prompt_len: int, stops: Sequence[str]) -> None:
        self._detokenizer = detokenizer
        self._progress = _Progress(prompt_len, None, StopSearch(tuple(stops)), 0)
        self.pieces: list[str] = []

    @property
    def num_pieces(self) -> int:
        """Those of `pieces` that count. An interrupt may have left one more."""
        return self._progress.num_pieces

    @property
    def has_stop(self) -> bool:
        return self._progress.search.found

    def read(self, tokens: list[int], end: int, *, final: bool) -> None:
        """Catches up with `tokens[:end]`. With stop strings, call it for each token.

        Until `final`, only text that cannot change is added.
        """
        start, window, search, num_pieces = self._progress
        if search.found or (start == end and not final):
            return
        window = window or self._detokenizer.start(tokens, start)
        window, new = self._detokenizer.read(window, tokens[start:end], final=final)
        if search.stops:
            if start < end and (special := self._detokenizer.hidden_spelling(tokens[end - 1])):
                search, mark = search.mark(special)
                new += mark
            search, new = search.feed(new, final=final)
        self.pieces[num_pieces:] = [new] if new else []
        self._progress = _Progress(end, window, search, len(self.pieces))
