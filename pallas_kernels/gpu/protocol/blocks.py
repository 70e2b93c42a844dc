"""What a fetched block may need before the matmuls: widening, and zeros in its stale slots."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import compat
from pallas_kernels.gpu.config import GPUConfig
from pallas_kernels.gpu.protocol.memory import value_tile_columns
from pallas_kernels.gpu.registers import RowLayout
from pallas_kernels.tiles import Tile

_PER_LANE = 8  # Values of 16 bits in the widest store.
_WIDENED_AT_ONCE = 64 * 128  # Values: 64 for each thread.
_ZEROED_COLUMNS = 256  # At once. More would not fit in a producer's registers.


def widen(stored: Any, wide: Any, config: GPUConfig) -> None:
    """Converts an 8-bit block into a second buffer, since the matmuls take 16-bit operands.

    Mosaic synchronises the warps before each store, so none of them still reads `wide`.
    """
    keys, dim = stored.shape
    layout = RowLayout.contiguous(dim, _PER_LANE, config.interpret)
    rows = min(1 << (_WIDENED_AT_ONCE // dim).bit_length() - 1, keys)
    for first in range(0, keys, rows):
        strip = pl.ds(first, rows)
        bits = plgpu.load(stored.at[strip], layout=layout.layout, optimized=False)
        compat.store_unoptimized(wide.at[strip], _widened(bits, wide.dtype, config))


def _widened(bits: jax.Array, dtype: Any, config: GPUConfig) -> jax.Array:
    form = config.form
    if not config.arch.widens_8_bit:
        return form.widened(bits, dtype, widens_8_bit=False)
    is_direct = (form.dtype == jnp.int8) == (dtype == jnp.bfloat16)  # Mosaic converts in pairs.
    return form.values(bits).astype(dtype) if is_direct else form.widened(bits, dtype)


def zero_stale(v: Any, block: jax.Array, tile: Tile, config: GPUConfig) -> None:
    """Zeroes the stale slots of a 16-bit block of V."""
    first = block * config.block_kv
    live = tile.key_start - first, tile.key_stop - first
    zero_outside(v, *live, value_tile_columns(config), config.interpret)
    if config.async_matmuls:
        plgpu.commit_smem()  # Rule 3.


def zero_outside(ref: Any, start: Any, stop: Any, tile_columns: int, interpret: bool) -> None:
    """Zeroes a swizzled buffer's rows outside `[start, stop)`, in the strips that have any."""
    layout = RowLayout.contiguous(tile_columns, _PER_LANE, interpret)
    rows, columns = layout.fewest_rows, min(ref.shape[1], _ZEROED_COLUMNS)

    @pl.loop(0, ref.shape[0], step=rows)
    def _(first: jax.Array) -> None:
        @pl.when((first < start) | (first + rows > stop))
        def _() -> None:
            row = first + layout.iota((rows, columns))
            for column in range(0, ref.shape[1], columns):
                strip = ref.at[pl.ds(pl.multiple_of(first, rows), rows), pl.ds(column, columns)]
                values = plgpu.load(strip, layout=layout.layout, optimized=False)
                compat.store_unoptimized(strip, jnp.where((row >= start) & (row < stop), values, 0))
