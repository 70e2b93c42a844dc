"""The machine code (SASS) of Mosaic GPU kernels, from the real compiler and with no GPU.

    (kernel,) = compile_kernels("sm_90a", jitted, *args)
    trip = sass_loops.steady_trip(kernel.code)
    print(len(trip.path), count_kinds(trip.path), kernel.registers, kernel.spill_bytes)

Mosaic prints a kernel only when it first compiles it, and a process can compile for one
architecture. So use a fresh process, with `chips.ENVIRONMENT` set.
"""

import collections
import contextlib
import ctypes
import dataclasses
import os
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple
from unittest import mock

from jax_paged_attn.common import compat
from jax_paged_attn.diagnostics import chips
from pallas_kernels.pages import round_up

_DUMPS = "MOSAIC_GPU_DUMP_PTX", "MOSAIC_GPU_DUMP_PTXAS", "MOSAIC_GPU_DUMP_SASS"
_REGISTERS_ON_A_MULTIPROCESSOR = 65536
_RESERVED_BYTES = 1024  # The shared memory that CUDA adds to each thread block's.

# The opcodes of each kind, without their modifiers. The rest are "other".
KINDS = {
    "matmul": "HGMMA QGMMA IGMMA HMMA QMMA IMMA UTCHMMA",
    "float": "FFMA FFMA2 FMUL FMUL2 FADD FADD2 FMNMX FMNMX3",
    "exp": "MUFU",
    "convert": "F2F F2FP F2I I2F I2FP",
    "half": "HADD2 HMUL2 HFMA2",
    "shared": "LDS LDSM STS STSM",
    "tmem": "LDTM STTM",
    "copy": "UTMALDG UBLKCP LDGSTS",
    "global": "LDG STG",
    "spill": "LDL STL",
    "sync": "BAR SYNCS WARPGROUP WARPSYNC DEPBAR LDGDEPBAR FENCE MEMBAR",
}
_KIND_OF = {opcode: kind for kind, opcodes in KINDS.items() for opcode in opcodes.split()}


class Instruction(NamedTuple):
    address: int
    predicate: str  # Such as "@!P0", or empty.
    opcode: str  # With its modifiers: "HMMA.16816.F32.BF16".
    operands: str
    target: int | None  # For a branch, the index of the instruction that it goes to.

    def __str__(self) -> str:
        return f"{self.address:05x} {self.predicate:>6} {self.opcode} {self.operands}"

    @property
    def base(self) -> str:
        return self.opcode.partition(".")[0]

    @property
    def kind(self) -> str:
        return _KIND_OF.get(self.base, "other")

    @property
    def flops(self) -> int:
        """One warp's share of a matmul's."""
        if self.kind != "matmul":
            return 0
        if shape := re.match(r"\wGMMA\.64x(\d+)x(\d+)", self.opcode):
            return 2 * 16 * int(shape[1]) * int(shape[2])
        if shape := re.match(r"\wMMA\.168(\d+)", self.opcode):
            return 2 * 16 * 8 * int(shape[1])
        if self.base == "UTCHMMA":  # Its shape is in a register, so these are our kernel's.
            is_pv = self.operands.startswith("tmem")
            return 2 * 32 * (128 if is_pv else 64) * 16
        raise ValueError(f"cannot read the shape of {self.opcode}")


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str
    code: list[Instruction]
    threads: int
    registers: int  # Of each thread at the launch. Warpgroups may trade them later.
    spill_bytes: int  # Stored and loaded, anywhere in the kernel.
    shared_bytes: int
    warnings: list[str]  # From ptxas, such as that it had to serialize the wgmmas.

    def blocks_that_fit(self, chip: str) -> int:
        """How many thread blocks a multiprocessor has the registers and shared memory for."""
        shared = (chips.GPUS[chip].smem_kib << 10) + _RESERVED_BYTES
        return min(
            _REGISTERS_ON_A_MULTIPROCESSOR // (round_up(self.registers, 8) * self.threads),
            shared // (round_up(self.shared_bytes, 128) + _RESERVED_BYTES),
        )


def count_kinds(code: Iterable[Instruction]) -> collections.Counter[str]:
    return collections.Counter(instruction.kind for instruction in code)


def parse(listing: str) -> list[Instruction]:
    """One kernel's instructions, from nvdisasm's listing."""
    labels: dict[str, int] = {}
    found: list[tuple[str, ...]] = []
    for line in listing.splitlines():
        if label := re.match(r"\s*(\.L\w+):", line):
            labels[label[1]] = len(found)
        elif parts := re.match(r"\s*/\*(\w{4,})\*/\s+(@\S+|)\s*([A-Z][\w.]*)\s*(.*?)\s*;", line):
            found.append(parts.groups())

    def target(opcode: str, operands: str) -> int | None:
        return labels[_find(r"\.L\w+", operands)] if opcode.startswith("BRA") else None

    return [Instruction(int(at, 16), p, op, args, target(op, args)) for at, p, op, args in found]


def compile_kernels(chip: str, jitted: Any, *args: Any) -> list[Kernel]:
    """The Mosaic kernels of `jitted(*args)`, each with a name of its own, compiled for `chip`."""
    import jax.experimental.mosaic.gpu  # noqa: F401  It tells the compiler where CUDA's tools are.

    with tempfile.TemporaryFile("w+") as file:
        with _dumping_to(file), compat.gpu_launches() as launches:
            chips.compile_for(chip, jitted, *args)
        file.seek(0)
        dump = file.read()
    if len(dict(launches)) != len(set(launches)):
        raise ValueError(f"different kernels share a name, which the dump goes by: {launches}")
    return [_read_kernel(dump, name, size) for name, size in dict(launches).items()]


@contextlib.contextmanager
def _dumping_to(file: IO[str]) -> Iterator[None]:
    """Mosaic prints its dumps from C++, to the process's standard output."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(file.fileno(), 1)
    try:
        with mock.patch.dict(os.environ, dict.fromkeys(_DUMPS, "1")):
            yield
    finally:
        ctypes.CDLL(None).fflush(None)
        os.dup2(stdout, 1)
        os.close(stdout)


def _read_kernel(dump: str, launch: str, dynamic_bytes: int) -> Kernel:
    entry = rf"{re.escape(launch)}_kernel(?:_\d+)?"
    if not re.search(rf"^\.text\.{entry}:", dump, re.M):
        raise RuntimeError(
            f"Mosaic printed no SASS for {launch}: either nvidia-cuda-nvdisasm is not installed, "
            "or this process has compiled the kernel before"
        )
    log = _find(rf"(?s)Compiling entry function '{entry}'.*?Compile time", dump)
    static_bytes = sum(map(int, re.findall(r"(\d+) bytes smem", log)))
    return Kernel(
        name=launch.removesuffix("_mosaic_gpu"),
        code=parse(_find(rf"(?ms)^\.text\.{entry}:.*?(?=^//-----|\Z)", dump)),
        threads=int(_find(rf"(?s)\.entry {entry}\(.*?\.(?:max|req)ntid (\d+)", dump)),
        registers=int(_find(r"Used (\d+) registers", log)),
        spill_bytes=sum(map(int, re.findall(r"(\d+) bytes spill", log))),
        shared_bytes=dynamic_bytes + static_bytes,
        warnings=re.findall(rf"(?m)^ptxas.*(?:warning|Performance Loss).*{entry}.*$", dump),
    )


def _find(pattern: str, text: str) -> str:
    """The first match, or its group if it has one. The formats are undocumented, so none raises."""
    if not (found := re.search(pattern, text)):
        raise ValueError(f"the compiler's output has nothing like {pattern}")
    return found[found.lastindex or 0]
