"""K and V as `ragged_attention` is given them, for a forward kernel to read with no copy.

A copy must start on an aligned row and end inside the array, but a sequence starts on any row. So
the kernel reads it from a little earlier. To the kernel the rows before it are a prefix that is
skipped, and every position is later by their number: the sequence's *origin*.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from pallas_kernels.pages import Pages
from pallas_kernels.tiles import Sequences
from pallas_kernels.variant import Variant

ROW_MULTIPLE = 128  # Of the arrays: the largest block of keys.
_ALIGNMENT = 8


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedPages(Pages):
    """One page that all sequences share. `table` has the row that each is read from."""

    def locate(self, seq: jax.Array, index: jax.Array, chunk: int) -> tuple[jax.Array, Any]:
        return jnp.int32(0), self.table[seq] + index * chunk


def rows_read_from(first_keys: Int[Array, " seqs"], kv_len: jax.Array, rows: int) -> jax.Array:
    """Aligned, and such that whole blocks from there on hold the sequence and fit in `rows`."""
    aligned = first_keys // _ALIGNMENT * _ALIGNMENT
    blocks = -((aligned - first_keys - kv_len) // ROW_MULTIPLE)
    return jnp.minimum(aligned, rows - blocks * ROW_MULTIPLE)


def as_read(
    seqs: Sequences, variant: Variant, first_keys: Int[Array, " seqs"], rows: int
) -> tuple[Sequences, Variant]:
    """In the kernel's positions. Windows and ALiBi see only differences, and need no origin."""
    origin = first_keys - rows_read_from(first_keys, seqs.kv_len, rows)
    needs_origin = variant.score_mod or variant.mask_mod or variant.dropout_rate
    return (
        seqs._replace(kv_len=origin + seqs.kv_len, kv_start=origin),
        dataclasses.replace(variant, skips_prefix=True, origin=origin if needs_origin else None),
    )
