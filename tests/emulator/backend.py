"""`MosaicGPU` with its kernels compiled for a real card, and then run by the emulator."""

import contextlib
import dataclasses
import functools
from unittest import mock

import jax
import numpy as np

import jax_paged_attn as jpa
from jax_paged_attn.backends.target import find_target
from jax_paged_attn.diagnostics import chips
from tests.emulator.grid import Kernel
from tests.support.gpu_compiler import compile_for_gpu

_recordings = []


@contextlib.contextmanager
def recording_launches():
    """Yields a list, which gets `(kernel, inputs, out_types)` for each launch meanwhile."""
    _recordings.append([])
    try:
        yield _recordings[-1]
        jax.effects_barrier()
    finally:
        _recordings.pop()


@dataclasses.dataclass(frozen=True, kw_only=True)
class EmulatedGPU(jpa.backends.MosaicGPU):
    """It plans as it would on `chip`. The XLA operations around the kernels run on the CPU."""

    chip: str

    @property
    def target(self):
        with chips.targeting(self.chip):
            return find_target()

    def _on_chip(self, call):
        return dataclasses.replace(call, target=self.target)

    def unsupported(self, call):
        return super().unsupported(self._on_chip(call))

    def _config(self, call, *, decode):
        return super()._config(self._on_chip(call), decode=decode)

    def _attend(self, call, mode):
        from jax.experimental.pallas import mosaic_gpu as plgpu

        emulated = functools.partial(emulated_kernel, self.chip, plgpu.kernel)
        with mock.patch.object(plgpu, "kernel", emulated):
            return super()._attend(call, mode)


def emulated_kernel(chip, make_kernel, body, *, out_type, **options):
    """As `plgpu.kernel`, which is `make_kernel`."""

    def launch(*operands):
        real = jax.jit(make_kernel(body, out_type=out_type, **options))
        compiled = compile_for_gpu(chip, real, *operands)
        kernel = Kernel(*compiled.ptx, *compiled.launches)

        def run(*inputs):
            inputs = [np.asarray(x) for x in inputs]
            for launches in _recordings:
                launches.append((kernel, [x.copy() for x in inputs], out_type))
            return kernel.run(inputs, out_type)

        return jax.pure_callback(run, list(out_type), *operands)

    return launch
