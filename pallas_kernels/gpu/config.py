"""What each architecture offers, and the sizes of a kernel that follow from that and the shapes."""

import dataclasses
import itertools
from typing import NamedTuple

import jax.numpy as jnp

from pallas_kernels.pages import PageFormat

ROWS = 64  # The fewest query rows that a warpgroup multiplies: 16 for each warp.
TMEM_ROWS = 128  # Those of a warpgroup that multiplies by tcgen05: one for each thread.
ROW_TILE = 8  # Slices of a swizzled buffer start and end on multiples of this many rows.
RESERVED_BYTES = 2 * 1024  # Of each thread block's shared memory, for CUDA and the barriers.
_STAGES = 4, 2, 1  # Powers of two, since finding a block's stage must be cheap.
_MAX_COLUMNS = 256  # Of the output, in one warpgroup's registers.


class Arch(NamedTuple):
    smem: int  # Bytes of shared memory on a multiprocessor.
    tma: bool  # Else pages come by cp.async.
    wgmma: bool  # Else the matmuls are by mma.
    widens_8_bit: bool = True  # Else such values are widened by integer arithmetic.
    tcgen05: bool = False  # Whether prefill can multiply in tensor memory, in place of mma.


# By compute capability.
ARCHS = {
    "8.0": Arch(164 << 10, tma=False, wgmma=False, widens_8_bit=False),  # A100
    "8.6": Arch(100 << 10, tma=False, wgmma=False, widens_8_bit=False),  # A10, RTX 30
    "8.9": Arch(100 << 10, tma=False, wgmma=False, widens_8_bit=False),  # L4, L40, RTX 40
    "9.0": Arch(228 << 10, tma=True, wgmma=True),  # H100, H200
    "10.0": Arch(228 << 10, tma=True, wgmma=False, tcgen05=True),  # B200
    "10.3": Arch(228 << 10, tma=True, wgmma=False, tcgen05=True),  # B300
    "12.0": Arch(100 << 10, tma=True, wgmma=False),  # RTX 50
}


def needs_two_consumers(form: PageFormat) -> bool:
    """Whether two consumers must have the same rows, and half of the output's columns each."""
    return form.latent or form.v_head_dim > _MAX_COLUMNS


@dataclasses.dataclass(frozen=True, kw_only=True)
class GPUConfig:
    arch: Arch
    multiprocessors: int
    form: PageFormat
    dtype: jnp.dtype  # Of Q, and of K where they are multiplied.
    out_dtype: jnp.dtype
    with_lse: bool
    splits_keys: bool  # Whether a tile's keys may be shared out among thread blocks.
    interpret: bool
    block_q: int  # The rows of a tile.
    block_kv: int = 64
    stages: int = 1  # KV blocks that can be fetched into shared memory at once.
    wide_stages: int = 0  # Of an 8-bit cache: the blocks that can be there in 16 bits besides.

    @property
    def shares_rows(self) -> bool:
        return needs_two_consumers(self.form)

    @property
    def in_tmem(self) -> bool:
        """Whether the matmuls are by tcgen05."""
        return self.block_q == 2 * TMEM_ROWS

    @property
    def async_matmuls(self) -> bool:
        """Whether the tensor cores read shared memory themselves, while the warps run on."""
        return self.arch.wgmma or self.in_tmem

    @property
    def consumers(self) -> int:
        """The warpgroups that compute. With mma one takes all the rows, and loads K and V once."""
        return 2 if self.shares_rows or (self.async_matmuls and self.block_q > ROWS) else 1

    @property
    def has_producer(self) -> bool:
        return self.consumers > 1

    @property
    def overlaps_blocks(self) -> bool:
        """Whether a block's softmax runs under the previous block's PV."""
        return self.has_producer and not self.shares_rows

    @property
    def consumer_rows(self) -> int:
        return self.block_q // (1 if self.shares_rows else self.consumers)

    @property
    def consumer_columns(self) -> int:
        return self.form.v_head_dim // (self.consumers if self.shares_rows else 1)

    @property
    def value_dtype(self) -> jnp.dtype:
        """Of the weights and V where they are multiplied.

        One instruction turns two float8 values into float16, and bfloat16 takes four. But
        weights that carry V's token scales need the range of Q's dtype.
        """
        is_float8 = self.form.dtype.itemsize == 1 and self.form.dtype != jnp.int8
        is_plain = not (self.form.latent or self.form.has_token_scales)
        cheaper = is_float8 and self.arch.widens_8_bit and is_plain
        return jnp.dtype(jnp.float16) if cheaper else self.dtype

    @property
    def shared_bytes(self) -> int:
        form = self.form
        per_value = self.stages * form.dtype.itemsize + self.wide_stages * self.dtype.itemsize
        ring = self.block_kv * (form.head_dim + form.v_head_dim) * per_value
        return ring + self.block_q * form.q_dim * self.dtype.itemsize + RESERVED_BYTES

    @property
    def blocks_per_multiprocessor(self) -> int:
        """The thread blocks that run there at once, or 0 if none fits. Registers allow two."""
        if self.overlaps_blocks and (self.wide_stages or self.stages) < 2:
            return 0  # One consumer would hold the V whose stage the other is waiting for.
        return min(self.arch.smem // self.shared_bytes, 1 if self.has_producer else 2)

    @property
    def thread_blocks(self) -> int:
        return self.multiprocessors * self.blocks_per_multiprocessor

    def fitted(self, block_kv: int | None) -> "GPUConfig":
        """With the best ring that fits in shared memory, or else the smallest.

        A second thread block comes first, since its matmuls fill the first one's softmax. Then
        come larger blocks, and then more of them.
        """
        wide_stages = [0] if self.form.dtype.itemsize > 1 else [2, 1] if self.has_producer else [1]
        choices = [
            dataclasses.replace(self, block_kv=keys, wide_stages=wide, stages=stages)
            for keys, wide, stages in itertools.product(
                [block_kv] if block_kv else self._block_sizes(),
                wide_stages,
                _STAGES,
            )
        ]
        best = max(choices, key=lambda config: config.blocks_per_multiprocessor)
        return best if best.blocks_per_multiprocessor else choices[-1]

    def _block_sizes(self) -> list[int]:
        """Those whose scores fit in registers beside the output, from the largest."""
        if not self.async_matmuls:
            widest = 192 if self.consumer_rows == ROWS else 64
            return [64, 32] if self.form.v_head_dim <= widest else [32]
        if self.in_tmem:  # A thread has a whole row, and 128 scores would spill.
            return [64]
        if self.has_producer and max(self.form.q_dim, self.form.v_head_dim) <= 128:
            return [64 if self.form.has_token_scales else 128]
        return [64]
