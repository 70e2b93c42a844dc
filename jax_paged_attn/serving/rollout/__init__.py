"""A whole batched generation as one traceable function."""

from jax_paged_attn.serving.rollout.call import rollout
from jax_paged_attn.serving.rollout.loop import Rollout

__all__ = ["Rollout", "rollout"]
