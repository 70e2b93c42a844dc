"""Progress bars, for a terminal or a notebook."""

import warnings
from typing import Any, Self

from jax_paged_attn.serving.scheduling.continuation import Continuation


def bar(label: str, shown: bool, **options: Any) -> Any:
    with warnings.catch_warnings():
        # In a notebook without ipywidgets the import warns, and then the bars work as text.
        warnings.filterwarnings("ignore", "IProgress not found")
        from tqdm.auto import tqdm

    return tqdm(desc=label, disable=not shown, **options)


class TokenBar:
    """Counts the new tokens of some continuations."""

    def __init__(self, continuations: list[Continuation], shown: bool) -> None:
        most = sum(continuation.max_len - continuation.prompt_len for continuation in continuations)
        self._bar = (
            bar("Generating", True, total=most, unit="token", leave=False) if shown else None
        )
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
