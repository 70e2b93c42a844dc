"""The backend for NVIDIA GPUs."""

import dataclasses
from typing import ClassVar

import jax

from jax_paged_attn.backends import gpu_write
from jax_paged_attn.backends.call import Call, WriteCall
from jax_paged_attn.backends.interface import RopeWriter
from jax_paged_attn.backends.pallas import PallasBackend
from jax_paged_attn.backends.target import Target
from jax_paged_attn.common import checks
from pallas_kernels import compat
from pallas_kernels.gpu import config as gpu
from pallas_kernels.gpu.config import ARCHS, ROWS, GPUConfig
from pallas_kernels.pages import PageFormat, Pages, Pair
from pallas_kernels.softmax import Attended
from pallas_kernels.tiles import Sequences
from pallas_kernels.variant import Variant

_INTERPRETED_MULTIPROCESSORS = 4  # Few, since the interpreter runs thread blocks one by one.


@dataclasses.dataclass(frozen=True, kw_only=True)
class MosaicGPU(PallasBackend):
    """Pallas kernels for NVIDIA GPUs from Ampere on: by wgmma on Hopper, and by mma elsewhere.

    Attributes:
        block_q: 64, or on Hopper 128, which is its default for more than 64 rows.
        block_kv: 64 or 128.
        interpret_as: The compute capability whose kernels `interpret=True` runs.
    """

    name: ClassVar[str] = "mosaic_gpu"
    _dtypes: ClassVar[tuple[str, ...]] = ("bfloat16", "float16")
    _rope_width: ClassVar[int] = 64  # The widest swizzle, which the latent has too.
    interpret_as: str = "9.0"

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.one_of("interpret_as", self.interpret_as, tuple(ARCHS))
        for name in "block_q", "block_kv":
            if getattr(self, name) not in (None, 64, 128):
                raise ValueError(f"{name} must be 64 or 128, got {getattr(self, name)}")

    def unsupported(self, call: Call) -> str | None:
        checks.instance("call", call, Call)
        return (
            self._unsupported_device(call.target)
            or super().unsupported(call)
            or self._unsupported_sizes(call)
        )

    def _unsupported_device(self, target: Target) -> str | None:
        if not self.interpret and target.platform != "gpu":
            return f"the target is {target.device_kind}, not a GPU; interpret=True runs anywhere"
        if not self.interpret and target.compute_capability not in ARCHS:
            return (
                f"the kernels need compute capability {', '.join(ARCHS)}, and that of "
                f"{target.device_kind} is {target.compute_capability or 'unknown'}"
            )
        if self.interpret and target.devices > 1:
            return f"its interpreter runs on one device, and the mesh has {target.devices}"
        if not compat.HAS_GPU_KERNELS:
            needed = ".".join(map(str, compat.GPU_MIN_JAX))
            return f"the kernels need jax {needed} (so Python 3.12), and this is {jax.__version__}"
        return None

    def _unsupported_sizes(self, call: Call) -> str | None:
        if call.q.dtype != call.cache.dtype and call.cache.dtype.itemsize > 1:
            return f"q is {call.q.dtype} and the cache {call.cache.dtype}, but they must match"
        launches = self._launches(call)
        for launched, _ in launches:
            if (self.block_q == 2 * ROWS or call.latent) and (
                reason := self._cannot_pair(launched)
            ):
                return reason
        cache = call.cache
        # cp.async shares 16 rows between four warps only if a row has an even number of 16 bytes.
        odd = cache.dtype.itemsize == 1 and 80 in (cache.head_dim, cache.v_head_dim)
        if odd and cache.page_size % 32 and not self._arch(call).tma:
            return "before Hopper, 8-bit heads of 80 need pages in multiples of 32"
        tiles = 2 * call.batch.max_seqs + len(call.q) // ROWS + gpu.MAX_SPLIT_TARGET
        if tiles > gpu.MAX_TILES:
            return f"the batch may need more than the {gpu.MAX_TILES} tiles that a launch holds"
        for config in (self._config(x, decode=decode) for x, decode in launches):
            if config.stages < 2:
                return (
                    f"two blocks of {config.block_kv} keys do not fit in {config.arch.smem >> 10} "
                    f"KiB of shared memory at head_dim {call.cache.storage.format.q_dim}"
                )
        return None

    def _arch(self, call: Call) -> gpu.Arch:
        return ARCHS[self.interpret_as if self.interpret else str(call.target.compute_capability)]

    def _cannot_pair(self, call: Call) -> str | None:
        """Why the form with two consumer warpgroups and a producer cannot run, or None."""
        what = "latent attention" if call.latent else "block_q=128"
        if not self._arch(call).wgmma:
            return f"{what} needs a Hopper GPU"
        if call.latent and self.block_q == 2 * ROWS:
            return "latent attention needs block_q=64"
        if not call.latent and (call.cache.dtype.itemsize == 1 or call.result_dtype.itemsize > 2):
            return "block_q=128 needs a cache and an output of 16 bits"
        if self.interpret and not compat.can_interpret_warpgroups(3):
            return f"interpreting {what} needs 5 CPU threads: start Python with PJRT_NPROC=8"
        return None

    def _config(self, call: Call, *, decode: bool) -> GPUConfig:
        form, arch = call.cache.storage.format, self._arch(call)
        # A mask, a bias and dropout need the registers that a second consumer would.
        plain = not call.options & {"mask", "bias", "dropout_rate"} and not self.batch_invariant
        paired = len(call.q) > ROWS and plain and not self._cannot_pair(call)
        consumers = 1 if decode else (self.block_q or (1 + paired) * ROWS) // ROWS
        consumers = 2 if call.latent else consumers
        block_kv = self.block_kv or gpu.default_block_kv(form, consumers)
        real = None if self.interpret else call.target.multiprocessors
        return GPUConfig(
            arch=arch,
            multiprocessors=real or _INTERPRETED_MULTIPROCESSORS,
            consumers=consumers,
            block_kv=block_kv,
            stages=gpu.stages_that_fit(form, arch, consumers, block_kv),
            dtype=call.q.dtype,
            out_dtype=call.result_dtype,
            with_lse=call.return_lse,
            interpret=self.interpret,
            shares_rows=form.latent,
        )

    def write(self, call: WriteCall) -> Pair:
        """By the kernel where it applies. The scatter gives the same bits, in two launches."""
        checks.instance("call", call, WriteCall)
        if self._why_no_write_kernel(call.format, call.target, len(call.slots)):
            return super().write(call)
        return gpu_write.write(call, interpret=self.interpret)

    def why_scatter(self, call: WriteCall) -> str | None:
        checks.instance("call", call, WriteCall)
        return self._why_no_write_kernel(call.format, call.target, call.slots.shape[0])

    def _rope_writer(self, form: PageFormat, target: Target, rows: int) -> RopeWriter | None:
        if self._why_no_write_kernel(form, target, rows):
            return None
        return gpu_write.rope_writer(form, interpret=self.interpret)

    def _why_no_write_kernel(self, form: PageFormat, target: Target, rows: int) -> str | None:
        return self._unsupported_device(target) or gpu_write.why_scatter(form, target, rows)

    # Mosaic GPU is imported on first use: it is slow to import, and older jax lacks parts of it.

    def _decode_kernel(
        self, call: Call, old: Attended, pages: Pages, seqs: Sequences, variant: Variant
    ) -> Attended:
        from pallas_kernels.gpu.decode import decode

        return decode(call.q, old, pages, seqs, variant, self._config(call, decode=True))

    def _prefill_kernel(
        self, call: Call, pages: Pages, seqs: Sequences, variant: Variant
    ) -> Attended:
        from pallas_kernels.gpu.prefill import prefill

        return prefill(call.q, pages, seqs, variant, self._config(call, decode=False))
