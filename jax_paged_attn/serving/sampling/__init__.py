"""Choosing the next tokens, on the device. No row affects another."""

from jax_paged_attn.serving.sampling.draw import Draws, sample
from jax_paged_attn.serving.sampling.noise import gumbel
from jax_paged_attn.serving.sampling.tensors import SamplingTensors, options_of

__all__ = ["Draws", "SamplingTensors", "gumbel", "options_of", "sample"]
