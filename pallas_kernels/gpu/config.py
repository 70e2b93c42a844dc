"""Block sizes, from Hopper's shared memory and registers and the shapes."""

import dataclasses

from pallas_kernels.pages import PageFormat

ROWS = 64  # Query rows per consumer warpgroup: wgmma's M.
ROW_TILE = 8  # Copies to and from swizzled shared memory start and end on such tiles.
MAX_TILES = 65535  # CUDA's limit on a grid's slower axes.
_SMEM_BYTES = 228 * 1024  # Of a multiprocessor.
_RESERVED_BYTES = 2 * 1024  # Of each thread block, for CUDA itself and the barriers.
_MAX_STAGES = 4


@dataclasses.dataclass(frozen=True)
class Config:
    consumers: int  # Warpgroups that compute, with `ROWS` rows each.
    block_kv: int
    stages: int  # KV blocks in shared memory at once.
    with_lse: bool
    interpret: bool

    @property
    def block_q(self) -> int:
        return self.consumers * ROWS

    @property
    def has_producer(self) -> bool:
        return self.consumers > 1


def default_block_kv(form: PageFormat, consumers: int) -> int:
    """128 keys where a block is shared and its scores fit in registers, else 64."""
    return 128 if consumers > 1 and max(form.head_dim, form.v_head_dim) <= 128 else 64


def stages_that_fit(form: PageFormat, consumers: int, block_kv: int) -> int:
    """A lone consumer keeps to half of shared memory if that holds two stages."""
    both = form.head_dim + form.v_head_dim
    # With equal widths the output leaves through Q's buffer.
    q_and_out = consumers * ROWS * (form.head_dim if form.head_dim == form.v_head_dim else both)
    whole, half = (
        ((_SMEM_BYTES // blocks - _RESERVED_BYTES) // form.dtype.itemsize - q_and_out)
        // (block_kv * both)
        for blocks in (1, 2)
    )
    return min(half if consumers == 1 and half >= 2 else whole, _MAX_STAGES)
