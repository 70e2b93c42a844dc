"""Copies of pages and of single slots, within a cache or between two."""

import dataclasses
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_paged_attn.batch import Ints
from jax_paged_attn.cache import KVCache, LatentCache, PageStorage, pools
from jax_paged_attn.cache.shards import check_is_shard, map_shards
from jax_paged_attn.cache.storage import Arrays
from jax_paged_attn.common import checks, windows
from jax_paged_attn.common.modes import standard_modes
from jax_paged_attn.common.windows import ByWindow
from jax_paged_attn.sharding.transfers import gathered

Cache = TypeVar("Cache", KVCache, LatentCache)


@standard_modes()
def copy_pages(
    cache: Cache,
    src: Ints | ByWindow[Ints],
    dst: Ints | ByWindow[Ints],
    source: Cache | None = None,
) -> Cache:
    """A cache whose page `dst[i]` is page `src[i]` of `source`, in every layer.

    `source` defaults to `cache`, and outside `jit` may live on another device or mesh. All reads
    precede all writes. A pair with a negative id is padding; so, under `jit`, is one that is out
    of range. From a dict by window, as `PageAllocator.fork` may give, each cache takes its entry.
    """
    source = cache if source is None else source
    checks.instance("source", source, _checked_kind(cache))
    storage = cache.storage
    check_is_shard(storage)
    if _contents(source.storage) != _contents(storage):
        raise ValueError(f"source may differ from cache only in num_pages: {source} and {cache}")
    scales = [[x.k_scale, x.v_scale] for x in (source.storage, storage)]
    if source is not cache and checks.is_concrete(scales) and not all(map(np.array_equal, *scales)):
        raise ValueError("source has other scales than cache, so its pages would change in value")
    src = windows.entry("src", src, source.sliding_window)
    dst = windows.entry("dst", dst, cache.sliding_window)
    src, dst = _pairs("page", src, source.num_pages, dst, cache.num_pages)
    pages = _pages_for(storage, source.storage, src)
    dst = jnp.where((src >= 0) & (src < source.num_pages), dst, -1)
    return type(cache)(_put_pages(storage, pages, dst))


def take_pages(cache: KVCache | LatentCache, src: jax.Array) -> Any:
    """The first half of `copy_pages`, with no checks: those pages of every layer, as stored."""
    return _take_pages(cache.storage, src)


def put_pages(cache: Cache, pages: Any, dst: jax.Array) -> Cache:
    """The second half."""
    return type(cache)(_put_pages(cache.storage, pages, dst))


def _checked_kind(cache: Any) -> type:
    kind = LatentCache if isinstance(cache, LatentCache) else KVCache
    checks.instance("cache", cache, kind)
    return kind


def _pages_for(storage: PageStorage, source: PageStorage, src: Any) -> Arrays:
    """Those pages of `source`, on the devices of `storage` and sharded as it is."""
    pages = (_take_from_host if _in_host_memory(source) else _take_pages)(source, src)
    if source.mesh_axis != storage.mesh_axis:
        pages = _resharded(dataclasses.replace(source, num_layers=None).with_arrays(pages), storage)
    if not _is_traced(pages, storage) and getattr(pages[0], "sharding", None) != storage.k.sharding:
        pages = jax.device_put(pages, storage.k.sharding)
    return pages


def _in_host_memory(storage: PageStorage) -> bool:
    sharding = None if _is_traced(storage) else getattr(storage.k, "sharding", None)
    return getattr(sharding, "memory_kind", None) == "pinned_host"


def _take_from_host(source: PageStorage, src: Any) -> Arrays:
    """By NumPy, since XLA cannot gather from pinned host memory."""
    ids = np.asarray(source.pool_pages(src, _every_layer(source))).ravel()
    return tuple(np.asarray(x)[ids] for x in source.arrays)


def _contents(storage: PageStorage) -> Any:
    return dataclasses.replace(storage.format, kv_heads=storage.total_kv_heads), storage.num_layers


def _is_traced(*trees: Any) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(trees))


def _resharded(pages: PageStorage, like: PageStorage) -> Arrays:
    """The pools of `pages`, which has another mesh or none, with the heads sharded as in `like`."""
    scales = pools.token_scales(pages) if like.format.has_token_scales else None
    whole = jax.tree.map(gathered, (*pools.to_pages(pages), scales))
    k, v, scales = whole if _is_traced(whole) else jax.device_get(whole)
    options: Any = {"latent": like.format.latent, "mesh_axis": like.mesh_axis}
    return pools.from_pages(k, v, token_scales=scales, **options).arrays


@standard_modes()
def copy_slots(cache: Cache, src: Ints, dst: Ints) -> Cache:
    """The same as `copy_pages` for single tokens: it keeps the accepted path of a draft tree.

    A slot is `page * page_size + offset`, as in `batch.slots`.
    """
    _checked_kind(cache)
    check_is_shard(cache.storage)
    slots = cache.num_pages * cache.page_size
    return type(cache)(_move_slots(cache.storage, *_pairs("slot", src, slots, dst, slots)))


def _pairs(unit: str, src: Any, sources: int, dst: Any, targets: int) -> tuple[Any, Any]:
    src, dst = checks.int_array("src", src, 1), checks.int_array("dst", dst, 1)
    if len(src) != len(dst):
        raise ValueError(f"src has {len(src)} {unit}s, but dst has {len(dst)}")
    if not checks.is_concrete(src, dst):
        return src, dst
    real = (src >= 0) & (dst >= 0)
    for name, ids, count in ("src", src, sources), ("dst", dst, targets):
        if (beyond := np.flatnonzero(real & (ids >= count))).size:
            i = beyond[0]
            raise ValueError(f"{name}[{i}] is {ids[i]}, but its cache has {unit}s 0 to {count - 1}")
    if pair := checks.first_repeat(np.where(real, dst, -1)):
        raise ValueError(f"dst writes {unit} {dst[pair[0]]} twice: at {pair[0]} and {pair[1]}")
    return src, dst


@jax.jit
def _move_slots(storage: PageStorage, src: jax.Array, dst: jax.Array) -> PageStorage:
    def move(shard: PageStorage, src: jax.Array, dst: jax.Array) -> Arrays:
        src, dst = (shard.pool_slots(x, _every_layer(shard)).ravel() for x in (src, dst))
        return shard.put(shard.take(jnp.maximum(src, 0)), jnp.where(src < 0, -1, dst))

    return storage.with_arrays(map_shards(move, storage, src, dst, in_dim=None, out_dim=2))


def _every_layer(storage: PageStorage) -> jax.Array | None:
    return None if storage.num_layers is None else jnp.arange(storage.num_layers)[:, None]


@jax.jit
def _take_pages(source: PageStorage, src: jax.Array) -> Arrays:
    def take(shard: PageStorage, src: jax.Array) -> Arrays:
        ids = shard.pool_pages(src, _every_layer(shard)).ravel()
        return tuple(x[ids] for x in shard.arrays)

    return map_shards(take, source, src, in_dim=None, out_dim=2)


@jax.jit
def _put_pages(storage: PageStorage, pages: Arrays, dst: jax.Array) -> PageStorage:
    def put(shard: PageStorage, pages: Arrays, dst: jax.Array) -> Arrays:
        valid = (dst >= 0) & (dst < shard.num_pages)
        ids = jnp.where(valid, shard.pool_pages(dst, _every_layer(shard)), len(shard.k)).ravel()
        return tuple(
            old.at[ids].set(new, mode="drop") for old, new in zip(shard.arrays, pages, strict=True)
        )

    return storage.with_arrays(map_shards(put, storage, pages, dst, in_dim=2, out_dim=2))
