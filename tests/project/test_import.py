"""Importing the package is quiet and light."""

import subprocess
import sys

import pytest

from tests import ROOT

pytestmark = pytest.mark.every_jax

PROGRAM = """
import sys, jax_paged_attn
from jax._src import xla_bridge
print(xla_bridge.backends_are_initialized(), *sys.modules)
"""
LATER = {"jax.experimental.pallas", "matplotlib", "transformers", "huggingface_hub", "tqdm"}


def test_importing_starts_no_device_and_loads_no_extra():
    run = subprocess.run([sys.executable, "-c", PROGRAM], cwd=ROOT, capture_output=True, text=True)
    started, *modules = run.stdout.split()
    assert (started, run.stderr) == ("False", "")
    assert "jax_paged_attn" in modules and not LATER & set(modules)
