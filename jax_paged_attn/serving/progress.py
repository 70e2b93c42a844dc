"""Progress bars, for a terminal or a notebook."""

import warnings
from typing import Any, Self

from jax_paged_attn.serving.scheduling.generation import Generation


def bar(label: str, shown: bool, **options: Any) -> Any:
    with warnings.catch_warnings():
        # In a notebook without ipywidgets the import warns, and then the bars work as text.
        warnings.filterwarnings("ignore", "IProgress not found")
        from tqdm.auto import tqdm

    return tqdm(desc=label, disable=not shown, **options)


class TokenBar:
    """Counts the new tokens of some generations."""

    def __init__(self, generations: list[Generation], shown: bool) -> None:
        most = sum(generation.max_len - generation.prompt_len for generation in generations)
        self._bar = (
            bar("Generating", True, total=most, unit="token", leave=False) if shown else None
        )
        self._counted = dict.fromkeys(generations if shown else (), 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def count(self, grown: list[Generation]) -> None:
        if self._bar is not None:
            counts = {generation: len(generation.logprobs) for generation in grown}
            self._bar.update(sum(count - self._counted[g] for g, count in counts.items()))
            self._counted.update(counts)
