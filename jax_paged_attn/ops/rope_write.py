"""`apply_rope` on Q and K and then `write_kv`, in one kernel where the backend has it.

For the layers. XLA would launch a kernel for Q, and another to lay out K and V for the write.
"""

from collections.abc import Sequence
from typing import Any

import jax

from jax_paged_attn.backends import dispatch
from jax_paged_attn.backends.operands import check_operands, check_writes, own_batch
from jax_paged_attn.backends.selection import Implementation
from jax_paged_attn.batch import Batch
from jax_paged_attn.cache import KVCache
from jax_paged_attn.ops.kv import is_watching_writes
from jax_paged_attn.ops.rope import angles_at

QKV = tuple[jax.Array, jax.Array, jax.Array]  # Each is `[tokens, heads, head_dim]`.


def can_fuse(cache: Any, qkv: QKV, implementation: Implementation) -> bool:
    """Whether `rope_and_write` applies: K and V are stored as they come, and on one device."""
    if not isinstance(cache, KVCache) or is_watching_writes():
        return False
    (q, k, v), storage = qkv, cache.storage
    return (
        storage.mesh_axis is None
        and storage.k_scale is storage.v_scale is None
        and not storage.format.has_token_scales
        and q.dtype == k.dtype == v.dtype == cache.dtype
        and k.shape == v.shape == (len(q), cache.num_kv_heads, cache.head_dim)
        and dispatch.has_rope_writer(implementation, cache, qkv)
    )


def rope_and_write(
    cache: KVCache,
    qkv: QKV,
    frequencies: Sequence[float],
    batch: Batch,
    layer: Any,
    implementation: Implementation,
) -> tuple[jax.Array, KVCache]:
    """Q rotated, and the cache with the rotated K and with V. A head's two halves are the pairs."""
    layer = check_operands(cache, batch, layer)
    batch = own_batch(cache, batch)
    check_writes(cache, batch)
    cos, sin = angles_at(frequencies, batch.positions, cache.head_dim // 2)
    return dispatch.rope_and_write(implementation, cache, qkv, (cos, sin), batch.slots, layer)
