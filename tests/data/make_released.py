"""Writes released.json: the release's names, signatures and flags, and a small state that it saved.

It runs the release's own code, from git. Run `python -m tests.data.make_released` in a clone.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

RELEASE = "0571bc7"
# The release's docs promise neither these members, nor the plain constructors of these classes.
INTERNAL = {"nn.LatentAttention.by_head", "nn.LatentAttention.placements"}
NOT_CONSTRUCTED = {"Batch", "KVCache", "LatentCache", "backends.Call"}


def encoded(x):
    numbers = [float(f"{value:.7g}") for value in np.float64(x).ravel()]
    return {"dtype": str(x.dtype), "shape": list(x.shape), "values": numbers}


def has_signature(name, x):
    is_ours = getattr(x, "__module__", "").startswith("jax_paged_attn")
    return is_ours and callable(x) and name not in NOT_CONSTRUCTED


def record():
    from tests.support import released

    models, caches = {}, {}
    for name in released.MODELS:
        shapes = released.abstract_parameters(name)
        params = {
            path: released.values(*x.shape, phase=i).astype(x.dtype)
            for i, (path, x) in enumerate(shapes.items())
        }
        models[name] = {
            "parameters": {path: encoded(x) for path, x in params.items()},
            "output": encoded(released.model_output(name, params)),
        }
    for name in released.CACHES:
        pages = released.written_pages(name)
        output = released.attention_over(name, pages)
        caches[name] = {"pages": [encoded(x) for x in pages], "output": encoded(output)}
    names = {
        name: released.parameters(x) if has_signature(name, x) else None
        for name, x in released.public_objects()
        if name not in INTERNAL
    }
    flags = released.command_flags()
    options = {name: encoded(released.attention_with(name)) for name in released.OPTIONS}
    return {"names": names, "flags": flags, "models": models, "caches": caches, "options": options}


def one_entry_a_line(sections):
    def lines(entries):
        return ",\n".join(f" {json.dumps(key)}: {json.dumps(x)}" for key, x in entries.items())

    return "{" + ",\n".join(f'"{name}": {{\n{lines(x)}\n}}' for name, x in sections.items()) + "}\n"


with tempfile.TemporaryDirectory() as folder:
    archive = subprocess.check_output(
        ["git", "archive", RELEASE, "jax_paged_attn", "pallas_kernels"]
    )
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    sys.path.insert(0, folder)
    recorded = record()
    assert sys.modules["jax_paged_attn"].__file__.startswith(folder)
Path(__file__).with_name("released.json").write_text(one_entry_a_line(recorded))
