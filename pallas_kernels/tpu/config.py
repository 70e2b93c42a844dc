"""Block sizes, from a chip's memory and the shapes."""

import dataclasses
from typing import NamedTuple

from jax import lax

from pallas_kernels.pages import LANES, PageFormat, round_up

SUBLANES = 8
ROW_TILE = 16  # Rows in a tile of 16-bit values. Copies start and end on such tiles.
DEPTH = 3  # KV buffers: one in use, the others in flight.
_MAX_BLOCK_KV = 512
_MAX_MATMUL_ROWS = 512  # Enough to keep the MXU busy; more only lengthens compilation.


class Chip(NamedTuple):
    """One core's memories, in bytes."""

    vmem: int
    smem: int

    @property
    def vmem_budget(self) -> int:
        return self.vmem * 15 // 16

    @property
    def max_scalars(self) -> int:
        """How many page ids and tile fields fit in scalar memory."""
        return self.smem * 7 // 8 // 4


@dataclasses.dataclass(frozen=True)
class Config:
    block_q: int  # 1 for decode.
    block_kv: int
    chip: Chip
    precision: lax.Precision
    with_lse: bool
    interpret: bool


def vmem_needed(
    form: PageFormat, q_heads: int, q_itemsize: int, block_q: int, block_kv: int
) -> int:
    """An upper estimate of a kernel's buffers and spilled values, in bytes."""
    rows = round_up(block_q * q_heads // form.kv_heads, SUBLANES)
    d, dv = round_up(form.head_dim, LANES), round_up(form.v_head_dim, LANES)
    kv = DEPTH * block_kv * (form.k_width + form.v_width) * form.dtype.itemsize
    q_and_out = form.kv_heads * rows * (3 * d + 2 * dv) * q_itemsize
    softmax = form.kv_heads * rows * (dv + 4 * LANES) * 4
    # Scores and weights for the heads in flight, and the pieces of a float32 matmul's operands.
    values = (6 * rows * block_kv + 4 * (rows + block_kv) * (d + dv)) * 4
    return kv + q_and_out + softmax + values


def block_sizes(
    form: PageFormat,
    chip: Chip,
    *,
    q_heads: int,
    q_itemsize: int,
    tokens: int,
    max_kv_len: int,
    block_q: int | None = None,
    block_kv: int | None = None,
) -> tuple[int, int] | None:
    """The largest useful `(block_q, block_kv)` that fits, or None. Given sizes are kept."""
    group = q_heads // form.kv_heads
    most_q = min(round_up(tokens, ROW_TILE), max(_MAX_MATMUL_ROWS // group, ROW_TILE))
    most_kv = min(round_up(max_kv_len, LANES), _MAX_BLOCK_KV)
    candidates = [
        (q, kv)
        for q in ([block_q] if block_q else _powers_of_two(ROW_TILE, min(most_q, 256)))
        for kv in ([block_kv] if block_kv else _powers_of_two(LANES, most_kv))
        if vmem_needed(form, q_heads, q_itemsize, q, kv) <= chip.vmem_budget
    ]
    return max(candidates, key=lambda sizes: (sizes[0] * sizes[1], sizes[0]), default=None)


def _powers_of_two(low: int, high: int) -> list[int]:
    return [low << shift for shift in range((high // low).bit_length())]
