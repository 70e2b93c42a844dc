"""The sweep over the TPU peer's block sizes, with stand-ins for the kernel and for the clock."""

import types

import jax
import pytest

from benchmarks import cases, report, run, tuning
from benchmarks.workloads import Workload, workloads

PEER = "jax ragged_paged_attention"


def test_every_workload_has_distinct_candidates_that_the_kernel_accepts():
    for w in (w for w in workloads() if not w.latent_dim):
        *given, own = tuning.ragged_paged_blocks(w)
        assert own == {} and len({tuple(blocks.values()) for blocks in given}) == len(given) > 0
        longest = max(kv_len for _, kv_len in w.lengths)
        for blocks in given:
            assert 0 < blocks["num_kv_pages_per_block"] * w.page_size <= longest
            assert 0 < blocks["num_queries_per_block"] <= w.tokens


def sweep(monkeypatch, outcomes, seconds=60):
    """Each outcome has a status, a time, and how long it takes. Returns the limits given too."""
    now, limits = [0], []
    monkeypatch.setattr(tuning, "time", types.SimpleNamespace(monotonic=lambda: now[0]))

    def try_blocks(limit, blocks):
        status, time, takes = outcomes[blocks["size"]]
        limits.append(limit)
        now[0] += takes
        return {"status": status, "seconds": time}

    candidates = [{"size": i} for i in range(len(outcomes))]
    return tuning.best_of(candidates, try_blocks, seconds), limits


def test_the_fastest_right_candidate_wins(monkeypatch):
    outcomes = [("error", 0, 1), ("ok", 3, 1), ("wrong", 1, 1), ("ok", 2, 1), ("ok", 4, 1)]
    result, _ = sweep(monkeypatch, outcomes)
    assert (result["status"], result["blocks"]) == ("ok", {"size": 3})


def test_the_candidates_share_the_cases_time(monkeypatch):
    result, limits = sweep(monkeypatch, [("ok", 3, 25), ("timeout", 0, 35), ("ok", 1, 1)])
    assert limits == [60, 35] and result["blocks"] == {"size": 0}
    assert [trial["status"] for trial in result["trials"]] == ["ok", "timeout", "not run"]


@pytest.mark.parametrize("second", ["unsupported", "wrong", "timeout"])
def test_a_peer_is_unsupported_only_if_every_candidate_is(second, monkeypatch):
    assert sweep(monkeypatch, [("unsupported", 0, 1), (second, 0, 1)])[0]["status"] == second


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a TPU runs the kernel itself")
def test_the_report_shows_the_winner_among_blocks_that_compile(monkeypatch):
    """The stand-in is right with one size, wrong with another, and does not compile otherwise."""
    from jax.experimental.pallas.ops.tpu import ragged_paged_attention as kernel

    w = Workload("w", ((1, 2048),), q_heads=2, kv_heads=1)
    want = cases.reference(w)

    def stand_in(q, *_, num_kv_pages_per_block=None, **options):
        if num_kv_pages_per_block in (8, 32):
            return want * (1 if num_kv_pages_per_block == 8 else 2)
        return jax.ffi.ffi_call("no_such_kernel", jax.ShapeDtypeStruct(q.shape, q.dtype))(q)

    monkeypatch.setattr(kernel, "ragged_paged_attention", stand_in)
    in_this_process = types.SimpleNamespace(run=lambda limit, case, *args: case(*args))
    row = run._time_attention(in_this_process, 600, w, PEER)
    assert [x["status"] for x in row["trials"]] == ["unsupported", "wrong", "ok", "unsupported"]
    assert row["trials"][0]["note"].startswith("it does not compile")

    row |= {"contender": PEER, "label": w.label, "workload": w.name, "peer": True, "paged": True}
    results = {
        "toy": True,
        "device": cases.describe_device(),
        "conformance": {"status": "ok", "note": ""},
        "ceilings": {"status": "not run"},
        "cases": [row],
    }
    blocks = "num_queries_per_block=1, num_kv_pages_per_block=8"
    assert f"| {PEER} ({blocks}; 1 of 4 candidates timed) |" in report.table(results)
