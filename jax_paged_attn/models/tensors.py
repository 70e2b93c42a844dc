"""A checkpoint's tensors as one parameter, read only where it is indexed."""

from typing import Any

import numpy as np

from jax_paged_attn import _checks


class Joined:
    """Tensors end to end along their first axis, and then perhaps transposed, to make `shape`."""

    def __init__(
        self, names: list[str], files: dict[str, Any], shape: tuple[int, ...], *, transposed: bool
    ) -> None:
        self._parts = [files[name].get_slice(name) for name in names]
        self._order = -1 if transposed else 1
        self._shape = stored = shape[:: self._order]
        shapes = [tuple(part.get_shape()) for part in self._parts]
        if sum(x[0] for x in shapes if x) != stored[0] or any(x[1:] != stored[1:] for x in shapes):
            found = " + ".join(f"{n} {list(x)}" for n, x in zip(names, shapes, strict=True))
            raise ValueError(
                f"the config implies shape {list(stored)}, but the checkpoint has {found}"
            )
        for name, part in zip(names, self._parts, strict=True):
            _checks.float_dtype(name, part[:1].dtype)

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        """`index` has a slice for every axis."""
        pairs = zip(index[:: self._order], self._shape, strict=True)
        rows, *rest = (slice(*cut.indices(size)[:2]) for cut, size in pairs)
        pieces, first = [], 0
        for part in self._parts:
            length = part.get_shape()[0]
            start, stop = max(rows.start - first, 0), min(rows.stop - first, length)
            if start < stop:
                pieces.append(part[(slice(start, stop), *rest)])
            first += length
        joined = np.concatenate(pieces)
        return joined.T if self._order < 0 else joined
