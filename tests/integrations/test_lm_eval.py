"""The harness through our model and through its own for transformers: `make test-lm-eval`."""

import json
import subprocess
import sys

import numpy as np
import pytest

pytest.importorskip("lm_eval", reason="`make test-lm-eval` installs the harness")
import lm_eval
from lm_eval.api.instance import Instance
from lm_eval.tasks import TaskManager

from jax_paged_attn.integrations.lm_eval import PagedLM
from tests import ROOT
from tests.serving import words
from tests.serving.toy import make_engine
from tests.support import tiny

LONGEST = 24  # Less than some texts, which are then cut or scored in windows.
SIZES = {"num_pages": 32, "page_size": 4, "max_num_seqs": 1, "max_num_batched_tokens": 16}
WITHOUT_TORCH = """
import runpy
from importlib.machinery import PathFinder
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name == "torch" else find(name, *rest)
runpy.run_module("jax_paged_attn.integrations.lm_eval", run_name="__main__")
"""
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "last_word": {
        "output_type": "loglikelihood",
        "doc_to_target": "{{choices[0]}}",
        "metric_list": [{"metric": "perplexity"}, {"metric": "acc"}],
    },
    "read": {
        "output_type": "loglikelihood_rolling",
        "doc_to_target": "text",
        "metric_list": [{"metric": "word_perplexity"}, {"metric": "bits_per_byte"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[0]}}",
        "generation_kwargs": {"until": [" w3", "w1"], "max_gen_toks": 6, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tiny checkpoint, and a task of each kind on random texts."""
    folder, rng = tmp_path_factory.mktemp("harness"), np.random.default_rng(0)

    def text(most):
        return " ".join(f"w{i}" for i in rng.integers(3, 40, rng.integers(1, most)))

    rows = [
        {"text": text(60), "choices": [f" {text(4)}" for _ in range(4)], "label": i % 4}
        for i in range(30)
    ]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {"data_files": {"test": str(folder / "rows.jsonl")}, "cache_dir": str(folder / "cache")}
    for name, task in TASKS.items():
        common = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
        config = {"task": name, "doc_to_text": "text", "target_delimiter": "", **common, **task}
        (folder / f"{name}.yaml").write_text(json.dumps(config))
    return tiny.save(words.save_tokenizer(folder), "llama")


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)


@pytest.fixture(scope="module")
def ours(folder):
    return PagedLM(folder, dtype="float32", max_length=LONGEST, **SIZES)


def evaluate(model, folder, **options):
    tasks = TaskManager(include_path=str(folder), include_defaults=False)
    return lm_eval.simple_evaluate(
        model, tasks=list(TASKS), task_manager=tasks, bootstrap_iters=0, **options
    )


@pytest.mark.parametrize("chat", [False, True], ids=["plain", "chat"])
def test_the_harness_gives_what_it_gives_with_transformers(ours, folder, chat):
    pytest.importorskip("torch")
    from lm_eval.models.huggingface import HFLM

    peer = HFLM(str(folder), dtype="float32", device="cpu", max_length=LONGEST)
    got, want = (evaluate(x, folder, apply_chat_template=chat) for x in (ours, peer))
    for task in TASKS:
        for metric in (f"{x['metric']},none" for x in TASKS[task]["metric_list"]):
            mine, theirs = (x["results"][task][metric] for x in (got, want))
            assert mine == pytest.approx(theirs, rel=1e-4)
        answers = [[row["filtered_resps"] for row in x["samples"][task]] for x in (got, want)]
        if task == "write":
            assert answers[0] == answers[1] and len(set(map(tuple, answers[0]))) > 1
        else:
            np.testing.assert_allclose(*answers, atol=3e-4)
    assert 0 < got["results"]["choose"]["acc,none"] < 1


def test_the_command_runs_without_torch(ours, folder, tmp_path):
    options = {"pretrained": folder, "dtype": "float32", "max_length": LONGEST, **SIZES}
    flags = {"model": "jax-paged-attn", "tasks": folder / "choose.yaml", "output_path": tmp_path}
    flags["model_args"] = ",".join(f"{name}={value}" for name, value in options.items())
    flags = [f"--{name}={value}" for name, value in flags.items()]
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH, *flags], cwd=ROOT, check=True, timeout=600)
    (path,) = tmp_path.rglob("results*.json")
    got, want = json.loads(path.read_text())["results"], evaluate(ours, folder)["results"]
    assert got["choose"]["acc,none"] == want["choose"]["acc,none"]


def test_what_it_cannot_do_is_refused(ours):
    def write(**options):
        ours.generate_until([Instance("generate_until", {}, ("w3", options), 0)])

    with pytest.raises(ValueError, match="generation_kwargs has num_beams"):
        write(num_beams=2, max_gen_toks=2)
    with pytest.raises(ValueError, match=r"256 tokens are to follow.*max_length 24"):
        write()
    with pytest.raises(ValueError, match="max_length must be at most 24"):
        PagedLM(ours.engine, max_length=25)
    with pytest.raises(TypeError, match="dtype is for loading"):
        PagedLM(ours.engine, dtype="float32")
    with pytest.raises(ValueError, match=r"Engine\(tokenizer=\.\.\.\)"):
        PagedLM(make_engine())
