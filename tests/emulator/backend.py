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

    def _why_no_tcgen05(self, call):
        return "the emulator has no tcgen05"

    def _backward_kernels(self, call):
        return super()._backward_kernels(self._on_chip(call))

    def _attend(self, call, mode):
        with self._emulating():
            return super()._attend(call, mode)

    def _why_no_write_kernel(self, form, target, rows):
        return super()._why_no_write_kernel(form, self.target, rows)

    def write(self, call):
        with self._emulating():
            return super().write(call)

    def why_scatter(self, call):
        return super().why_scatter(call)

    def _rope_writer(self, form, target, rows):
        kernel = super()._rope_writer(form, target, rows)

        def emulated(*operands):
            with self._emulating():
                return kernel(*operands)

        return kernel and emulated

    def _tiled_backward(self, call, result, cotangents):
        with self._emulating():
            return super()._tiled_backward(call, result, cotangents)

    def _emulating(self):
        from jax.experimental.pallas import mosaic_gpu as plgpu

        emulated = functools.partial(emulated_kernel, self.chip, plgpu.kernel)
        return mock.patch.object(plgpu, "kernel", emulated)


def emulated_kernel(chip, make_kernel, body, *, out_type, **options):
    """As `plgpu.kernel`, which is `make_kernel`. An operand that is a ref is updated in place."""

    def launch(*operands):
        refs = [i for i, x in enumerate(operands) if isinstance(x, jax.Ref)]
        values = [x[...] if i in refs else x for i, x in enumerate(operands)]
        types = [*out_type, *(jax.ShapeDtypeStruct(values[i].shape, values[i].dtype) for i in refs)]

        @jax.jit
        def real(*values):
            operands = [jax.new_ref(x) if i in refs else x for i, x in enumerate(values)]
            outs = make_kernel(body, out_type=out_type, **options)(*operands)
            return *outs, *(jax.freeze(operands[i]) for i in refs)

        compiled = compile_for_gpu(chip, real, *values)
        kernel = Kernel(*compiled.ptx, *compiled.launches, list(enumerate(refs, len(out_type))))

        def run(*inputs):
            inputs = [np.asarray(x) for x in inputs]
            for launches in _recordings:
                launches.append((kernel, [x.copy() for x in inputs], types))
            return kernel.run(inputs, types)

        results = jax.pure_callback(run, types, *values)
        for output, operand in kernel.aliases:
            operands[operand][...] = results[output]
        return results[: len(out_type)]

    return launch
