"""The notebooks run, their stored outputs are clean, and their set-up cell does what it says."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import types
from pathlib import Path

import nbformat
import pytest

from notebooks.execute import FOLDER, NOTEBOOKS, execute

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def pictures(notebook):
    cells = code_cells(notebook)
    return [sum("image/png" in out.get("data", ()) for out in cell.outputs) for cell in cells]


def read(path):
    return nbformat.read(path, as_version=4)


SET_UP = code_cells(read(NOTEBOOKS[0]))[0].source


@pytest.mark.slow
@pytest.mark.parametrize(
    "path",
    [NOTEBOOKS[0], *(pytest.param(x, marks=pytest.mark.exhaustive) for x in NOTEBOOKS[1:])],
    ids=lambda path: path.stem,
)
def test_it_runs_from_top_to_bottom(path):
    assert pictures(execute(path)) == pictures(read(path))


@each_notebook
def test_the_stored_outputs_are_whole_and_clean(path):
    notebook = read(path)
    nbformat.validate(notebook)
    cells = code_cells(notebook)
    assert cells[0].source == SET_UP
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert any(pictures(notebook))
    assert "widgets" not in notebook.metadata
    assert path.stat().st_size < 150_000
    for output in (output for cell in cells for output in cell.outputs):
        assert output.output_type != "error"
        assert output.get("name") != "stderr"
        assert set(output.get("data", ())) <= {"text/plain", "image/png"}
        text = output.get("text") or output.data["text/plain"]
        assert not re.search(r"\r|(^|\s)/\w+/| at 0x|<Axes", text)


@each_notebook
def test_its_links_lead_somewhere(path):
    prose = "".join(cell.source for cell in read(path).cells if cell.cell_type == "markdown")
    links = re.findall(r"\]\(([^)#]+)", prose)
    assert links
    assert [link for link in links if not (FOLDER / link).exists()] == []


@pytest.fixture
def set_up(monkeypatch, tmp_path):
    """Runs the cell in an empty folder, on a pretended machine, and returns its commands."""
    (folder := tmp_path / "content").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setattr(os, "environ", {})

    def set_up(source, modules=(), programs=(), imported=(), failure=""):
        commands = []

        def run(words, **options):
            assert not options.get("shell")
            commands.append(list(words))
            if words[0] == "git" and not failure:
                Path(words[-1], "jax_paged_attn").mkdir(parents=True)
            return subprocess.CompletedProcess(words, bool(failure), "", failure)

        python = types.SimpleNamespace(executable="python", version_info=(3, 13), modules=imported)
        with monkeypatch.context() as patch:
            patch.setattr(subprocess, "run", run)
            patch.setattr(importlib.util, "find_spec", lambda name: name in modules)
            patch.setattr(shutil, "which", lambda name: name in programs)
            patch.setitem(sys.modules, "sys", python)
            exec(SET_UP.replace('SOURCE = ""', f"SOURCE = {source!r}", 1), {})
        return commands

    return set_up


def pip(extra, clone):
    packages = f"jax[{extra}]>=0.11.2", "flax", f"{clone.resolve()}[models,plots]"
    return ["python", "-m", "pip", "install", "--upgrade", *packages]


def test_set_up_leaves_an_installed_package_alone(set_up):
    assert set_up("", modules=["jax_paged_attn", "libtpu"]) == []
    assert os.environ["JAX_COMPILATION_CACHE_DIR"].endswith("jax-paged-attn")


@pytest.mark.parametrize(
    ("modules", "programs", "extra"),
    [
        ([], [], "cpu"),
        (["libtpu"], [], "tpu"),
        (["jax_cuda12_plugin"], ["nvidia-smi"], "cuda12"),
        (["jax_cuda13_plugin"], [], "cuda13"),
        ([], ["nvidia-smi"], "cuda13"),
    ],
)
def test_set_up_upgrades_jax_with_its_plugin(set_up, modules, programs, extra):
    assert set_up(str(FOLDER.parent), modules, programs) == [pip(extra, FOLDER.parent)]


def test_set_up_passes_a_url_as_one_word_and_clones_once(set_up):
    url, clone = "file:///a repo/$HOME;x.git", Path("jax-paged-attn")
    assert set_up(url) == [["git", "clone", "--depth=1", "--", url, clone.name], pip("cpu", clone)]
    assert set_up(url) == [pip("cpu", clone)]


def test_set_up_says_what_is_wrong(set_up):
    with pytest.raises(ValueError, match="Set SOURCE"):
        set_up("")
    with pytest.raises(RuntimeError, match="no such repository"):
        set_up("missing", failure="fatal: no such repository")
    with pytest.raises(RuntimeError, match="restart the runtime"):
        set_up(str(FOLDER.parent), imported=["jax"])
