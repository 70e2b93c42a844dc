"""Progress bars and notices, for a terminal or a notebook."""

import contextlib
import logging
import sys
import warnings
from collections.abc import Iterator
from typing import Any, Self

from jax_paged_attn.serving.scheduling.continuation import Continuation


def bar(label: str, shown: bool, **options: Any) -> Any:
    with warnings.catch_warnings():
        # In a notebook without ipywidgets the import warns, and then the bars work as text.
        warnings.filterwarnings("ignore", "IProgress not found")
        from tqdm.auto import tqdm

    return tqdm(desc=label, disable=not shown, **options)


@contextlib.contextmanager
def notice(message: str) -> Iterator[None]:
    """Says what the wait is for: in the log, and while it lasts to a person who is watching.

    It is erased by backspaces, since a bar's carriage return would wipe out a streamed line.
    """
    logging.getLogger("jax_paged_attn").info(message)
    stream, text = sys.stderr, f" [{message}]"
    is_watched = stream is not None and ("ipykernel" in sys.modules or stream.isatty())
    if is_watched:
        print(text, end="", file=stream, flush=True)
    try:
        yield
    finally:
        if is_watched:
            print("\b \b" * len(text), end="", file=stream, flush=True)


class TokenBar:
    """Counts the new tokens of some continuations."""

    def __init__(
        self, continuations: list[Continuation], shown: bool, label: str, unit: str
    ) -> None:
        most = sum(continuation.max_len - continuation.prompt_len for continuation in continuations)
        self._bar = bar(label, True, total=most, unit=unit, leave=False) if shown else None
        self._counted = dict.fromkeys(continuations if shown else (), 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def count(self, grown: list[Continuation]) -> None:
        if self._bar is not None:
            counts = {continuation: len(continuation.logprobs) for continuation in grown}
            self._bar.update(sum(count - self._counted[c] for c, count in counts.items()))
            self._counted.update(counts)
