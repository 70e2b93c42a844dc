"""Awkward batches with known answers, for checking a backend."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_paged_attn.batch import Batch
from jax_paged_attn.cache import KVCache
from jax_paged_attn.diagnostics import cases

_JUNK_PAGE_IDS = (-1, -(2**31) + 1, 2**31 - 1, 10**6)


@dataclasses.dataclass(frozen=True)
class Shapes(cases.Shapes):
    pool_tokens: int = 512


@dataclasses.dataclass(frozen=True)
class Scenario:
    """Sequences as plain float64 arrays, whose values the dtype holds exactly."""

    shapes: Shapes
    q: list[np.ndarray]  # [q_len, q_heads, head_dim] for each sequence.
    k: list[np.ndarray]  # [kv_len, kv_heads, head_dim]
    v: list[np.ndarray]

    @classmethod
    def random(
        cls, shapes: Shapes, lengths: Sequence[tuple[int, int]], seed: int = 0
    ) -> "Scenario":
        """`lengths` has a `(q_len, kv_len)` for each sequence."""
        rng = np.random.default_rng(seed)

        def normal(*shape: int) -> np.ndarray:
            return rng.standard_normal(shape).astype(shapes.dtype).astype(np.float64)

        return cls(
            shapes,
            [normal(q_len, shapes.q_heads, shapes.head_dim) for q_len, _ in lengths],
            [normal(kv_len, shapes.kv_heads, shapes.head_dim) for _, kv_len in lengths],
            [normal(kv_len, shapes.kv_heads, shapes.v_head_dim) for _, kv_len in lengths],
        )

    def paged(self, poison: float = np.nan, seed: int = 0) -> tuple[Any, KVCache, Batch]:
        """`(q, cache, batch)` in shuffled pages, with junk wherever nothing may be read."""
        s, rng = self.shapes, np.random.default_rng(seed)
        pool = s.pool_tokens // s.page_size, s.page_size, s.kv_heads
        k_pages, v_pages = (
            np.full((*pool, dim), poison, float) for dim in (s.head_dim, s.v_head_dim)
        )
        table = rng.choice(_JUNK_PAGE_IDS, (len(self.k), -(-s.max_kv_len // s.page_size)))
        free = rng.permutation(pool[0]).tolist()
        for pages, k, v in zip(table, self.k, self.v, strict=True):
            column, offset = np.divmod(np.arange(len(k)), s.page_size)
            needed = -(-len(k) // s.page_size)
            pages[:needed] = [free.pop() for _ in range(needed)]
            k_pages[pages[column], offset], v_pages[pages[column], offset] = k, v
        batch = Batch.create(
            [len(q) for q in self.q],
            [len(k) for k in self.k],
            table,
            page_size=s.page_size,
            max_tokens=s.max_tokens,
            max_seqs=s.max_seqs,
            max_pages=table.shape[1],
            mode=s.mode,
        )
        cache = KVCache.from_pages(k_pages.astype(s.dtype), v_pages.astype(s.dtype), "NHD")
        return jnp.asarray(self.rows(self.q, poison).astype(s.dtype)), cache, batch

    def new_kv(self, poison: float = np.nan) -> tuple[np.ndarray, np.ndarray]:
        """The K and V of this step's own tokens, as `write_kv` takes them."""
        k, v = (
            self.rows([x[len(x) - len(q) :] for x, q in zip(whole, self.q, strict=True)], poison)
            for whole in (self.k, self.v)
        )
        return k.astype(self.shapes.dtype), v.astype(self.shapes.dtype)

    def rows(self, parts: Sequence[np.ndarray], padding: float) -> np.ndarray:
        """Each sequence's rows, packed and padded to `max_tokens`."""
        packed = np.concatenate(parts)
        widths = [(0, self.shapes.max_tokens - len(packed))] + [(0, 0)] * (packed.ndim - 1)
        return np.pad(packed, widths, constant_values=padding)
