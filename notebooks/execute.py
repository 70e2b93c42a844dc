"""Runs notebooks top to bottom, and stores their outputs.

`python -m notebooks.execute [NOTEBOOK...]` does so for those named, or for all.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import nbformat
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient

FOLDER = Path(__file__).parent
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))


def execute(path: Path) -> nbformat.NotebookNode:
    """The notebook with new outputs. An error in a cell is raised."""
    notebook = nbformat.read(path, as_version=4)
    environment = os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    environment["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # Stored times are of a first run.
    environment.pop("MPLBACKEND", None)  # It would replace the kernel's inline pictures.
    environment.pop("PJRT_NPROC", None)  # The tests ask for more threads than there may be cores.
    with tempfile.TemporaryDirectory() as sockets:
        kernel = AsyncKernelManager(
            # With no folders to search, the kernel is this interpreter.
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),
            transport="ipc",
            ip=f"{sockets}/kernel",
        )
        client = NotebookClient(notebook, kernel, timeout=500, record_timing=False)
        client.execute(cwd=FOLDER, env=environment, cleanup_kc=True)
    _tidy(notebook)
    return notebook


def _tidy(notebook: nbformat.NotebookNode) -> None:
    """Drops progress bars, and moves warnings, which hold this machine's paths, to the terminal."""
    notebook.metadata.pop("widgets", None)
    for cell in notebook.cells:
        kept: list[nbformat.NotebookNode] = []
        for output in cell.get("outputs", ()):
            if output.get("name") == "stderr":
                print(output.text, end="", file=sys.stderr)
            elif output.get("name") == "stdout" and kept and kept[-1].get("name") == "stdout":
                kept[-1].text += output.text  # Where a stream is cut depends on timing.
            elif not any("widget" in kind for kind in output.get("data", ())):
                kept.append(output)
        if cell.cell_type == "code":
            cell.outputs = kept


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:] or NOTEBOOKS):
        started = time.perf_counter()
        nbformat.write(execute(path), path)
        print(f"{path.name}: {time.perf_counter() - started:.0f} s")
