"""Block sizes, from a chip's memory and the shapes."""

import dataclasses
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from pallas_kernels.pages import LANES, PageFormat, round_up

SUBLANES = 8
ROW_TILE = 16  # Rows in a memory tile of 16-bit values. Copies start and end on its multiples.
STAGES = 3  # KV buffers: one in use, the others in flight.
_MATMUL_ROWS = 512  # Enough to keep the MXU busy; more only lengthens compilation.
_PREFILL_KEYS = 512
_DECODE_KEYS = 2048
_LATENT_COMPUTE_KEYS = 512
_DECODE_VALUES = 1 << 21  # In a block of K and V. More only lengthens compilation.
_UNROLLED_SCORES = 1 << 20  # Doubling it saves 4% of the bundles, and compiles 35% slower.
_WRITE_ROWS = 512


class Chip(NamedTuple):
    vmem: int  # Bytes in each core.
    smem: int
    cores: int  # TensorCores that share one device's HBM: two on a megacore chip.
    widens_8_bit: bool = True  # Else 8-bit values are widened by integer arithmetic.

    @property
    def vmem_budget(self) -> int:
        return self.vmem * 15 // 16

    @property
    def max_scalars(self) -> int:
        """How many page ids and tile fields fit in scalar memory."""
        return self.smem * 7 // 8 // 4


@dataclasses.dataclass(frozen=True)
class TPUConfig:
    block_q: int  # Rows of Q in a grid step.
    block_kv: int
    chip: Chip
    dtype: jnp.dtype  # Of the matmuls' operands.
    out_dtype: jnp.dtype
    precision: lax.Precision
    with_lse: bool
    interpret: bool
    block_kv_compute: int | None = None  # The keys in a matmul, if not a whole block.

    @property
    def block_kv_masked(self) -> int:
        """The keys in each subblock of a block that needs a mask."""
        return self.block_kv_compute or math.gcd(self.block_kv, 2 * LANES)


def block_kv_compute(form: PageFormat, block_kv: int, *, decode: bool) -> int | None:
    """The keys in each matmul, or None for a whole block.

    Latent decode has one matmul for all heads, and so none to overlap with its softmax, unless the
    block is cut into subblocks.
    """
    return math.gcd(block_kv, _LATENT_COMPUTE_KEYS) if decode and form.latent else None


def aligned_head_counts(form: PageFormat) -> list[int]:
    """The numbers of KV heads that cut a pool's row into equal parts on lane boundaries."""
    return [
        n
        for n in range(1, form.kv_heads + 1)
        if form.kv_heads % n == 0
        and (n == form.kv_heads or n * form.head_dim % LANES == n * form.v_head_dim % LANES == 0)
    ]


def units_to_unroll(form: PageFormat, units: int, scores: int) -> int:
    """How many of a block's `units` matmuls to unroll, when each has `scores` results."""
    if form.latent:
        return _largest_divisor(units, _UNROLLED_SCORES // 2 // scores)  # Its matmuls are wide.
    kv_heads_per_unit = form.kv_heads // units
    counts = [
        n // kv_heads_per_unit for n in aligned_head_counts(form) if n % kv_heads_per_unit == 0
    ]
    return max((n for n in counts if n * scores <= _UNROLLED_SCORES), default=counts[0])


def prefill_units(form: PageFormat, q_heads: int, block_q: int) -> int:
    """How many matmuls a block takes: one for each KV head, or several for a latent's heads."""
    if form.latent:
        return q_heads // _largest_divisor(q_heads, _MATMUL_ROWS // block_q)
    return form.kv_heads


def _largest_divisor(n: int, most: int) -> int:
    return max(d for d in range(1, max(most, 1) + 1) if n % d == 0)


class Problem(NamedTuple):
    """The shapes that block sizes depend on."""

    form: PageFormat
    q_heads: int
    itemsize: int  # The widest among Q, the matmuls and the output.
    tokens: int
    max_kv_len: int
    bytes_per_score: int = 0  # Of bias and mask, over all heads.

    @property
    def group(self) -> int:
        """Query heads for each KV head."""
        return self.q_heads // self.form.kv_heads

    def vmem_needed(self, block_q: int, block_kv: int, *, decode: bool) -> int:
        """An upper estimate of a kernel's buffers and spilled values, in bytes."""
        form = self.form
        d, dv = round_up(form.q_dim, LANES), round_up(form.v_head_dim, LANES)
        kv = STAGES * block_kv * (form.k_width + form.v_width) * form.dtype.itemsize
        kv += STAGES * block_q * block_kv * self.bytes_per_score
        per_value = 20 if decode and not form.latent else 3 * self.itemsize
        q_and_out = block_q * self.q_heads * (d + dv) * per_value
        rows = round_up(self.group * (1 if decode else block_q), SUBLANES)
        softmax = form.kv_heads * rows * (2 * dv + 3 * LANES) * 4
        if not decode:
            rows = self.q_heads * block_q // prefill_units(form, self.q_heads, block_q)
        # Scores and weights for the heads in flight, and the parts of a float32 matmul's operands.
        keys = block_kv_compute(form, block_kv, decode=decode) or block_kv
        values = (4 * rows * keys + self.itemsize * (rows + keys) * (d + dv)) * 4
        return kv + q_and_out + softmax + values

    def block_sizes(
        self, chip: Chip, block_q: int | None, block_kv: int | None, *, decode: bool
    ) -> tuple[int, int] | None:
        """The largest useful `(block_q, block_kv)` that fits, or None. Given sizes are kept."""
        most_q = min(round_up(self.tokens, ROW_TILE), _MATMUL_ROWS // self.group, 256)
        most_kv = _PREFILL_KEYS
        if decode:
            block_q = ROW_TILE
            most_kv = min(_DECODE_VALUES // (self.form.k_width + self.form.v_width), _DECODE_KEYS)
        most_kv = min(most_kv, round_up(self.max_kv_len, LANES))
        candidates = [
            (q, kv)
            for q in ([block_q] if block_q else _doublings(ROW_TILE, most_q))
            for kv in ([block_kv] if block_kv else _doublings(LANES, most_kv))
            if self.vmem_needed(q, kv, decode=decode) <= chip.vmem_budget
        ]
        return max(candidates, key=lambda sizes: (sizes[0] * sizes[1], sizes[0]), default=None)


def load_rows(dtype: jnp.dtype) -> int:
    """A load from VMEM at a traced row starts on a multiple of this."""
    return 2 * ROW_TILE if dtype.itemsize == 1 else ROW_TILE


def write_rows(form: PageFormat, chip: Chip, tokens: int) -> int | None:
    """The rows that the write kernel takes in a grid step, or None if it cannot serve."""
    if form.page_size % ROW_TILE or not form.k_width or not 0 < 2 * tokens <= chip.max_scalars:
        return None
    # Two input buffers, a widened copy with its margins, and the tiles in flight.
    per_row = (form.k_width + form.v_width) * (6 * form.dtype.itemsize + 12)
    sizes = _doublings(load_rows(form.dtype), min(2 * tokens - 1, _WRITE_ROWS))
    return max((rows for rows in sizes if rows * per_row <= chip.vmem_budget), default=None)


def _doublings(low: int, high: int) -> list[int]:
    """`low`, and its doublings up to `high`."""
    return [low << shift for shift in range(max(high // low, 1).bit_length())]
