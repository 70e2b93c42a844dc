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

from jax_paged_attn import _checks
from jax_paged_attn._modes import standard_modes
from jax_paged_attn._operands import check_heads_whole, check_operands, check_reads, check_writes
from jax_paged_attn._parts import by_head, on_each_part
from jax_paged_attn._split import gathered
from jax_paged_attn._varying import as_on_one_device
from jax_paged_attn.backends.base import Backend
from jax_paged_attn.backends.selection import BY_NAME, KERNELS_FOR, Implementation, named_backend
from jax_paged_attn.backends.target import Target, target_of
from jax_paged_attn.batch import Batch
from jax_paged_attn.cache import KVCache
from jax_paged_attn.ops.watch import report_write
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
    with report_write(backend, cache):
        return backend._settled(_write(backend, target, cache, k, v, batch.slots, layer))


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


@standard_modes()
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
    if _checks.is_concrete(batch, index):
        check_reads(cache, batch, int(index))
        kv_len = int(np.asarray(batch.kv_lens)[index])
        # A power of two, so that few gathers are compiled.
        width = 1 << (max(kv_len - 1, 0) // cache.page_size).bit_length()
        pages = np.asarray(batch.page_table)[index, :width]
        k, v = by_head(KVCache._gather, cache, pages, layer, dim=1)
        return k[:kv_len], v[:kv_len]
    k, v = by_head(KVCache._gather, cache, jnp.asarray(batch.page_table)[index], layer, dim=1)
    live = (jnp.arange(len(k)) < batch.kv_lens[index])[:, None, None]
    return jnp.where(live, k, 0), jnp.where(live, v, 0)
