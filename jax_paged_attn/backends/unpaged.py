"""Packed K and V, as `ragged_attention` takes them, made into a cache that a backend can read."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_paged_attn.backends.call import Call, describe_call
from jax_paged_attn.batch import Batch
from jax_paged_attn.cache import KVCache, PageStorage
from jax_paged_attn.common import checks
from jax_paged_attn.options import CACHE_ONLY
from jax_paged_attn.sharding.axis import MeshAxis, divides
from pallas_kernels.packed import ROW_MULTIPLE
from pallas_kernels.pages import LANES, PageFormat, pad_to_multiple, round_up
from pallas_kernels.tiles import segment_of

# Completes a call from `without_pages`, with one device's K and V.
Arrange = Callable[[Call, jax.Array, jax.Array], Call]


def describe_packed(
    q: Any, k: Any, v: Any, batch: Batch, options: dict[str, Any], mesh_axis: MeshAxis | None
) -> Call:
    """The call as it will be once K and V are in pages, with only the shapes of those."""
    checks.instance("batch", batch, Batch)
    checks.float_array("q", q, tokens=batch.max_tokens, heads=None, head_dim=None)
    checks.float_array("k", k, keys=None, num_kv_heads=None, head_dim=q.shape[2])
    checks.float_array("v", v, keys=k.shape[0], num_kv_heads=k.shape[1], v_head_dim=None)
    if 0 in (*k.shape[1:], v.shape[2]):
        raise ValueError(f"k {k.shape} or v {v.shape} has no heads, or empty ones")
    if checks.is_concrete(batch) and (keys := np.asarray(batch.kv_lens, int).sum()) > len(k):
        raise ValueError(f"k has {len(k)} rows, but the batch's kv_lens add up to {keys}")
    if cache_only := sorted(options.keys() & {*CACHE_ONLY, "layer"}):
        raise TypeError(f"{cache_only[0]} is only for attention over a cache")
    cache, paged = _paged_shapes(k, v, batch, mesh_axis or _explicit_axis_of(q, k.shape[1]))
    lengths: Any = {"cu_q_lens": batch.cu_q_lens, "kv_lens": batch.kv_lens}
    call = describe_call(q, cache, dataclasses.replace(paged, **lengths), **options)
    return call.replace(consecutive_pages=True)


def _explicit_axis_of(q: Any, kv_heads: int) -> MeshAxis | None:
    """The Explicit axis that the heads of `q` lie along, if KV heads can follow."""
    sharding = jax.typeof(q).sharding
    axis = (*sharding.spec, None, None)[1]
    if isinstance(axis, str) and divides(sharding.mesh.shape[axis], kv_heads, ()):
        return MeshAxis((q.sharding if checks.is_concrete(q) else sharding).mesh, axis)
    return None


def _paged_shapes(
    k: Any, v: Any, batch: Batch, mesh_axis: MeshAxis | None
) -> tuple[KVCache, Batch]:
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
    """Drops `describe_packed`'s shapes, so that the call can be an argument of `jit`."""
    return call.replace(cache=None, batch=batch)


def in_pages(call: Call, k: jax.Array, v: jax.Array) -> Call:
    """An `Arrange` for any backend, which copies K and V."""
    cache, batch = _paged(k, v, call.batch)
    return call.replace(cache=cache, batch=batch)


def in_place(call: Call, k: jax.Array, v: jax.Array) -> Call:
    """An `Arrange` in which K and V are one page each. That copies them only to round them up."""
    first_keys, kv_lens = _spans(call.batch, len(k))
    rows, dtype = round_up(max(len(k), 1), ROW_MULTIPLE), jnp.result_type(k, v)
    form = PageFormat(rows, k.shape[1], k.shape[2], v.shape[2], dtype)
    k, v = (
        jnp.pad(lax.collapse(x.astype(dtype), 1), ((0, rows - len(x)), (0, 0)))[None]
        for x in (k, v)
    )
    batch = _with_table(call.batch, kv_lens, jnp.zeros_like(kv_lens)[:, None], rows)
    return call.replace(cache=KVCache(PageStorage(k, v, form)), batch=batch, first_keys=first_keys)


def _spans(batch: Batch, keys: int) -> tuple[jax.Array, jax.Array]:
    """Each sequence's first row and its length. Under `jit` the lengths can outrun `keys`."""
    ends = jnp.minimum(jnp.cumsum(jnp.minimum(batch.kv_lens, keys), dtype=jnp.uint32), keys)
    kv_lens = jnp.diff(ends.astype(jnp.int32), prepend=0)
    return ends.astype(jnp.int32) - kv_lens, kv_lens


def _with_table(batch: Batch, kv_lens: jax.Array, table: jax.Array, page_size: int) -> Batch:
    batch = dataclasses.replace(batch, _windows=(), _narrower=())
    return dataclasses.replace(
        batch, kv_lens=kv_lens, page_table=table, page_size=page_size, slots=None, mode="extend"
    )


def _paged(k: jax.Array, v: jax.Array, batch: Batch) -> tuple[KVCache, Batch]:
    """Copies each sequence to pages of its own, one after another."""
    keys, seqs = len(k), batch.max_seqs
    page_size = 128 if 128 * seqs <= keys else 16  # So that the last pages do not double the size.
    first_keys, kv_lens = _spans(batch, keys)
    pages = -(-kv_lens // page_size)
    first_page = jnp.cumsum(pages, dtype=jnp.int32) - pages

    page = jnp.arange(keys // page_size + seqs, dtype=jnp.int32)
    seq = segment_of(first_page + pages, page)[:, None]
    position = (page[:, None] - first_page[seq]) * page_size + jnp.arange(page_size)
    source = jnp.where(position < kv_lens[seq], first_keys[seq] + position, keys)

    dtype = jnp.result_type(k, v)
    form = PageFormat(page_size, k.shape[1], k.shape[2], v.shape[2], dtype)

    def pool(x: jax.Array) -> jax.Array:
        rows = pad_to_multiple(x.astype(dtype).reshape(keys, x.shape[1] * x.shape[2]), LANES, 1)
        rows = rows if keys else jnp.zeros((1, rows.shape[1]), dtype)
        return rows.at[source].get(mode="fill", fill_value=0)

    table = first_page[:, None] + jnp.arange(max(-(-keys // page_size), 1), dtype=jnp.int32)
    paged = _with_table(batch, kv_lens, table, page_size)
    return KVCache(PageStorage(pool(k), pool(v), form)), paged
