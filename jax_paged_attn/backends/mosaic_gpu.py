"""The backend for NVIDIA GPUs."""

import dataclasses
from typing import ClassVar

import jax

from jax_paged_attn.backends.base import Call
from jax_paged_attn.backends.pallas import PallasBackend
from pallas_kernels import compat
from pallas_kernels.gpu.config import MAX_TILES, ROWS, Config, default_block_kv, stages_that_fit
from pallas_kernels.pages import Pages
from pallas_kernels.softmax import Attended
from pallas_kernels.tiles import Sequences, Tiles
from pallas_kernels.variant import Variant


@dataclasses.dataclass(frozen=True, kw_only=True)
class MosaicGPU(PallasBackend):
    """Pallas kernels for Hopper GPUs (H100, H200).

    `block_q` and `block_kv` are 64 or 128. `block_q` defaults to 128, but to 64 for a batch of at
    most 64 rows, and in the interpreter where XLA has fewer than 5 CPU threads.
    """

    name: ClassVar[str] = "mosaic_gpu"
    _dtypes: ClassVar[tuple[str, ...]] = ("bfloat16", "float16")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in "block_q", "block_kv":
            if getattr(self, name) not in (None, 64, 128):
                raise ValueError(f"{name} must be 64 or 128, got {getattr(self, name)}")

    def unsupported(self, call: Call) -> str | None:
        target = call.target
        if not self.interpret and target.platform != "gpu":
            return f"the target is {target.device_kind}, not a GPU; interpret=True runs anywhere"
        if not self.interpret and target.compute_capability != "9.0":
            return (
                f"the kernels need a Hopper GPU (compute capability 9.0), and that of "
                f"{target.device_kind} is {target.compute_capability or 'unknown'}"
            )
        if not compat.HAS_GPU_KERNELS:
            needed = ".".join(map(str, compat.GPU_MIN_JAX))
            return f"the kernels need jax {needed} (so Python 3.12), and this is {jax.__version__}"
        if reason := super().unsupported(call):
            return reason
        if call.q.dtype != call.cache.dtype:
            return f"q is {call.q.dtype} and the cache {call.cache.dtype}, but they must match"
        if self.block_q == 2 * ROWS and not self._can_pair:
            return "interpreting block_q=128 needs 5 CPU threads: start Python with PJRT_NPROC=8"
        if 2 * call.batch.max_seqs + len(call.q) // ROWS > MAX_TILES:
            return f"the batch may need more than the {MAX_TILES} tiles that a launch holds"
        if (config := self._config(call, decode=call.batch.mode == "decode")).stages < 1:
            return f"block_kv={config.block_kv} does not fit in shared memory at this head_dim"
        return None

    def _config(self, call: Call, *, decode: bool) -> Config:
        form = call.cache._format
        block_q = self.block_q or (2 * ROWS if len(call.q) > ROWS and self._can_pair else ROWS)
        consumers = 1 if decode else block_q // ROWS
        block_kv = self.block_kv or default_block_kv(form, consumers)
        stages = stages_that_fit(form, consumers, block_kv)
        return Config(consumers, block_kv, stages, call.return_lse, self.interpret)

    @property
    def _can_pair(self) -> bool:
        """Whether two consumers and their producer can run."""
        return not self.interpret or compat.can_interpret_warpgroups(3)

    # Mosaic GPU is imported on first use: it is slow to import, and older jax lacks parts of it.

    def _decode_kernel(
        self, call: Call, q: jax.Array, pages: Pages, tiles: Tiles, variant: Variant
    ) -> Attended:
        from pallas_kernels.gpu.decode import decode

        return decode(q, pages, tiles, variant, self._config(call, decode=True))

    def _prefill_kernel(
        self, call: Call, pages: Pages, seqs: Sequences, variant: Variant
    ) -> Attended:
        from pallas_kernels.gpu.prefill import prefill

        return prefill(call.q, pages, seqs, variant, self._config(call, decode=False))
