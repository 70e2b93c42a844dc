"""Flax NNX layers."""

from jax_paged_attn.nn.attention import PagedAttention
from jax_paged_attn.nn.latent import LatentAttention
from jax_paged_attn.nn.parallel import gather_state

__all__ = ["LatentAttention", "PagedAttention", "gather_state"]
