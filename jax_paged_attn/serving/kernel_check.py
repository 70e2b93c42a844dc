"""Warm-up's check of the attention kernels, at the model's own head sizes."""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_paged_attn._split import cache_mesh, gathered
from jax_paged_attn.backends.selection import Implementation
from jax_paged_attn.batch import Batch
from jax_paged_attn.cache import KVCache
from jax_paged_attn.latent_cache import LatentCache
from jax_paged_attn.nn import LatentAttention, PagedAttention
from jax_paged_attn.ops.attention import paged_attention
from jax_paged_attn.ops.kv import write_kv
from jax_paged_attn.serving.caches import kv_caches

# A prompt, a chunk deep in a context, an idle sequence and two decodes.
_Q_LENS, _KV_LENS, _ROWS = (21, 37, 0, 1, 1), (21, 300, 9, 2, 700), 64


class _Heads(NamedTuple):
    num_heads: int
    num_kv_heads: int
    head_dim: int
    v_head_dim: int
    dtype: Any
    implementation: Implementation
    local_window_size: Any = None
    logits_soft_cap: float | None = None
    latent: bool = False  # Then `head_dim` is the rotated key's, and `v_head_dim` the latent's.


def check_kernels(model: Any, caches: Any, page_size: int) -> None:
    """Raises `RuntimeError` if a backend that the model uses disagrees with the reference."""
    stored = {cache.dtype for cache in kv_caches(caches) if cache.dtype.itemsize == 1}
    where = cache_mesh(next((c._split for c in kv_caches(caches)), None), None, None)
    # Sorted, since every host must run them in the same order.
    cases = itertools.product(_configurations(model, caches), stored or [None])
    for heads, narrow in sorted(cases, key=repr):
        error, tolerance = (
            _error(heads, page_size, narrow, where),
            max(4 * jnp.finfo(heads.dtype).eps, 1e-4),
        )
        if not error <= tolerance:
            raise RuntimeError(
                f"attention on {jax.devices()[0].device_kind} is {error:.3g} away from the "
                f"reference, beyond {float(tolerance):.3g}, for {heads._asdict()}; build the "
                'model with implementation="xla", and run `jax-paged-attn check`'
            )


def _configurations(model: Any, caches: Any) -> set[_Heads]:
    """Of the model's attention layers or, if it has none of ours, of its caches."""
    return {heads for _, node in nnx.iter_graph(model) if (heads := _of_layer(node))} or {
        _Heads(c.num_kv_heads, c.num_kv_heads, c.head_dim, c.v_head_dim, _computed_in(c), None)
        for c in kv_caches(caches)
        if not c._format.latent  # It does not say how it is used.
    }


def _of_layer(x: Any) -> _Heads | None:
    if isinstance(x, PagedAttention):
        return _Heads(*(getattr(x, name) for name in _Heads._fields[:-1]))
    if isinstance(x, LatentAttention) and x.indexer is None:  # Sparse attention has no kernel.
        sizes = x.num_heads, 1, x.rope_dim, x.latent_dim
        return _Heads(*sizes, x.dtype, x.implementation, latent=True)
    return None


def _computed_in(cache: KVCache) -> Any:
    return cache.dtype if cache.dtype.itemsize > 1 else jnp.dtype(jnp.bfloat16)


def _error(heads: _Heads, page_size: int, narrow: Any, where: dict[str, Any]) -> float:
    """`narrow` is the cache's dtype, if that has 8 bits. `where` has its mesh."""
    rng = np.random.default_rng(0)

    def uniform(*shape: int) -> np.ndarray:
        return rng.uniform(-1, 1, shape).astype(heads.dtype)

    table = rng.permutation(len(_KV_LENS) * -(-max(_KV_LENS) // page_size))
    batch = Batch.create(
        _Q_LENS, _KV_LENS, table.reshape(len(_KV_LENS), -1), page_size=page_size, max_tokens=_ROWS
    )
    dims = heads.head_dim, heads.v_head_dim
    k_pages, v_pages = (uniform(len(table), heads.num_kv_heads, page_size, dim) for dim in dims)
    k, v = (uniform(_ROWS, heads.num_kv_heads, dim) for dim in dims)
    # Large queries make each row attend to a few keys, so that one wrong key shows.
    q = 8 * uniform(_ROWS, heads.num_heads, sum(dims) if heads.latent else heads.head_dim)
    if narrow is not None:
        k_pages, v_pages = ((64 * x).astype(narrow) for x in (k_pages, v_pages))
        where = where | {"k_scale": 1 / 64, "v_scale": 1 / 64}

    def attend(implementation: Implementation) -> np.ndarray:
        if heads.latent:
            cache = LatentCache.from_pages(v_pages[:, 0], k_pages[:, 0], **where)._pages
        else:
            cache = KVCache.from_pages(k_pages, v_pages, **where)
        cache = write_kv(cache, jnp.asarray(k), jnp.asarray(v), batch, None, implementation)
        out = paged_attention(
            jnp.asarray(q, heads.dtype),
            cache,
            batch,
            scale=q.shape[-1] ** -0.5,
            local_window_size=heads.local_window_size,
            logits_soft_cap=heads.logits_soft_cap,
            implementation=implementation,
        )
        return np.asarray(gathered(out), np.float32)

    return float(abs(attend(heads.implementation) - attend("reference")).max())
