"""Choosing the next tokens, on the device. No row affects another."""

from jax_paged_attn.serving.sampling.draw import Draws, draws_row_by_row, sample, sample_greedily
from jax_paged_attn.serving.sampling.noise import gumbel
from jax_paged_attn.serving.sampling.tensors import SamplingTensors, options_of

__all__ = [
    "Draws",
    "SamplingTensors",
    "draws_row_by_row",
    "gumbel",
    "options_of",
    "sample",
    "sample_greedily",
]
