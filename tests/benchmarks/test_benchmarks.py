"""The benchmark harness at toy size. Nothing here asserts a time."""

import json
import os
import time

import jax
import numpy as np
import pytest

from benchmarks import bundles, jax_peers, report, run, sparse, sweep, tpu_schedule, tuning, window
from benchmarks.data import Data, reference
from benchmarks.timing import Runnable, timed_and_checked
from benchmarks.worker import Worker
from benchmarks.workloads import Workload, workloads
from tests.support.absent_chips import require

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu", reason="on an accelerator, run the benchmark itself"
)


@pytest.mark.slow
def test_run_of_one_workload_and_one_conformance_test(tmp_path, monkeypatch, capsys):
    (mix,) = (w for w in workloads(toy=True) if w.name == "mix")
    one_test = run.conformance_tests("xla and all_padding")
    monkeypatch.setattr(run, "workloads", lambda toy: [mix])
    monkeypatch.setattr(run, "conformance_tests", lambda backend: one_test)
    assert run.main(["--toy", "--case-seconds", "200", "--out", str(tmp_path)]) == 0
    results = json.loads((tmp_path / "results.json").read_text())
    assert "1 passed" in results["conformance"]["note"]
    status = {(row["contender"], row["label"]): row["status"] for row in results["cases"]}
    assert status["xla", mix.label] == status["jax dot_product_attention", mix.label] == "ok"
    assert status["xla", "decode step, 1 layers, 2 x 64"] == "ok"
    assert (tmp_path / "results.md").read_text() in capsys.readouterr().out
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.exhaustive
def test_run(tmp_path, capsys):
    assert run.main(["--toy", "--case-seconds", "200", "--out", str(tmp_path)]) == 0
    results = json.loads((tmp_path / "results.json").read_text())
    assert "passed" in results["conformance"]["note"]
    assert results["ceilings"]["bytes_per_second"] > 0
    status = {(row["contender"], row["label"]): row["status"] for row in results["cases"]}
    assert all(status["xla", w.label] == "ok" for w in workloads(toy=True))
    assert status["xla", "decode step, 1 layers, 2 x 64"] == "ok"
    assert status["jax dot_product_attention", "mix, page 64"] == "ok"
    assert status["jax dot_product_attention", "latent decode, 2 heads, page 64"] == "ok"
    assert status["jax dot_product_attention", "chunk, page 64"] == "unsupported"
    table = (tmp_path / "results.md").read_text()
    assert "backend `xla`, bfloat16" in table
    assert "| decode, page 16 | jax dot_product_attention |" in table
    assert table in capsys.readouterr().out
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_sweep(capsys):
    assert sweep.main(["--toy", "--only", "decode, page 16", "--case-seconds", "200"]) == 0
    trials, winners = capsys.readouterr().out.split("Fastest for xla on cpu:\n")
    assert trials.count(" ms, spread") == 3 and winners.startswith("decode, page 16: ")


def test_a_hang_a_crash_or_an_error_loses_only_its_case():
    worker = Worker(seconds=300)
    assert worker.run(1, time.sleep, 200)["status"] == "timeout"
    assert worker.run(60, os._exit, 3) == {"status": "error", "note": "the process died"}
    assert worker.run(60, int, "x")["note"].startswith("ValueError")
    assert worker.run(60, dict, {"status": "ok"}) == {"status": "ok"}
    worker.close()
    assert Worker(seconds=0).run(60, dict)["status"] == "not run"


@pytest.mark.parametrize("value", [1.1, np.nan])
def test_a_wrong_output_gets_no_time(value):
    got = np.ones((100, 4))
    got[57] = value
    result = timed_and_checked(Runnable(lambda: got, np.asarray), np.ones((100, 4)), 0.015)
    assert result["status"] == "wrong" and "seconds" not in result


def test_the_speed_up_names_a_peer_that_gave_no_result():
    peers = [
        {"contender": "a", "status": "ok", "seconds": 3.0},
        {"contender": "b", "status": "timeout"},
        {"contender": "c", "status": "unsupported"},
    ]
    assert report._speed_up(2.0, peers) == "1.50 over a, with no result from b"


def test_work_is_counted_for_visible_keys():
    w = Workload("w", ((2, 5), (1, 7)), head_dim=8, q_heads=4, kv_heads=2)
    assert (w.flops, w.bytes) == ((4 + 5 + 7) * 4 * 2 * 2 * 8, (2 * 12 * 2 + 2 * 3 * 4) * 8 * 2)


@pytest.mark.slow
@pytest.mark.skipif(jax.__version_info__ >= (0, 12), reason="jax no longer ships it")
def test_the_triton_peer_is_called_correctly():
    w = Workload("w", ((1, 256), (1, 100)), head_dim=128, q_heads=4, kv_heads=2)
    runnable = jax_peers.pallas_triton(Data.random(w))
    np.testing.assert_allclose(runnable.to_rows(runnable.run()), reference(w).ravel(), atol=0.01)


@pytest.mark.slow
def test_the_tpu_peer_is_called_correctly(monkeypatch):
    """No interpreter runs that kernel, so its own reference function takes the operands."""
    from jax.experimental.pallas.ops.tpu import ragged_paged_attention as peer

    w = Workload("w", ((1, 70), (7, 20)), q_heads=4, kv_heads=2)
    blocks, scales = tuning.ragged_paged_blocks(w)[0], []

    def stand_in(*operands, **options):
        peer.kernel.static_validate_inputs(*operands, **options)
        assert blocks.items() <= options.items()
        scales.append(options["sm_scale"])
        return operands

    monkeypatch.setattr(peer, "ragged_paged_attention", stand_in)
    runnable = jax_peers.ragged_paged(Data.random(w), **blocks)
    got = runnable.to_rows(peer.ref_ragged_paged_attention(*runnable.run(), sm_scale=scales[0]))
    np.testing.assert_allclose(got, reference(w), atol=0.02)


def test_a_schedule_is_read_as_nested_loops():
    back = "sbr.rel (%p1) target bundleno = {} (0x0)".format
    text = ["", "", "", back(2), "", back(9), back(1), "", "", ""]
    dump = "\n".join(f"  {hex(at) if at else 0}   : > {{ {x} }}" for at, x in enumerate(text))
    whole = bundles.parse(dump, delay_slots=1)
    (outer,) = whole.children(1)
    assert (whole.own, outer.own, outer.children(1)[0].own) == (3, 4, 3)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["decode, v6e, page 128", "latent, v6e", "prefill, v6e", "write"])
def test_the_schedule_benchmark_finds_its_loops(case, capsys):
    require("v6e")
    assert tpu_schedule.main(["--only", case, *["--no-peer"] * case.startswith("prefill")]) == 0
    _, _, _, ours, peer, floor, _ = capsys.readouterr().out.splitlines()[2].split("|")
    assert float(ours) > (float(floor) if case.startswith("prefill") else 0)
    assert bool(peer.strip()) == case.startswith("decode")


@pytest.mark.slow
def test_window(capsys):
    assert window.main(["--context", "128", "--window", "16"]) == 0
    rows = capsys.readouterr().out.splitlines()[2:]
    assert len(rows) == 2 and all(float(row.split("|")[4]) > 0 for row in rows)


@pytest.mark.slow
def test_sparse(capsys):
    assert sparse.main(["--context", "256", "--top-k", "16", "--heads", "2"]) == 0
    (row,) = capsys.readouterr().out.splitlines()[2:]
    assert all(float(cell) > 0 for cell in row.split("|")[2:-1])
