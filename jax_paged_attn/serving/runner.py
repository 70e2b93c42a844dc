"""The device's side of the engine: weights, caches, and scheduled chunks as padded batches."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from jax_paged_attn.batch import Batch
from jax_paged_attn.serving.scheduler import Chunk
from jax_paged_attn.serving.step import jit_step

_FEWEST_MIXED_ROWS = 16


class Runner:
    """Pads each step to a power of two of rows, so that few shapes compile."""

    def __init__(
        self,
        model: Any,
        *,
        num_pages: int,
        page_size: int,
        max_pages: int,
        max_seqs: int,
        max_tokens: int,
    ) -> None:
        self._step = jit_step(model)
        self._state = nnx.state(model)
        self._new_caches = lambda: model.init_caches(num_pages=num_pages, page_size=page_size)
        self._caches = self._new_caches()
        self._page_size, self._max_pages = page_size, max_pages
        self._max_seqs, self._max_tokens = max_seqs, max_tokens

    def run(self, chunks: Sequence[Chunk]) -> jax.Array:
        """Caches the chunks. Row `i` of the result has the logits after chunk `i`."""
        ids = [t for request, size in chunks for t in request.tokens[request.cached :][:size]]
        decode_only = len(ids) == len(chunks)
        rows = 1 << (len(ids) - 1).bit_length()
        if decode_only:
            rows = min(rows, self._max_seqs)
        else:
            rows = min(max(rows, _FEWEST_MIXED_ROWS), self._max_tokens)
        batch = Batch.create(
            [size for _, size in chunks],
            [request.cached + size for request, size in chunks],
            [np.array(request.pages) for request, _ in chunks],
            page_size=self._page_size,
            max_tokens=rows,
            max_seqs=min(rows, self._max_seqs),
            max_pages=self._max_pages,
            mode="decode" if decode_only else "mixed",
        )
        token_ids = np.pad(np.array(ids, np.int32), (0, rows - len(ids)))
        logits, self._caches = self._step(self._state, token_ids, self._caches, batch)
        return logits

    def clear(self) -> None:
        """Replaces the caches, which a failed step may have consumed."""
        self._caches = None  # Frees the old pool first: two may not fit.
        self._caches = self._new_caches()
