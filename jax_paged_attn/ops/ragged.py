"""Attention over packed sequences with no cache, and its gradients."""

import functools
import math
from typing import Any, Literal, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jax_paged_attn.backends import dispatch
from jax_paged_attn.backends.call import Call, describe_call, max_kv_len
from jax_paged_attn.backends.operands import check_reads
from jax_paged_attn.backends.reference import dense_attention
from jax_paged_attn.backends.selection import Implementation
from jax_paged_attn.backends.shards import on_each_shard
from jax_paged_attn.backends.unpaged import describe_packed, in_pages, without_pages
from jax_paged_attn.batch import Batch
from jax_paged_attn.cache import KVCache
from jax_paged_attn.common import checks
from jax_paged_attn.common.keywords import shows_options
from jax_paged_attn.common.limits import check_fits
from jax_paged_attn.common.modes import standard_modes
from jax_paged_attn.ops.signatures import OutAndLSE, RaggedKeywords
from jax_paged_attn.options import CacheOptions, Options, check_dropout_rate
from jax_paged_attn.sharding.axis import Mesh, MeshAxis


@overload
def ragged_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    batch: Batch,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[RaggedKeywords],
) -> jax.Array: ...
@overload
def ragged_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    batch: Batch,
    *,
    return_lse: Literal[True],
    **options: Unpack[RaggedKeywords],
) -> OutAndLSE: ...
@overload
def ragged_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    batch: Batch,
    *,
    return_lse: bool,
    **options: Unpack[RaggedKeywords],
) -> jax.Array | OutAndLSE: ...
@shows_options
@standard_modes()
def ragged_attention(
    q: Float[Array, "T Hq D"],
    k: Float[Array, "S Hkv D"],
    v: Float[Array, "S Hkv Dv"],
    batch: Batch,
    *,
    scale: float | None = None,
    return_lse: bool = False,
    dropout_rate: float = 0.0,
    dropout_rng: jax.Array | None = None,
    implementation: Implementation = None,
    mesh: Mesh | None = None,
    head_axis: str = "model",
    **options: Unpack[Options],
) -> Float[Array, "T Hq Dv"] | OutAndLSE:
    """Attention within each of the packed sequences, for encoders and for training.

    Memory is linear in length, in both passes. There are gradients for `q`, `k`, `v`, `sinks`,
    `bias`, `alibi_slopes`, and the arrays that `score_mod` closes over.

    Args:
        q: Packed by `batch.q_lens`.
        k: Packed by `batch.kv_lens`, which default to the same. Further rows are padding.
        v: Likewise.
        batch: Usually from `Batch.unpaged` or `Batch.from_padded`. A page table is ignored.
        scale: A factor on the scores; `head_dim ** -0.5` by default.
        return_lse: As in `paged_attention`.
        dropout_rate: The share of attention weights that are zeroed; the rest are scaled up.
        dropout_rng: A PRNG key, needed if `dropout_rate` is above 0.
        implementation: A backend or its name. `backends.explain` says which backward pass it has.
        mesh: Shards the heads over `head_axis`, as a cache's does. It is not needed where the
            heads of `q` are sharded over an Explicit axis.
        head_axis: An axis of `mesh`.
        **options: Those of `paged_attention`, but for `q_scale`, `output_scale` and `out_dtype`.

    Returns:
        The output in `q`'s dtype, or `(output, lse)`.
    """
    keywords = {"scale": scale, "return_lse": return_lse, **options}
    call = describe_packed(q, k, v, batch, keywords, MeshAxis.of(mesh, head_axis))
    mesh_axis = call.cache.storage.mesh_axis
    if dropout_rng is not None:
        _check_key(dropout_rng)
    if rate := check_dropout_rate(dropout_rate):
        if dropout_rng is None:
            raise ValueError(f"dropout_rate is {rate}, so dropout_rng is needed")
        seeds = _dropout_seeds(dropout_rng, q.shape[1], mesh_axis)
        call = call.replace(dropout_rate=rate, dropout_seeds=seeds)
    return dispatch.attend_packed(implementation, call, batch, k, v)


@shows_options
@standard_modes()
def attention_weights(
    q: Float[Array, "T Hq D"],
    keys: KVCache | Float[Array, "S Hkv D"],
    batch: Batch,
    *,
    scale: float | None = None,
    layer: ArrayLike | None = None,
    mesh: Mesh | None = None,
    head_axis: str = "model",
    **options: Unpack[CacheOptions],
) -> Float[Array, "T Hq keys"]:
    """The softmax weights by key position, in float32, from the reference. For inspection.

    `keys` is a cache, with the options of `paged_attention`; or packed K, with those of
    `ragged_attention` but for dropout. The last axis is as long as any sequence could be.
    """
    mesh_axis = MeshAxis.of(mesh, head_axis)
    if isinstance(keys, KVCache):
        if mesh is not None or head_axis != "model":
            raise TypeError("mesh and head_axis are only for packed keys; a cache has its own")
        call = describe_call(q, keys, batch, scale=scale, layer=layer, **options)
        check_reads(call.cache, call.batch, window=call.local_window_size)
        _check_weights_fit(call)
        return _weights(keys.storage.mesh_axis, call)
    if layer is not None:
        raise TypeError("layer is only for attention over a cache")
    checks.float_array("keys", keys, keys=None, num_kv_heads=None, head_dim=None)
    call = describe_packed(q, keys, keys, batch, {"scale": scale, **options}, mesh_axis)
    _check_weights_fit(call)
    weights = _weights(call.cache.storage.mesh_axis, without_pages(call, batch), keys, keys)
    return weights[..., : len(keys)]


def _check_weights_fit(call: Call) -> None:
    shape = [*call.q.shape[:2], max_kv_len(call)]
    check_fits(f"attention weights of shape {shape}", 4 * math.prod(shape))


@functools.partial(jax.jit, static_argnums=0)
def _weights(mesh_axis: MeshAxis | None, call: Call, *kv: jax.Array) -> jax.Array:
    def weights(call: Call, *kv: jax.Array) -> jax.Array:
        return dense_attention(in_pages(call, *kv) if kv else call)[2]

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
    return mesh_axis.local_slice(_dropout_seeds(key, heads * mesh_axis.size, None), 0)
