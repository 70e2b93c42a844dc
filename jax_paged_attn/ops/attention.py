"""Attention over a paged cache, and the merge of partial results."""

from typing import Literal, Unpack, overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Shaped

from jax_paged_attn.backends import dispatch
from jax_paged_attn.backends.call import describe_call
from jax_paged_attn.backends.operands import check_prefix, check_reads
from jax_paged_attn.backends.selection import Implementation
from jax_paged_attn.batch import Batch
from jax_paged_attn.cache import KVCache
from jax_paged_attn.common import checks
from jax_paged_attn.common.keywords import shows_options
from jax_paged_attn.common.modes import standard_modes
from jax_paged_attn.ops.signatures import OutAndLSE, PagedKeywords
from jax_paged_attn.options import CacheOptions
from pallas_kernels import softmax


@overload
def paged_attention(
    q: jax.Array,
    cache: KVCache,
    batch: Batch,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[PagedKeywords],
) -> jax.Array: ...
@overload
def paged_attention(
    q: jax.Array,
    cache: KVCache,
    batch: Batch,
    *,
    return_lse: Literal[True],
    **options: Unpack[PagedKeywords],
) -> OutAndLSE: ...
@overload
def paged_attention(
    q: jax.Array,
    cache: KVCache,
    batch: Batch,
    *,
    return_lse: bool,
    **options: Unpack[PagedKeywords],
) -> jax.Array | OutAndLSE: ...
@shows_options
@standard_modes()
def paged_attention(
    q: Shaped[Array, "T Hq D"],
    cache: KVCache,
    batch: Batch,
    *,
    scale: float | None = None,
    return_lse: bool = False,
    layer: ArrayLike | None = None,
    implementation: Implementation = None,
    **options: Unpack[CacheOptions],
) -> Shaped[Array, "T Hq Dv"] | OutAndLSE:
    """Attends from each query to its own sequence's keys, which `write_kv` has already stored.

    A sequence's queries are its last `q_len` positions. Padding rows, and rows that see no key,
    give 0. The options combine freely, and None switches one off. Arrays may be traced; the rest
    are static.

    Args:
        q: Packed queries. Head `h` reads KV head `h // (Hq / Hkv)`.
        cache: The pages.
        batch: The sequences, in any order and any mix of prefill and decode.
        scale: A factor on the scores; `head_dim ** -0.5` by default.
        return_lse: Also return the natural log of each softmax's normaliser, in float32. It is
            -inf for padding, and for a row with no key and no sink.
        layer: Which layer of a stacked cache; may be traced.
        implementation: A backend or its name. None takes the fastest that supports the call.
        **options: Windows, a soft cap, ALiBi, sinks, masks, mods and scales.

    Returns:
        The output, or `(output, lse)`.
    """
    call = describe_call(
        q, cache, batch, scale=scale, return_lse=return_lse, layer=layer, **options
    )
    check_reads(call.cache, call.batch, window=call.local_window_size)
    return dispatch.attend(implementation, call)


@overload
def shared_prefix_attention(
    q: jax.Array,
    cache: KVCache,
    batch: Batch,
    prefix_len: ArrayLike,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[PagedKeywords],
) -> jax.Array: ...
@overload
def shared_prefix_attention(
    q: jax.Array,
    cache: KVCache,
    batch: Batch,
    prefix_len: ArrayLike,
    *,
    return_lse: Literal[True],
    **options: Unpack[PagedKeywords],
) -> OutAndLSE: ...
@overload
def shared_prefix_attention(
    q: jax.Array,
    cache: KVCache,
    batch: Batch,
    prefix_len: ArrayLike,
    *,
    return_lse: bool,
    **options: Unpack[PagedKeywords],
) -> jax.Array | OutAndLSE: ...
@shows_options
@standard_modes()
def shared_prefix_attention(
    q: Shaped[Array, "T Hq D"],
    cache: KVCache,
    batch: Batch,
    prefix_len: ArrayLike,
    *,
    scale: float | None = None,
    return_lse: bool = False,
    layer: ArrayLike | None = None,
    implementation: Implementation = None,
    **options: Unpack[CacheOptions],
) -> Shaped[Array, "T Hq Dv"] | OutAndLSE:
    """`paged_attention` for sequences whose first `prefix_len` keys are in the same pages.

    Those are read once for a tile of rows, not once for each sequence. The result, the page table
    and the options are those of `paged_attention`. `prefix_len` may be traced, and need not end a
    page.
    """
    call = describe_call(
        q, cache, batch, scale=scale, return_lse=return_lse, layer=layer, **options
    )
    check_reads(call.cache, call.batch, window=call.local_window_size)
    length = check_prefix(call.batch, prefix_len, call.local_window_size)
    return dispatch.attend(implementation, call.replace(prefix_len=length))


@standard_modes()
def merge_attention(
    out_a: Float[Array, "*B Dv"],
    lse_a: Float[Array, "*B"],
    out_b: Float[Array, "*B Dv"],
    lse_b: Float[Array, "*B"],
) -> tuple[Float[Array, "*B Dv"], Float[Array, "*B"]]:
    """Combines the `(out, lse)` of the same queries over two disjoint sets of keys.

    A side whose LSE is -inf is ignored, whatever its output holds.
    """
    shape = getattr(out_a, "shape", ())
    axes = {f"axis{i}": size for i, size in enumerate(shape[:-1])}
    for name, out in ("out_a", out_a), ("out_b", out_b):
        checks.float_array(name, out, **axes, v_head_dim=shape[-1] if shape else None)
    for name, lse in ("lse_a", lse_a), ("lse_b", lse_b):
        checks.float_array(name, lse, **axes)
    out, lse = softmax.merge(
        jnp.stack([out_a, out_b], dtype=jnp.float32), jnp.stack([lse_a, lse_b], dtype=jnp.float32)
    )
    return out.astype(jnp.result_type(out_a, out_b)), lse
