import dataclasses
import re

import jax
import pytest

import jax_paged_attn as jpa
from jax_paged_attn.backends.target import find_target
from pallas_kernels import compat
from pallas_kernels.gpu.config import ARCHS
from tests.emulator.backend import EmulatedGPU
from tests.support import absent_chips, codegen

pytest.register_assert_rewrite(
    "tests.support.oracle", "tests.serving.toy", "tests.transform.uncached"
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        for cases in list(item.iter_markers("cases")):
            for marker, pattern in cases.kwargs.items():
                if re.search(pattern, item.callspec.id):
                    item.add_marker(marker)
        if _backend_name(item) in CORE_ONLY_IN_CI and not item.get_closest_marker("core"):
            item.add_marker("exhaustive")
        if _backend_name(item) == "mosaic_gpu-tcgen05" and not item.get_closest_marker("tcgen05"):
            item.add_marker("exhaustive")
    # The longest tests go first, so that the workers finish together.
    items.sort(key=lambda item: item.path.stem not in ("test_smollm2", "test_notebooks"))


def _backend_name(item):
    return item.callspec.params.get("backend") if hasattr(item, "callspec") else None


@dataclasses.dataclass(frozen=True, kw_only=True)
class XLAForAccelerators(jpa.backends.XLA):
    """The tiling that `xla` has on a GPU or TPU, on any device."""

    def _config(self, call, *, decode):
        target = dataclasses.replace(call.target, platform="gpu")
        return super()._config(dataclasses.replace(call, target=target), decode=decode)


@dataclasses.dataclass(frozen=True, kw_only=True)
class AlwaysTcgen05(jpa.backends.MosaicGPU):
    """Blackwell's prefill kernel for every call that it can take, however short the queries."""

    def _takes_tcgen05(self, call):
        return not self._why_no_tcgen05(call)

    def _kernels(self, call, mode):
        return ["prefill"] if self._takes_tcgen05(call) else super()._kernels(call, mode)


def make_backend(name):
    """On its own hardware where that is present, and otherwise in the interpreter."""
    name, _, chip = name.partition("-")
    if name == "mosaic_tpu":
        if not chip and jax.default_backend() == "tpu":
            return jpa.backends.MosaicTPU()
        return jpa.backends.MosaicTPU(interpret=True, interpret_as=chip or "v6e")
    if name in ("mosaic_gpu", "emulated") and not compat.HAS_GPU_KERNELS:
        pytest.skip("the GPU kernels need jax 0.11.2, and so Python 3.12")
    if name == "emulated":
        absent_chips.require(chip)
        return EmulatedGPU(chip=chip)
    if chip == "tcgen05":
        return AlwaysTcgen05(interpret=True, interpret_as="10.0")
    if name == "mosaic_gpu":
        if not chip and find_target().compute_capability in ARCHS:
            return jpa.backends.MosaicGPU()
        return jpa.backends.MosaicGPU(interpret=True, interpret_as=chip or "9.0")
    if name == "xla":
        return XLAForAccelerators() if chip else jpa.backends.XLA()
    return jpa.backends.Reference()


def emulated(*chips):
    """The GPU kernels' compiled code, as values of the `backend` fixture."""
    marks = pytest.mark.slow, pytest.mark.gpu_compiler
    return [pytest.param(f"emulated-{chip}", marks=marks) for chip in chips]


# Each new shape takes these several seconds to compile.
CORE_ONLY_IN_CI = {"emulated-sm_80", "emulated-sm_89", "emulated-sm_90a"}
CORE_ONLY_IN_CI |= {"mosaic_gpu-8.9", "xla-accelerator"}
OTHER_TILINGS = ["xla-accelerator", "mosaic_gpu-8.9", "mosaic_gpu-10.0"]
BACKENDS = [
    *("reference", "xla", "mosaic_tpu", "mosaic_gpu"),
    # 10.0 decodes with the copies of 9.0 and the matmuls of 8.9, so it takes only some tests.
    pytest.param("mosaic_gpu-tcgen05", marks=pytest.mark.slow),
    *(pytest.param(name, marks=pytest.mark.slow) for name in OTHER_TILINGS[:2]),
    *emulated("sm_80", "sm_89", "sm_90a"),
]
# For tests that need not take the other tilings, and whose interpreted runs are slow tests.
MAIN_BACKENDS = [
    *("reference", "xla"),
    *(pytest.param(name, marks=pytest.mark.slow) for name in ("mosaic_tpu", "mosaic_gpu")),
    *emulated("sm_90a"),
]
# The three ways to write.
WRITERS = [
    "xla",
    "mosaic_tpu",
    pytest.param("mosaic_gpu", marks=pytest.mark.slow),
    *emulated("sm_90a"),
]


@pytest.fixture(params=BACKENDS)
def backend(request, capfd):
    yield make_backend(request.param)
    jax.effects_barrier()
    # Before jax 0.12 the interpreters only print a race.
    assert "RACE DETECTED" not in "".join(capfd.readouterr())


@pytest.fixture(autouse=True)
def quick_compilation(request):
    """The `xla` backend and tests marked `optimized` get the code that users get."""
    optimized = _backend_name(request.node) == "xla" or request.node.get_closest_marker("optimized")
    with codegen.compiling(quickly=not optimized):
        yield


@pytest.fixture
def compilations():
    """A list that grows by one for each XLA compilation."""
    seen = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
