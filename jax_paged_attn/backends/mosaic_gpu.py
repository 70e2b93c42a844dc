"""The backend for NVIDIA GPUs."""

import dataclasses
import math
from typing import ClassVar

import jax

from jax_paged_attn.backends import gpu_backward, gpu_write
from jax_paged_attn.backends.call import Call, WriteCall, max_kv_len
from jax_paged_attn.backends.gradients import Gradients
from jax_paged_attn.backends.interface import RopeWriter
from jax_paged_attn.backends.pallas import HEAD_SIZES, PallasBackend
from jax_paged_attn.backends.shards import head_ids_out_of_mods
from jax_paged_attn.backends.target import Target
from jax_paged_attn.common import checks
from pallas_kernels import compat
from pallas_kernels.gpu import config as gpu
from pallas_kernels.gpu.backward.config import BackwardConfig
from pallas_kernels.gpu.config import ARCHS, ROWS, TMEM_ROWS, GPUConfig
from pallas_kernels.gpu.plan import Kernel, Limits
from pallas_kernels.pages import PageFormat, Pages, Pair
from pallas_kernels.softmax import Attended
from pallas_kernels.tiles import Sequences
from pallas_kernels.variant import Variant

_INTERPRETED_MULTIPROCESSORS = 4  # Few, since the interpreter runs thread blocks one by one.
_MAX_ROWS = 2**30  # Tokens times heads, which the kernels count in 32 bits.
_WIDEST_DOUBLED = 128  # The output's columns, for a warpgroup that has 128 rows of it.


@dataclasses.dataclass(frozen=True, kw_only=True)
class MosaicGPU(PallasBackend):
    """Pallas kernels for NVIDIA GPUs from Ampere on.

    They multiply by wgmma on Hopper, by tcgen05 in most prefills on Blackwell, and else by mma.

    Attributes:
        block_q: 64 or 128: the rows of a prefill tile, with one for each token and query head.
            Blackwell then multiplies by mma. With 256 it must use tcgen05.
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
        if self.block_q not in (None, 64, 128, 256):
            raise ValueError(f"block_q must be 64 or 128, or 256 on Blackwell, got {self.block_q}")
        if self.block_kv not in (None, 64, 128):
            raise ValueError(f"block_kv must be 64 or 128, got {self.block_kv}")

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
        cache, form = call.cache, call.cache.storage.format
        if call.q.dtype != cache.dtype and cache.dtype.itemsize > 1:
            return f"q is {call.q.dtype} and the cache {cache.dtype}, but they must match"
        if reason := self._unsupported_rows(call):
            return reason
        # cp.async shares 16 rows between four warps only if a row has an even number of 16 bytes.
        odd = cache.dtype.itemsize == 1 and 80 in (cache.head_dim, cache.v_head_dim)
        if odd and cache.page_size % 32 and not self._arch(call).tma:
            return "before Hopper, 8-bit heads of 80 need pages in multiples of 32"
        if math.prod(call.q.shape[:2]) > _MAX_ROWS:
            return f"q has more than {_MAX_ROWS} tokens times heads"
        for config in (self._config(x, decode=decode) for x, decode in self._launches(call)):
            if not config.blocks_per_multiprocessor:
                return (
                    f"{config.block_q} queries and {config.block_kv} keys do not fit in "
                    f"{config.arch.smem >> 10} KiB of shared memory at head_dim {form.q_dim}"
                )
        return None

    def _unsupported_rows(self, call: Call) -> str | None:
        form, wgmma = call.cache.storage.format, self._arch(call).wgmma
        if self.block_q == 2 * TMEM_ROWS:
            return self._why_no_tcgen05(call)
        if gpu.needs_two_consumers(form):
            what = "latent attention" if call.latent else f"a v_head_dim of {form.v_head_dim}"
            if not wgmma:
                return f"{what} needs a Hopper GPU"
            if self.block_q == 2 * ROWS:
                return f"{what} needs block_q=64"
        elif self.block_q != 2 * ROWS:
            return None
        elif not wgmma:
            too_wide = form.v_head_dim > _WIDEST_DOUBLED
            return "block_q=128 needs a Hopper GPU, or heads of 128 at most" if too_wide else None
        else:
            what = "block_q=128"
        return self._too_few_threads(what)

    def _why_no_tcgen05(self, call: Call) -> str | None:
        form, what = call.cache.storage.format, "block_q=256"
        if not self._arch(call).tcgen05:
            return f"{what} needs compute capability 10.0 or 10.3"
        if call.latent or form.dtype.itemsize == 1 or {form.head_dim, form.v_head_dim} - {64, 128}:
            return f"{what} needs a 16-bit KVCache with heads of 64 or 128"
        if self._needs_narrow_tiles(call):
            return f"{what} takes no mask, bias, dropout or batch_invariant"
        return self._too_few_threads(what)

    def _too_few_threads(self, what: str) -> str | None:
        if self.interpret and not compat.can_interpret_warpgroups(3):
            return f"interpreting {what} needs 5 CPU threads: start Python with PJRT_NPROC=8"
        return None

    def _head_sizes(self, call: Call) -> tuple[int, ...]:
        return (*HEAD_SIZES, 512) if self._arch(call).wgmma else HEAD_SIZES

    def _arch(self, call: Call) -> gpu.Arch:
        return ARCHS[self.interpret_as if self.interpret else str(call.target.compute_capability)]

    def _config(self, call: Call, *, decode: bool) -> GPUConfig:
        real = None if self.interpret else call.target.multiprocessors
        narrow = GPUConfig(
            arch=self._arch(call),
            multiprocessors=real or _INTERPRETED_MULTIPROCESSORS,
            form=call.cache.storage.format,
            dtype=call.q.dtype,
            out_dtype=call.result_dtype,
            with_lse=call.return_lse,
            # Splits merge by their LSEs, which a huge bias makes too coarse for gradients.
            splits_keys=not (self.batch_invariant or call.consecutive_pages),
            interpret=self.interpret,
            block_q=ROWS,
        )
        if not decode and self._takes_tcgen05(call):
            return dataclasses.replace(narrow, block_q=2 * TMEM_ROWS).fitted(self.block_kv)
        if not decode and self.block_q != ROWS:
            wide = dataclasses.replace(narrow, block_q=2 * ROWS).fitted(self.block_kv)
            if self.block_q or (wide.blocks_per_multiprocessor and self._gains_by(wide, call)):
                return wide
        return narrow.fitted(self.block_kv)

    def _takes_tcgen05(self, call: Call) -> bool:
        if self.block_q:
            return self.block_q == 2 * TMEM_ROWS
        return len(call.q) * _group(call) > ROWS and not self._why_no_tcgen05(call)

    def _needs_narrow_tiles(self, call: Call) -> bool:
        """A mask, a bias and dropout need the registers that more rows would."""
        return self.batch_invariant or bool(call.options & {"mask", "bias", "dropout_rate"})

    def _gains_by(self, wide: GPUConfig, call: Call) -> bool:
        """Whether a call is better off with tiles of 128 rows."""
        if self._needs_narrow_tiles(call) or len(call.q) * _group(call) <= ROWS or wide.shares_rows:
            return False
        if wide.has_producer:
            return not self.interpret or compat.can_interpret_warpgroups(3)
        return wide.form.v_head_dim <= _WIDEST_DOUBLED and not self.block_kv

    def _kernels(self, call: Call, mode: str) -> list[str]:
        kernels = super()._kernels(call, mode)
        is_one_kernel = self._config(call, decode=False) == self._config(call, decode=True)
        return kernels[:1] if is_one_kernel else kernels

    def _route(self, call: Call, mode: str, seqs: Sequences, variant: Variant) -> Attended:
        return self._forward(call, self._kernels(call, mode), self._pages(call), seqs, variant)

    def _prefill(self, call: Call, pages: Pages, seqs: Sequences, variant: Variant) -> Attended:
        return self._forward(call, ["prefill"], pages, seqs, variant)

    def _forward(
        self, call: Call, names: list[str], pages: Pages, seqs: Sequences, variant: Variant
    ) -> Attended:
        # Imported on first use: Mosaic GPU is slow to import, and older jax lacks parts of it.
        from pallas_kernels.gpu.forward import forward

        return forward(call.q, pages, variant, self._share_out(call, names, seqs))

    def _share_out(self, call: Call, names: list[str], seqs: Sequences) -> list[Kernel]:
        """Beside prefill, decode takes every query that fits in one of its tiles, as drafts do."""
        tokens, group = len(call.q), _group(call)
        seqs = seqs.with_padding(call.batch.cu_q_lens[-1], tokens)
        short = 1 if names == ["decode"] else max(ROWS // group, 1)
        kernels = []
        for name in names:
            decode = name == "decode"
            own = seqs if len(names) == 1 else seqs.where((seqs.q_len <= short) == decode)
            limits = Limits(group, tokens, short if decode else tokens, max_kv_len(call))
            kernels.append(Kernel(f"paged_{name}", own, limits, self._config(call, decode=decode)))
        return kernels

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

    def why_xla_backward(self, call: Call) -> str | None:
        return self.unsupported(call) or gpu_backward.why_xla(call, self._backward_kernels(call))

    def _reads_packed(self, call: Call) -> bool:
        """The blocks then start where a sequence happens to lie, and that changes the rounding."""
        return not self.batch_invariant and not MosaicGPU.why_xla_backward(self, call)

    def _tiled_backward(self, call: Call, result: Pair, cotangents: Pair) -> Gradients:
        call = head_ids_out_of_mods(call)
        # A subclass's `why_xla_backward` may speak of its own `backward`.
        if call.first_keys is None and MosaicGPU.why_xla_backward(self, call):
            return super()._tiled_backward(call, result, cotangents)
        return gpu_backward.by_kernels(call, result, cotangents, self._backward_kernels(call))

    def _backward_kernels(self, call: Call) -> BackwardConfig:
        has_threads = not self.interpret or compat.can_interpret_warpgroups(3)
        may_pair = has_threads and self.block_q != ROWS
        return gpu_backward.config_of(
            call, self._arch(call), may_pair=may_pair, interpret=self.interpret
        )


def _group(call: Call) -> int:
    return call.q.shape[1] // call.cache.num_kv_heads
