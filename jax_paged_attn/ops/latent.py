"""Latent attention (MLA): one KV head whose value is the first part of its key."""

from typing import Any, Literal, Unpack, overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jax_paged_attn.backends import dispatch
from jax_paged_attn.backends.call import Call, describe_call
from jax_paged_attn.backends.operands import check_reads
from jax_paged_attn.backends.selection import Implementation
from jax_paged_attn.batch import Batch
from jax_paged_attn.cache import KVCache, LatentCache
from jax_paged_attn.common import checks
from jax_paged_attn.common.keywords import shows_options, suggests_keywords
from jax_paged_attn.common.modes import standard_modes
from jax_paged_attn.ops.kv import read_kv, write_kv
from jax_paged_attn.ops.signatures import MLAKeywords, OutAndLSE
from jax_paged_attn.options import CacheOptions


def write_latent(
    cache: LatentCache,
    latent: Float[Array, "T C"],
    k_rope: Float[Array, "T R"] | None,
    batch: Batch,
    layer: ArrayLike | None = None,
    implementation: Implementation = None,
) -> LatentCache:
    """As `write_kv`, for latents and rotated keys. With `rope_dim=0`, `k_rope` may be None."""
    checks.instance("cache", cache, LatentCache)
    checks.instance("batch", batch, Batch)
    checks.float_array("latent", latent, tokens=batch.max_tokens, latent_dim=cache.latent_dim)
    k_rope = latent[:, :0] if k_rope is None and not cache.rope_dim else k_rope
    checks.float_array("k_rope", k_rope, tokens=batch.max_tokens, rope_dim=cache.rope_dim)
    assert k_rope is not None
    k, v = k_rope[:, None], latent[:, None]
    return LatentCache(write_kv(KVCache(cache.storage), k, v, batch, layer, implementation).storage)


def read_latent(
    cache: LatentCache, batch: Batch, seq: ArrayLike, layer: ArrayLike | None = None
) -> tuple[Float[Array, "kv_len C"], Float[Array, "kv_len R"]]:
    """As `read_kv`: one sequence's latents and rotated keys."""
    checks.instance("cache", cache, LatentCache)
    k_rope, latent = read_kv(KVCache(cache.storage), batch, seq, layer)
    return latent[:, 0], k_rope[:, 0]


@overload
def mla_attention(
    q_latent: jax.Array,
    q_rope: jax.Array,
    cache: LatentCache,
    batch: Batch,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[MLAKeywords],
) -> jax.Array: ...
@overload
def mla_attention(
    q_latent: jax.Array,
    q_rope: jax.Array,
    cache: LatentCache,
    batch: Batch,
    *,
    return_lse: Literal[True],
    **options: Unpack[MLAKeywords],
) -> OutAndLSE: ...
@overload
def mla_attention(
    q_latent: jax.Array,
    q_rope: jax.Array,
    cache: LatentCache,
    batch: Batch,
    *,
    return_lse: bool,
    **options: Unpack[MLAKeywords],
) -> jax.Array | OutAndLSE: ...
@suggests_keywords  # Or else `softmax_scale=` would only be told that `scale` is missing.
@shows_options
@standard_modes()
def mla_attention(
    q_latent: Float[Array, "T H C"],
    q_rope: Float[Array, "T H R"],
    cache: LatentCache,
    batch: Batch,
    *,
    scale: float,
    indices: ArrayLike | None = None,
    return_lse: bool = False,
    layer: ArrayLike | None = None,
    implementation: Implementation = None,
    **options: Unpack[CacheOptions],
) -> Float[Array, "T H C"] | OutAndLSE:
    """Attends from each query to its sequence's latents, which `write_latent` has already stored.

    A score is `scale * (dot(q_latent, latent) + dot(q_rope, k_rope))`, and the output
    `[tokens, heads, latent_dim]` is the weighted mean of the latents.

    Args:
        q_latent: The queries' unrotated part, times the key up-projection.
        q_rope: Their rotated part.
        cache: The pages.
        batch: The sequences, in any order and any mix of prefill and decode.
        scale: Required, since it follows the head before absorption: `192 ** -0.5` and not
            `576 ** -0.5` in DeepSeek-V3, times YaRN's correction.
        indices: `[T, top_k]`: the only key positions that each row sees, in any order, as from
            `lightning_index`. A repeat counts once. Entries that are negative, past the sequence
            or hidden by another option are ignored. The cost follows `top_k`, not the context.
            It runs on `xla`.
        return_lse: As in `paged_attention`.
        layer: Which layer of a stacked cache; may be traced.
        implementation: A backend or its name. None takes the fastest that supports the call.
        **options: Those of `paged_attention`.

    Returns:
        The output, or `(output, lse)`.
    """
    keywords = {"return_lse": return_lse, "layer": layer, **options}
    call = _describe(q_latent, q_rope, cache, batch, scale, indices, keywords)
    check_reads(call.cache, call.batch, window=call.local_window_size)
    return dispatch.attend(implementation, call)


def _describe(
    q_latent: Any,
    q_rope: Any,
    cache: LatentCache,
    batch: Batch,
    scale: float,
    indices: Any,
    options: dict[str, Any],
) -> Call:
    checks.instance("cache", cache, LatentCache)
    checks.instance("batch", batch, Batch)
    if scale is None:
        raise TypeError("scale is required: it follows the size of a head before absorption")
    tokens = batch.max_tokens
    checks.float_array("q_latent", q_latent, tokens=tokens, heads=None, latent_dim=cache.latent_dim)
    heads = q_latent.shape[1]
    checks.float_array("q_rope", q_rope, tokens=tokens, heads=heads, rope_dim=cache.rope_dim)
    if indices is not None:
        indices = checks.int_array("indices", indices, 2)
        if len(indices) != tokens or not indices.shape[1]:
            raise ValueError(
                f"indices must have shape [tokens={tokens}, top_k] with top_k at least 1, "
                f"got {list(indices.shape)}"
            )
    q = jnp.concatenate([q_latent, q_rope], axis=-1)
    call = describe_call(q, KVCache(cache.storage), batch, scale=scale, **options)
    return call.replace(indices=indices)
