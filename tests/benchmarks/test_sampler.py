"""The sampler's counts on an H100, and the code that reads them from a compiled program."""

import math
import os
from unittest import mock

import jax
import numpy as np
import pytest
from jax import lax

from benchmarks import sampler
from benchmarks.compiled import passes
from benchmarks.worker import Worker
from jax_paged_attn.diagnostics import chips
from tests.support import absent_chips

HLO = """HloModule m
%fused (p: f32[8]) -> f32[] {
  ROOT %r = f32[] reduce(%p)
}
%test (t: (f32[8], s32[])) -> pred[] {
  ROOT %lt = pred[] compare(%i, %n)
}
%once (t: (f32[8], s32[])) -> (f32[8], s32[]) {
  %x = f32[2,4]{1,0} get-tuple-element(%t), index=0
  %sum = f32[] fusion(%x), kind=kInput, calls=%fused
  ROOT %half = f32[] multiply(%sum, %sum)
}
%loop (t: (f32[8], s32[])) -> (f32[8], s32[]) {
  ROOT %w = (f32[8], s32[]) while(%t), condition=%test, body=%once, {"known_trip_count":{"n":"31"}}
}
ENTRY %main (s: f32[]) -> f32[] {
  %x = f32[8]{0} broadcast(%s)
  ROOT %c = f32[] conditional(%p, %x, %x), branch_computations={%once, %loop}
}"""


def test_a_loop_counts_for_each_trip_and_a_conditional_at_its_costliest():
    assert [passes(HLO, size) for size in (8, 9)] == [1 + 31, 0]
    with pytest.raises(ValueError, match="how often w runs"):
        passes(HLO.replace("known_trip_count", "other"), 8)


@pytest.fixture(scope="module")
def on_h100():
    """Calls a function in a process of its own, since Mosaic binds one to an architecture."""
    absent_chips.require(sampler.CHIP)

    def call(function, *args):
        with mock.patch.dict(os.environ, chips.ENVIRONMENT):
            result = worker.run(600, _answer, function, *args)
        assert result["status"] == "ok", result
        return result["answer"]

    with mock.patch.dict(os.environ, chips.ENVIRONMENT):
        worker = Worker(math.inf)
    yield call
    worker.close()


def _answer(function, *args):
    return {"status": "ok", "answer": function(*args)}


@pytest.mark.slow
@pytest.mark.gpu_compiler
@pytest.mark.every_jax
@pytest.mark.parametrize("mode", sampler.TOKENS)
@pytest.mark.parametrize("step", ["engine_step", "own_step"])
@pytest.mark.cases(exhaustive="own_step|mixed")
def test_a_sampled_step_is_one_cuda_graph(on_h100, step, mode):
    assert on_h100(getattr(sampler, step), mode) == (1, [])


def _graphs_of_a_loop():
    loop = jax.jit(lambda x: lax.while_loop(lambda x: x.sum() < 9, lambda x: x * 2, x))
    return sampler.cuda_graphs(sampler.CHIP, loop, np.ones(8, np.float32))


@pytest.mark.slow
@pytest.mark.gpu_compiler
def test_a_loop_is_seen_outside_the_graphs(on_h100):
    assert "While" in on_h100(_graphs_of_a_loop).outside


@pytest.mark.exhaustive
@pytest.mark.gpu_compiler
def test_a_filter_takes_at_most_five_passes(on_h100):
    none, top_k, top_p = (
        on_h100(sampler.sampler_passes, sampler.CHIP, names) for names in ([], ["top_k"], ["top_p"])
    )
    assert 3 <= top_k - none <= 5 and 3 <= top_p - none <= 5


@pytest.mark.exhaustive
def test_the_cpu_table_has_every_mix(capsys):
    assert sampler.main(["--only", "cpu", "--rows=2", "--vocab=5000", "--rounds=1"]) == 0
    rows = [line.split(" | ")[0] for line in capsys.readouterr().out.strip().splitlines()[2:]]
    assert rows == [f"| {name}" for name in sampler.MIXES]
