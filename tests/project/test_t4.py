"""The notebooks and the benchmarks, run as on Colab's T4, with every program compiled for it."""

import functools
import itertools
import json
import os

import jax
import matplotlib
import nbformat
import pytest

import jax_paged_attn as jpa
from benchmarks import run, sparse, sweep, window, worker
from benchmarks.workloads import workloads
from notebooks.execute import FOLDER, NOTEBOOKS
from tests.support import pretended_t4
from tests.support.absent_chips import require

pytestmark = pytest.mark.slow

SECONDS = 1100  # Just under pytest's own limit on a test.
LIMITS = ["--seconds", str(SECONDS), "--case-seconds", str(SECONDS)]
DENSE = "jax dot_product_attention"
(BENCHMARK_NOTEBOOK,) = (path for path in NOTEBOOKS if path.stem.endswith("benchmark"))


def serve_as_a_t4(pipe, compute):
    pretended_t4.pretend(compute=compute)
    worker._serve(pipe)


@pytest.fixture
def t4_workers(monkeypatch):
    """After a call of this, each of the benchmark's child processes is a pretended T4."""
    require("sm_75")

    def t4_workers(*, compute):
        monkeypatch.setattr(worker, "_serve", functools.partial(serve_as_a_t4, compute=compute))

    return t4_workers


def in_a_worker(function, *args, **options):
    """The function's result, and the names of the programs that were compiled for the T4."""
    child = worker.Worker(SECONDS)
    result = child.run(SECONDS, with_programs, functools.partial(function, *args, **options))
    child.close()
    assert result["status"] == "ok", result.get("log", result)
    return result["value"], result["programs"]


def with_programs(function):
    return {"status": "ok", "value": function(), "programs": pretended_t4.compiled}


def run_cells(path, *, briefly=False):
    """Returns what the notebook chose for the device.

    `briefly` keeps the first of its checks and the last of its workloads, and drops its asserts.
    """
    os.chdir(FOLDER)
    matplotlib.use("agg")
    if briefly:
        check = jpa.diagnostics.check_backend
        jpa.diagnostics.check_backend = lambda: itertools.islice(check(), 1)
    names = {"__name__": "__main__"}
    for index, cell in enumerate(nbformat.read(path, as_version=4).cells):
        if cell.cell_type == "code":
            exec(compile(cell.source, f"cell {index}", "exec", optimize=int(briefly)), names)
        if briefly and "WORKLOADS" in names:
            names["WORKLOADS"] = dict([names["WORKLOADS"].popitem()])
    return {name: str(names[name]) for name in ("DTYPE", "PEER", "PAGE") if name in names}


@pytest.mark.exhaustive
def test_the_benchmark_notebook_compiles(t4_workers):
    """Its last workload has both a prefill and a decode."""
    t4_workers(compute=False)
    settings, programs = in_a_worker(run_cells, BENCHMARK_NOTEBOOK, briefly=True)
    assert settings == {"DTYPE": "float16", "PEER": "xla", "PAGE": "64"}
    assert programs["peer"] and programs["paged_attention"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_compiles_and_passes_its_own_checks(path, t4_workers):
    t4_workers(compute=True)
    _, programs = in_a_worker(run_cells, path)
    assert programs


def run_benchmark(monkeypatch, folder, *options):
    """Each case's result by contender and label, and the report."""
    monkeypatch.setattr(run, "_conformance", lambda *_: {"status": "ok", "note": "tested apart"})
    run.main([*options, *LIMITS, "--out", str(folder)])
    results = json.loads((folder / "results.json").read_text())
    rows = [results["ceilings"], *results["cases"]]
    assert [row for row in rows if row["status"] not in ("ok", "unsupported")] == []
    assert all(row["status"] == "ok" for row in results["cases"] if not row["peer"])
    cases = {(row["contender"], row["label"]): row for row in results["cases"]}
    return cases, (folder / "results.md").read_text()


def test_the_benchmark_compiles(t4_workers, monkeypatch, tmp_path):
    """The ceilings, the whole step, and every contender's prefill and decode."""
    t4_workers(compute=False)
    (mix,) = (w for w in workloads(toy=True) if w.name == "mix")
    monkeypatch.setattr(run, "workloads", lambda toy: [mix])
    cases, report = run_benchmark(monkeypatch, tmp_path, "--toy")
    assert ("xla", "decode step, 1 layers, 2 x 64") in cases
    assert cases[DENSE, mix.label]["status"] == "ok"
    for peer in "cuDNN paged", "Pallas Triton paged":
        assert "only Ampere GPUs and later" in cases[peer, mix.label]["note"]
    assert report.startswith("Tesla T4") and " float16" in report and "bfloat16" not in report


@pytest.mark.exhaustive
def test_the_benchmark_is_right_at_toy_sizes(t4_workers, monkeypatch, tmp_path):
    t4_workers(compute=True)
    cases, _ = run_benchmark(monkeypatch, tmp_path, "--toy")
    for contender in "xla", DENSE:
        assert 0 < cases[contender, "mix, page 64"]["error"] < 0.002  # Finer than bfloat16's.


@pytest.mark.exhaustive
def test_the_benchmark_at_full_size(t4_workers, monkeypatch, tmp_path):
    t4_workers(compute=False)
    cases, _ = run_benchmark(monkeypatch, tmp_path)
    assert {("xla", w.label) for w in workloads()} <= set(cases)
    assert ("xla", "decode step, 8 layers, 64 x 1024") in cases
    assert cases[DENSE, "decode 64 x 4096, page 64"]["status"] == "ok"
    assert "more memory" in cases[DENSE, "prefill 1 x 16384, page 64"]["note"]


@pytest.mark.exhaustive
def test_the_benchmarks_conformance_tests(t4_workers):
    t4_workers(compute=True)
    options = ["-q", "-p", "no:cacheprovider", *run.conformance_tests("xla")]
    status, programs = in_a_worker(pytest.main, options)
    assert status == pytest.ExitCode.OK and programs


@pytest.mark.exhaustive
def test_the_sweep(t4_workers, capsys):
    """The mix takes every block size, in both prefill and decode."""
    t4_workers(compute=False)
    assert sweep.main(["--only", "63 decodes, page 64", *LIMITS]) == 0
    heading, *trials = capsys.readouterr().out.split("\n\nFastest")[0].splitlines()
    assert heading == f"Tesla T4, jax {jax.__version__}, float16"
    assert [trial for trial in trials if " ms, spread" not in trial] == []


@pytest.mark.exhaustive
@pytest.mark.parametrize("script", [window, sparse], ids=["window", "sparse"])
def test_the_smaller_benchmarks(script, t4_workers):
    t4_workers(compute=False)
    status, programs = in_a_worker(script.main, [])
    assert status == 0 and programs
