"""Progress bars, for a terminal or a notebook."""

import warnings
from typing import Any


def bar(label: str, shown: bool, **options: Any) -> Any:
    with warnings.catch_warnings():
        # In a notebook without ipywidgets the import warns, and then the bars work as text.
        warnings.filterwarnings("ignore", "IProgress not found")
        from tqdm.auto import tqdm

    return tqdm(desc=label, disable=not shown, **options)
