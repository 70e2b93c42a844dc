"""Compiles for any GPU from one process, and keeps what Mosaic and ptxas print.

Mosaic binds a process to the first architecture that it compiles for. So a program is lowered
here, and then compiled in a child process for that architecture, which stays for the next one.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import uuid
from typing import NamedTuple

import pytest

from jax_paged_attn.diagnostics import chips
from pallas_kernels.pages import round_up
from tests import ROOT
from tests.emulator.launch import read_launch
from tests.support import absent_chips

_DUMPS = "MOSAIC_GPU_DUMP_PTX", "MOSAIC_GPU_DUMP_PTXAS", "MOSAIC_GPU_DUMP_HOST_LLVM"


class Compiled(NamedTuple):
    """With the methods of a `jax.stages.Compiled` that the tests use."""

    hlo: str
    temp_size_in_bytes: int
    alias_size_in_bytes: int
    printed: str

    def as_text(self):
        return self.hlo

    def memory_analysis(self):
        return self

    @property
    def ptx(self):
        """One for each kernel, like `launches`."""
        return re.findall(r"^\.version .*?^}\n(?:\t\.[^\n]*\n)*", self.printed, re.M | re.S)

    @property
    def launches(self):
        host_code = re.findall(r"^; ModuleID .*?^}$", self.printed, re.M | re.S)
        return [read_launch(llvm) for llvm in host_code]


def compile_for_gpu(chip, jitted, *args):
    """Fails if it takes over a minute, or if the chip could not launch a kernel."""
    absent_chips.require(chip)
    with absent_chips.time_limit() as count_seconds:
        with chips.targeting(chip) as place:
            module = jitted.lower(*place(args)).as_text(debug_info=True)
        child = _child(chip)
        try:
            pickle.dump(_with_new_hashes(module), child.stdin)
            child.stdin.flush()
            result, seconds = pickle.load(child.stdout)
        except BaseException as error:  # Its next answer would be to this request.
            child.kill()
            _child.cache_clear()
            if isinstance(error, EOFError) and child.wait() == -signal.SIGPROF:
                pytest.fail(f"the compiler for {chip} took more than a minute of CPU time")
            raise
        count_seconds(seconds)
    if isinstance(result, str):
        raise RuntimeError(f"the compiler failed for {chip}: {result}")
    compiled = Compiled(*result)
    static = max(map(int, re.findall(r"(\d+) bytes smem", compiled.printed)), default=0)
    room = (chips.GPUS[chip].smem_kib << 10) - round_up(static, 16)
    for launch in compiled.launches:  # ptxas never sees dynamic shared memory.
        assert launch.shared_bytes <= room, f"{chip} has too little shared memory for {launch}"
    return compiled


def _with_new_hashes(module):
    """Mosaic would neither compile nor print a kernel whose hash it has seen."""
    salt = uuid.uuid4().hex

    def renamed(found):
        return f'kernel_hash = "{hashlib.md5((salt + found[0]).encode()).hexdigest()}"'

    return re.sub(r'kernel_hash = "(?:[^"\\]|\\.)*"', renamed, module)


@functools.cache
def _child(chip):
    return subprocess.Popen(
        [sys.executable, "-m", __name__, chip],
        cwd=ROOT,
        env=os.environ | chips.ENVIRONMENT | dict.fromkeys(_DUMPS, "1"),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )


def _compile(chip, module):
    from jax._src import compiler
    from jax._src.interpreters import mlir
    from jax._src.lib import xla_client

    device = chips.device(chip)
    options = compiler.get_compile_options(num_replicas=1, num_partitions=1)
    with tempfile.TemporaryFile("w+") as printed, mlir.make_ir_context():
        os.dup2(printed.fileno(), 1)
        devices = xla_client.DeviceList((device,))
        executable = device.client.compile(mlir.ir.Module.parse(module), devices, options)
        ctypes.CDLL(None).fflush(None)
        printed.seek(0)
        memory, (hlo,) = executable.get_compiled_memory_stats(), executable.hlo_modules()
        sizes = memory.temp_size_in_bytes, memory.alias_size_in_bytes
        return hlo.to_string(), *sizes, printed.read()


def _serve(chip):
    """Until the parent ends. An answer is a `Compiled`'s fields or an error, and the CPU time."""
    import jax.experimental.mosaic.gpu  # noqa: F401  It tells the compiler where CUDA's tools are.

    answers = os.fdopen(os.dup(1), "wb")
    with contextlib.suppress(EOFError):
        while module := pickle.load(sys.stdin.buffer):
            began = absent_chips.cpu_seconds()
            signal.setitimer(signal.ITIMER_PROF, absent_chips.MOST_COMPILE_SECONDS)  # Ends it.
            try:
                result = _compile(chip, module)
            except Exception as error:
                result = str(error)
            pickle.dump((result, absent_chips.cpu_seconds() - began), answers)
            answers.flush()


if __name__ == "__main__":
    _serve(sys.argv[1])
