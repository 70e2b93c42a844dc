"""Compiles one layer for a chip that this machine lacks, and reports its use of memory."""

import dataclasses
import json
import os
import re
import subprocess
import sys
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_paged_attn.backends.selection import named_backend
from jax_paged_attn.common import checks, limits
from jax_paged_attn.common.units import in_units
from jax_paged_attn.diagnostics import chips

RESULT_PREFIX = "report: "
_LARGEST = {
    **dict.fromkeys(["num_heads", "num_kv_heads"], limits.MAX_HEADS),
    **dict.fromkeys(["head_dim", "v_head_dim"], limits.MAX_HEAD_DIM),
    **dict.fromkeys(["page_size", "max_kv_len"], limits.MAX_KV_LEN),
    "max_tokens": limits.MAX_TOKENS,
    "max_seqs": limits.MAX_SEQS,
}


class KernelReport(NamedTuple):
    name: str  # "write", "prefill" or "decode".
    on_chip_bytes: int  # VMEM of a TPU core, or shared memory of a GPU's thread block.
    registers: int | None = None  # On a GPU, for each thread.
    spilled_bytes: int | None = None


@dataclasses.dataclass(frozen=True)
class CompileReport:
    """The answer of `compile_report`. The last three fields are empty if there is an `error`."""

    target: str
    backend: str
    fallback: str | None  # Why `implementation=None` did not take the chip's kernels.
    error: str | None = None  # The backend's refusal, or the compiler's.
    kernels: tuple[KernelReport, ...] = ()
    temporary_bytes: int | None = None
    copies_cache: bool | None = None

    @property
    def compiles(self) -> bool:
        return self.error is None

    def __str__(self) -> str:
        why = f" ({self.fallback})" if self.fallback else ""
        rows = [("target", self.target), ("backend", self.backend + why)]
        rows.append(("compiles", "yes" if self.compiles else f"no: {self.error}"))
        for kernel in self.kernels:
            use = f"{in_units(kernel.on_chip_bytes)} of VMEM"
            if kernel.registers is not None:
                use = (
                    f"{in_units(kernel.on_chip_bytes)} of shared memory, {kernel.registers} "
                    f"registers, {kernel.spilled_bytes} bytes spilled"
                )
            rows.append((f"{kernel.name} kernel", use))
        if self.temporary_bytes is not None:
            rows.append(("temporary memory", in_units(self.temporary_bytes)))
            rows.append(("cache", "COPIED" if self.copies_cache else "updated in place"))
        return "\n".join(f"{name:17} {value}" for name, value in rows)


def compile_report(
    target: str,
    *,
    num_heads: int,
    num_kv_heads: int,
    head_dim: int,
    v_head_dim: int | None = None,
    dtype: DTypeLike = jnp.bfloat16,
    cache_dtype: DTypeLike | None = None,
    page_size: int | None = None,
    max_tokens: int = 512,
    max_seqs: int = 64,
    max_kv_len: int = 8192,
    mode: str = "mixed",
    implementation: str | None = None,
) -> CompileReport:
    """Compiles `write_kv` and `paged_attention` for `target`, with the cache donated.

    The compiler runs in a process of its own, so this one needs no set-up and starts no device.

    Args:
        target: A TPU generation (v4, v5e, v5p, v6e, tpu7x), a GPU architecture (sm_75, sm_80,
            sm_86, sm_89, sm_90a, sm_100a, sm_103a, sm_120a), or cpu.
        cache_dtype: `dtype` by default; it may be 8-bit.
        page_size: 128 for a TPU by default, and else 64.
        implementation: A backend's name. None takes the one that a call on that chip would.

    Raises:
        ImportError: The chip's compiler is not installed.
    """
    checks.one_of("target", target, chips.CHIPS)
    checks.one_of("mode", mode, ("mixed", "decode", "extend"))
    if implementation is not None:
        checks.instance("implementation", implementation, str)
        named_backend(implementation)
    sizes = {
        "num_heads": num_heads,
        "num_kv_heads": num_kv_heads,
        "head_dim": head_dim,
        "v_head_dim": head_dim if v_head_dim is None else v_head_dim,
        "page_size": (128 if target in chips.TPUS else 64) if page_size is None else page_size,
        "max_tokens": max_tokens,
        "max_seqs": max_seqs,
        "max_kv_len": max_kv_len,
    }
    request: dict[str, Any] = {
        name: checks.integer(name, size, maximum=_LARGEST[name]) for name, size in sizes.items()
    }
    limits.check_table(max_seqs, -(-max_kv_len // request["page_size"]))
    if num_heads % num_kv_heads:
        raise ValueError(f"num_heads {num_heads} is no multiple of num_kv_heads {num_kv_heads}")
    request |= {"target": target, "mode": mode, "implementation": implementation}
    request["dtype"] = checks.float_dtype("dtype", dtype).name
    request["cache_dtype"] = checks.stored_dtype(
        "cache_dtype", dtype if cache_dtype is None else cache_dtype
    ).name
    if missing := chips.missing_compiler(target):
        raise ImportError(missing)
    return _in_a_process(request)


def _in_a_process(request: dict[str, Any]) -> CompileReport:
    settings = {"PYTHONPATH": os.pathsep.join(sys.path), "MOSAIC_GPU_DUMP_PTXAS": "1"}
    run = subprocess.run(
        [sys.executable, "-m", "jax_paged_attn.diagnostics.compiler", json.dumps(request)],
        env=os.environ | chips.ENVIRONMENT | settings,
        capture_output=True,
        text=True,
    )
    _, found, result = run.stdout.rpartition(RESULT_PREFIX)
    if run.returncode or not found:
        last_line = run.stderr.strip().rpartition("\n")[2]
        raise RuntimeError(
            f"the compiler's process ended with status {run.returncode}: {last_line}"
        )
    fields = json.loads(result.splitlines()[0])
    kernels = tuple(_with_registers(KernelReport(*k), run.stdout) for k in fields["kernels"])
    return CompileReport(**fields | {"kernels": kernels})


def _with_registers(kernel: KernelReport, ptxas_log: str) -> KernelReport:
    pattern = rf"properties for paged_{kernel.name}.*?(\d+) bytes spill stores.*?Used (\d+) reg"
    if found := re.search(pattern, ptxas_log, re.S):
        return kernel._replace(registers=int(found[2]), spilled_bytes=int(found[1]))
    return kernel
