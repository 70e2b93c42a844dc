"""Random draws on a CPU, by one program that follows a greedy step.

A CPU draws row by row anyway, and the sampler takes nearly as long to compile as a layer. Apart
from the step it compiles once for all shapes, and not at all for greedy requests.
"""

import contextlib
from typing import Any

import jax
import numpy as np

from jax_paged_attn.common.modes import standard_modes
from jax_paged_attn.serving.execution import records
from jax_paged_attn.serving.execution.inputs import DRAW, REQUEST
from jax_paged_attn.serving.execution.traced import StepArrays
from jax_paged_attn.serving.progress import notice
from jax_paged_attn.serving.sampling import SamplingTensors, sample


class RowSampler:
    def __init__(self, sharding: Any) -> None:
        self._is_compiled = False
        self._take_row = jax.jit(_take_row, out_shardings=sharding)
        self._draw_row = jax.jit(_draw_row, out_shardings=sharding)

    def redrawn(self, draws: jax.Array, step: StepArrays, requests: np.ndarray) -> jax.Array:
        """A step's `draws`, with each made again whose `REQUEST` has a temperature."""
        for index in np.flatnonzero(requests["sampling"]["temperature"]):
            with contextlib.nullcontext() if self._is_compiled else notice("Compiling the sampler"):
                draws = self._redraw(draws, step, index, requests[index : index + 1])
        return draws

    def warm_up(self, draws: jax.Array, step: StepArrays) -> None:
        if step.num_generated is not None:
            self._redraw(draws, step, 0, np.zeros(1, REQUEST))

    def _redraw(
        self, draws: jax.Array, step: StepArrays, index: Any, request: np.ndarray
    ) -> jax.Array:
        row = self._take_row(step.logits, step.num_generated, np.int32(index))
        draws = self._draw_row(draws, *row, records.as_words(request))
        self._is_compiled = True
        return draws


@standard_modes()
def _take_row(logits: jax.Array, num_generated: jax.Array, index: jax.Array) -> Any:
    return index, logits[index][None], num_generated[index][None]


@standard_modes()
def _draw_row(
    draws: jax.Array,
    index: jax.Array,
    logits: jax.Array,
    num_generated: jax.Array,
    request_words: jax.Array,
) -> jax.Array:
    sampling = SamplingTensors(**records.unpack(request_words, REQUEST)["sampling"])
    drawn = sample(logits, sampling, num_generated)
    return draws.at[index].set(records.pack(drawn._asdict(), DRAW)[0])
