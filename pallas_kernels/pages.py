"""The KV pool as the kernels see it."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, Shaped

from pallas_kernels.formats import largest, widen

LANES = 128
Pair = tuple[Any, Any]  # `(k, v)`: two pools, two sets of rows or two scales.


def round_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple


def pad_to_multiple(x: jax.Array, multiple: int, axis: int = 0) -> jax.Array:
    """Appends zeros along `axis`."""
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, -x.shape[axis] % multiple)
    return jnp.pad(x, widths) if x.shape[axis] % multiple else x


def by_head_in_blocks(x: Shaped[Array, "T H keys"], rows: int, keys: int) -> jax.Array:
    """A bias or a mask as a kernel reads it: `[H, T, keys]`, in 32 bits, padded to whole blocks."""
    wide = x.astype(jnp.int32 if x.dtype == bool else jnp.float32)
    return pad_to_multiple(pad_to_multiple(wide.swapaxes(0, 1), rows, 1), keys, 2)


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
    # Whether a key is its value followed by what the K pool holds, as in latent attention.
    latent: bool = False
    has_token_scales: bool = (
        False  # Whether each token has its own scales, for each head's K and V.
    )

    @property
    def q_dim(self) -> int:
        return self.head_dim + (self.v_head_dim if self.latent else 0)

    @property
    def k_width(self) -> int:
        return round_up(self.kv_heads * self.head_dim, LANES)

    @property
    def v_width(self) -> int:
        return round_up(self.kv_heads * self.v_head_dim, LANES)

    def values(self, stored: jax.Array) -> jax.Array:
        """Reinterprets stored bits as `dtype`. Applied to a whole pool, this would copy it."""
        if stored.dtype == self.dtype:
            return stored
        return lax.bitcast_convert_type(stored, self.dtype)

    def widened(self, stored: jax.Array, dtype: Any, *, widens_8_bit: bool = True) -> jax.Array:
        """Converts stored bits exactly to a matmul's `dtype`. The cache's scale is not applied."""
        if self.dtype.itemsize > 1:
            return self.values(stored).astype(dtype)
        wide = (
            self.values(stored).astype(jnp.float32) if widens_8_bit else widen(stored, self.dtype)
        )
        return wide.astype(dtype)

    def matmul_dtype(self, q_dtype: Any) -> jnp.dtype:
        """The dtype in which queries meet this cache's keys."""
        return (
            jnp.dtype(q_dtype)
            if self.dtype.itemsize == 1
            else jnp.promote_types(q_dtype, self.dtype)
        )

    def weight_gain(self, dtype: Any) -> float:
        """A further factor on the softmax weights of `dtype`, which the output is divided by.

        A weight is multiplied by its token's V scale, which alone would underflow float16.
        """
        is_needed = self.has_token_scales and dtype == jnp.float16
        return 2.0 ** math.floor(math.log2(largest(self.dtype))) if is_needed else 1.0

    def heads(self, stored: Shaped[Array, "*B W"], dim: int) -> Shaped[Array, "*B Hkv dim"]:
        """Reshapes stored rows into heads of `dim` values, without the padding."""
        values = self.values(stored[..., : self.kv_heads * dim])
        return values.reshape(*stored.shape[:-1], self.kv_heads, dim)

    def chunk(self, block_kv: int) -> int:
        """The keys in one copy: the longest run that crosses neither a page nor a block."""
        return math.gcd(self.page_size, block_kv)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pages:
    """The K and V pools, and the page table. Inside a kernel the arrays are refs."""

    k: Shaped[Array, "pages page_size k_width"]
    v: Shaped[Array, "pages page_size v_width"]
    table: Int[Array, " seqs*max_pages"]  # Flat, since TPU scalar memory pads rows. All in range.
    max_pages: int = dataclasses.field(metadata={"static": True})
    format: PageFormat = dataclasses.field(metadata={"static": True})
    # Whether each sequence's pages are consecutive. Then `table` lists only the first of each.
    consecutive: bool = dataclasses.field(default=False, metadata={"static": True})
    # With `format.has_token_scales`: K's and then V's, with a head's scales side by side.
    token_scales: Shaped[Array, "pages 2 kv_heads*page_size"] | None = None

    @property
    def max_kv_len(self) -> int:
        return self.max_pages * self.format.page_size

    def page(self, seq: jax.Array, column: jax.Array) -> jax.Array:
        """The page table's entry for a sequence's `column`th page."""
        if self.consecutive:
            return self.table[seq] + column
        return self.table[seq * self.max_pages + column]

    def locate(self, seq: jax.Array, index: jax.Array, chunk: int) -> tuple[jax.Array, Any]:
        """The page and the first row of a sequence's `index`th chunk. `chunk` divides a page."""
        if chunk == self.format.page_size:
            return self.page(seq, index), 0
        per_page = jnp.int32(self.format.page_size // chunk)
        return self.page(seq, lax.div(index, per_page)), lax.rem(index, per_page) * chunk


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class ClampedPages(Pages):
    """Pages whose `table` is the caller's `[seqs, max_pages]`, with any integers in it.

    An id is clamped when it is looked up, so the rest of the table is never read.
    """

    first_page: jax.Array  # Where this layer's pages start in the pool.
    num_pages: int = dataclasses.field(metadata={"static": True})
    only_seq: jax.Array | None = None  # If given, every sequence reads this row of the table.

    def page(self, seq: jax.Array, column: jax.Array) -> jax.Array:
        row = seq if self.only_seq is None else self.only_seq
        return self.first_page + jnp.clip(self.table[row, column], 0, self.num_pages - 1)
