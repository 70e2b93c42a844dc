"""The backend for any device."""

import dataclasses
from typing import ClassVar

import jax

from jax_paged_attn.backends.base import Call
from jax_paged_attn.backends.tiled import TiledBackend
from pallas_kernels import xla
from pallas_kernels.pages import Pages
from pallas_kernels.softmax import Attended
from pallas_kernels.tiles import Sequences, Tiles
from pallas_kernels.variant import Variant


@dataclasses.dataclass(frozen=True, kw_only=True)
class XLA(TiledBackend):
    """Tiled attention in plain XLA, for any device, head size and page size.

    `block_kv` is rounded down to whole pages. On a CPU the blocks default to 128 rows by 256 keys,
    which stay in cache, and decode takes 4 sequences' blocks of 128 keys at once. On an
    accelerator, where each trip of a loop is costly, they are 512 by 1024, and 32 of 256.
    """

    name: ClassVar[str] = "xla"

    def _config(self, call: Call, *, decode: bool) -> xla.Config:
        if call.target.platform == "cpu":
            block_kv = self.block_kv or (128 if decode else 256)
            return xla.Config(
                self.block_q or 128, block_kv, call.precision, decode_width=4, for_cpu=True
            )
        block_kv = self.block_kv or (256 if decode else 1024)
        return xla.Config(self.block_q or 512, block_kv, call.precision, decode_width=32)

    def _decode_kernel(
        self, call: Call, q: jax.Array, pages: Pages, tiles: Tiles, variant: Variant
    ) -> Attended:
        return xla.decode(q, pages, tiles, variant, self._config(call, decode=True))

    def _prefill_kernel(
        self, call: Call, pages: Pages, seqs: Sequences, variant: Variant
    ) -> Attended:
        return xla.prefill(call.q, pages, seqs, variant, self._config(call, decode=False))
