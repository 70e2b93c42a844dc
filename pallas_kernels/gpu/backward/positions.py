"""Where a block's scores sit, in the layout of a matmul's result.

That layout repeats every 8 columns. Both functions work on one such strip and then extend it by
constants: of a whole iota, the compiler would keep every element in a register throughout the loop.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.backward.plan import Block
from pallas_kernels.gpu.config import ROWS
from pallas_kernels.variant import Variant

_STRIP = 8


class Positions(NamedTuple):
    """Of a consumer's `ROWS` held rows, against a block of streamed ones."""

    first_held: jax.Array
    block: Block

    def of_scores(self) -> tuple[jax.Array, jax.Array]:
        """The position of each score's held row, and of its streamed row."""
        held, streamed = self.first_held + _strip(0), self.block.position + _strip(1)
        columns = range(0, self.block.size, _STRIP)
        return jnp.hstack([held for _ in columns]), jnp.hstack([streamed + x for x in columns])

    def in_range(self, variant: Variant) -> jax.Array:
        """Whether each streamed row is live, and in the `key_range` of the held row.

        A range becomes a bit for each strip, so that a score costs no comparison of its own.
        """
        block, strips = self.block, self.block.size // _STRIP
        held = self.first_held - block.position + _strip(0)
        start, stop, *_ = variant.key_range(held, held, block.stop - block.position)
        start = jnp.maximum(start, block.start - block.position)

        def strips_before(column: jax.Array) -> jax.Array:
            count = (jnp.clip(column, 0, block.size) + (_STRIP - 1) - _strip(1)) >> 3
            return (1 << count) - 1

        bits = strips_before(stop) & (strips_before(start) ^ -1)
        return jnp.hstack([bits & (1 << i) for i in range(strips)]) != 0


def _strip(axis: int) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, (ROWS, _STRIP), axis, layout=plgpu.Layout.WGMMA)
