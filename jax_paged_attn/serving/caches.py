"""A model's caches, which may be any pytree."""

from typing import Any

import jax

from jax_paged_attn.cache import KVCache, LatentCache
from jax_paged_attn.ops.copies import copy_pages
from jax_paged_attn.sharding.transfers import gathered


def _is_cache(node: Any) -> bool:
    return isinstance(node, KVCache | LatentCache)


def kv_caches(caches: Any) -> list[KVCache]:
    """With each `LatentCache` as the `KVCache` of one head that it is stored as."""
    nodes = jax.tree.leaves(caches, is_leaf=_is_cache)
    return [KVCache(node.storage) for node in nodes if _is_cache(node)]


def mesh_of(caches: Any) -> Any:
    return next(
        (cache.storage.mesh_axis.mesh for cache in kv_caches(caches) if cache.storage.mesh_axis),
        None,
    )


def whole_logits(logits: jax.Array, caches: Any) -> jax.Array:
    """All-gathers the logits of a tensor-parallel model, whose vocabulary is sharded.

    If the caches are on no mesh, the logits keep whatever sharding the model gave them.
    """
    return logits if mesh_of(caches) is None else gathered(logits)


def bytes_on_each_device(caches: Any) -> int:
    """Of `caches`, which may be arrays or shapes. Only our own caches are known to be sharded."""
    whole = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(caches))
    return whole - sum(
        cache.nbytes - cache.nbytes // cache.storage.num_shards for cache in kv_caches(caches)
    )


def can_copy(caches: Any) -> bool:
    """Whether the layout of every part is known. A model may keep pages in arrays of its own."""
    return all(map(_is_cache, jax.tree.leaves(caches, is_leaf=_is_cache)))


def copy_everywhere(caches: Any, src: jax.Array, dst: jax.Array) -> Any:
    return jax.tree.map(lambda cache: copy_pages(cache, src, dst), caches, is_leaf=_is_cache)
