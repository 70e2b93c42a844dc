"""What is particular to Blackwell's prefill kernel. The conformance suite runs on it too."""

import dataclasses
import subprocess
import sys

import jax
import numpy as np
import pytest

import jax_paged_attn as jpa
from jax_paged_attn.backends.call import describe_call
from jax_paged_attn.backends.target import Target
from pallas_kernels import compat
from tests.backends.test_conformance import LONG, attend
from tests.pallas_kernels.test_gpu_resources import attention
from tests.support import oracle
from tests.support.gpu_compiler import compile_for_gpu
from tests.support.scenario import Scenario

pytestmark = pytest.mark.skipif(not compat.HAS_GPU_KERNELS, reason="the kernels need jax 0.11.2")
interpreted = pytest.mark.parametrize("backend", ["mosaic_gpu-tcgen05"], indirect=True)


def call_on(capability, head_dim=128, dtype="bfloat16", **options):
    cache = jpa.KVCache.create(
        num_pages=1, page_size=64, num_kv_heads=1, head_dim=head_dim, dtype=dtype
    )
    batch = jpa.Batch.create([64], [64], [[0]], page_size=64)
    call = describe_call(np.zeros((64, 4, head_dim), "bfloat16"), cache, batch, **options)
    return call.replace(target=Target("gpu", "a card", capability, 148))


@pytest.mark.parametrize("capability", ["10.0", "10.3"])
def test_blackwell_prefills_in_tensor_memory_and_decodes_by_mma(capability):
    backend, call = jpa.backends.MosaicGPU(), call_on(capability, logits_soft_cap=30.0)
    assert [backend._config(call, decode=x).in_tmem for x in (False, True)] == [True, False]


@pytest.mark.parametrize(
    ("capability", "changes", "reason"),
    [
        ("12.0", {}, "compute capability 10.0 or 10.3"),
        ("10.0", {"head_dim": 96}, "heads of 64 or 128"),
        ("10.0", {"dtype": "float8_e4m3fn"}, "16-bit"),
        ("10.0", {"bias": np.zeros((64, 4, 64), "float32")}, "no mask, bias"),
    ],
)
def test_what_it_lacks_takes_mma_unless_it_is_asked_for(capability, changes, reason):
    backend, call = jpa.backends.MosaicGPU(), call_on(capability, **changes)
    assert backend.unsupported(call) is None and not backend._config(call, decode=False).in_tmem
    assert reason in dataclasses.replace(backend, block_q=256).unsupported(call)


@pytest.mark.slow
@pytest.mark.tcgen05
@interpreted
@pytest.mark.parametrize("rise", [3, 30])
@pytest.mark.cases(exhaustive="^30")
def test_scores_that_rise_from_block_to_block(backend, rise):
    """By 3 a row's maximum is moved at every second block, and by 30 at each."""
    scenario = Scenario.random(LONG, [(140, 240)])
    (q,), (k,) = scenario.q, scenario.k
    q, k = q.copy(), k.copy()
    q[..., 0], k[:, 0, 0] = 8, np.arange(240) // 64 * rise
    q[::3, :, 0] = 0  # These rows' outputs must be left as they are.
    scenario = dataclasses.replace(scenario, q=[q], k=[k])
    clean = attend(backend, scenario.paged())
    oracle.assert_matches(scenario, *clean)
    q[1, 0, 0] = np.inf  # One row's NaN must not keep the others from being rescaled.
    dirty = attend(backend, scenario.paged())
    assert dirty[0][2:].tobytes() == clean[0][2:].tobytes()


@pytest.mark.slow
@pytest.mark.gpu_compiler
def test_the_consumers_vote_on_a_rescale_with_no_shared_scratch():
    """The interpreter has no such scratch, and so would not see them race on it."""
    call = attention((32, 8, 128, 128, 64, "bfloat16"), mode="extend", context=256)
    (ptx,) = compile_for_gpu("sm_100a", *call).ptx
    assert "tcgen05.mma" in ptx and "bar.red.or" in ptx and "redux" not in ptx


LOST = {
    "commit_tmem": "plgpu.commit_tmem = lambda: None",
    "wait_load_tmem": "plgpu.wait_load_tmem = lambda: None",
    # The wait for PV comes only after the output has been read.
    "pv_done": """
finish, output = Tcgen05.finish_pv, Tcgen05.output
Tcgen05.finish_pv = lambda self: None
Tcgen05.output = lambda self: (output(self), finish(self))[0]
""",
}


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the child would need the chip")
@pytest.mark.parametrize("lost", LOST)
@pytest.mark.cases(exhaustive="_tmem")
def test_the_interpreter_reports_a_lost_wait(lost):
    program = f"""
import tests
from jax.experimental.pallas import mosaic_gpu as plgpu
from pallas_kernels.gpu.protocol.tcgen05 import Tcgen05
{LOST[lost]}
import jax_paged_attn as jpa
from tests.support.scenario import Scenario, Shapes
backend = jpa.backends.MosaicGPU(interpret=True, interpret_as="10.0", block_q=256)
operands = Scenario.random(Shapes(1, 1, mode="extend", max_seqs=1), [(32, 40)]).paged()
print(jpa.paged_attention(*operands, implementation=backend).sum())
"""
    run = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=300
    )
    assert "RACE DETECTED" in run.stdout + run.stderr
