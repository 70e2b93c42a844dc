"""New tokens to text, up to a stop string, in time that does not grow with what came before."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

_BROKEN = "\N{REPLACEMENT CHARACTER}"  # What part of a character decodes to.
_CHARACTER_BYTES = 4  # At most, in UTF-8. So a character also spans at most this many tokens.
# A special token has no text, so a lone surrogate stands for it. No decoded text holds one.
_FIRST_MARK = 0xD800
_MARKS = re.compile("[\ud800-\udfff]")


class DecodeState(NamedTuple):
    """The tokens that must be decoded again together with the next."""

    context: tuple[int, ...]  # Their text is settled, but a token's spacing depends on them.
    pending: tuple[int, ...] = ()  # Their text may end in part of a character.
    taken: int = 0  # Characters of that text that are settled.


class Detokenizer:
    """One for a tokenizer. Each continuation keeps a `DecodeState` of its own."""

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

    def start(self, tokens: list[int], prompt_len: int) -> DecodeState:
        """The end of the prompt, from a character's first byte if one is near."""
        backwards = (tokens[i] for i in reversed(range(prompt_len)))
        last = tuple(itertools.islice(filter(self._shows, backwards), _CHARACTER_BYTES))[::-1]
        texts = {}
        for count in range(1, len(last) + 1):
            texts[last[-count:]] = text = self._decode(last[-count:])
            if not text.startswith(_BROKEN):
                return DecodeState(last[-count:])
        # The prompt may really end in U+FFFD, whose bytes decode to the fewest when all are there.
        return DecodeState(min(reversed(texts), key=lambda end: len(texts[end]), default=()))

    def read(
        self, state: DecodeState, tokens: list[int], *, final: bool
    ) -> tuple[DecodeState, str]:
        """The text that `tokens` settle. Until `final`, part of a character is kept back."""
        shown = tuple(filter(self._shows, tokens))
        pending = state.pending + shown
        if not (pending if final else shown):
            return state, ""
        text = self._text_after(state.context, pending)
        new = text[state.taken :]
        if final or not new.endswith(_BROKEN):
            return DecodeState(pending), new
        kept = len(new) - len(new.rstrip(_BROKEN))
        if len(pending) <= 2 * _CHARACTER_BYTES:
            return DecodeState(state.context, pending, len(text) - kept), new[:-kept]
        # In a long run of broken characters, only the last few bytes can still become one.
        if cut := self._character_boundary(pending):
            head = self._text_after(state.context, pending[:cut])
            rest = DecodeState(pending[:cut], pending[cut:], max(state.taken - len(head), 0))
            return rest, head[state.taken :]
        # Every token straddles two characters, so the next decoding starts inside a settled one.
        tail = pending[-_CHARACTER_BYTES:]
        length = len(self._decode(tail))
        kept = min(kept, length, _CHARACTER_BYTES - 1)
        return DecodeState((), tail, length - kept), new[: len(new) - kept]

    def _text_after(self, context: tuple[int, ...], tokens: tuple[int, ...]) -> str:
        before, after = self._decode(context), self._decode(context + tokens)
        return after[len(before) :] if after.startswith(before) else self._decode(tokens)

    def _character_boundary(self, tokens: tuple[int, ...]) -> int | None:
        """An index near the end that is inside no character. A cut inside one adds U+FFFDs."""
        last = len(tokens) - _CHARACTER_BYTES + 1
        lengths = {
            cut: len(self._decode(tokens[:cut])) + len(self._decode(tokens[cut:]))
            for cut in range(last, last - _CHARACTER_BYTES, -1)
        }
        cut = min(lengths, key=lengths.__getitem__)
        return cut if lengths[cut] <= len(self._decode(tokens)) else None

    def _shows(self, token: int) -> bool:
        return self.hidden_spelling(token) is None

    def _decode(self, tokens: tuple[int, ...], skip_special: bool = True) -> str:
        return self._tokenizer.decode(
            list(tokens), skip_special_tokens=skip_special, clean_up_tokenization_spaces=False
        )


class StopSearch(NamedTuple):
    """An immutable search. It looks only at new text, and at what might have begun a match."""

    stops: tuple[str, ...]
    held: str = ""  # The start of a stop string, perhaps.
    found: bool = False
    marked: tuple[str, ...] = ()  # The spellings of special tokens, in the order of their marks.

    def mark(self, spelling: str) -> tuple["StopSearch", str]:
        """What to feed for a special token. Only a stop string that spells it whole can see it."""
        if spelling in self.marked:
            return self, chr(_FIRST_MARK + self.marked.index(spelling))
        naming = [stop for stop in self.stops if spelling and spelling in stop]
        if not naming:
            return self, ""
        mark = chr(_FIRST_MARK + len(self.marked))
        # The old forms stay, since ordinary tokens can spell the same.
        stops = (*self.stops, *(stop.replace(spelling, mark) for stop in naming))
        return self._replace(stops=stops, marked=(*self.marked, spelling)), mark

    def feed(self, new: str, *, final: bool) -> tuple["StopSearch", str]:
        """The text that is now known to come before any stop string."""
        text = self.held + new
        matches = [at for stop in self.stops if (at := text.find(stop)) >= 0]
        end = min(matches) if matches else len(text) if final else _first_start(text, self.stops)
        search = StopSearch(self.stops, text[end:], bool(matches), self.marked)
        return search, _MARKS.sub("", text[:end]) if self.marked else text[:end]


def _first_start(text: str, stops: Iterable[str]) -> int:
    """The first place from which the rest of `text` begins a stop string, or its end."""
    first = len(text)
    for stop in stops:
        at = text.find(stop[0], max(len(text) - len(stop), 0), first)
        while at >= 0 and not stop.startswith(text[at:]):
            at = text.find(stop[0], at + 1, first)
        first = first if at < 0 else at
    return first


class _Progress(NamedTuple):
    """How far an `OutputText` has read.

    It changes in one assignment, so that an interrupt cannot leave it half changed.
    """

    tokens_read: int
    state: DecodeState | None  # None before the first token.
    search: StopSearch
    num_pieces: int


class OutputText:
    """The text before the first stop string, as pieces that are only ever added to."""

    def __init__(
        self, detokenizer: Detokenizer, prompt_len: int, stops: Sequence[str], min_tokens: int = 0
    ) -> None:
        """The text of the first `min_tokens` is not searched."""
        self._detokenizer, self._unsearched = detokenizer, prompt_len + min_tokens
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
        start, state, search, num_pieces = self._progress
        if search.found or (start == end and not final):
            return
        state = state or self._detokenizer.start(tokens, start)
        state, new = self._detokenizer.read(state, tokens[start:end], final=final)
        if search.stops and end > self._unsearched:
            if start < end and (special := self._detokenizer.hidden_spelling(tokens[end - 1])):
                search, mark = search.mark(special)
                new += mark
            search, new = search.feed(new, final=final)
        self.pieces[num_pieces:] = [new] if new else []
        self._progress = _Progress(end, state, search, len(self.pieces))
