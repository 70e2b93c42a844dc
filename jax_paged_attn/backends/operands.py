"""Checks of a cache, a batch and a layer against each other."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jax_paged_attn.batch import Batch
from jax_paged_attn.cache import KVCache, PageStorage
from jax_paged_attn.cache.shards import check_is_shard
from jax_paged_attn.common import checks
from jax_paged_attn.sharding.axis import MeshAxis
from pallas_kernels.variant import Window


def check_operands(cache: KVCache, batch: Batch, layer: Any) -> Any:
    """What can be checked under `jit` too. Returns `layer` as an int32 scalar, or None."""
    checks.instance("cache", cache, KVCache)
    checks.instance("batch", batch, Batch)
    check_is_shard(cache.storage)
    if batch.page_table is None:
        raise ValueError("batch has no page table: give it one with batch.with_page_table")
    if batch.page_size != cache.page_size:
        raise ValueError(f"batch has page_size {batch.page_size}, but cache has {cache.page_size}")
    own_batch(cache, batch)
    if cache.num_layers is None:
        if layer is not None:
            raise ValueError("layer is only for a cache made with num_layers; this one holds one")
        return None
    if layer is None:
        raise ValueError(f"layer is required, since the cache holds {cache.num_layers} layers")
    layer = checks.int_array("layer", layer, 0)
    if checks.is_concrete(layer) and not 0 <= layer < cache.num_layers:
        raise ValueError(f"layer is {layer}, but the cache has layers 0 to {cache.num_layers - 1}")
    return layer


def own_batch(cache: KVCache, batch: Batch) -> Batch:
    """The batch with the page table and the slots that are meant for this cache."""
    if cache.storage.has_own_table and not batch._windows:
        raise ValueError(
            f"batch has a single page table, but the cache's sliding_window={cache.sliding_window} "
            "has a pool of its own; give page_table as a dict by window, or make the cache with "
            "sliding_window=None"
        )
    return batch.for_window(cache.sliding_window)


def check_within_window(cache: KVCache, window: Window | None) -> None:
    """Pages behind the cache's window may hold another sequence's keys."""
    back = None if window is None else window[0]
    if cache.sliding_window is not None and (back is None or back >= cache.sliding_window):
        sees = "every earlier key" if back is None else f"{back + 1} keys"
        raise ValueError(
            f"the query sees {sees}, but the cache keeps only sliding_window="
            f"{cache.sliding_window}; give attention a sliding_window within that, or make the "
            "cache with a wider one, or None"
        )


def for_backends(cache: KVCache, batch: Batch) -> tuple[KVCache, Batch]:
    """One pool and its table, with no trace of any other."""
    if batch._windows or batch._states:
        batch = dataclasses.replace(own_batch(cache, batch), _windows=(), _states=None)
    return cache if cache.sliding_window is None else without_window(cache), batch


def without_window(cache: KVCache) -> KVCache:
    return KVCache(dataclasses.replace(cache.storage, sliding_window=None, has_own_table=False))


def check_heads_whole(name: str, x: Any, cache: KVCache) -> None:
    """Refuses heads that are sharded over an Explicit axis when the cache's are not.

    JAX moves nothing over such an axis by itself, and would fail deep inside a kernel.
    """
    sharding = jax.typeof(x).sharding
    axis = (*sharding.spec, None, None)[1]
    is_whole = cache.storage.mesh_axis is None and not any(
        jax.typeof(cache.storage.v).sharding.spec
    )
    if is_whole and isinstance(axis, str) and sharding.mesh.shape[axis] > 1:
        raise ValueError(
            f"{name} has its heads split over mesh axis {axis!r}, but K and V are not split; "
            f"give the cache mesh= and head_axis={axis!r}"
        )


def check_same_axis(mesh_axis: MeshAxis | None, storage: PageStorage) -> None:
    """A layer that is sharded over `mesh_axis` needs a cache that is sharded over it too."""
    if mesh_axis is not None and storage.mesh_axis != mesh_axis:
        raise ValueError(
            f"the layer is split over {mesh_axis.size} devices, but its cache is not split "
            "likewise; make it with init_cache"
        )


def _used_entries(
    batch: Batch, seq: int | None = None, window: Window | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The table's columns up to the last in use, and which of their entries hold keys.

    Those are the keys of one sequence, or of all that have queries. Pages behind the window of
    every query do not count.
    """
    q_lens, kv_lens = np.diff(np.asarray(batch.cu_q_lens)), np.asarray(batch.kv_lens)
    chosen = q_lens > 0 if seq is None else np.arange(batch.max_seqs) == seq
    assert batch.page_table is not None and batch.page_size is not None
    keys = np.where(chosen, kv_lens, 0)
    table = np.asarray(batch.page_table)[:, : -(-int(keys.max()) // batch.page_size)]
    starts = np.arange(table.shape[1]) * batch.page_size
    used = starts < keys[:, None]
    if window is not None and window[0] is not None:
        used &= starts + batch.page_size > (kv_lens - q_lens - window[0])[:, None]
    return table, used


def check_reads(
    cache: KVCache, batch: Batch, seq: int | None = None, window: Window | None = None
) -> None:
    """The pages of one sequence, or of all that have queries, lie in the pool."""
    if not checks.is_concrete(batch):
        return
    (table, used), kv_lens = _used_entries(batch, seq, window), np.asarray(batch.kv_lens)
    if (outside := np.argwhere(used & ((table < 0) | (table >= cache.num_pages)))).size:
        row, column = outside[0]
        raise ValueError(
            f"page_table row {row} needs entry {column} for kv_len {kv_lens[row]}, but it is "
            f"{table[row, column]} and the cache has pages 0 to {cache.num_pages - 1}"
        )


def check_prefix(batch: Batch, prefix_len: Any, window: Window | None) -> Any:
    """All sequences with queries have that many keys, in the same pages. Returns it as int32."""
    length = checks.int_array("prefix_len", prefix_len, 0)
    if checks.is_concrete(length) and length < 0:
        raise ValueError(f"prefix_len must be at least 0, got {length}")
    if not checks.is_concrete(batch, length):
        return length
    active = np.flatnonzero(np.diff(np.asarray(batch.cu_q_lens)) > 0)
    kv_lens = np.asarray(batch.kv_lens)
    if (too_short := active[kv_lens[active] < length]).size:
        seq = too_short[0]
        raise ValueError(f"prefix_len is {length}, but sequence {seq} has only {kv_lens[seq]} keys")
    assert batch.page_size is not None
    table, used = _used_entries(batch, window=window)
    pages = np.where(used, table, -1)[active, : -(-length // batch.page_size)]
    if (unshared := np.argwhere((pages >= 0) & (pages != pages.max(axis=0, initial=-1)))).size:
        row, column = unshared[0]
        raise ValueError(
            f"prefix_len is {length}, but entry {column} of page_table is {pages[row, column]} for "
            f"sequence {active[row]} and {pages[:, column].max()} for another"
        )
    return length


def check_writes(cache: KVCache, batch: Batch) -> None:
    """Every slot lies in the pool, is written once, and holds one key of its sequence."""
    if not checks.is_concrete(batch):
        return
    slots, seq_ids = np.asarray(batch.slots), np.asarray(batch.seq_ids)
    if (outside := np.flatnonzero(slots >= cache.num_pages * cache.page_size)).size:
        row, page = outside[0], "an id beyond int32 slots"
        if slots[row] < checks.INT32_MAX:
            page = f"page {slots[row] // cache.page_size}"
        raise ValueError(
            f"page_table (or slots) sends row {row}, of sequence {seq_ids[row]}, to {page}, "
            f"but the cache has pages 0 to {cache.num_pages - 1}"
        )
    if rows := checks.first_repeat(slots):
        page, offset = divmod(slots[rows[0]], cache.page_size)
        raise ValueError(
            f"page_table (or slots) writes slot {offset} of page {page} twice: from rows {rows[0]} "
            f"and {rows[1]}, of sequences {seq_ids[rows[0]]} and {seq_ids[rows[1]]}"
        )
    table, used = _used_entries(batch)
    pages = np.sort(np.where(used, table, -1), axis=1)
    if (repeats := np.argwhere((pages[:, 1:] == pages[:, :-1]) & (pages[:, 1:] >= 0))).size:
        row, column = repeats[0]
        raise ValueError(f"page_table row {row} lists page {pages[row, column]} twice")
