import jax
import pytest

import jax_paged_attn as jpa
from jax_paged_attn.backends.target import find_target
from pallas_kernels import compat

pytest.register_assert_rewrite("tests.oracle")


def make_backend(name):
    """On its own hardware where that is present, and otherwise in the interpreter."""
    if name == "mosaic_tpu":
        return jpa.backends.MosaicTPU(interpret=jax.default_backend() != "tpu")
    if name == "mosaic_gpu":
        if not compat.HAS_GPU_KERNELS:
            pytest.skip("the GPU kernels need jax 0.11.2, and so Python 3.12")
        return jpa.backends.MosaicGPU(interpret=find_target().compute_capability != "9.0")
    return {"xla": jpa.backends.XLA, "reference": jpa.backends.Reference}[name]()


@pytest.fixture(params=["reference", "xla", "mosaic_tpu", "mosaic_gpu"])
def backend(request, capfd):
    yield make_backend(request.param)
    jax.effects_barrier()
    # Before jax 0.12 the interpreters only print a race.
    assert "RACE DETECTED" not in "".join(capfd.readouterr())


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
