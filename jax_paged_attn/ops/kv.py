"""Writing and reading the contents of a cache."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jax_paged_attn.backends import dispatch
from jax_paged_attn.backends.operands import (
    check_heads_whole,
    check_operands,
    check_reads,
    check_writes,
    own_batch,
)
from jax_paged_attn.backends.selection import Implementation
from jax_paged_attn.batch import Batch
from jax_paged_attn.cache import KVCache, PageStorage
from jax_paged_attn.cache.shards import map_heads, map_shards
from jax_paged_attn.common import checks
from jax_paged_attn.common.modes import standard_modes
from jax_paged_attn.sharding.transfers import gathered
from pallas_kernels.pages import Pair

_watcher: contextvars.ContextVar[Any] = contextvars.ContextVar("watcher", default=None)


@contextlib.contextmanager
def watching_writes(watcher: Callable[[Any], None] | None) -> Iterator[None]:
    """Each `write_kv` traced meanwhile calls `watcher((k, v))`, with what `read_kv` should give."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def is_watching_writes() -> bool:
    return _watcher.get() is not None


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
    of range is dropped. `mosaic_tpu` and `mosaic_gpu` write by a kernel where they can, and the
    other backends by XLA's scatter; the bits are the same.
    """
    checks.instance("cache", cache, KVCache)
    return write_heads(cache.num_kv_heads, cache, k, v, batch, layer, implementation)


@standard_modes()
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
    checks.float_array("k", k, **rows, head_dim=cache.head_dim)
    checks.float_array("v", v, **rows, v_head_dim=cache.v_head_dim)
    check_heads_whole("k", k, cache)
    batch = own_batch(cache, batch)
    check_writes(cache, batch)
    if watcher := _watcher.get():
        if cache.storage.mesh_axis is not None:
            # Or else XLA may compute them once for each use, and round them in two ways.
            k, v = lax.optimization_barrier((gathered(k), gathered(v)))
        _report(watcher, cache.storage, k, v, layer)
    return dispatch.write(implementation, cache, (k, v), batch.slots, layer)


def _report(
    watcher: Callable[[Any], None], storage: PageStorage, k: Any, v: Any, layer: Any
) -> None:
    """Calls the watcher with K and V as they will be read back: rounded to the cache's dtype."""

    def as_read(shard: PageStorage, kv: Pair, layer: Any) -> Pair:
        return shard.dequantize(shard.quantize(*kv, layer), layer)

    values = map_shards(as_read, storage, (k, v), layer, in_dim=1, out_dim=1)
    if storage.mesh_axis is None:
        return jax.debug.callback(watcher, values)
    # From every device, since a callback outside `shard_map` reaches only the first host.
    whole = tuple(gathered(x)[:, :: storage.head_copies] for x in values)
    return storage.mesh_axis.map(functools.partial(jax.debug.callback, watcher), P(), None)(whole)


@standard_modes()
def read_kv(
    cache: KVCache, batch: Batch, seq: ArrayLike, layer: ArrayLike | None = None
) -> tuple[Float[Array, "kv_len Hkv D"], Float[Array, "kv_len Hkv Dv"]]:
    """One sequence's K and V, contiguous. From a cache with scales they come as float32.

    Where `batch` or `seq` is traced, the length cannot be a shape: the result then has
    `max_pages * page_size` rows, with zeros from `kv_len` on. Where the cache's window has a table
    of its own, the keys that are behind it for all the sequence's queries are zeros too.
    """
    layer = check_operands(cache, batch, layer)
    batch = own_batch(cache, batch)
    window = cache.sliding_window if batch._windows else None
    index = checks.int_array("seq", seq, 0)
    if checks.is_concrete(index) and not 0 <= index < batch.max_seqs:
        raise ValueError(f"seq is {index}, but the batch has sequences 0 to {batch.max_seqs - 1}")
    assert batch.page_table is not None
    if checks.is_concrete(batch, index):
        check_reads(cache, batch, int(index), None if window is None else (window - 1, 0))
        kv_len = int(np.asarray(batch.kv_lens)[index])
        # A power of two, so that few gathers are compiled.
        width = 1 << (max(kv_len - 1, 0) // cache.page_size).bit_length()
        pages = np.asarray(batch.page_table)[index, :width]
        k, v = map_heads(PageStorage.gather, cache.storage, pages, layer, dim=1)
        k, v = k[:kv_len], v[:kv_len]
        if window is None:
            return k, v
    else:
        row = jnp.asarray(batch.page_table)[index]
        k, v = map_heads(PageStorage.gather, cache.storage, row, layer, dim=1)
    position, stop = jnp.arange(len(k))[:, None, None], batch.kv_lens[index]
    live = position < stop
    if window is not None:
        live &= position > stop - batch.q_lens[index] - window
    return jnp.where(live, k, 0), jnp.where(live, v, 0)
