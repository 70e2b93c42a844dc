"""The KV pool as the kernels see it."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, Shaped

LANES = 128
Pair = tuple[Any, Any]  # Something of K, and the same of V.


def round_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple


def pad_to_multiple(x: jax.Array, multiple: int, axis: int = 0) -> jax.Array:
    """Appends zeros along `axis`."""
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, -x.shape[axis] % multiple)
    return jnp.pad(x, widths) if x.shape[axis] % multiple else x


def scatter(pools: Pair, rows: Pair, slots: Int[Array, " T"]) -> Pair:
    """The pools with each of `rows` in its slot. A negative slot is skipped."""
    at = jnp.divmod(slots, pools[0].shape[1])
    k, v = (
        pool.at[at].set(new, mode="drop", wrap_negative_indices=False)
        for pool, new in zip(pools, rows, strict=True)
    )
    return k, v


@dataclasses.dataclass(frozen=True)
class PageFormat:
    """What a page holds: a row per token, with the heads side by side, padded to whole lanes."""

    page_size: int
    kv_heads: int
    head_dim: int
    v_head_dim: int
    dtype: jnp.dtype  # Of the values. The pool may store their bits as unsigned integers.

    @property
    def k_width(self) -> int:
        return round_up(self.kv_heads * self.head_dim, LANES)

    @property
    def v_width(self) -> int:
        return round_up(self.kv_heads * self.v_head_dim, LANES)

    def values(self, stored: jax.Array) -> jax.Array:
        """Reads loaded bits as values. Applied to a whole pool, this would copy it."""
        if stored.dtype == self.dtype:
            return stored
        return lax.bitcast_convert_type(stored, self.dtype)

    def heads(self, stored: Shaped[Array, "*B W"], dim: int) -> Shaped[Array, "*B Hkv dim"]:
        """Splits loaded rows into heads of `dim` values."""
        values = self.values(stored[..., : self.kv_heads * dim])
        return values.reshape(*stored.shape[:-1], self.kv_heads, dim)

    def chunk(self, block_kv: int) -> int:
        """The keys in one copy: the longest run that crosses neither a page nor a block."""
        return math.gcd(self.page_size, block_kv)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pages:
    """A pool and the table into it. Inside a kernel the three arrays are refs."""

    k: Shaped[Array, "pages page_size k_width"]
    v: Shaped[Array, "pages page_size v_width"]
    table: Int[Array, " seqs*max_pages"]  # Flat, since TPU scalar memory pads rows. All in range.
    max_pages: int = dataclasses.field(metadata={"static": True})
    format: PageFormat = dataclasses.field(metadata={"static": True})

    @property
    def max_kv_len(self) -> int:
        return self.max_pages * self.format.page_size

    def locate(self, seq: jax.Array, position: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The page that holds a key, and the key's row in it."""
        page_size = jnp.int32(self.format.page_size)
        page = self.table[seq * self.max_pages + lax.div(position, page_size)]
        return page, lax.rem(position, page_size)

    def locate_chunk(self, seq: jax.Array, index: jax.Array, chunk: int) -> tuple[jax.Array, Any]:
        """The same for the first key of the `index`th run of `chunk` keys, which divides a page."""
        per_page = jnp.int32(self.format.page_size // chunk)
        if chunk == self.format.page_size:
            return self.table[seq * self.max_pages + index], 0
        page = self.table[seq * self.max_pages + lax.div(index, per_page)]
        return page, lax.rem(index, per_page) * chunk
