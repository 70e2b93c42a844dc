"""A continuation's text, decoded as it grows."""

from collections.abc import Sequence
from typing import Any

_BROKEN = "\N{REPLACEMENT CHARACTER}"  # What half a character decodes to.


class Text:
    """Decodes new tokens after some that came before, since a token's spacing depends on those."""

    def __init__(self, tokenizer: Any, prompt_len: int, stops: Sequence[str]) -> None:
        self._tokenizer, self.stops = tokenizer, stops
        # Where the context starts, where the unread tokens start, and the text up to there. They
        # change in one assignment, so that an interrupt cannot part them.
        self._read = 0, prompt_len, ""

    def has_stop(self, tokens: list[int]) -> bool:
        text = self._whole(tokens, final=False)
        return any(stop in text for stop in self.stops)

    def visible(self, tokens: list[int], *, final: bool) -> str:
        """The text before the first stop string. Until `final`, only what cannot change."""
        text = self._whole(tokens, final=final)
        if found := [at for stop in self.stops if (at := text.find(stop)) >= 0]:
            return text[: min(found)]
        begun = (n for stop in self.stops for n in range(len(stop)) if text.endswith(stop[:n]))
        return text if final else text[: len(text) - max(begun, default=0)]

    def _whole(self, tokens: list[int], *, final: bool) -> str:
        context, unread, text = self._read
        if unread == len(tokens):
            return text
        before, after = self._decode(tokens[context:unread]), self._decode(tokens[context:])
        new = after[len(before) :] if after.startswith(before) else self._decode(tokens[unread:])
        if new.endswith(_BROKEN) and not final:
            return text + new.rstrip(_BROKEN)
        if new:
            self._read = unread, len(tokens), text + new
        return text + new

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
