"""A checkpoint's tensors, read only where they are indexed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

_ROWS_COMPARED = 1024  # At once, so that no large matrix is held whole.


class Stored(NamedTuple):
    """A tensor in an open safetensors file."""

    name: str  # As the file has it.
    file: Any  # From `safetensors.safe_open`.

    def lazy(self) -> Any:
        return self.file.get_slice(self.name)


def same_values(a: Stored, b: Stored) -> bool:
    x, y = a.lazy(), b.lazy()
    if (shape := x.get_shape()) != y.get_shape():
        return False
    if not shape:
        return bool(a.file.get_tensor(a.name) == b.file.get_tensor(b.name))
    starts = range(0, shape[0], _ROWS_COMPARED)
    blocks = (slice(start, min(start + _ROWS_COMPARED, shape[0])) for start in starts)
    return all(
        np.array_equal(np.float32(x[rows]), np.float32(y[rows]), equal_nan=True) for rows in blocks
    )


class Joined:
    """Several stored tensors as one lazy array of `shape`, such as Q, K and V as a fused kernel.

    They are concatenated along their first axis, and then transposed if asked.
    """

    def __init__(
        self,
        tensors: Sequence[Stored],
        shape: tuple[int, ...],
        dtype: DTypeLike,
        *,
        transposed: bool,
    ) -> None:
        self._parts = [(tensor.name, tensor.lazy()) for tensor in tensors]
        self._dtype, self._order = dtype, -1 if transposed else 1
        self._shape = stored = shape[:: self._order]
        shapes = [tuple(part.get_shape()) for _, part in self._parts]
        if sum(x[0] for x in shapes if x) != stored[0] or any(x[1:] != stored[1:] for x in shapes):
            found = " + ".join(f"{t.name} {list(x)}" for t, x in zip(tensors, shapes, strict=True))
            raise ValueError(
                f"the config implies shape {list(stored)}, but the checkpoint has {found}"
            )

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        """`index` has a slice for every axis."""
        pairs = zip(index[:: self._order], self._shape, strict=True)
        rows, *rest = (slice(*cut.indices(size)[:2]) for cut, size in pairs)
        pieces, first = [], 0
        for name, part in self._parts:
            length = part.get_shape()[0]
            start, stop = max(rows.start - first, 0), min(rows.stop - first, length)
            if start < stop:
                pieces.append(rounded(name, part[(slice(start, stop), *rest)], self._dtype))
            first += length
        joined = np.concatenate(pieces)
        return joined.T if self._order < 0 else joined


def rounded(name: str, x: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"{name} must hold floats, but the checkpoint has it as {x.dtype}")
    with np.errstate(over="ignore"):
        result = x.astype(dtype, copy=False)
    if result.dtype == np.float16 and (lost := x[np.isinf(result) & np.isfinite(x)]).size:
        raise ValueError(f"{name} holds {lost[0]}, which overflows float16; use dtype='bfloat16'")
    return result
