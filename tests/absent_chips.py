"""The compilers for absent chips, as tests use them."""

import os
import re

import jax
import pytest

from jax_paged_attn.diagnostics import chips


def require(chip):
    """Without the chip's compiler a test skips, unless REQUIRE_COMPILERS names its kind."""
    reason = chips.missing_compiler(chip)
    if not reason and chip != "cpu" and jax.config.jax_platforms != "cpu":
        reason = "compiling for absent chips needs JAX_PLATFORMS=cpu"
        if jax.default_backend() != "cpu":
            pytest.skip(reason)
    if reason:
        kind = "tpu" if chip in chips.TPUS else "gpu"
        (pytest.fail if kind in os.environ.get("REQUIRE_COMPILERS", "") else pytest.skip)(reason)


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
