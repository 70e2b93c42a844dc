"""The lightning indexer, which chooses the keys of sparse attention."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from jax_paged_attn.backends.call import Call, describe_call, max_kv_len
from jax_paged_attn.backends.operands import check_reads
from jax_paged_attn.backends.shards import on_every_device
from jax_paged_attn.backends.tiled import pages_of, sequences_of, variant_of
from jax_paged_attn.batch import Batch
from jax_paged_attn.cache import KVCache, LatentCache
from jax_paged_attn.common import checks
from jax_paged_attn.common.keywords import suggests_keywords
from jax_paged_attn.common.limits import MAX_TOP_K, check_fits
from jax_paged_attn.common.modes import standard_modes
from pallas_kernels.variant import Window
from pallas_kernels.xla.block import XLAConfig
from pallas_kernels.xla.indexer import choose_keys


@suggests_keywords
@standard_modes()
def lightning_index(
    q: Float[Array, "T H D"],
    weights: Float[Array, "T H"],
    cache: LatentCache,
    batch: Batch,
    *,
    top_k: int,
    is_causal: bool = True,
    sliding_window: int | None = None,
    local_window_size: Window | int | None = None,
    precision: lax.Precision | str | None = None,
    layer: ArrayLike | None = None,
) -> Int[Array, "T top_k"]:
    """The positions of each token's `top_k` best visible keys, as `indices` for `mla_attention`.

    Key `j` scores `sum over h of weights[h] * relu(dot(q[h], key[j]))`, in float32. The best comes
    first, and of equals the lower position. A row with fewer visible keys ends in -1, and a padding
    row is all -1. It runs as tiled XLA on every device, and no gradient passes through it.

    Args:
        q: The indexer's queries.
        weights: One for each of their heads, of either sign.
        cache: The indexer's keys, in a `LatentCache` with `rope_dim=0`.
        batch: The one that attention takes.
        top_k: How many keys to choose.
        is_causal: As in `paged_attention`, like the other options.
    """
    checks.instance("cache", cache, LatentCache)
    checks.instance("batch", batch, Batch)
    if cache.rope_dim:
        raise ValueError(f"cache must have rope_dim=0 to hold an indexer's keys, got {cache}")
    top_k = checks.integer("top_k", top_k, maximum=MAX_TOP_K)
    check_fits(f"indices of top_k={top_k}", 4 * batch.max_tokens * top_k)
    checks.float_array("q", q, tokens=batch.max_tokens, heads=None, latent_dim=cache.latent_dim)
    checks.float_array("weights", weights, tokens=batch.max_tokens, heads=q.shape[1])
    # A score sums over the heads, so on a mesh every device has them all and makes the same choice.
    whole = KVCache(dataclasses.replace(cache.storage, mesh_axis=None))
    call = describe_call(
        q,
        whole,
        batch,
        scale=1,
        is_causal=is_causal,
        sliding_window=sliding_window,
        local_window_size=local_window_size,
        precision=precision,
        layer=layer,
    )
    check_reads(call.cache, call.batch, window=call.local_window_size)
    return _choose(*lax.stop_gradient((call, jnp.asarray(weights))), top_k)


@functools.partial(jax.jit, static_argnums=2)
def _choose(call: Call, weights: jax.Array, top_k: int) -> jax.Array:
    return on_every_device(functools.partial(_top_keys, top_k), call, weights)


def _top_keys(top_k: int, call: Call, weights: jax.Array) -> jax.Array:
    """A cache's scale is positive, so it changes no order and is left out."""
    width = min(top_k, max_kv_len(call))
    chosen = jnp.full((len(call.q), width), -1, jnp.int32)
    seqs, pages, variant = sequences_of(call), pages_of(call), variant_of(call)
    passes = [True] if call.batch.mode == "decode" else [False, True]
    for decode in passes if len(call.q) else []:
        own = seqs.where((seqs.q_len == 1) == decode)
        chosen = choose_keys(call.q, weights, chosen, pages, own, variant, _config(call, decode))
    return jnp.pad(chosen, ((0, 0), (0, top_k - width)), constant_values=-1)


def _config(call: Call, decode: bool) -> XLAConfig:
    on_cpu, page_size = call.target.platform == "cpu", call.cache.page_size
    rows, keys, width = (16, 256, 1) if on_cpu else (128, 1024, 32)
    pages = min(max(keys // page_size, 1), call.page_table.shape[1])
    rows, width = (1, width) if decode else (min(rows, len(call.q)), 1)
    return XLAConfig(rows, pages * page_size, call.precision, call.q.dtype, width, on_cpu)
