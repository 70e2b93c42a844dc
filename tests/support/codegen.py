"""How the tests compile for the CPU, where most of their time and address space goes."""

import contextlib
from pathlib import Path
from unittest import mock

import jax
from jax._src import compiler

MAPS = Path("/proc/self/maps")
# Linux gives a process 65,530 memory mappings, and XLA crashes when they run out. A compiled
# program takes hundreds of them, and jax keeps it.
MAX_MAPPINGS = 30_000


@contextlib.contextmanager
def compiling(*, quickly):
    """XLA_FLAGS is read once and inherited, so it cannot choose for one test or one platform."""
    get_options, compiled = compiler.get_compile_options, False

    def choose(*args, backend=None, **kwargs):
        nonlocal compiled
        compiled = True
        options = get_options(*args, backend=backend, **kwargs)
        return quick(options) if quickly and backend and backend.platform == "cpu" else options

    try:
        with mock.patch.object(compiler, "get_compile_options", choose):
            yield
    finally:
        # Counting the mappings takes longer than most tests that compile nothing.
        if compiled and MAPS.exists() and MAPS.read_bytes().count(b"\n") > MAX_MAPPINGS:
            jax.clear_caches()


def quick(options):
    """No LLVM optimization, and XLA's plainer emitters: a quicker compile into slower code.

    It suits small programs only. Those emitters take many minutes on a model of 30 layers.
    """
    options.executable_build_options.debug_options.xla_backend_optimization_level = 0
    # Python has no setter for this one, so it is appended to the serialized options. The tags, from
    # the inside out: key, xla_backend_extra_options, debug_options, executable_build_options.
    extra = b"xla_cpu_disable_new_fusion_emitters"
    for tag in b"\x0a", b"\xa2\x1f", b"\x1a", b"\x1a":
        extra = tag + bytes([len(extra)]) + extra
    return type(options).ParseFromString(options.SerializeAsString() + extra)
