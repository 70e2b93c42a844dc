"""Runs one attention call on a backend and on the reference, and measures the difference."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_paged_attn.backends.call import Call, arrays_with_axis
from jax_paged_attn.backends.dispatch import infer
from jax_paged_attn.backends.interface import Backend
from jax_paged_attn.backends.reference import Reference
from jax_paged_attn.cache import KVCache, pools
from jax_paged_attn.comparison import tolerances
from jax_paged_attn.comparison.data import SCORE_SPREAD, Junk, Lengths, Operands, random_operands
from jax_paged_attn.ops.kv import write_kv
from jax_paged_attn.options import Axis
from pallas_kernels.formats import largest
from pallas_kernels.pages import Pair, round_up

_LARGEST_SCORE = 4 * SCORE_SPREAD
# The reference's sizes are rounded up to these, so that similar batches share its executable.
_SEQS_MULTIPLE, _ROWS_MULTIPLE, _KEYS_MULTIPLE = 4, 256, 128


def compare(
    backend: Backend,
    call: Call,
    lengths: Lengths,
    junk: Junk,
    *,
    writer: Backend | None = None,
    q_dtype: Any = None,
) -> float:
    """Writes and attends over random data. Returns the worst error, divided by its tolerance.

    Args:
        backend: The one to check. It must already have accepted `call`.
        call: The call as one device sees it, with no mesh. Only the shapes of its arrays are used.
        lengths: The sequences, which must fit the call's batch.
        junk: What to put in the slots, rows and table entries that must not be read.
        writer: The backend that writes K and V; `backend` by default.
        q_dtype: An 8-bit dtype that `q` comes in, before it is widened to the call's.

    Raises:
        FloatingPointError: The call's `score_mod` is not defined on the random data.
    """
    operands = random_operands(call, lengths, junk, q_dtype)
    result = _write_and_attend(backend, writer or backend, call.q.dtype, *operands[:3])
    out, lse = jax.device_get(result if call.return_lse else (result, None))
    want, magnitude, want_lse = _expected(operands, lengths)
    if call.score_mod and np.isnan(want).any():
        raise FloatingPointError("score_mod gives NaN on random data, in the reference too")
    tolerance = tolerance_for(call)
    errors = [worst_error(out, want, tolerance.out * magnitude)]
    if lse is not None:
        errors.append(worst_error(lse, want_lse, tolerance.lse))
    return float(np.max(errors))


def tolerance_for(call: Call) -> tolerances.Tolerance:
    dtypes = [call.q.dtype, call.cache.storage.format.matmul_dtype(call.q.dtype)]
    if call.out_dtype is not None and call.out_dtype.itemsize > 1:
        dtypes.append(call.out_dtype)
    if dtypes[1] == jnp.float32 and call.precision != lax.Precision.HIGHEST:
        dtypes.append(jnp.dtype(jnp.bfloat16))  # What a chip may round the weights to.
    # A `score_mod` may hold a soft cap of its own.
    capped = _LARGEST_SCORE if call.score_mod else min(call.logits_soft_cap or 0, _LARGEST_SCORE)
    coarsest = max(dtypes, key=lambda dtype: float(jnp.finfo(dtype).eps))
    return tolerances.from_reference(coarsest, tolerances.chip_of(call.target), capped)


def worst_error(got: Any, want: Any, tolerance: np.ndarray | float) -> float:
    """The largest error divided by its tolerance, or NaN if `got` or `want` holds NaN.

    The rounding of an 8-bit `got` does not count as error.
    """
    dtype, got, want = got.dtype, np.asarray(got, np.float32), np.asarray(want, np.float32)
    if dtype.itemsize == 1:
        want = np.clip(want, -largest(dtype), largest(dtype))
    with np.errstate(invalid="ignore", divide="ignore"):
        error = np.where(got == want, 0, abs(got - want))
        if dtype.itemsize == 1:
            error = np.maximum(error - _spacing(got, dtype) / 2, 0)
        return float(np.where(error == 0, 0, error / tolerance).max(initial=0))


def _spacing(x: np.ndarray, dtype: jnp.dtype) -> Any:
    """The gap from each value of `x` to the 8-bit dtype's next value, away from zero."""
    if dtype == jnp.int8:
        return 1
    info = jnp.finfo(dtype)
    return np.exp2(np.floor(np.log2(np.maximum(abs(x), float(info.tiny))))) * float(info.eps)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _write_and_attend(
    backend: Backend, writer: Backend, q_dtype: Any, call: Call, pages: Any, new_kv: Pair
) -> Any:
    if call.layer is not None:  # Layer 0 has the pages reversed, so reading it by mistake shows.
        pages = jax.tree.map(lambda x: jnp.stack([x[::-1], x]), pages)
    k, v, *scales = pages
    filled = pools.from_pages(k, v, latent=bool(call.latent), token_scales=(*scales,) or None)  # type: ignore[arg-type]
    cache = KVCache(call.cache.storage.with_arrays(filled.arrays))
    cache = write_kv(cache, *new_kv, call.batch, call.layer, writer)
    return infer(backend, call.replace(q=call.q.astype(q_dtype), cache=cache))


def _expected(operands: Operands, lengths: Lengths) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The reference's output, its softmax-weighted mean of |V|, and its LSE.

    The reference's memory is quadratic, so it takes one head at a time. It reads the keys from a
    plain array, so that a fault in the write or the page table cannot affect it too.
    """
    call, (k, v) = operands.call, operands.packed_kv
    k = np.concatenate([v, k], axis=-1) if call.latent else k
    v = np.concatenate([v, abs(v)], axis=-1)
    plain, group = _over_packed_keys(call, lengths), call.q.shape[1] // k.shape[1]
    results = []
    for kv_head in range(k.shape[1]):
        kv = jax.device_put((k[:, kv_head], v[:, kv_head]))
        for head in range(kv_head * group, (kv_head + 1) * group):
            results.append(jax.device_get(_reference(_one_head(plain, head), *kv)))
    both, lse = (np.concatenate(parts, axis=1) for parts in zip(*results, strict=True))
    rows, tokens = sum(q_len for q_len, _ in lengths), len(call.q)
    both = np.pad(both, ((0, tokens - len(both)), (0, 0), (0, 0)))
    lse = np.pad(lse[:rows], ((0, tokens - rows), (0, 0)), constant_values=-np.inf)
    out, magnitude = np.split(both, 2, axis=-1)
    return out, magnitude, lse


def _over_packed_keys(call: Call, lengths: Lengths) -> Call:
    """The call for the reference: in float32, over pages of one key, and with little padding."""
    rows = round_up(max(sum(q_len for q_len, _ in lengths), 1), _ROWS_MULTIPLE)
    by_row = _sliced(call, "rows", slice(rows))
    seqs = min(round_up(len(lengths), _SEQS_MULTIPLE), call.batch.max_seqs)
    kv_lens = np.asarray(call.batch.kv_lens)[:seqs]
    keys = np.arange(round_up(max(kv_lens.max(), 1), _KEYS_MULTIPLE), dtype=np.int32)
    table: Any = (np.cumsum(kv_lens, dtype=np.int32) - kv_lens)[:, None] + keys
    batch: dict[str, Any] = {
        "cu_q_lens": np.asarray(call.batch.cu_q_lens)[: seqs + 1],
        "kv_lens": kv_lens,
        "page_table": table,
    }
    off: dict[str, Any] = dict.fromkeys(["cache", "layer", "prefix_len", "out_dtype"])
    return call.replace(
        q=call.q[:rows].astype(np.float32),
        batch=dataclasses.replace(call.batch, **batch, page_size=1, mode="extend"),
        precision=lax.Precision.HIGHEST,
        return_lse=True,
        consecutive_pages=False,
        **off | by_row,
    )


def _one_head(call: Call, head: int) -> Call:
    own = slice(head, head + 1)
    fields = _sliced(call, "heads", own) | {"head_ids": np.array([head], np.int32)}
    return call.replace(q=call.q[:, own], **fields)


def _sliced(call: Call, axis: Axis, part: slice) -> dict[str, Any]:
    """Each option's array that has `axis`, cut to `part` along it."""
    return {
        name: getattr(call, name)[(slice(None),) * dim + (part,)]
        for name, dim in arrays_with_axis(call, axis).items()
    }


@jax.jit
def _reference(call: Call, k: jax.Array, v: jax.Array) -> Any:
    cache = KVCache(pools.from_pages(k[:, None, None], v[:, None, None]))
    return Reference().extend(call.replace(cache=cache))
