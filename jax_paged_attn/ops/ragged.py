"""Attention over packed sequences with no cache, and its gradients."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float

from jax_paged_attn.backends.call import Call, describe_call
from jax_paged_attn.backends.interface import Backend
from jax_paged_attn.backends.operands import check_reads
from jax_paged_attn.backends.reference import dense_attention
from jax_paged_attn.backends.selection import Implementation, select
from jax_paged_attn.backends.shards import on_each_shard
from jax_paged_attn.backends.tiled import (
    TiledBackend,
    max_kv_len,
    pages_of,
    sequences_of,
    variant_of,
)
from jax_paged_attn.backends.xla import XLA
from jax_paged_attn.batch import Batch
from jax_paged_attn.cache import KVCache, PageStorage
from jax_paged_attn.common import checks
from jax_paged_attn.common.limits import check_fits
from jax_paged_attn.common.modes import standard_modes
from jax_paged_attn.ops.dispatch import on_devices, run
from jax_paged_attn.ops.watch import report_call
from jax_paged_attn.options import check_dropout_rate
from jax_paged_attn.sharding.axis import Mesh, MeshAxis, divides
from pallas_kernels.pages import LANES, PageFormat, pad_to_multiple
from pallas_kernels.softmax import Attended
from pallas_kernels.tiles import segment_of
from pallas_kernels.xla.backward import backward

_ONLY_WITH_A_CACHE = "q_scale", "output_scale", "out_dtype", "layer"


@standard_modes()
def ragged_attention(
    q: Float[Array, "T Hq D"],
    k: Float[Array, "S Hkv D"],
    v: Float[Array, "S Hkv Dv"],
    batch: Batch,
    *,
    dropout_rate: float = 0.0,
    dropout_rng: jax.Array | None = None,
    implementation: Implementation = None,
    mesh: Mesh | None = None,
    head_axis: str = "model",
    **options: Any,
) -> Any:
    """Attention within each of the packed sequences, for encoders and for training.

    Memory is linear in length, in both passes. There are gradients for `q`, `k`, `v`, `sinks`,
    `bias`, `alibi_slopes`, and the arrays that `score_mod` closes over.

    Args:
        q: Packed by `batch.q_lens`.
        k: Packed by `batch.kv_lens`, which default to the same. Further rows are padding.
        v: Likewise.
        batch: Usually from `Batch.unpaged` or `Batch.from_padded`. A page table is ignored.
        dropout_rate: The share of attention weights that are zeroed; the rest are scaled up.
        dropout_rng: A PRNG key, needed if `dropout_rate` is above 0.
        implementation: Of the forward pass. The backward pass is tiled XLA.
        mesh: Splits the heads over `head_axis`, as a cache's does. It is not needed where the
            heads of `q` are split over an Explicit axis.
        head_axis: An axis of `mesh`.
        **options: Those of `paged_attention`, but for its scales, `out_dtype` and `layer`.

    Returns:
        The output in `q`'s dtype, or `(output, lse)`.
    """
    call = _describe(q, k, v, batch, options, MeshAxis.of(mesh, head_axis))
    mesh_axis = call.cache.storage.mesh_axis
    if dropout_rng is not None:
        _check_key(dropout_rng)
    if rate := check_dropout_rate(dropout_rate):
        if dropout_rng is None:
            raise ValueError(f"dropout_rate is {rate}, so dropout_rng is needed")
        seeds = _dropout_seeds(dropout_rng, q.shape[1], mesh_axis)
        call = dataclasses.replace(call, dropout_rate=rate, dropout_seeds=seeds)
    backend = select(implementation, call)
    with report_call(backend, call):
        return backend._settled(_attend(backend, mesh_axis, _unpaged(call, batch), k, v))


@standard_modes()
def attention_weights(
    q: Float[Array, "T Hq D"], keys: KVCache | Float[Array, "S Hkv D"], batch: Batch, **options: Any
) -> Float[Array, "T Hq keys"]:
    """The softmax weights by key position, in float32, from the reference. For inspection.

    `keys` is a cache, with the options of `paged_attention`; or packed K, with those of
    `ragged_attention` but for dropout. The last axis is as long as any sequence could be.
    """
    if isinstance(keys, KVCache):
        call = describe_call(q, keys, batch, **options)
        check_reads(keys, batch, window=call.local_window_size)
        _check_weights_fit(call)
        return _weights(keys.storage.mesh_axis, call)
    mesh_axis = MeshAxis.of(options.pop("mesh", None), options.pop("head_axis", "model"))
    checks.float_array("keys", keys, keys=None, num_kv_heads=None, head_dim=None)
    call = _describe(q, keys, keys, batch, options, mesh_axis)
    _check_weights_fit(call)
    return _weights(call.cache.storage.mesh_axis, _unpaged(call, batch), keys, keys)[
        ..., : len(keys)
    ]


def _check_weights_fit(call: Call) -> None:
    shape = [*call.q.shape[:2], max_kv_len(call)]
    check_fits(f"attention weights of shape {shape}", 4 * math.prod(shape))


@functools.partial(jax.jit, static_argnums=0)
def _weights(mesh_axis: MeshAxis | None, call: Call, *kv: jax.Array) -> jax.Array:
    def weights(call: Call, *kv: jax.Array) -> jax.Array:
        return dense_attention(_in_pages(call, *kv) if kv else call)[2]

    return on_each_shard(weights, mesh_axis, call, *kv)


def _check_key(key: Any) -> None:
    """Typed, or raw as from `jax.random.PRNGKey`."""
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", ())
    is_typed = dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
    if not ((is_typed and not shape) or (dtype == np.uint32 and len(shape) == 1)):
        raise TypeError(f"dropout_rng must be one PRNG key, as from jax.random.key; got {key!r}")


def _dropout_seeds(key: jax.Array, heads: int, mesh_axis: MeshAxis | None) -> jax.Array:
    """One for each head, whichever device it is on."""
    if mesh_axis is None or not mesh_axis.is_local:
        return jax.random.bits(key, (heads,), jnp.uint32).view(jnp.int32)
    return mesh_axis.own(_dropout_seeds(key, heads * mesh_axis.size, None), 0)


def _explicit_axis_of(q: Any, kv_heads: int) -> MeshAxis | None:
    """The Explicit axis that the heads of `q` lie along, if KV heads can follow."""
    sharding = jax.typeof(q).sharding
    axis = (*sharding.spec, None, None)[1]
    if isinstance(axis, str) and divides(sharding.mesh.shape[axis], kv_heads, ()):
        return MeshAxis((q.sharding if checks.is_concrete(q) else sharding).mesh, axis)
    return None


def _describe(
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
    for name in options.keys() & _ONLY_WITH_A_CACHE:
        raise TypeError(f"{name} is only for attention over a cache")
    cache, paged = _paged_shapes(k, v, batch, mesh_axis or _explicit_axis_of(q, k.shape[1]))
    lengths: Any = {"cu_q_lens": batch.cu_q_lens, "kv_lens": batch.kv_lens}
    call = describe_call(q, cache, dataclasses.replace(paged, **lengths), **options)
    return dataclasses.replace(call, consecutive_pages=True)


def _paged_shapes(
    k: Any, v: Any, batch: Batch, mesh_axis: MeshAxis | None
) -> tuple[KVCache, Batch]:
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (k, v, batch))
    cache, paged = jax.eval_shape(_paged, *shapes)
    if mesh_axis is None:
        return cache, paged
    heads = k.shape[1] * mesh_axis.size // mesh_axis.in_view
    form = dataclasses.replace(cache.storage.format, kv_heads=heads)
    storage = PageStorage.without_pools(form, None, mesh_axis).with_pools(cache.storage.pools)
    return KVCache(storage), paged


def _unpaged(call: Call, batch: Batch) -> Call:
    return dataclasses.replace(call, cache=None, batch=batch)  # type: ignore[arg-type]


def _in_pages(call: Call, k: jax.Array, v: jax.Array) -> Call:
    cache, batch = _paged(k, v, call.batch)
    return dataclasses.replace(call, cache=cache, batch=batch)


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
    return KVCache(PageStorage(pool(k), pool(v), form)), paged


@functools.partial(jax.jit, static_argnums=(0, 1))
def _attend(
    backend: Backend, mesh_axis: MeshAxis | None, call: Call, k: jax.Array, v: jax.Array
) -> Any:
    return on_devices(_attend_shard, backend, mesh_axis, call, k, v)


def _attend_shard(backend: Backend, call: Call, k: jax.Array, v: jax.Array) -> Any:
    attend = _with_gradients if isinstance(backend, TiledBackend) and len(call.q) else run
    out, lse = attend(backend, _in_pages(call, k, v))
    return out if lse is None else (out, lse)


_with_gradients = jax.custom_vjp(run, nondiff_argnums=(0,))


@standard_modes()
def _forward(backend: Backend, call: Call) -> tuple[Attended, Any]:
    result = run(backend, dataclasses.replace(call, return_lse=True))
    return result if call.return_lse else result._replace(lse=None), (call, result)


@standard_modes()
def _backward(backend: Backend, saved: Any, cotangents: Attended) -> tuple[Call]:
    call, result = saved
    d_lse = jnp.zeros_like(result.lse) if cotangents.lse is None else cotangents.lse
    tiling = backend if isinstance(backend, XLA) else XLA()
    grads = backward(
        call.q,
        result,
        (cotangents.out, d_lse),
        pages_of(call),
        sequences_of(call),
        variant_of(call),
        tiling._config(call, decode=False),
    )

    def like(x: Any, grad: Any) -> Any:
        return None if x is None else grad.astype(x.dtype)

    def as_pool(pool: jax.Array, grad: jax.Array) -> jax.Array:
        return like(pool, pad_to_multiple(grad.reshape(*pool.shape[:2], -1), LANES, 2))

    none: Any = jax.tree.map(lambda _: None, call)
    mod: Any = call.score_mod
    tables = mod.args[:1] if mod else ()
    k, v = as_pool(call.cache.storage.k, grads.k), as_pool(call.cache.storage.v, grads.v)
    changed = dataclasses.replace(
        none,
        q=like(call.q, grads.q),
        cache=KVCache(none.cache.storage.with_pools((k, v))),
        bias=like(call.bias, grads.bias),
        alibi_slopes=like(call.alibi_slopes, grads.slopes),
        sinks=like(call.sinks, grads.sinks),
        score_mod=mod
        and Partial(mod.func, *jax.tree.map(like, tables, grads.tables), *none.score_mod.args[1:]),
    )
    return (changed,)


_with_gradients.defvjp(_forward, _backward)
