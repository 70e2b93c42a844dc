"""Attention over a paged cache, and the merge of partial results."""

import functools
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jax_paged_attn import _checks
from jax_paged_attn._operands import check_reads
from jax_paged_attn.backends.base import Backend, Call, Result, describe_call
from jax_paged_attn.backends.selection import Implementation, select
from jax_paged_attn.backends.tiled import TiledBackend
from jax_paged_attn.batch import Batch
from jax_paged_attn.cache import KVCache
from pallas_kernels import softmax


@overload
def paged_attention(
    q: jax.Array, cache: KVCache, batch: Batch, *, return_lse: Literal[False] = ...,
    scale: float | None = ..., is_causal: bool = ..., precision: lax.Precision | str | None = ...,
    layer: ArrayLike | None = ..., implementation: Implementation = ...,
) -> jax.Array: ...  # fmt: skip
@overload
def paged_attention(
    q: jax.Array, cache: KVCache, batch: Batch, *, return_lse: Literal[True],
    scale: float | None = ..., is_causal: bool = ..., precision: lax.Precision | str | None = ...,
    layer: ArrayLike | None = ..., implementation: Implementation = ...,
) -> tuple[jax.Array, jax.Array]: ...  # fmt: skip
def paged_attention(
    q: Float[Array, "T Hq D"],
    cache: KVCache,
    batch: Batch,
    *,
    scale: float | None = None,
    is_causal: bool = True,
    precision: lax.Precision | str | None = None,
    return_lse: bool = False,
    layer: ArrayLike | None = None,
    implementation: Implementation = None,
) -> Float[Array, "T Hq Dv"] | tuple[Float[Array, "T Hq Dv"], Float[Array, "T Hq"]]:
    """Attends from each query to its own sequence's keys, which `write_kv` has already stored.

    A sequence's queries are its last `q_len` positions. Padding rows, and rows that see no key,
    give 0 (and an LSE of -inf).

    Args:
        q: Packed queries. Head `h` reads KV head `h // (Hq / Hkv)`.
        cache: The pages.
        batch: The sequences, in any order and any mix of prefill and decode.
        scale: A static factor on the scores; `head_dim ** -0.5` by default.
        is_causal: Whether a query sees only the keys up to its own position.
        precision: Of float32 matmuls; `"highest"` by default.
        return_lse: Also return the natural log of each softmax's normaliser, in float32.
        layer: Which layer of a stacked cache; may be traced.
        implementation: A backend or its name. None takes the fastest that supports the call.

    Returns:
        The output in `q`'s dtype, or `(output, lse)`.
    """
    call = describe_call(
        q,
        cache,
        batch,
        scale=scale,
        is_causal=is_causal,
        precision=precision,
        return_lse=return_lse,
        layer=layer,
    )
    check_reads(cache, batch)
    out, lse = _attend(select(implementation, call), call)
    return out if lse is None else (out, lse)


def _run(backend: Backend, call: Call) -> Result:
    return getattr(backend, call.batch.mode)(call)


_run_tiled = jax.custom_jvp(_run, nondiff_argnums=(0,))


@_run_tiled.defjvp
def _refuse_gradients(backend: Backend, *_: object) -> Any:
    raise NotImplementedError(
        f"paged_attention is for inference, and has no gradient on {backend.name}"
    )


# Under an outer jit this also lets a model's layers share one trace and one lowering.
@functools.partial(jax.jit, static_argnums=0)
def _attend(backend: Backend, call: Call) -> softmax.Attended:
    if len(call.q):
        run = _run_tiled if isinstance(backend, TiledBackend) else _run
        out, lse = run(backend, call)
    else:
        out = jnp.zeros((*call.q.shape[:2], call.cache.v_head_dim), call.q.dtype)
        lse = jnp.zeros(call.q.shape[:2], jnp.float32)
    if call.return_lse and lse is None:
        raise TypeError(f"{type(backend).__name__} returned no lse, though return_lse is set")
    result = softmax.Attended(out, lse if call.return_lse else None)
    # The tiled kernels zero the padding rows themselves, which saves a pass over the output.
    return result if isinstance(backend, TiledBackend) else result.keep(call.batch.token_mask)


def merge_attention(
    out_a: Float[Array, "*B Dv"],
    lse_a: Float[Array, "*B"],
    out_b: Float[Array, "*B Dv"],
    lse_b: Float[Array, "*B"],
) -> tuple[Float[Array, "*B Dv"], Float[Array, "*B"]]:
    """Combines the `(out, lse)` of the same queries over two disjoint sets of keys.

    A side whose LSE is -inf is ignored, whatever its output holds.
    """
    shape = jnp.shape(out_a)
    axes = {f"axis{i}": size for i, size in enumerate(shape[:-1])}
    for name, out in ("out_a", out_a), ("out_b", out_b):
        _checks.float_array(name, out, **axes, v_head_dim=shape[-1] if shape else None)
    for name, lse in ("lse_a", lse_a), ("lse_b", lse_b):
        _checks.float_array(name, lse, **axes)
    out, lse = softmax.merge(
        jnp.stack([out_a, out_b], dtype=jnp.float32), jnp.stack([lse_a, lse_b], dtype=jnp.float32)
    )
    return out.astype(jnp.result_type(out_a, out_b)), lse
