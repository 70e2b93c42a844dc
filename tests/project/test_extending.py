"""The recipe for adding an option works, when its snippets are put into a copy of the package."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests import ROOT

# For each snippet of the recipe: its file, and the text that it goes before.
PLACES = [
    ("jax_paged_attn/options.py", "    sqrt_alibi: Annotated["),
    ("pallas_kernels/variant.py", "\n\nclass PerRow("),
    ("pallas_kernels/variant.py", "        if cap is not None:\n"),
    ("jax_paged_attn/backends/reference.py", "    if call.logits_soft_cap is not None:\n"),
]
# The made-up option does what `q_scale` does.
PROGRAM = """
import jax
jax.config.update("jax_num_cpu_devices", 2)
import numpy as np
from flax import nnx
import jax_paged_attn as jpa

x, gain = np.random.default_rng(0).standard_normal((4, 16), np.float32), [0.25, 3.0]
batch = jpa.Batch.create([4], [4], [[0]], page_size=4)

def run(built, mesh=None, **given):
    layer = jpa.nn.PagedAttention(16, num_heads=2, rngs=nnx.Rngs(0), **built)
    cache = layer.init_cache(num_pages=1, page_size=4, mesh=mesh)
    return jax.jit(lambda: layer(x, cache, batch, **given)[0])()

want = run({}, q_scale=gain, implementation="reference")
mesh = jax.sharding.Mesh(jax.devices(), ("model",))
for got in run({}, head_gain=gain, implementation="reference"), run({"head_gain": gain}, mesh):
    np.testing.assert_allclose(got, want, atol=1e-5)
"""


@pytest.mark.slow
def test_the_recipe_for_an_option_works(tmp_path):
    for package in "jax_paged_attn", "pallas_kernels":
        shutil.copytree(ROOT / package, tmp_path / package)
    snippets = re.findall(r"```py\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.S)
    for snippet, (name, following) in zip(snippets, PLACES, strict=True):
        source = (tmp_path / name).read_text()
        assert source.count(following) == 1, (name, following)
        (tmp_path / name).write_text(source.replace(following, snippet + following))
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "JAX_PLATFORMS": "cpu"}
    run = subprocess.run(
        [sys.executable, "-c", PROGRAM],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
