"""The compilers for absent chips, as tests use them."""

import os
import re

import jax
import pytest

from jax_paged_attn.diagnostics import chips


def require(chip):
    """Without the chip's compiler a test skips, but in CI it fails."""
    if chip != "cpu" and jax.default_backend() != "cpu":
        pytest.skip("compiling for absent chips needs JAX_PLATFORMS=cpu")
    if reason := chips.missing_compiler(chip):
        (pytest.fail if os.environ.get("REQUIRE_COMPILERS") else pytest.skip)(reason)


def targeting(chip):
    require(chip)
    return chips.targeting(chip)


def compile_for(chip, jitted, *args):
    require(chip)
    return chips.compile_for(chip, jitted, *args)


def kernels_in(compiled):
    """The names of our Pallas kernels in an executable, one for each call."""
    return sorted(name for name, _ in chips.kernel_calls(compiled))


def ptxas_complaints(log):
    """The lines of ptxas's report that tell of spills or of lost performance."""
    return re.findall(r"^.*(?:[1-9]\d* bytes spill|warning|Performance Loss).*$", log, re.M)
