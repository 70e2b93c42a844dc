"""The jitted encoder, which writes one request's K and V before its first step."""

import functools
from typing import Any

import jax
import numpy as np

from jax_paged_attn.common.modes import standard_modes
from jax_paged_attn.serving.config.limits import Limits
from jax_paged_attn.serving.encoder import encode
from jax_paged_attn.serving.execution.inputs import ladder
from jax_paged_attn.serving.execution.weights import Weights
from jax_paged_attn.serving.scheduling.output import EncoderRun

Pool = list[jax.Array]  # A runner's, whose `structure` has the encoder's caches second.


class EncoderRunner:
    """Pads each input to one of a few `lengths`, each of which compiles once."""

    def __init__(self, weights: Weights, structure: Any, shardings: Any, limits: Limits) -> None:
        assert limits.encoder is not None
        self._spec, self._limits = limits.encoder, limits
        self._structure, self._shardings = structure, shardings
        self.lengths = [n for n in ladder(self._spec.shape[-1]) if n >= self._spec.min_length]
        self._encode, self._traced_with = self._jit(weights)
        self._compiled: set[int] = set()

    def run(self, pool: Pool, run: EncoderRun) -> Pool:
        length = next(n for n in self.lengths if n >= run.array.shape[-1])
        self._compiled.add(length)
        return self._encode(self._traced_with[0].arrays, pool, *self._padded(length, run))

    def warm_up(self, pool: Pool, length: int) -> Pool:
        """On an empty input, which writes nothing."""
        self._compiled.add(length)
        return self._encode(self._traced_with[0].arrays, pool, *self._padded(length))

    def trace(self, pool: Pool) -> None:
        for length in self.lengths:
            self._encode.trace(self._traced_with[0].arrays, pool, *self._padded(length))

    def replace_weights(self, weights: Weights, pool: Pool) -> None:
        """As `ModelRunner.replace_weights`."""
        changed, _ = self._jit(weights)

        def is_same(length: int) -> bool:
            old = self._encode.lower(self._traced_with[0].arrays, pool, *self._padded(length))
            new = changed.lower(weights.arrays, pool, *self._padded(length))
            return old.as_text() == new.as_text()

        if not all(map(is_same, self._compiled)):
            self._encode, self._traced_with = self._jit(weights)  # `changed` has traces by now.
            self._compiled = set()
        self._traced_with[0] = weights

    def _jit(self, weights: Weights) -> tuple[Any, list[Weights]]:
        traced_with = [weights]
        function = functools.partial(_encode, traced_with, self._structure)
        options: Any = {"donate_argnums": 1, "keep_unused": True, "out_shardings": self._shardings}
        return jax.jit(function, **options), traced_with

    def _padded(self, length: int, run: EncoderRun | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The input, and its real length followed by its pages."""
        x: np.ndarray = np.zeros((*self._spec.shape[:-1], length), self._spec._dtype)
        place = np.zeros(1 + self._limits.pages_for(self._spec._positions(length)), np.int32)
        if run is not None:
            x[..., : run.array.shape[-1]] = run.array
            place[: 1 + len(run.pages)] = run.array.shape[-1], *run.pages
        return x, place


@standard_modes()
def _encode(
    traced_with: list[Weights],
    structure: Any,
    arrays: list[jax.Array],
    pool: Pool,
    x: jax.Array,
    place: jax.Array,
) -> Pool:
    caches, encoder_caches, table = structure.unflatten(pool)
    written = encode(traced_with[0].model(arrays), encoder_caches, x, place[0], place[1:])
    return jax.tree.leaves((caches, written, table))
