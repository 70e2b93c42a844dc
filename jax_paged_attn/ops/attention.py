"""Attention over a paged cache, and the merge of partial results."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float, Shaped

from jax_paged_attn.backends.call import describe_call
from jax_paged_attn.backends.operands import check_prefix, check_reads
from jax_paged_attn.backends.selection import Implementation, select
from jax_paged_attn.batch import Batch
from jax_paged_attn.cache import KVCache, Scales
from jax_paged_attn.common import checks
from jax_paged_attn.common.modes import standard_modes
from jax_paged_attn.ops.dispatch import infer
from pallas_kernels import softmax
from pallas_kernels.variant import At, Window

PerHead = ArrayLike | Sequence[float] | None


@overload
def paged_attention(
    q: jax.Array, cache: KVCache, batch: Batch, *, return_lse: Literal[False] = ..., **options: Any
) -> jax.Array: ...
@overload
def paged_attention(
    q: jax.Array, cache: KVCache, batch: Batch, *, return_lse: Literal[True], **options: Any
) -> tuple[jax.Array, jax.Array]: ...
@standard_modes()  # type: ignore[misc]
def paged_attention(
    q: Shaped[Array, "T Hq D"],
    cache: KVCache,
    batch: Batch,
    *,
    scale: float | None = None,
    is_causal: bool = True,
    sliding_window: int | None = None,
    local_window_size: Window | int | None = None,
    logits_soft_cap: float | None = None,
    alibi_slopes: PerHead = None,
    sqrt_alibi: bool = False,
    sinks: PerHead = None,
    mask: Bool[Array, "T keys"] | None = None,
    bias: Float[Array, "T H keys"] | None = None,
    score_mod: Callable[[jax.Array, At], jax.Array] | None = None,
    mask_mod: Callable[[At], jax.Array] | None = None,
    q_scale: Scales = None,
    output_scale: Scales = None,
    out_dtype: DTypeLike | None = None,
    precision: lax.Precision | str | None = None,
    return_lse: bool = False,
    layer: ArrayLike | None = None,
    implementation: Implementation = None,
) -> Shaped[Array, "T Hq Dv"] | tuple[Shaped[Array, "T Hq Dv"], Float[Array, "T Hq"]]:
    """Attends from each query to its own sequence's keys, which `write_kv` has already stored.

    A sequence's queries are its last `q_len` positions. Padding rows, and rows that see no key,
    give 0. The options combine freely, and None switches one off. Arrays may be traced; the rest
    are static.

    Args:
        q: Packed queries. Head `h` reads KV head `h // (Hq / Hkv)`.
        cache: The pages.
        batch: The sequences, in any order and any mix of prefill and decode.
        scale: A factor on the scores; `head_dim ** -0.5` by default.
        is_causal: Whether a query sees only the keys up to its own position.
        sliding_window: `W` means `local_window_size=(W - 1, W - 1)`: `W` keys, when causal.
        local_window_size: How many keys a query sees to its left and to its right. Pages behind
            it are never read, and may be -1 in the table.
        logits_soft_cap: Scores become `cap * tanh(score / cap)`.
        alibi_slopes: `[Hq]`. Scores fall by a head's slope times the distance to the key.
        sqrt_alibi: Whether that is the distance's square root.
        sinks: `[Hq]`. A logit that joins each softmax's normaliser, and has no value.
        mask: Which keys each row sees, by position. It must cover the longest sequence; under
            `jit`, keys past its end are hidden.
        bias: For each head or for one, added to the scores after the cap. Its width is as `mask`'s.
        score_mod: `score_mod(scores, at)` changes the scores, last of all. It is elementwise, and
            reads `at.seq`, `at.head`, `at.q_pos` and `at.kv_pos`. A new function compiles anew.
        mask_mod: `mask_mod(at)` is true for the keys that are seen.
        q_scale: A scalar or `[Hq]` that `q` is multiplied by. `q` may be 8-bit, as a cache may.
        output_scale: A scalar or `[Hq]` that the output is divided by.
        out_dtype: What the output is rounded and saturated to; it may be 8-bit. By default `q`'s
            dtype; for an 8-bit `q`, the cache's, or bfloat16 if that is 8-bit too.
        precision: Of float32 matmuls; `"highest"` by default.
        return_lse: Also return the natural log of each softmax's normaliser, in float32. It is
            -inf for padding, and for a row with no key and no sink.
        layer: Which layer of a stacked cache; may be traced.
        implementation: A backend or its name. None takes the fastest that supports the call.

    Returns:
        The output, or `(output, lse)`.
    """
    options = dict(locals())
    del options["implementation"]
    call = describe_call(**options)
    check_reads(cache, batch, window=call.local_window_size)
    return infer(select(implementation, call), call)


@standard_modes()
def shared_prefix_attention(
    q: Shaped[Array, "T Hq D"],
    cache: KVCache,
    batch: Batch,
    prefix_len: ArrayLike,
    *,
    implementation: Implementation = None,
    **options: Any,
) -> Any:
    """`paged_attention` for sequences whose first `prefix_len` keys are in the same pages.

    Those are read once for a tile of rows, not once for each sequence. The result, the page table
    and the options are those of `paged_attention`. `prefix_len` may be traced, and need not end a
    page.
    """
    call = describe_call(q, cache, batch, **options)
    check_reads(cache, batch, window=call.local_window_size)
    length = check_prefix(batch, prefix_len, call.local_window_size)
    call = dataclasses.replace(call, prefix_len=length)
    return infer(select(implementation, call), call)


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
