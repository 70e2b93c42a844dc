"""Flax NNX layers."""

from jax_paged_attn.nn.attention import PagedAttention
from jax_paged_attn.nn.latent import LatentAttention
from jax_paged_attn.nn.state import gather_state, place_state

__all__ = ["LatentAttention", "PagedAttention", "gather_state", "place_state"]
