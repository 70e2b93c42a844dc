"""Work of any size, cut into pieces of a few sizes, each of which compiles once."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np


def pieces(count: int, sizes: Sequence[int]) -> Iterator[tuple[slice, int]]:
    """Parts of `range(count)`, each with the least of `sizes` that holds it."""
    for start in range(0, count, sizes[-1]):
        length = min(count - start, sizes[-1])
        yield slice(start, start + length), next(size for size in sizes if size >= length)


def filled(values: Any, size: int, dtype: Any, fill: Any = 0) -> np.ndarray:
    """Padded to `size` on the first axis."""
    values = np.asarray(values, dtype)
    array = np.full((size, *values.shape[1:]), fill, dtype)
    array[: len(values)] = values
    return array
