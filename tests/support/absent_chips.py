"""The compilers for absent chips, as tests use them."""

import contextlib
import os
import re
import signal

import jax
import pytest

from jax_paged_attn.diagnostics import chips

MOST_COMPILE_SECONDS = 60  # Of CPU time, which a busy machine does not stretch.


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


def cpu_seconds():
    """Of this process and of the children that have ended, such as ptxas."""
    return sum(os.times()[:4])


@contextlib.contextmanager
def time_limit(seconds=MOST_COMPILE_SECONDS):
    """Stops and fails a slow compilation. Yields a function that counts other processes' time.

    Mosaic's layout inference is a search, which can run on and on where it has no solution.
    """

    def fail(*_):
        pytest.fail(f"the compilation took more than {seconds} s of CPU time")

    began, elsewhere = cpu_seconds(), []
    handler = signal.signal(signal.SIGPROF, fail)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield elsewhere.append
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
    if cpu_seconds() - began + sum(elsewhere) > seconds:
        fail()


def compile_for(chip, jitted, *args):
    """In this process, which can take only one GPU architecture: `gpu_compiler` takes any."""
    require(chip)
    with time_limit():
        return chips.compile_for(chip, jitted, *args)


def kernels_in(compiled):
    """The names of our Pallas kernels in an executable, one for each call."""
    return sorted(name for name, _ in chips.kernel_calls(compiled))


def ptxas_complaints(log):
    """The lines of ptxas's report that tell of spills or of lost performance."""
    return re.findall(r"^.*(?:[1-9]\d* bytes spill|warning|Performance Loss).*$", log, re.M)
