"""Log-probabilities of given tokens, and of the likeliest, from a few rows of logits at a time."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from jax_paged_attn.serving.logits.pieces import filled, pieces
from jax_paged_attn.serving.logits.programs import Programs, Ranks

_ROWS = 4, 32, 128
_TOP = 0, 8, 32, 128, 1024


class Ranking:
    """It starts the work on the device, and `wait` gets the result."""

    def __init__(
        self,
        programs: Programs,
        logits_of: Callable[[np.ndarray], jax.Array],
        rows: Sequence[int],
        targets: Sequence[int],
        top: int,
    ) -> None:
        self._count, self._pieces = len(rows), list[Ranks]()
        for part, size in pieces(len(rows), _ROWS):
            logits = logits_of(filled(rows[part], size, np.int32))
            k = min(next(k for k in _TOP if k >= top), logits.shape[1])
            self._pieces.append(programs.rank(logits, filled(targets[part], size, np.int32), k=k))

    def wait(self) -> Ranks:
        """As NumPy arrays."""
        fields = zip(*jax.device_get(self._pieces), strict=True)
        return Ranks._make(np.concatenate(parts)[: self._count] for parts in fields)


def top_dicts(ranks: Ranks, rows: slice, k: int) -> list[dict[int, float]]:
    """For each row, its `k` likeliest tokens, the likeliest first."""
    ids, logprobs = ranks.top_ids[rows, :k].tolist(), ranks.top_logprobs[rows, :k].tolist()
    return [dict(zip(*row, strict=True)) for row in zip(ids, logprobs, strict=True)]
