"""Block sizes, from Hopper's shared memory and registers and the shapes."""

import dataclasses

from pallas_kernels.pages import PageFormat

ROWS = 64  # Query rows per consumer warpgroup: wgmma's M.
ROW_TILE = 8  # Copies to and from swizzled shared memory start and end on such tiles.
MAX_TILES = 65535  # CUDA's limit on a grid's slower axes.
_SMEM_BYTES = 224 * 1024  # Of 227 KiB. The rest is for barriers and Mosaic's own scratch.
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


def default_block_kv(form: PageFormat, max_kv_len: int) -> int:
    """128 keys where their scores fit in registers beside the accumulator, else 64."""
    return 128 if max(form.head_dim, form.v_head_dim) <= 128 and max_kv_len > 64 else 64


def stages_that_fit(form: PageFormat, consumers: int, block_kv: int) -> int:
    both = form.head_dim + form.v_head_dim
    # With equal widths the output leaves through Q's buffer.
    q_and_out = consumers * ROWS * (form.head_dim if form.head_dim == form.v_head_dim else both)
    return min((_SMEM_BYTES // form.dtype.itemsize - q_and_out) // (block_kv * both), _MAX_STAGES)
