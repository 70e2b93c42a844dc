"""Tokens to text, a few at a time, in time that does not grow with what came before."""

import itertools
from typing import Any, NamedTuple

_BROKEN = "\N{REPLACEMENT CHARACTER}"  # What part of a character decodes to.
_CHARACTER_BYTES = 4  # At most, in UTF-8. So a character also spans at most this many tokens.


class Window(NamedTuple):
    """The tokens that must be decoded again together with the next."""

    context: tuple[int, ...]  # Their text is settled, but a token's spacing depends on them.
    pending: tuple[int, ...] = ()  # Their text may end in part of a character.
    taken: int = 0  # Characters of that text that are settled.


class Detokenizer:
    """One for a tokenizer. What belongs to a continuation is a `Window`, which is immutable."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._hidden: dict[int, str | None] = {}

    def hidden_spelling(self, token: int) -> str | None:
        """How a token is spelled if the text leaves it out, as it does special ones. Else None."""
        if token not in self._hidden:
            # Twice, since a decoder may drop a first token's space.
            shows = self._decode((token, token))
            self._hidden[token] = None if shows else self._decode((token,), skip_special=False)
        return self._hidden[token]

    def start(self, tokens: list[int], prompt_len: int) -> Window:
        """The end of the prompt, from a character's first byte if one is near."""
        backwards = (tokens[i] for i in reversed(range(prompt_len)))
        context: tuple[int, ...] = ()
        for token in itertools.islice(filter(self._shows, backwards), _CHARACTER_BYTES):
            context = token, *context
            if not self._decode(context).startswith(_BROKEN):
                break
        return Window(context)

    def read(self, window: Window, tokens: list[int], *, final: bool) -> tuple[Window, str]:
        """The text that `tokens` settle. Until `final`, part of a character is kept back."""
        shown = tuple(filter(self._shows, tokens))
        pending = window.pending + shown
        if not (pending if final else shown):
            return window, ""
        before, after = self._decode(window.context), self._decode(window.context + pending)
        text = after[len(before) :] if after.startswith(before) else self._decode(pending)
        new = text[window.taken :]
        if final or not new.endswith(_BROKEN):
            return Window(pending), new
        kept = len(new) - len(new.rstrip(_BROKEN))
        if len(pending) <= 2 * _CHARACTER_BYTES:
            return Window(window.context, pending, len(text) - kept), new[:-kept]
        # In a long run of broken characters, only the last few bytes can still become one.
        tail = pending[-_CHARACTER_BYTES:]
        length = len(self._decode(tail))
        kept = min(kept, length, _CHARACTER_BYTES - 1)
        return Window((), tail, length - kept), new[: len(new) - kept]

    def _shows(self, token: int) -> bool:
        return self.hidden_spelling(token) is None

    def _decode(self, tokens: tuple[int, ...], skip_special: bool = True) -> str:
        return self._tokenizer.decode(
            list(tokens), skip_special_tokens=skip_special, clean_up_tokenization_spaces=False
        )
