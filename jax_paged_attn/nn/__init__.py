"""Flax NNX layers."""

from jax_paged_attn.nn.attention import PagedAttention

__all__ = ["PagedAttention"]
