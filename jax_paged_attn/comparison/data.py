"""Random operands for a call of which only the shapes and the static options are known."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_paged_attn.backends.call import Call
from jax_paged_attn.batch import Batch
from jax_paged_attn.cache import KVCache
from jax_paged_attn.options import FIELDS
from pallas_kernels.formats import largest
from pallas_kernels.pages import Pair, round_up

Lengths = Sequence[tuple[int, int]]  # A `(q_len, kv_len)` for each sequence.

# The scores' standard deviation. A few keys then stand out, so that a wrong key shows.
SCORE_SPREAD = 2.0
_INT8_SPREAD = 32
_POOL_MULTIPLE = 512  # In tokens. Pools are rounded up, so similar batches share an executable.


class Junk(NamedTuple):
    """What fills the slots, rows and page table entries that attention must not read."""

    value: float
    page_ids: tuple[int, ...]


ANY_JUNK = Junk(np.nan, (-1, -(2**31) + 1, 2**31 - 1, 10**6))
ENGINE_JUNK = Junk(100.0, (-1,))  # An engine's pool holds old values, but no NaN.


class Operands(NamedTuple):
    call: Call  # With real arrays, but its cache has no pools yet, and `q` may still be 8-bit.
    # Without this step's tokens: stored K and V as `[pages, page_size, Hkv, dim]`, and then any
    # token scales of each as `[pages, Hkv, page_size]`.
    pages: tuple[np.ndarray, ...]
    new_kv: Pair  # Those tokens, as `write_kv` takes them.
    packed_kv: Pair  # Every sequence's K and V end to end, dequantised: `f32[keys, Hkv, dim]`.


def random_operands(call: Call, lengths: Lengths, junk: Junk, q_dtype: Any = None) -> Operands:
    """Random data for `call`, which is as one device sees it and has shapes in place of arrays.

    `q_dtype` replaces the dtype of the call's `q`, and may be 8-bit.
    """
    rng, form = np.random.default_rng(0), call.cache.storage.format
    shared = _shared_keys(lengths, form.page_size) if call.prefix_len is not None else 0
    table, num_pages = _page_table(rng, call, lengths, shared, junk)
    q_lens, kv_lens = np.array(lengths).T
    batch = Batch.create(
        q_lens,
        kv_lens,
        table,
        page_size=form.page_size,
        max_tokens=call.batch.max_tokens,
        max_seqs=call.batch.max_seqs,
        max_pages=table.shape[1],
        mode=call.batch.mode,
    )
    seq = np.repeat(np.arange(len(lengths)), kv_lens)
    position = np.concatenate([np.arange(n) for n in kv_lens])
    slots = table[seq, position // form.page_size] * form.page_size + position % form.page_size
    is_new = position >= (kv_lens - q_lens)[seq]

    def one_side(dim: int, scale: np.ndarray | None) -> tuple[np.ndarray, ...]:
        pool = _stored(rng, (num_pages * form.page_size, form.kv_heads, dim), form.dtype)
        if form.has_token_scales:
            pool, scale = _with_token_scales(rng, pool)
        by_slot = np.broadcast_to(np.float32(1) if scale is None else scale, pool.shape[:2]).copy()
        values = pool[slots].astype(np.float32) * by_slot[slots, :, None]
        is_old = np.isin(np.arange(len(pool)), slots[~is_new])
        pool[~is_old], by_slot[~is_old] = _junk_as(form.dtype, junk), junk.value
        new = _padded(values[is_new], batch.max_tokens, junk.value)
        return (
            pool.reshape(num_pages, form.page_size, form.kv_heads, dim),
            new.astype(form.dtype) if scale is None else new,
            _padded(values, round_up(len(values) + 1, _POOL_MULTIPLE), 0),
            by_slot.reshape(num_pages, form.page_size, form.kv_heads).swapaxes(1, 2),
        )

    scales = _cache_scales(call)
    sides = map(one_side, (form.head_dim, form.v_head_dim), scales)
    pages, new_kv, packed_kv, token_scales = zip(*sides, strict=True)
    pages += token_scales if form.has_token_scales else ()
    q_dtype = jnp.dtype(q_dtype or call.q.dtype)
    # Scores have the same spread whatever the call's scale, unless `q` is 8-bit and lacks range.
    spread = SCORE_SPREAD / (call.scale * form.q_dim**0.5) if q_dtype.itemsize > 1 else 1
    q = _stored(rng, call.q.shape, q_dtype, spread)
    q[q_lens.sum() :] = _junk_as(q_dtype, junk)
    fields = _option_arrays(rng, call, q_lens.sum(), kv_lens.max(), q_dtype)
    fields |= {
        "q": q,
        "batch": batch,
        "cache": _without_pools(call, scales),
        "layer": None if call.layer is None else np.int32(1),
        # A prefix need not end a page.
        "prefix_len": None if call.prefix_len is None else np.int32(max(shared - 3, 0)),
    }
    return Operands(call.replace(**fields), pages, new_kv, packed_kv)


def _shared_keys(lengths: Lengths, page_size: int) -> int:
    """The shared prefix's length: the full pages of the shortest active context, in keys."""
    before = (kv_len - q_len for q_len, kv_len in lengths if q_len)
    return min(before, default=0) // page_size * page_size


def _page_table(
    rng: np.random.Generator, call: Call, lengths: Lengths, shared: int, junk: Junk
) -> tuple[np.ndarray, int]:
    """A table of shuffled pages, with junk in its unused entries, and the pool's page count."""
    size = call.cache.page_size
    needed = [-(-kv_len // size) for _, kv_len in lengths]
    num_pages = round_up(sum(needed) + 1, max(_POOL_MULTIPLE // size, 1))
    ids = np.arange(num_pages) if call.consecutive_pages else rng.permutation(num_pages)
    table = rng.choice(junk.page_ids, (len(lengths), call.page_table.shape[1]))
    for row, own in zip(table, np.split(ids, np.cumsum(needed)), strict=False):
        row[: len(own)] = own
    active = [seq for seq, (q_len, _) in enumerate(lengths) if q_len]
    table[active, : shared // size] = table[active[:1], : shared // size]
    return table, num_pages


def _stored(
    rng: np.random.Generator, shape: tuple[int, ...], dtype: jnp.dtype, spread: float = 1
) -> np.ndarray:
    """Normal random values, exact in bfloat16 so that no matmul's precision changes them."""
    x = rng.standard_normal(shape, np.float32) * np.float32(spread)
    if dtype == jnp.int8:
        x = np.clip(np.round(x * _INT8_SPREAD), -127, 127)
    return x.astype(jnp.bfloat16).astype(np.float32).astype(dtype)


def _with_token_scales(rng: np.random.Generator, pool: np.ndarray) -> Pair:
    """Rows that reach the dtype's largest value, so that a write finds their scales again."""
    x, top = pool.astype(np.float32), largest(pool.dtype)
    peak = abs(x).max(axis=-1, keepdims=True)
    scales = rng.uniform(1, 4, x.shape[:2]).astype(np.float32) / np.float32(top)
    return np.round(x / peak * top).astype(pool.dtype), scales


def _junk_as(dtype: jnp.dtype, junk: Junk) -> float:
    return 127 if dtype == jnp.int8 else junk.value


def _padded(x: np.ndarray, rows: int, value: float) -> np.ndarray:
    return np.pad(x, [(0, rows - len(x)), (0, 0), (0, 0)], constant_values=value)


def _cache_scales(call: Call) -> Pair:
    """A K and a V scale for each KV head, where the cache has scales. None of them is 1.

    A latent cache's two scales are a power of two apart, because its queries are multiplied by
    their ratio and then rounded.
    """
    cache, storage = call.cache, call.cache.storage
    unit = 1 / _INT8_SPREAD if cache.dtype == jnp.int8 else 1
    by_head = np.linspace(1, 1.2, cache.num_kv_heads, dtype=np.float32) * np.float32(unit)
    k_scale, v_scale = (0.25, 0.5) if call.latent else (0.75, 1.25)
    return (
        None if storage.k_scale is None else k_scale * by_head,
        None if storage.v_scale is None else v_scale * by_head,
    )


def _without_pools(call: Call, scales: Pair) -> Any:
    """The call's cache with `scales` and no pools.

    A stacked cache gets two layers, of which the second is used.
    """
    storage = call.cache.storage.with_arrays((None, None, None))
    if storage.num_layers is not None:
        storage = dataclasses.replace(storage, num_layers=2)
        scales = jax.tree.map(lambda x: np.stack([3 * x, x]), scales)
    return KVCache(dataclasses.replace(storage, k_scale=scales[0], v_scale=scales[1]))


def _option_arrays(
    rng: np.random.Generator, call: Call, rows: int, keys: int, q_dtype: jnp.dtype
) -> dict[str, Any]:
    """Values for the options that hold arrays. A mask and a bias cover `keys`, and no more."""
    tokens, heads, _ = call.q.shape

    def uniform(low: float, high: float, *shape: int) -> np.ndarray:
        return rng.uniform(low, high, shape or heads).astype(np.float32)

    def generic(x: Any) -> np.ndarray:
        """Values that suit most uses: positive, and if integers, valid in any table of two."""
        is_float = jnp.issubdtype(x.dtype, jnp.floating)
        return (rng.uniform(0.5, 1, x.shape) if is_float else np.ones(x.shape)).astype(x.dtype)

    q_unit = 1 / _INT8_SPREAD if q_dtype == jnp.int8 else 1
    out_unit = 1 / _INT8_SPREAD if call.out_dtype == jnp.int8 else 1
    # For the arrays that `generic` would not suit, or not test well.
    makers = {
        "alibi_slopes": lambda _: uniform(0.01, 0.1),
        "sinks": lambda _: uniform(2, 5),
        "mask": lambda _: rng.random((tokens, keys)) < 0.7,
        "bias": lambda x: _padded(
            uniform(-2, 2, rows, x.shape[1], keys).astype(x.dtype), tokens, 1
        ),
        "q_scale": lambda _: uniform(1.1 * q_unit, 1.4 * q_unit),
        "output_scale": lambda _: uniform(0.6 * out_unit, 0.9 * out_unit),
        "dropout_seeds": lambda _: rng.integers(2**31, size=heads, dtype=np.int32),
        "head_ids": lambda _: np.arange(heads, dtype=np.int32),
        "indices": lambda x: rng.integers(-1, keys + 1, x.shape, np.int32),
    }
    given = {name: getattr(call, name) for name, option in FIELDS.items() if not option.is_static}
    return {
        name: makers[name](x) if name in makers else jax.tree.map(generic, x)
        for name, x in given.items()
        if x is not None
    }
