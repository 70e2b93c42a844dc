"""What a call of attention lets a query see: it must be causal, with or without a window."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from jax_paged_attn.transform.entries import Entries, Evaluator, Unknown
from jax_paged_attn.transform.graph import Attention, Scan
from jax_paged_attn.transform.refusal import Refusal

DEFAULT_MASK_LENGTH = 2**17  # How far a dense mask is checked, if nothing else limits the length.
_LONGEST_IN_FULL = 2**14  # For a mask whose every entry has to be computed.
_ENTRIES_AT_ONCE = 2**20
_CURE = "in its place give is_causal=True, with sliding_window or mask_mod to hide more"


def windows_of(
    call: Attention, scans: Sequence[Scan], evaluator: Evaluator, max_len: int
) -> list[int | None]:
    """The call's `sliding_window` in each iteration of the scans around it, the last the fastest.

    A dense mask is checked for all sequences of up to `max_len` tokens.
    """
    layers = list(itertools.product(*(range(scan.length) for scan in scans)))
    if not call.mask.shape:
        return [_declared_window(call)] * len(layers)
    windows: list[int | None] = []
    evaluator.loops_read.clear()
    try:
        for layer in layers:
            if windows and not evaluator.loops_read:
                return windows * len(layers)
            iterations = dict(zip(scans, layer, strict=True))
            windows.append(_Mask(call, evaluator, iterations).window(max_len))
    except Unknown as source:
        cause = f"has a mask that depends on {source}, and so cannot be shown to be causal"
        raise Refusal(cause, _CURE, call.where) from None
    return windows


def _declared_window(call: Attention) -> int | None:
    left, right = call.site.window
    if not call.site.is_causal and right != 0:
        raise Refusal(
            "lets a token attend to later ones",
            "give is_causal=True or a causal mask; an NNX layer takes those when it is called",
            call.where,
        )
    return None if left is None else left + 1


class _Mask:
    """One layer's dense mask, together with what the call's other options hide."""

    def __init__(
        self, call: Attention, evaluator: Evaluator, iterations: Mapping[Scan, int]
    ) -> None:
        self._call, self._evaluator, self._iterations = call, evaluator, iterations

    def window(self, max_len: int) -> int | None:
        positions = np.arange(max_len, dtype=np.int32)
        edges = (positions[:, None], positions[None, :1]), (positions[:1, None], positions[None])
        column, row = (self._visible(*edge) for edge in edges)
        hidden = np.flatnonzero(~column.values[0, 1:, 0])
        window = int(hidden[0]) + 1 if hidden.size else max_len
        # A mask that goes by distance alone is known from its first column and its first row.
        for queries, keys in edges if column.slope == row.slope == 0 else self._pairs(positions):
            self._check(queries, keys, window)
        return window if window < max_len else None

    def _pairs(self, positions: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        if len(positions) > _LONGEST_IN_FULL:
            raise Refusal(
                "has a mask that goes by more than the distance between tokens, which can be "
                f"checked only up to {_LONGEST_IN_FULL} of them",
                f"give paged a max_model_len within that, or {_CURE}",
                self._call.where,
            )
        rows = max(_ENTRIES_AT_ONCE // len(positions) // self._call.mask.shape[0], 1)
        for start in range(0, len(positions), rows):
            yield positions[start : start + rows, None], positions[None]

    def _check(self, queries: np.ndarray, keys: np.ndarray, window: int) -> None:
        visible = self._visible(queries, keys).values
        wrong = visible != ((keys <= queries) & (queries - keys < window))
        if wrong.any():
            head, row, column = np.unravel_index(wrong.argmax(), wrong.shape)
            query, key = queries[row, 0], keys[0, column]
            raise Refusal(
                "has a mask that is not causal with one window: "
                f"{f'in head {head}, ' * (len(wrong) > 1)}position {query} "
                f"{'sees' if visible[head, row, column] else 'does not see'} position {key}",
                _CURE,
                self._call.where,
            )

    def _visible(self, queries: np.ndarray, keys: np.ndarray) -> Entries:
        """As `[heads, queries, keys]`."""
        site, heads = self._call.site, np.arange(self._call.mask.shape[0])[:, None, None]
        index = Entries(heads), Entries(queries, slope=1), Entries(keys, slope=1)
        visible, slope = self._evaluator.at(self._call.mask, index, self._iterations)
        left, right = site.window
        for reach, distance in (
            (left, queries - keys),
            (0 if site.is_causal else right, keys - queries),
        ):
            visible = visible if reach is None else visible & (distance <= reach)
        return Entries(np.broadcast_to(visible, (len(heads), queries.size, keys.size)), slope)
