"""Writing, reading and copying the contents of a cache."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jax_paged_attn import _checks
from jax_paged_attn._operands import check_heads_whole, check_operands, check_reads, check_writes
from jax_paged_attn._parts import by_head, check_view, on_each_part
from jax_paged_attn._split import gathered
from jax_paged_attn._varying import as_on_one_device
from jax_paged_attn.backends.base import Backend
from jax_paged_attn.backends.selection import BY_NAME, KERNELS_FOR, Implementation, named_backend
from jax_paged_attn.backends.target import Target, target_of
from jax_paged_attn.batch import Batch, Ints
from jax_paged_attn.cache import KVCache
from jax_paged_attn.latent_cache import LatentCache
from pallas_kernels.pages import Pair, scatter

Cache = TypeVar("Cache", KVCache, LatentCache)
_watcher: contextvars.ContextVar[Any] = contextvars.ContextVar("watcher", default=None)


@contextlib.contextmanager
def watching_writes(watcher: Callable[[Any], None] | None) -> Iterator[None]:
    """Each `write_kv` traced meanwhile calls `watcher((k, v))`, with what `read_kv` should give."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def write_kv(
    cache: KVCache,
    k: Float[Array, "T Hkv D"],
    v: Float[Array, "T Hkv Dv"],
    batch: Batch,
    layer: ArrayLike | None = None,
    implementation: Implementation = None,
) -> KVCache:
    """A cache with each real row of `k` and `v` in its slot: scaled, rounded and saturated.

    Under `jit` with the cache donated, the write is in place. There, a row whose page id is out
    of range is dropped. `mosaic_tpu` writes by a kernel where it can, and the other backends by
    XLA's scatter; the bits are the same.
    """
    _checks.instance("cache", cache, KVCache)
    return write_heads(cache.num_kv_heads, cache, k, v, batch, layer, implementation)


def write_heads(
    heads: int,
    cache: KVCache,
    k: jax.Array,
    v: jax.Array,
    batch: Batch,
    layer: Any,
    implementation: Implementation,
) -> KVCache:
    """`write_kv`, where `heads` may count each device's copy of a head, as a layer makes them."""
    layer = check_operands(cache, batch, layer)
    rows = {"tokens": batch.max_tokens, "num_kv_heads": heads}
    _checks.float_array("k", k, **rows, head_dim=cache.head_dim)
    _checks.float_array("v", v, **rows, v_head_dim=cache.v_head_dim)
    check_heads_whole("k", k, cache)
    target = target_of(cache, k, v)
    backend = named_backend(implementation) or KERNELS_FOR.get(target.platform, BY_NAME["xla"])
    check_writes(cache, batch)
    if watcher := _watcher.get():
        if cache._split is not None:
            # Or else XLA may compute them once for each use, and round them in two ways.
            k, v = lax.optimization_barrier((gathered(k), gathered(v)))
        _report(watcher, cache, k, v, layer)
    return _write(backend, target, cache, k, v, batch.slots, layer)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _write(
    backend: Backend, target: Target, cache: KVCache, k: Any, v: Any, slots: Any, layer: Any
) -> KVCache:
    def write(part: KVCache, kv: Pair, slots: Any, layer: Any) -> Pair:
        rows, slots = part._as_stored(*kv, layer), part._pool_slots(slots, layer)
        kernel = functools.partial(backend._write, form=part._format, target=target)
        return as_on_one_device(kernel, (part._k, part._v), rows, slots)

    return cache._with_pools(on_each_part(write, cache, (k, v), slots, layer, in_dim=1, out_dim=2))


def _report(watcher: Callable[[Any], None], cache: KVCache, k: Any, v: Any, layer: Any) -> None:
    def as_read(part: KVCache, kv: Pair, layer: Any) -> Pair:
        return part._as_read(*part._as_stored(*kv, layer), layer)

    values = on_each_part(as_read, cache, (k, v), layer, in_dim=1, out_dim=1)
    if cache._split is None:
        return jax.debug.callback(watcher, values)
    # From every device, since a callback outside `shard_map` reaches only the first host.
    whole = tuple(gathered(x)[:, :: cache._copies] for x in values)
    return cache._split.map(functools.partial(jax.debug.callback, watcher), P(), None)(whole)


def read_kv(
    cache: KVCache, batch: Batch, seq: ArrayLike, layer: ArrayLike | None = None
) -> tuple[Float[Array, "kv_len Hkv D"], Float[Array, "kv_len Hkv Dv"]]:
    """One sequence's K and V, contiguous. From a cache with scales they come as float32.

    Where `batch` or `seq` is traced, the length cannot be a shape: the result then has
    `max_pages * page_size` rows, with zeros from `kv_len` on.
    """
    layer = check_operands(cache, batch, layer)
    index = _checks.int_array("seq", seq, 0)
    if _checks.is_concrete(index) and not 0 <= index < batch.max_seqs:
        raise ValueError(f"seq is {index}, but the batch has sequences 0 to {batch.max_seqs - 1}")
    assert batch.page_table is not None
    k, v = by_head(KVCache._gather, cache, batch.page_table[index], layer, dim=1)
    if _checks.is_concrete(batch, index):
        check_reads(cache, batch, int(index))
        kv_len = np.asarray(batch.kv_lens)[index]
        return k[:kv_len], v[:kv_len]
    live = (jnp.arange(len(k)) < batch.kv_lens[index])[:, None, None]
    return jnp.where(live, k, 0), jnp.where(live, v, 0)


def copy_pages(cache: Cache, src: Ints, dst: Ints, source: Cache | None = None) -> Cache:
    """A cache whose page `dst[i]` is page `src[i]` of `source`, in every layer.

    `source` defaults to `cache`, and outside `jit` may live on another device or mesh. All reads
    precede all writes. A pair with a negative id is padding; so, under `jit`, is one that is out
    of range.
    """
    source = cache if source is None else source
    if isinstance(cache, LatentCache):
        _checks.instance("source", source, LatentCache)
        return LatentCache(copy_pages(cache._pages, src, dst, source._pages))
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

    pages = _take_pages(source, src)
    if source._split != cache._split:
        pages = _split_as(cache, dataclasses.replace(source, num_layers=None)._with_pools(pages))
    if not _is_traced(pages, cache) and pages[0].sharding != cache._k.sharding:
        pages = jax.device_put(pages, cache._k.sharding)
    return _put_pages(cache, pages, jnp.where((src >= 0) & (src < source.num_pages), dst, -1))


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


def copy_slots(cache: Cache, src: Ints, dst: Ints) -> Cache:
    """The same as `copy_pages` for single tokens: it keeps the accepted path of a draft tree.

    A slot is `page * page_size + offset`, as in `batch.slots`.
    """
    if isinstance(cache, LatentCache):
        return LatentCache(copy_slots(cache._pages, src, dst))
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
