"""What each architecture offers, and block sizes from that and the shapes."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp

from pallas_kernels.pages import PageFormat

ROWS = 64  # Query rows per consumer warpgroup: 16 for each warp.
ROW_TILE = 8  # Copies of Q and the output start and end on multiples of this many rows.
MAX_TILES = 65535  # CUDA's limit on a grid's slower axes.
MAX_SPLIT_TARGET = 128  # Caps `split_target`.
_RESERVED_BYTES = 2 * 1024  # Of each thread block's shared memory, for CUDA and the barriers.
_MAX_STAGES = 4


class Arch(NamedTuple):
    smem: int  # Bytes of shared memory on a multiprocessor.
    tma: bool  # Else pages come by cp.async.
    wgmma: bool  # Else the matmuls are by mma.
    widens_8_bit: bool = True  # Else such values are widened by integer arithmetic.


# By compute capability.
ARCHS = {
    "8.0": Arch(164 << 10, tma=False, wgmma=False, widens_8_bit=False),  # A100
    "8.6": Arch(100 << 10, tma=False, wgmma=False, widens_8_bit=False),  # A10, RTX 30
    "8.9": Arch(100 << 10, tma=False, wgmma=False, widens_8_bit=False),  # L4, L40, RTX 40
    "9.0": Arch(228 << 10, tma=True, wgmma=True),  # H100, H200
    "10.0": Arch(228 << 10, tma=True, wgmma=False),  # B200
    "10.3": Arch(228 << 10, tma=True, wgmma=False),  # B300
    "12.0": Arch(100 << 10, tma=True, wgmma=False),  # RTX 50
}


@dataclasses.dataclass(frozen=True)
class GPUConfig:
    arch: Arch
    multiprocessors: int
    consumers: int  # Warpgroups that compute, with `ROWS` rows each.
    block_kv: int
    stages: int  # KV blocks in shared memory at once.
    dtype: jnp.dtype  # Of Q and of the matmuls.
    out_dtype: jnp.dtype
    with_lse: bool
    interpret: bool
    # Whether the consumers have the same rows, and each its own columns of the output. A latent's
    # whole output would not fit in one warpgroup's registers.
    shares_rows: bool = False

    @property
    def block_q(self) -> int:
        return ROWS if self.shares_rows else self.consumers * ROWS

    def out_dim(self, form: PageFormat) -> int:
        """The columns that one consumer computes."""
        return form.v_head_dim // (self.consumers if self.shares_rows else 1)

    @property
    def has_producer(self) -> bool:
        return self.consumers > 1

    def split_target(self, head_slices: int) -> int:
        """How many KV splits fill two waves, at two thread blocks on each multiprocessor."""
        return min(max(4 * self.multiprocessors // head_slices, 1), MAX_SPLIT_TARGET)


def default_block_kv(form: PageFormat, consumers: int) -> int:
    """128 keys where two consumers share a block and its scores fit in registers, else 64."""
    return 128 if consumers > 1 and max(form.q_dim, form.v_head_dim) <= 128 else 64


def stages_that_fit(form: PageFormat, arch: Arch, consumers: int, block_kv: int) -> int:
    """How many KV blocks fit in shared memory, beside the kernel's other buffers.

    A lone consumer keeps to half of it if that holds two stages, so that a second thread block
    fits.
    """
    both = form.head_dim + form.v_head_dim
    if not arch.wgmma:
        others = ROWS * block_kv  # P. The output reuses the ring's memory.
    elif form.latent:
        others = ROWS * both  # One Q. The output reuses the ring's memory.
    elif consumers == 1 or form.head_dim == form.v_head_dim:
        others = consumers * ROWS * form.head_dim  # The output reuses the ring's memory, or Q's.
    else:
        others = consumers * ROWS * both
    if form.dtype.itemsize == 1:
        others += block_kv * both  # A widened block.
    whole, half = (
        (arch.smem // blocks - _RESERVED_BYTES - 2 * others)
        // (block_kv * both * form.dtype.itemsize)
        for blocks in (1, 2)
    )
    return min(half if consumers == 1 and half >= 2 else whole, _MAX_STAGES)
