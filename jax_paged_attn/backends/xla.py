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

    `block_q` defaults to 128 rows and `block_kv` to 256 keys, rounded down to whole pages.
    """

    name: ClassVar[str] = "xla"

    def _config(self, call: Call) -> xla.Config:
        return xla.Config(self.block_q or 128, self.block_kv or 256, call.precision)

    def _decode_kernel(
        self, call: Call, q: jax.Array, pages: Pages, tiles: Tiles, variant: Variant
    ) -> Attended:
        return xla.decode(q, pages, tiles, variant, self._config(call))

    def _prefill_kernel(
        self, call: Call, pages: Pages, seqs: Sequences, variant: Variant
    ) -> Attended:
        return xla.prefill(call.q, pages, seqs, variant, self._config(call))
