"""Finding stop strings in text that arrives in pieces."""

import re
from collections.abc import Iterable
from typing import NamedTuple

# A special token has no text, so a lone surrogate stands for it. No decoded text holds one.
_FIRST_MARK = 0xD800
_MARKS = re.compile("[\ud800-\udfff]")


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
