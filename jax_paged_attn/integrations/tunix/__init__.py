"""A rollout for Tunix's reinforcement learning. It needs the `tunix` extra."""

from jax_paged_attn.integrations.tunix.rollout import PagedRollout

__all__ = ["PagedRollout"]
