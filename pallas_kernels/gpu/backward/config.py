"""Block sizes of the two backward kernels."""

import dataclasses

import jax.numpy as jnp

from pallas_kernels.gpu.config import RESERVED_BYTES, ROWS, Arch

STATISTICS = 3  # For each query: the two terms of its normaliser, and FlashAttention's D.
_MAX_STAGES = 4
MOST_COLUMNS = 256  # Of one warpgroup's accumulators, which then take half of its registers.


@dataclasses.dataclass(frozen=True)
class KernelConfig:
    arch: Arch
    dims: tuple[int, int]  # Of Q and K, and of dO and V.
    dtype: jnp.dtype
    consumers: int  # Warpgroups that compute, and that hold `ROWS` rows each.
    block: int  # The rows that are streamed at once.
    plain: bool  # Whether the options need no registers for a score.
    interpret: bool

    @property
    def tile_rows(self) -> int:
        return self.consumers * ROWS

    @property
    def has_producer(self) -> bool:
        return self.consumers > 1

    @property
    def accumulates_both(self) -> bool:
        """Whether dK and dV fit in registers together. If not, each has a launch of its own."""
        return sum(self.dims) <= MOST_COLUMNS

    @property
    def stages(self) -> int:
        """The blocks that fit in shared memory, beside the tile.

        A lone consumer keeps to half of it if that holds two, so that a second thread block fits.
        """
        row = sum(self.dims) * self.dtype.itemsize
        besides, stage = RESERVED_BYTES + self.tile_rows * row, self.block * (row + 4 * STATISTICS)
        whole, half = ((self.arch.smem // blocks - besides) // stage for blocks in (1, 2))
        return min(half if self.consumers == 1 and half >= 2 else whole, _MAX_STAGES)


@dataclasses.dataclass(frozen=True)
class BackwardConfig:
    dq: KernelConfig
    dkv: KernelConfig


def backward_config(
    arch: Arch,
    dims: tuple[int, int],
    dtype: jnp.dtype,
    *,
    paired: bool,
    plain: bool,
    interpret: bool,
) -> BackwardConfig:
    """`paired` asks for two consumers."""
    if not arch.wgmma:  # Each warp takes a whole block into registers.
        dkv = KernelConfig(arch, dims, dtype, 1, 32, plain, interpret)
        return BackwardConfig(dataclasses.replace(dkv, block=64) if max(dims) <= 64 else dkv, dkv)
    dkv = KernelConfig(arch, dims, dtype, 1 + paired, 64, plain, interpret)
    if dkv.stages < 2:
        dkv = dataclasses.replace(dkv, consumers=1)
    has_room = plain and dkv.has_producer and max(dims) <= 128
    return BackwardConfig(dataclasses.replace(dkv, block=128) if has_room else dkv, dkv)
