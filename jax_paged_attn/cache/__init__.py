"""The caches, and the storage under them."""

from jax_paged_attn.cache.kv import KVCache, Layout
from jax_paged_attn.cache.latent import LatentCache
from jax_paged_attn.cache.state import StateCache
from jax_paged_attn.cache.storage import PageStorage, Scales

__all__ = ["KVCache", "LatentCache", "Layout", "PageStorage", "Scales", "StateCache"]
