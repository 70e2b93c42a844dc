"""The backend for any device."""

import dataclasses
from typing import ClassVar

from jax_paged_attn.backends.call import Call
from jax_paged_attn.backends.tiled import PrefillThenDecode, pages_of, xla_config
from pallas_kernels.pages import Pages
from pallas_kernels.softmax import Attended
from pallas_kernels.tiles import Sequences
from pallas_kernels.variant import Variant
from pallas_kernels.xla import forward, sparse
from pallas_kernels.xla.block import XLAConfig

_CPU_GATHER, _ACCELERATOR_GATHER = 1 << 11, 1 << 16  # Latents in one trip, under `indices`.


@dataclasses.dataclass(frozen=True, kw_only=True)
class XLA(PrefillThenDecode):
    """Tiled attention in plain XLA, for any device, head size and page size.

    `block_kv` is rounded down to whole pages. On a CPU the blocks default to 128 rows by 256 keys,
    which stay in cache, and decode takes 4 sequences' blocks of 128 keys at once. On an
    accelerator, where each trip of a loop is costly, they are 512 by 1024, and 32 of 256.
    """

    name: ClassVar[str] = "xla"

    def _config(self, call: Call, *, decode: bool) -> XLAConfig:
        return xla_config(
            call,
            decode=decode,
            block_q=self.block_q,
            block_kv=self.block_kv,
            batch_invariant=self.batch_invariant,
        )

    def _backward_config(self, call: Call) -> XLAConfig:
        return self._config(call, decode=False)

    def _route(self, call: Call, mode: str, seqs: Sequences, variant: Variant) -> Attended:
        if call.indices is None:
            return super()._route(call, mode, seqs, variant)
        config = self._config(call, decode=True)
        on_cpu, top_k = call.target.platform == "cpu", call.indices.shape[1]
        rows = max((_CPU_GATHER if on_cpu else _ACCELERATOR_GATHER) // top_k, 1)
        config = dataclasses.replace(config, block_q=1 if self.batch_invariant else min(rows, 64))
        return sparse.attend_chosen(call.q, call.indices, pages_of(call), seqs, variant, config)

    def _decode_kernel(
        self, call: Call, old: Attended, pages: Pages, seqs: Sequences, variant: Variant
    ) -> Attended:
        return forward.decode(call.q, old, pages, seqs, variant, self._config(call, decode=True))

    def _prefill_kernel(
        self, call: Call, pages: Pages, seqs: Sequences, variant: Variant
    ) -> Attended:
        return forward.prefill(call.q, pages, seqs, variant, self._config(call, decode=False))
