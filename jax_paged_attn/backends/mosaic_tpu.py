"""The backend for TPUs."""

import dataclasses
from typing import ClassVar

import jax
from jax import lax

from jax_paged_attn.backends.base import Call
from jax_paged_attn.backends.pallas import PallasBackend
from jax_paged_attn.backends.tiled import max_kv_len
from pallas_kernels import compat
from pallas_kernels.pages import LANES, Pages
from pallas_kernels.softmax import Attended
from pallas_kernels.tiles import Sequences, Tile, Tiles
from pallas_kernels.tpu.config import ROW_TILE, Chip, Config, block_sizes
from pallas_kernels.variant import Variant

_INTERPRETED_CHIP = "TPU v6e"


@dataclasses.dataclass(frozen=True, kw_only=True)
class MosaicTPU(PallasBackend):
    """Pallas kernels for TPU v4 and later.

    `block_q` (a multiple of 16) and `block_kv` (a multiple of 128) default to the largest useful
    sizes that fit the chip's VMEM.
    """

    name: ClassVar[str] = "mosaic_tpu"
    _dtypes: ClassVar[tuple[str, ...]] = ("bfloat16", "float32")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, multiple in ("block_q", ROW_TILE), ("block_kv", LANES):
            if (getattr(self, name) or 0) % multiple:
                raise ValueError(
                    f"{name} must be a multiple of {multiple}, got {getattr(self, name)}"
                )

    def unsupported(self, call: Call) -> str | None:
        if not self.interpret and call.target.platform != "tpu":
            return (
                f"the target is {call.target.device_kind}, not a TPU; interpret=True runs anywhere"
            )
        if (chip := self._chip(call)) is None:
            return (
                f"the kernels need a TPU from v4 on that jax knows, not {call.target.device_kind}"
            )
        if reason := super().unsupported(call):
            return reason
        tiles = call.batch.max_seqs + 1 + len(call.q) // ROW_TILE
        if call.page_table.size > (room := chip.max_scalars - tiles * len(Tile._fields)):
            return (
                f"page_table has {call.page_table.size} entries, and scalar memory holds {room}; "
                "use larger pages"
            )
        if self._block_sizes(call, chip, decode=call.batch.mode == "decode") is None:
            return f"a block of all heads does not fit in {chip.vmem >> 20} MiB of VMEM"
        return None

    def _chip(self, call: Call) -> Chip | None:
        memory = compat.tpu_memory(_INTERPRETED_CHIP if self.interpret else call.target.device_kind)
        return None if memory is None else Chip(*memory)

    def _block_sizes(self, call: Call, chip: Chip, *, decode: bool) -> tuple[int, int] | None:
        return block_sizes(
            call.cache._format,
            chip,
            q_heads=call.q.shape[1],
            q_itemsize=call.q.dtype.itemsize,
            tokens=len(call.q),
            max_kv_len=max_kv_len(call),
            block_q=1 if decode else self.block_q,
            block_kv=self.block_kv,
        )

    def _config(self, call: Call, *, decode: bool) -> Config:
        chip = self._chip(call)
        sizes = chip and self._block_sizes(call, chip, decode=decode)
        assert chip and sizes, "`unsupported` rules this out"
        # Mosaic has no three-pass matmul, so HIGH gets the full six.
        exact = call.precision != lax.Precision.DEFAULT
        precision = lax.Precision.HIGHEST if exact else lax.Precision.DEFAULT
        return Config(*sizes, chip, precision, call.return_lse, self.interpret)

    # Pallas is imported on first use: it is slow to import.

    def _decode_kernel(
        self, call: Call, q: jax.Array, pages: Pages, tiles: Tiles, variant: Variant
    ) -> Attended:
        from pallas_kernels.tpu.decode import decode

        return decode(q, pages, tiles, variant, self._config(call, decode=True))

    def _prefill_kernel(
        self, call: Call, pages: Pages, seqs: Sequences, variant: Variant
    ) -> Attended:
        from pallas_kernels.tpu.prefill import prefill

        return prefill(call.q, pages, seqs, variant, self._config(call, decode=False))
