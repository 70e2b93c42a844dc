"""Flax NNX layers."""

from jax_paged_attn.nn.attention import PagedAttention
from jax_paged_attn.nn.latent import LatentAttention

__all__ = ["LatentAttention", "PagedAttention"]
