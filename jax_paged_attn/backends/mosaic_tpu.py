"""The backend for TPUs."""

import dataclasses
import functools
from typing import ClassVar

import jax.numpy as jnp
from jax import lax

from jax_paged_attn.backends.call import Call, WriteCall, max_kv_len
from jax_paged_attn.backends.pallas import PallasBackend, transformed_as
from jax_paged_attn.backends.target import Target
from jax_paged_attn.backends.tiled import PrefillThenDecode
from jax_paged_attn.common import checks
from jax_paged_attn.common.limits import MAX_KV_LEN
from pallas_kernels import compat
from pallas_kernels.pages import LANES, Pages, Pair, scatter
from pallas_kernels.softmax import Attended
from pallas_kernels.tiles import Sequences, Tile
from pallas_kernels.tpu.config import (
    ROW_TILE,
    Chip,
    Problem,
    TPUConfig,
    block_kv_compute,
    write_rows,
)
from pallas_kernels.variant import Variant

DEVICE_KINDS = {
    "v4": "TPU v4",
    "v5e": "TPU v5 lite",
    "v5p": "TPU v5",
    "v6e": "TPU v6 lite",
    "tpu7x": "TPU7x",
}
_INVARIANT_ROWS = 64


@dataclasses.dataclass(frozen=True, kw_only=True)
class MosaicTPU(PallasBackend, PrefillThenDecode):
    """Pallas kernels for TPU v4 and later.

    Attributes:
        block_q: Rows in a prefill tile, a multiple of 16.
        block_kv: Keys in a block, a multiple of 128. Both default to the largest useful sizes that
            fit the chip's VMEM.
        interpret_as: The generation whose memories and cores `interpret=True` has.
    """

    name: ClassVar[str] = "mosaic_tpu"
    _dtypes: ClassVar[tuple[str, ...]] = ("bfloat16", "float32")
    _rope_width: ClassVar[int] = LANES
    interpret_as: str = "v6e"

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.one_of("interpret_as", self.interpret_as, tuple(DEVICE_KINDS))
        for name, multiple in ("block_q", ROW_TILE), ("block_kv", LANES):
            if (getattr(self, name) or 0) % multiple:
                raise ValueError(
                    f"{name} must be a multiple of {multiple}, got {getattr(self, name)}"
                )

    def unsupported(self, call: Call) -> str | None:
        checks.instance("call", call, Call)
        if not self.interpret and call.target.platform != "tpu":
            return (
                f"the target is {call.target.device_kind}, not a TPU; interpret=True runs anywhere"
            )
        if (chip := self._chip(call.target)) is None:
            return (
                f"the kernels need a TPU from v4 on that jax knows, not {call.target.device_kind}"
            )
        if call.token_scales:
            return "the cache has per-token scales, and the kernels take only one for each head"
        if reason := super().unsupported(call):
            return reason
        tiles = call.batch.max_seqs + 1 + len(call.q) // ROW_TILE
        entries = call.batch.max_seqs if call.consecutive_pages else call.page_table.size
        if entries > (room := chip.max_scalars - tiles * (len(Tile._fields) + 2)):
            return (
                f"page_table has {entries} entries, and scalar memory holds {room}; "
                "use larger pages"
            )
        if not all(self._block_sizes(x, chip, decode=decode) for x, decode in self._launches(call)):
            return f"a block of all heads does not fit in {chip.vmem >> 20} MiB of VMEM"
        return None

    def _chip(self, target: Target) -> Chip | None:
        kind = DEVICE_KINDS[self.interpret_as] if self.interpret else target.device_kind
        if (facts := compat.describe_tpu(kind)) is None:
            return None
        chip = Chip(*facts)
        # A v4 or v5p can also be set up as two devices of one core each.
        return chip if self.interpret else chip._replace(cores=min(chip.cores, target.cores))

    def _block_sizes(self, call: Call, chip: Chip, *, decode: bool) -> tuple[int, int] | None:
        (tokens, q_heads, _), form, keys = call.q.shape, call.cache.storage.format, max_kv_len(call)
        itemsize = max(form.matmul_dtype(call.q.dtype).itemsize, call.result_dtype.itemsize)
        planes = (0 if call.bias is None else call.bias.shape[1]) + (call.mask is not None)
        if self.batch_invariant:
            tokens, keys = _INVARIANT_ROWS, MAX_KV_LEN
        elif call.batch.mode == "decode" and not self._shares_prefix(call):
            tokens = 1  # Even prefill has only that many rows in a tile.
        problem = Problem(form, q_heads, itemsize, tokens, keys, 4 * planes)
        return problem.block_sizes(chip, self.block_q, self.block_kv, decode=decode)

    def _config(self, call: Call, *, decode: bool) -> TPUConfig:
        chip = self._chip(call.target)
        sizes = chip and self._block_sizes(call, chip, decode=decode)
        assert chip and sizes, "`unsupported` rules this out"
        # Mosaic has no three-pass matmul, so HIGH gets the full six.
        exact = call.precision != lax.Precision.DEFAULT
        precision = lax.Precision.HIGHEST if exact else lax.Precision.DEFAULT
        form = call.cache.storage.format
        return TPUConfig(
            *sizes,
            chip,
            form.matmul_dtype(call.q.dtype),
            call.result_dtype,
            precision,
            call.return_lse,
            self.interpret,
            block_kv_compute(form, sizes[1], decode=decode),
        )

    # Pallas is imported on first use: it is slow to import.

    def _decode_kernel(
        self, call: Call, old: Attended, pages: Pages, seqs: Sequences, variant: Variant
    ) -> Attended:
        from pallas_kernels.tpu.decode import decode

        return decode(call.q, old, pages, seqs, variant, self._config(call, decode=True))

    def _prefill_kernel(
        self, call: Call, pages: Pages, seqs: Sequences, variant: Variant
    ) -> Attended:
        from pallas_kernels.tpu.prefill import prefill

        return prefill(call.q, pages, seqs, variant, self._config(call, decode=False))

    def write(self, call: WriteCall) -> Pair:
        """By the kernel where it applies. The scatter gives the same bits, more slowly."""
        checks.instance("call", call, WriteCall)
        if self._why_no_write_kernel(call):
            return scatter(call.pools, call.rows, call.slots)
        from pallas_kernels.tpu.write import write

        chip = self._chip(call.target)
        block = chip and write_rows(call.format, chip, len(call.slots))
        assert chip and block
        kernel = functools.partial(write, chip=chip, block=block, interpret=self.interpret)
        return transformed_as(scatter, kernel)(call.pools, call.rows, call.slots)

    def why_scatter(self, call: WriteCall) -> str | None:
        checks.instance("call", call, WriteCall)
        return self._why_no_write_kernel(call)

    def _why_no_write_kernel(self, call: WriteCall) -> str | None:
        form, rows = call.format, call.slots.shape[0]
        if (chip := self._chip(call.target)) is None:
            return f"the write kernel needs a TPU from v4 on, not {call.target.device_kind}"
        if call.target.partitioned:
            return "XLA cannot partition a kernel over a mesh; give the cache that mesh"
        if form.dtype == jnp.float16:
            return "the cache is float16"
        if form.page_size % ROW_TILE:
            return f"page_size is {form.page_size}, not a multiple of {ROW_TILE}"
        if not form.k_width:
            return "rope_dim is 0"
        if not write_rows(form, chip, rows):
            return (
                f"{rows} rows of {form.k_width + form.v_width} values do not fit the write "
                f"kernel, which takes 1 to {chip.max_scalars // 2} rows in {chip.vmem >> 20} MiB "
                "of VMEM"
            )
        return None
