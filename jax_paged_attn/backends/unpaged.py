"""Packed K and V, as `ragged_attention` takes them, copied into pages that a backend can read."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jax_paged_attn.backends.call import Call
from jax_paged_attn.batch import Batch
from jax_paged_attn.cache import KVCache, PageStorage
from jax_paged_attn.sharding.axis import MeshAxis
from pallas_kernels.pages import LANES, PageFormat, pad_to_multiple
from pallas_kernels.tiles import segment_of


def paged_shapes(k: Any, v: Any, batch: Batch, mesh_axis: MeshAxis | None) -> tuple[KVCache, Batch]:
    """The cache and the batch that `in_pages` will make, with shapes for their arrays."""
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (k, v, batch))
    cache, paged = jax.eval_shape(_paged, *shapes)
    if mesh_axis is None:
        return cache, paged
    heads = k.shape[1] * mesh_axis.size // mesh_axis.visible_shards
    form = dataclasses.replace(cache.storage.format, kv_heads=heads)
    storage = PageStorage.without_pools(form, None, mesh_axis).with_pools(cache.storage.pools)
    return KVCache(storage), paged


def without_pages(call: Call, batch: Batch) -> Call:
    """Drops what `paged_shapes` gave, so that the call can be an argument of `jit`."""
    return call.replace(cache=None, batch=batch)


def in_pages(call: Call, k: jax.Array, v: jax.Array) -> Call:
    """Completes a call from `without_pages`, with one device's K and V."""
    cache, batch = _paged(k, v, call.batch)
    return call.replace(cache=cache, batch=batch)


def _paged(k: jax.Array, v: jax.Array, batch: Batch) -> tuple[KVCache, Batch]:
    """Copies each sequence to pages of its own, one after another."""
    keys, seqs = len(k), batch.max_seqs
    page_size = 128 if 128 * seqs <= keys else 16  # So that the last pages do not double the size.
    ends = jnp.minimum(jnp.cumsum(jnp.minimum(batch.kv_lens, keys), dtype=jnp.uint32), keys)
    kv_lens = jnp.diff(ends.astype(jnp.int32), prepend=0)
    pages = -(-kv_lens // page_size)
    first_page = jnp.cumsum(pages, dtype=jnp.int32) - pages

    page = jnp.arange(keys // page_size + seqs, dtype=jnp.int32)
    seq = segment_of(first_page + pages, page)[:, None]
    position = (page[:, None] - first_page[seq]) * page_size + jnp.arange(page_size)
    source = jnp.where(
        position < kv_lens[seq], (ends - kv_lens)[seq].astype(jnp.int32) + position, keys
    )

    dtype = jnp.result_type(k, v)
    form = PageFormat(page_size, k.shape[1], k.shape[2], v.shape[2], dtype)

    def pool(x: jax.Array) -> jax.Array:
        rows = pad_to_multiple(x.astype(dtype).reshape(keys, x.shape[1] * x.shape[2]), LANES, 1)
        rows = rows if keys else jnp.zeros((1, rows.shape[1]), dtype)
        return rows.at[source].get(mode="fill", fill_value=0)

    table = first_page[:, None] + jnp.arange(max(-(-keys // page_size), 1), dtype=jnp.int32)
    paged = dataclasses.replace(
        batch, kv_lens=kv_lens, page_table=table, page_size=page_size, slots=None, mode="extend"
    )
    paged = dataclasses.replace(paged, _windows=(), _narrower=())
    return KVCache(PageStorage(pool(k), pool(v), form)), paged
