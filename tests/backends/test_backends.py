"""Choosing a backend, adding one, and the interpreters' power to find faults."""

import dataclasses
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_paged_attn as jpa
from jax_paged_attn.backends import selection
from pallas_kernels import compat
from tests.support import oracle
from tests.support.absent_chips import targeting
from tests.support.scenario import Scenario, Shapes

pytestmark = pytest.mark.every_jax

on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="describes a CPU-only machine")


def operands(heads=2, head_dim=64, page_size=16, dtype=jnp.bfloat16, max_pages=1):
    def make():
        cache = jpa.KVCache.create(
            num_pages=2, page_size=page_size, num_kv_heads=heads, head_dim=head_dim, dtype=dtype
        )
        batch = jpa.Batch.create([3], [3], [[0]], page_size=page_size, max_pages=max_pages)
        return jnp.zeros((3, heads, head_dim), dtype), cache, batch

    return jax.eval_shape(make)


def abstract(kind, platform="tpu", devices=1):
    device = jax.sharding.AbstractDevice(device_kind=kind, num_cores=1, platform=platform)
    mesh = jax.sharding.AbstractMesh(
        (devices,), ("x",), (jax.sharding.AxisType.Auto,), abstract_device=device
    )
    return jax.sharding.use_abstract_mesh(mesh)


def traced(*args, **options):
    return str(jax.make_jaxpr(lambda *x: jpa.paged_attention(*x, **options))(*args))


@on_cpu
def test_a_cpu_gets_xla_without_a_warning():
    answers = jpa.backends.explain(*operands())
    assert [name for name, reason in answers.items() if reason is None] == ["xla", "reference"]
    with warnings.catch_warnings(action="error"):
        assert traced(*operands()) == traced(*operands(), implementation="xla")


@on_cpu
@pytest.mark.parametrize("name", ["mosaic_tpu", "mosaic_gpu"])
def test_a_named_backend_never_falls_back(name):
    with pytest.raises(NotImplementedError, match=f"{name}.*the target is cpu"):
        traced(*operands(), implementation=name)


def test_an_absent_tpu_gets_the_kernels():
    args = operands()
    with abstract("TPU v5 lite"):
        program = traced(*args)
    assert "paged_prefill" in program and "paged_decode" in program


@pytest.mark.parametrize(
    ("chip", "shapes", "reason"),
    [
        ({"kind": "TPU v3"}, {}, "from v4 on"),
        ({"kind": "TPU v4", "devices": 2}, {}, "shard_map"),
        ({"kind": "TPU v4"}, {"head_dim": 72}, "head_dim is 72"),
        ({"kind": "TPU v4"}, {"page_size": 8}, "page_size is 8"),
        ({"kind": "TPU v4"}, {"dtype": jnp.float16}, "q is float16"),
        ({"kind": "TPU v4"}, {"max_pages": 2**18}, "scalar memory"),
        ({"kind": "TPU v4"}, {"heads": 64, "head_dim": 256}, "16 MiB of VMEM"),
        ({"kind": "NVIDIA Z1", "platform": "gpu"}, {}, "is unknown"),
    ],
)
def test_an_accelerator_warns_once_when_it_falls_back(chip, shapes, reason, monkeypatch):
    monkeypatch.setattr(selection, "_warned", set())
    args = operands(**shapes)
    with abstract(**chip), warnings.catch_warnings(record=True, action="always") as caught:
        assert not any("paged_prefill" in traced(*args) for _ in range(2))
    assert len(caught) == 1 and reason in str(caught[0].message)
    assert caught[0].filename == __file__


def test_a_gpu_before_ampere_is_told_why():
    args = operands()
    with targeting("sm_75") as place:
        assert "Tesla T4 is 7.5" in jpa.backends.explain(*place(args))["mosaic_gpu"]


def test_the_operands_name_the_target_when_no_context_does():
    args = operands()
    with targeting("v5e") as place:
        args = place(args)
    assert "paged_prefill" in traced(*args)


@pytest.mark.parametrize("backend", ["mosaic_gpu-8.0"], indirect=True)
def test_a_shape_that_cp_async_cannot_copy_is_refused(backend):
    q, _, batch = operands(head_dim=80)
    cache = operands(head_dim=80, dtype=jnp.float8_e5m2)[1]
    answers = jpa.backends.explain(q, cache, batch, implementation=backend)
    assert "multiples of 32" in answers["mosaic_gpu"]


def test_explain_answers_for_an_instance():
    answers = jpa.backends.explain(
        *operands(), implementation=jpa.backends.MosaicGPU(interpret=True)
    )
    assert (answers["mosaic_gpu"] is None) == compat.HAS_GPU_KERNELS


@pytest.mark.parametrize("mode", ["mixed", "decode", "extend"])
def test_a_users_backend_is_called_by_mode(mode):
    @dataclasses.dataclass(frozen=True)
    class Marked(jpa.backends.Backend):
        def extend(self, call):
            return jnp.full_like(call.q, 1), None

        def decode(self, call):
            return jnp.full_like(call.q, 2), None

    q, cache, batch = Scenario.random(Shapes(mode=mode), [(1, 4)]).paged()
    out = jpa.paged_attention(q, cache, batch, implementation=Marked())
    assert out[:2, 0, 0].tolist() == [2 if mode == "decode" else 1, 0]
    with pytest.raises(TypeError, match="Marked returned no lse"):
        jpa.paged_attention(q, cache, batch, implementation=Marked(), return_lse=True)


def test_a_users_backend_is_refused_the_options_that_it_does_not_list():
    @dataclasses.dataclass(frozen=True)
    class Windowed(jpa.backends.Backend):
        supported_options = frozenset({"local_window_size"})

        def extend(self, call):
            return jpa.backends.Reference().extend(call)

    scenario = Scenario.random(Shapes(), [(3, 9)])
    out = jpa.paged_attention(*scenario.paged(), sliding_window=2, implementation=Windowed())
    oracle.assert_matches(scenario, out, None, sliding_window=2)
    with pytest.raises(NotImplementedError, match="supported_options lack sinks"):
        jpa.paged_attention(*scenario.paged(), sinks=np.zeros(4), implementation=Windowed())


@pytest.mark.parametrize(
    ("mod", "reason"),
    [
        (lambda s, at: s + jnp.asarray([1.0, 2.0])[at.head], "closes over an array"),
        (lambda s, at: 2.0**s, "uses pow"),
        (lambda s, at: s % 2, "uses rem of floats"),
        (lambda s, at: s - s.max(), "uses reduce_max"),
        (lambda s, at: s.astype(jnp.float16), "computes in float16"),
    ],
)
def test_a_mod_that_a_kernel_cannot_take_is_refused_with_the_reason(mod, reason):
    with abstract("TPU v4"):
        answers = jpa.backends.explain(*operands(), score_mod=mod)
    assert f"score_mod {reason}" in answers["mosaic_tpu"] and answers["xla"] is None


@pytest.mark.parametrize("backend", ["mosaic_gpu"], indirect=True)
def test_few_cpu_threads_do_not_deadlock_the_gpu_interpreter(backend, monkeypatch):
    monkeypatch.setenv("PJRT_NPROC", "2")
    paired = jpa.backends.MosaicGPU(interpret=True, block_q=128)
    assert "PJRT_NPROC" in jpa.backends.explain(*operands(), implementation=paired)["mosaic_gpu"]
    scenario = Scenario.random(Shapes(1, 1, max_tokens=72, max_seqs=1), [(70, 70)])
    out = jpa.paged_attention(
        *scenario.paged(), implementation=jpa.backends.MosaicGPU(interpret=True)
    )
    oracle.assert_matches(scenario, out, None)


@pytest.mark.parametrize("backend", ["mosaic_tpu"], indirect=True)
@pytest.mark.parametrize("call", ["write_kv", "paged_attention", "ragged_attention"])
@on_cpu
@pytest.mark.slow
def test_an_eager_call_waits_for_the_interpreter(backend, call):
    """Or else the operations that follow fill jax's queue, and the interpreter's cannot start."""
    shapes = Shapes(1, 1, 128, 128, max_tokens=16, max_seqs=1, mode="decode")
    scenario = Scenario.random(shapes, [(1, 1)])
    (q, cache, batch), (k, v) = scenario.paged(), scenario.new_kv()
    x, square = q if call == "paged_attention" else k, jnp.eye(2048)
    pending = jax.jit(lambda x, square: x * (square @ square).max().astype(x.dtype))
    for _ in range(4):  # Once it has compiled, the call starts before its input is ready.
        x = pending(x, square)
        before = {"write_kv": (cache, x, v), "paged_attention": (x, cache)}.get(call, (q, x, v))
        result = getattr(jpa, call)(*before, batch, implementation=backend)
        assert all(leaf.is_ready() for leaf in jax.tree.leaves(result))


PLANTED = {
    # The prefetch runs one block too far ahead, into the slot that is being read.
    "MosaicTPU": """
from pallas_kernels.tpu.fetch import PageStream
honest = PageStream.open
PageStream.open = lambda self, first: (honest(self, first), self._prefetch(False))[0]
""",
    # A block is read before it is awaited.
    "MosaicGPU": """
import contextlib
from pallas_kernels.gpu.protocol.fetch import TmaFetch
honest = TmaFetch._reading
@contextlib.contextmanager
def early(self, operand, block, following):
    yield self.source.fetched(operand, block)
    with honest(self, operand, block, following):
        pass
TmaFetch._reading = early
""",
}


@pytest.mark.slow
@on_cpu
@pytest.mark.parametrize("name", PLANTED)
def test_the_interpreters_report_a_planted_race(name):
    if name == "MosaicGPU" and not compat.HAS_GPU_KERNELS:
        pytest.skip("the GPU kernels need jax 0.11.2, and so Python 3.12")
    program = f"""{PLANTED[name]}
import jax_paged_attn as jpa
from tests.support.scenario import Scenario, Shapes
shapes = Shapes(1, 1, page_size=128, mode="decode", max_seqs=1, max_kv_len=512)
backend = jpa.backends.{name}(interpret=True, block_kv=128)
operands = Scenario.random(shapes, [(1, 512)]).paged()
print(jpa.paged_attention(*operands, implementation=backend).sum())
"""
    run = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=300
    )
    assert "RACE DETECTED" in run.stdout + run.stderr
