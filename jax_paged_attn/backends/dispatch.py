"""From a checked call to its result: choose a backend, run it on each device, tidy what it gives.

Every operation ends in one of `attend`, `attend_packed`, `write` and `rope_and_write`. What they
know of a backend is what `Backend` declares.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_paged_attn.backends.call import Call, WriteCall
from jax_paged_attn.backends.gradients import Result, with_backward
from jax_paged_attn.backends.interface import Backend, has_own_backward
from jax_paged_attn.backends.selection import Implementation, select, select_writer
from jax_paged_attn.backends.shards import head_ids_in_mods, on_each_shard, shard_shapes
from jax_paged_attn.backends.target import Target, target_of
from jax_paged_attn.backends.unpaged import Arrange, in_pages, in_place, without_pages
from jax_paged_attn.backends.watch import report_call, report_rope_write, report_write
from jax_paged_attn.batch import Batch
from jax_paged_attn.cache import KVCache, PageStorage
from jax_paged_attn.cache.shards import map_shards
from jax_paged_attn.cache.storage import Arrays
from jax_paged_attn.common import compat
from jax_paged_attn.sharding.axis import MeshAxis
from jax_paged_attn.sharding.varying import as_on_one_device, varying_axes
from pallas_kernels.formats import dynamic_scale, saturate
from pallas_kernels.pages import Pair
from pallas_kernels.softmax import Attended


def attend(implementation: Implementation, call: Call) -> Any:
    """Attention over a cache: the output, or `(output, lse)`."""
    dtype, call = call.per_token_out_dtype, call.replace(per_token_out_dtype=None)
    result = infer(select(implementation, call), call)
    if dtype is None:
        return result
    return (
        (_per_token(result[0], dtype), result[1]) if call.return_lse else _per_token(result, dtype)
    )


def infer(backend: Backend, call: Call) -> Any:
    """`attend`, on a backend that has accepted the call."""
    with report_call(backend, call):
        return backend.synchronize(_infer_everywhere(backend, call))


def attend_packed(
    implementation: Implementation, call: Call, batch: Batch, k: jax.Array, v: jax.Array
) -> Any:
    """Attention over packed K and V, with gradients. `call` has only the shapes of their pages."""
    backend, mesh_axis = select(implementation, call), call.cache.storage.mesh_axis
    with report_call(backend, call):
        arrange = in_place if backend._reads_packed(shard_shapes(call)) else in_pages
        operands = without_pages(call, batch), k, v
        return backend.synchronize(
            _attend_packed_everywhere(backend, arrange, mesh_axis, *operands)
        )


def write(
    implementation: Implementation, cache: KVCache, kv: Pair, slots: Any, layer: Any
) -> KVCache:
    """The cache with each row of K and V in its slot."""
    target = target_of(cache, *kv)
    backend = select_writer(implementation, target)
    with report_write(backend, cache):
        storage = _write_everywhere(backend, target, cache.storage, kv, slots, layer)
        return KVCache(backend.synchronize(storage))


def has_rope_writer(implementation: Implementation, cache: KVCache, qkv: Any) -> bool:
    target = target_of(cache, *qkv)
    backend = select_writer(implementation, target)
    return backend._rope_writer(cache.storage.format, target, len(qkv[0])) is not None


def rope_and_write(
    implementation: Implementation, cache: KVCache, qkv: Any, angles: Pair, slots: Any, layer: Any
) -> tuple[jax.Array, KVCache]:
    """Q rotated, and the cache with the rotated K and with V. Only where `has_rope_writer`."""
    target = target_of(cache, *qkv)
    backend = select_writer(implementation, target)
    with report_rope_write(backend, cache, q_heads=qkv[0].shape[1]):
        result = _rope_and_write(backend, target, cache.storage, qkv, angles, slots, layer)
        q, pools = backend.synchronize(result)
    return q, KVCache(cache.storage.with_pools(pools))


# Under an outer jit, these also let a model's layers share one trace and one lowering.


@functools.partial(jax.jit, static_argnums=1)
def _per_token(out: jax.Array, dtype: jnp.dtype) -> Pair:
    """A token's scale is over all its heads, which no one kernel's work item or device has."""
    scales = dynamic_scale(out, dtype, (1, 2))
    return saturate(out / scales[:, None, None], dtype), scales


@functools.partial(jax.jit, static_argnums=0)
def _infer_everywhere(backend: Backend, call: Call) -> Any:
    return _on_devices(_infer_shard, backend, call.cache.storage.mesh_axis, call)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _attend_packed_everywhere(
    backend: Backend, arrange: Arrange, mesh_axis: MeshAxis | None, call: Call, *kv: jax.Array
) -> Any:
    shard = functools.partial(_attend_packed_shard, arrange)
    return _on_devices(shard, backend, mesh_axis, call, *kv)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _write_everywhere(
    backend: Backend, target: Target, storage: PageStorage, kv: Pair, slots: Any, layer: Any
) -> PageStorage:
    def write_rows(pools: Pair, rows: Pair, slots: jax.Array) -> Pair:
        k, v = backend.write(WriteCall(pools, rows, slots, target, storage.format))
        return k, v

    def write_shard(shard: PageStorage, kv: Pair, slots: Any, layer: Any) -> Arrays:
        rows, slots = shard.quantize(*kv, layer), shard.pool_slots(slots, layer)
        return shard.put(rows, slots, functools.partial(as_on_one_device, write_rows))

    arrays = map_shards(write_shard, storage, kv, slots, layer, in_dim=1, out_dim=2)
    return storage.with_arrays(arrays)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _rope_and_write(
    backend: Backend,
    target: Target,
    storage: PageStorage,
    qkv: Any,
    angles: Pair,
    slots: Any,
    layer: Any,
) -> tuple[jax.Array, Pair]:
    kernel = backend._rope_writer(storage.format, target, len(slots))
    assert kernel is not None
    return as_on_one_device(kernel, storage.pools, qkv, angles, storage.pool_slots(slots, layer))


def _on_devices(
    function: Callable[..., Any],
    backend: Backend,
    mesh_axis: MeshAxis | None,
    call: Call,
    *kv: jax.Array,
) -> Any:
    """`function(backend, call, *kv)` for each device's heads."""
    # Inside a user's `shard_map`, a collective needs to see which axes its operand varies over.
    if mesh_axis is None and not backend.capabilities.no_collectives:
        return function(backend, call, *kv)
    return on_each_shard(functools.partial(function, backend), mesh_axis, call, *kv)


def _infer_shard(backend: Backend, call: Call) -> Any:
    out, lse = (_run if backend.differentiable else _run_without_gradients)(backend, call)
    out = saturate(out, call.q.dtype if call.out_dtype is None else call.out_dtype)
    return out if lse is None else (out, lse)


def _attend_packed_shard(arrange: Arrange, backend: Backend, call: Call, *kv: jax.Array) -> Any:
    out, lse = _run(backend, arrange(call, *kv).replace(needs_backward=True))
    return out if lse is None else (out, lse)


def _run(backend: Backend, call: Call) -> Attended:
    """The backend's result, with zeros in the padding rows. Its LSE is None unless asked for."""
    if not len(call.q):
        out = jnp.zeros((*call.q.shape[:2], call.cache.v_head_dim), call.q.dtype)
        return Attended(out, jnp.zeros(call.q.shape[:2], jnp.float32) if call.return_lse else None)
    call, forward = head_ids_in_mods(call), functools.partial(_forward, backend)
    if call.needs_backward and has_own_backward(backend):
        result = Attended(*with_backward(forward, backend.backward, call))
    else:
        result = Attended(*forward(call))
    return result if backend.capabilities.zeroes_padding else result.keep(call.batch.token_mask)


def _forward(backend: Backend, call: Call) -> Result:
    with contextlib.nullcontext() if varying_axes(call) else compat.without_vma_checks():
        out, lse = getattr(backend, call.batch.mode)(call)
    if call.return_lse and lse is None:
        raise TypeError(f"{type(backend).__name__} returned no lse, though return_lse is set")
    return out, lse if call.return_lse else None


_run_without_gradients = jax.custom_jvp(_run, nondiff_argnums=(0,))


@_run_without_gradients.defjvp
def _refuse_gradients(backend: Backend, *_: object) -> Any:
    raise NotImplementedError(
        f"paged_attention is for inference, and has no gradient on {backend.name}; "
        "ragged_attention has"
    )
