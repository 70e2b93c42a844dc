"""Measures a backend's fused RoPE and write against the separate operations."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_paged_attn.backends.interface import Backend
from jax_paged_attn.backends.reference import Reference
from jax_paged_attn.batch import Batch
from jax_paged_attn.cache import KVCache
from jax_paged_attn.comparison.compare import worst_error
from jax_paged_attn.ops.kv import write_kv
from jax_paged_attn.ops.rope import apply_rope, rope_frequencies
from jax_paged_attn.ops.rope_write import QKV, rope_and_write
from pallas_kernels.pages import PageFormat

_ROWS = 8
_TOLERANCE = 4  # In roundings of a value near 1. The rotated values are below 2.


def compare_rope_write(backend: Backend, form: PageFormat, q_heads: int) -> float:
    """The worst error in Q and in the pools, divided by its tolerance."""
    rng, page = np.random.default_rng(0), form.page_size

    def noise(*shape: int) -> np.ndarray:
        return rng.uniform(-1, 1, (*shape, form.head_dim)).astype(form.dtype)

    # The first sequence's rows cross a page, and the last rows are padding.
    lengths = [min(4, page + 1), 1], [page + 1, 1]
    batch = Batch.create(*lengths, [[3, 0], [2]], page_size=page, max_tokens=_ROWS)
    pages = noise(4, page, form.kv_heads), noise(4, page, form.kv_heads)
    qkv = tuple(noise(_ROWS, heads) for heads in (q_heads, form.kv_heads, form.kv_heads))
    got, want = map(jax.tree.leaves, _both_ways(backend, pages, qkv, batch))
    tolerance = _TOLERANCE * float(jnp.finfo(form.dtype).eps)
    return float(np.max([worst_error(*x, tolerance) for x in zip(got, want, strict=True)]))


@functools.partial(jax.jit, static_argnums=0)
def _both_ways(backend: Backend, pages: Any, qkv: QKV, batch: Batch) -> tuple[Any, Any]:
    cache = KVCache.from_pages(pages[0], pages[1], "NHD")
    speeds = rope_frequencies(cache.head_dim, 10).tolist()  # So that every pair turns visibly.
    q, k = (apply_rope(x, batch.positions, frequencies=speeds) for x in qkv[:2])
    separately = q, write_kv(cache, k, qkv[2], batch, implementation=Reference())
    return rope_and_write(cache, qkv, speeds, batch, None, backend), separately
