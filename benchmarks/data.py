"""A workload's random arrays, in shuffled pages, and its reference output."""

import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_paged_attn as jpa
from benchmarks.device import matmul_dtype
from benchmarks.workloads import Workload

_REFERENCE_ROWS = 256


class Group(NamedTuple):
    """Consecutive sequences with the same `q_len`: what a peer without ragged batches can take."""

    q: jax.Array  # [seqs, q_len, q_heads, dim]
    kv_lens: np.ndarray
    table: np.ndarray  # As wide as the longest needs. Unused entries name page 0.
    k_pages: jax.Array  # [pages, page_size, kv_heads, dim]
    v_pages: jax.Array

    @property
    def is_decode(self) -> bool:
        return self.q.shape[1] == 1

    def contiguous(self) -> tuple[jax.Array, jax.Array]:
        """K and V as `[seqs, keys, kv_heads, dim]`, cut to the longest sequence."""
        k, v = (
            pages[self.table].reshape(len(self.table), -1, *pages.shape[2:])[
                :, : self.kv_lens.max()
            ]
            for pages in (self.k_pages, self.v_pages)
        )
        return k, v


@dataclasses.dataclass(frozen=True)
class Data:
    workload: Workload
    q: jax.Array
    k_pages: jax.Array
    v_pages: jax.Array
    table: np.ndarray

    @classmethod
    def random(cls, w: Workload) -> "Data":
        needed = np.array([-(-kv // w.page_size) for _, kv in w.lengths])
        table = np.zeros((len(needed), needed.max()), np.int32)
        table[np.arange(needed.max()) < needed[:, None]] = np.random.default_rng(0).permutation(
            needed.sum()
        )
        pool = int(needed.sum()), w.page_size, w.kv_heads, w.head_dim
        shapes = (w.tokens, w.q_heads, w.head_dim), pool, pool
        q, k, v = (
            jax.random.normal(jax.random.key(i), s, matmul_dtype()) for i, s in enumerate(shapes)
        )
        return cls(w, q, k, k[..., : w.latent_dim] if w.latent_dim else v, table)

    def cache(self) -> Any:
        if latent_dim := self.workload.latent_dim:
            return jpa.LatentCache.from_pages(*jnp.split(self.k_pages[:, :, 0], [latent_dim], -1))
        return jpa.KVCache.from_pages(self.k_pages, self.v_pages, "NHD")

    def groups(self) -> list[Group]:
        groups, seq, row = [], 0, 0
        for q_len, run in itertools.groupby(self.workload.lengths, key=lambda pair: pair[0]):
            kv_lens = np.array([kv for _, kv in run], np.int32)
            q = self.q[row : row + q_len * len(kv_lens)].reshape(-1, q_len, *self.q.shape[1:])
            table = self.table[
                seq : seq + len(kv_lens), : -(-kv_lens.max() // self.workload.page_size)
            ]
            groups.append(Group(q, kv_lens, table, self.k_pages, self.v_pages))
            seq, row = seq + len(kv_lens), row + q_len * len(kv_lens)
        return groups


def attend(q: jax.Array, cache: Any, batch: jpa.Batch, **options: Any) -> jax.Array:
    """Paged or latent attention, at the softmax scale that the peers take by default."""
    if isinstance(cache, jpa.KVCache):
        return jpa.paged_attention(q, cache, batch, **options)
    q_latent, q_rope = jnp.split(q, [cache.latent_dim], axis=-1)
    return jpa.mla_attention(q_latent, q_rope, cache, batch, scale=q.shape[-1] ** -0.5, **options)


@functools.cache
def reference(w: Workload) -> np.ndarray:
    """The reference's output in float32, a few rows at a time so that the dense scores fit."""
    data = Data.random(w)
    cache, q, parts, row = data.cache(), data.q.astype(jnp.float32), [], 0
    for (q_len, kv_len), pages in zip(w.lengths, data.table, strict=True):
        for done in range(0, q_len, _REFERENCE_ROWS):
            rows = min(_REFERENCE_ROWS, q_len - done)
            batch = jpa.Batch.create(
                [rows], [kv_len - q_len + done + rows], [pages], page_size=w.page_size
            )
            parts.append(attend(q[row : row + rows], cache, batch, implementation="reference"))
            row += rows
    return np.concatenate(jax.device_get(parts))
