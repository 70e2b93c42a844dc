"""A consumer's packed rows, and where their queries, options and results lie in global memory."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.gpu.registers import RowLayout
from pallas_kernels.tiles import Tile
from pallas_kernels.variant import Variant


class Results(NamedTuple):
    """What the kernels write, as arrays or refs. One that a call has no use for is None."""

    out: Any  # [T * Hq, v_head_dim]
    lse: Any
    partial_out: Any  # [partial rows * Hkv, v_head_dim], in float32 and before `Variant.finish`.
    partial_lse: Any


class QuerySizes(NamedTuple):
    tokens: int
    kv_heads: int
    group: int


@dataclasses.dataclass(frozen=True)
class PackedRows:
    """Some packed rows of one KV head, as vectors in `layout.per_row`.

    A row that is not `real` repeats a real one. So it can be read, but must not be written.
    """

    rows: jax.Array
    real: jax.Array
    kv_head: jax.Array
    sizes: QuerySizes
    layout: RowLayout

    @classmethod
    def of(
        cls,
        tile: Tile,
        first: Any,
        count: int,
        kv_head: jax.Array,
        sizes: QuerySizes,
        layout: RowLayout,
    ) -> "PackedRows":
        """`count` rows of a tile, from its `first` on."""
        rows = layout.arange(tile.row_start + first, count)
        last = tile.row_stop - 1
        return cls(jnp.minimum(rows, last), rows <= last, kv_head, sizes, layout)

    @property
    def token(self) -> jax.Array:
        return lax.div(self.rows, jnp.int32(self.sizes.group))

    @property
    def head(self) -> jax.Array:
        if self.sizes.group == 1:  # The sum would fold into a splat, and Mosaic lose its layout.
            return self.kv_head + jnp.minimum(self.rows, 0)
        return self.kv_head * self.sizes.group + lax.rem(self.rows, jnp.int32(self.sizes.group))

    @property
    def in_q(self) -> jax.Array:
        """Each row's place in Q and in the output."""
        return self.token * (self.sizes.kv_heads * self.sizes.group) + self.head

    def options(self, variant: Variant) -> Variant:
        """With `per_head` and `per_row` narrowed from refs to these rows."""
        return variant.map_arrays(
            per_head=lambda ref: self.layout.gather(ref, self.head),
            per_row=lambda ref: self.layout.gather(ref, self.token),
        )

    def store(self, ref: Any, places: jax.Array, values: jax.Array) -> None:
        """Stores the real rows of `values`."""
        self.layout.scatter(ref, jnp.where(self.real, places, -1), values)
