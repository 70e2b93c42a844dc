"""Seeing which backends a traced program calls. The code is in `backends.watch`."""

from jax_paged_attn.backends.watch import Seen, watching_calls

__all__ = ["Seen", "watching_calls"]
