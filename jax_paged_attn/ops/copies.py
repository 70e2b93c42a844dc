"""Copies of pages and of single slots, within a cache or between two."""

import dataclasses
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_paged_attn import _checks
from jax_paged_attn._modes import standard_modes
from jax_paged_attn._parts import check_view, on_each_part
from jax_paged_attn._split import gathered
from jax_paged_attn.batch import Ints
from jax_paged_attn.cache import KVCache
from jax_paged_attn.latent_cache import LatentCache
from pallas_kernels.pages import Pair, scatter

Cache = TypeVar("Cache", KVCache, LatentCache)


@standard_modes()
def copy_pages(cache: Cache, src: Ints, dst: Ints, source: Cache | None = None) -> Cache:
    """A cache whose page `dst[i]` is page `src[i]` of `source`, in every layer.

    `source` defaults to `cache`, and outside `jit` may live on another device or mesh. All reads
    precede all writes. A pair with a negative id is padding; so, under `jit`, is one that is out
    of range.
    """
    source = cache if source is None else source
    if isinstance(cache, LatentCache):
        _checks.instance("source", source, LatentCache)
        return LatentCache(copy_pages(cache._pages, src, dst, source._pages))  # type: ignore[arg-type]
    _checks.instance("cache", cache, KVCache)
    _checks.instance("source", source, KVCache)
    check_view(cache)
    if _contents(source) != _contents(cache):
        raise ValueError(f"source may differ from cache only in num_pages: {source} and {cache}")
    scales = [[x.k_scale, x.v_scale] for x in (source, cache)]
    if (
        source is not cache
        and _checks.is_concrete(scales)
        and not all(map(np.array_equal, *scales))
    ):
        raise ValueError("source has other scales than cache, so its pages would change in value")
    src, dst = _pairs("page", src, source.num_pages, dst, cache.num_pages)

    pages = (_take_from_host if _in_host_memory(source) else _take_pages)(source, src)
    if source._split != cache._split:
        pages = _split_as(cache, dataclasses.replace(source, num_layers=None)._with_pools(pages))
    if not _is_traced(pages, cache) and getattr(pages[0], "sharding", None) != cache._k.sharding:
        pages = jax.device_put(pages, cache._k.sharding)
    return _put_pages(cache, pages, jnp.where((src >= 0) & (src < source.num_pages), dst, -1))


def _in_host_memory(cache: KVCache) -> bool:
    sharding = None if _is_traced(cache) else getattr(cache._k, "sharding", None)
    return getattr(sharding, "memory_kind", None) == "pinned_host"


def _take_from_host(source: KVCache, src: Any) -> Pair:
    """XLA cannot gather from there."""
    ids = np.asarray(source._read_ids(src, _every_layer(source))).ravel()
    return np.asarray(source._k)[ids], np.asarray(source._v)[ids]


def _contents(cache: KVCache) -> Any:
    return dataclasses.replace(cache._format, kv_heads=cache._all_kv_heads), cache.num_layers


def _is_traced(*trees: Any) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(trees))


def _split_as(cache: KVCache, pages: KVCache) -> Pair:
    """The pools of `pages`, which has another mesh or none, with the heads split as in `cache`."""
    k, v = map(gathered, pages.to_pages("NHD"))
    if not _is_traced(k, v):
        k, v = jax.device_get((k, v))
    moved = KVCache._copy_of(k, v, cache._format.latent, cache._split)
    return moved._k, moved._v


@standard_modes()
def copy_slots(cache: Cache, src: Ints, dst: Ints) -> Cache:
    """The same as `copy_pages` for single tokens: it keeps the accepted path of a draft tree.

    A slot is `page * page_size + offset`, as in `batch.slots`.
    """
    if isinstance(cache, LatentCache):
        return LatentCache(copy_slots(cache._pages, src, dst))  # type: ignore[arg-type]
    _checks.instance("cache", cache, KVCache)
    check_view(cache)
    slots = cache.num_pages * cache.page_size
    return _move_slots(cache, *_pairs("slot", src, slots, dst, slots))


def _pairs(unit: str, src: Any, sources: int, dst: Any, targets: int) -> tuple[Any, Any]:
    src, dst = _checks.int_array("src", src, 1), _checks.int_array("dst", dst, 1)
    if len(src) != len(dst):
        raise ValueError(f"src has {len(src)} {unit}s, but dst has {len(dst)}")
    if not _checks.is_concrete(src, dst):
        return src, dst
    real = (src >= 0) & (dst >= 0)
    for name, ids, count in ("src", src, sources), ("dst", dst, targets):
        for i in np.flatnonzero(real & (ids >= count))[:1]:
            raise ValueError(f"{name}[{i}] is {ids[i]}, but its cache has {unit}s 0 to {count - 1}")
    if pair := _checks.first_repeat(np.where(real, dst, -1)):
        raise ValueError(f"dst writes {unit} {dst[pair[0]]} twice: at {pair[0]} and {pair[1]}")
    return src, dst


@jax.jit
def _move_slots(cache: KVCache, src: jax.Array, dst: jax.Array) -> KVCache:
    def move(part: KVCache, src: jax.Array, dst: jax.Array) -> Pair:
        src, dst = (part._pool_slots(x, _every_layer(part)).ravel() for x in (src, dst))
        at = jnp.divmod(jnp.maximum(src, 0), part.page_size)
        return scatter((part._k, part._v), (part._k[at], part._v[at]), jnp.where(src < 0, -1, dst))

    return cache._with_pools(on_each_part(move, cache, src, dst, in_dim=None, out_dim=2))


def _every_layer(cache: KVCache) -> jax.Array | None:
    return None if cache.num_layers is None else jnp.arange(cache.num_layers)[:, None]


@jax.jit
def _take_pages(source: KVCache, src: jax.Array) -> Pair:
    def take(part: KVCache, src: jax.Array) -> Pair:
        ids = part._read_ids(src, _every_layer(part)).ravel()
        return part._k[ids], part._v[ids]

    return on_each_part(take, source, src, in_dim=None, out_dim=2)


@jax.jit
def _put_pages(cache: KVCache, pages: Pair, dst: jax.Array) -> KVCache:
    def put(part: KVCache, pages: Pair, dst: jax.Array) -> Pair:
        valid = (dst >= 0) & (dst < part.num_pages)
        ids = jnp.where(valid, part._read_ids(dst, _every_layer(part)), len(part._k)).ravel()
        k, v = (
            pool.at[ids].set(new, mode="drop")
            for pool, new in zip((part._k, part._v), pages, strict=True)
        )
        return k, v

    return cache._with_pools(on_each_part(put, cache, pages, dst, in_dim=2, out_dim=2))
