"""A model's caches, which may be any pytree."""

from typing import Any

import jax

from jax_paged_attn.cache import KVCache
from jax_paged_attn.ops.kv import copy_pages


def _is_cache(node: Any) -> bool:
    return isinstance(node, KVCache)


def kv_caches(caches: Any) -> list[KVCache]:
    return [node for node in jax.tree.leaves(caches, is_leaf=_is_cache) if _is_cache(node)]


def can_copy(caches: Any) -> bool:
    """Whether the layout of every part is known. A model may keep pages in arrays of its own."""
    return all(map(_is_cache, jax.tree.leaves(caches, is_leaf=_is_cache)))


def copy_everywhere(caches: Any, src: jax.Array, dst: jax.Array) -> Any:
    return jax.tree.map(lambda cache: copy_pages(cache, src, dst), caches, is_leaf=_is_cache)
