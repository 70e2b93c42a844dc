"""The backward pass's rows of `gpu_counts`: its loops beside attention_mgpu's, and its memory."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jax_paged_attn as jpa
from benchmarks import sass
from benchmarks.sass_loops import Trip, matmul_trips
from benchmarks.sizes import MODELS
from jax_paged_attn.diagnostics import chips

_MODEL = MODELS["Llama-3-8B"]
_SEQS, _LENGTH = 4, 4096


def _arrays(*leading: int, dtype: str) -> list[Any]:
    """Q, K, V and dO."""
    heads = _MODEL.num_heads, _MODEL.num_kv_heads, _MODEL.num_kv_heads, _MODEL.num_heads
    return [jax.ShapeDtypeStruct((*leading, n, _MODEL.head_dim), dtype) for n in heads]


def training_step(max_seqs: int = _SEQS) -> tuple[Any, ...]:
    """The jitted output and gradients of causal `ragged_attention`, and then its arguments."""

    def step(q: Any, k: Any, v: Any, d_out: Any, lengths: Any) -> Any:
        batch = jpa.Batch.unpaged(lengths, max_tokens=len(q))
        out, pull_back = jax.vjp(functools.partial(jpa.ragged_attention, batch=batch), q, k, v)
        return out, pull_back(d_out)

    lengths = jax.ShapeDtypeStruct((max_seqs,), jnp.int32)
    return jax.jit(step), *_arrays(_SEQS * _LENGTH, dtype="bfloat16"), lengths


def _peer_kernel(name: str) -> sass.Kernel:
    """One of attention_mgpu's two, which have no names, in our blocks. It has no causal form."""
    from jax.experimental.pallas.ops.gpu import attention_mgpu

    blocks = {"block_q_dq": 64, "block_kv_dq": 128, "block_q_dkv": 64, "block_kv_dkv": 64}
    config = attention_mgpu.TuningConfig(64, 128, 2, compute_wgs_bwd=2, **blocks)  # type: ignore[arg-type]

    def gradients(q: Any, k: Any, v: Any, d_out: Any, out: Any, lse: Any) -> Any:
        d_q, *d_kv = attention_mgpu._attention_bwd(config, False, (q, k, v, out, lse), d_out)
        return d_q if name == "dq" else d_kv

    arrays = _arrays(_SEQS, _LENGTH, dtype="float16")
    lse = jax.ShapeDtypeStruct((_SEQS, _MODEL.num_heads, _LENGTH), jnp.float32)
    (kernel,) = sass.compile_kernels("sm_90a", jax.jit(gradients), *arrays, arrays[0], lse)
    return kernel


def _costs(kernel: sass.Kernel) -> list[float]:
    """A warp's instructions for each MFLOP, in the loops that sum a gradient, cheapest first."""
    trips: list[Trip] = matmul_trips(kernel.code)
    most = max(trip.flops for trip in trips)
    return sorted(1e6 * len(trip.path) / trip.flops for trip in trips if trip.flops == most)


class LoopsCase(NamedTuple):
    chip: str

    @property
    def label(self) -> str:
        return f"{self.chip} backward"

    def lines(self, verbose: bool) -> Iterator[str]:
        ours = {kernel.name: kernel for kernel in sass.compile_kernels(self.chip, *training_step())}
        for name in "dq", "dkv":
            kernel, beside = ours[f"ragged_{name}"], " | "
            unmasked, masked = _costs(kernel)
            if self.chip == "sm_90a":
                (peer,) = _costs(_peer_kernel(name))
                beside = f"{peer:.0f} | {unmasked / peer:.2f}"
            cells = f"{unmasked:.0f} | {beside} | {masked:.0f} | {kernel.spill_bytes}"
            yield f"| {self.label}: {name} | {cells} |"
            yield from kernel.warnings
            if verbose:
                yield from (f"    {instruction}" for instruction in kernel.code)


class MemoryCase(NamedTuple):
    max_seqs: int
    chip: str = "sm_90a"

    @property
    def label(self) -> str:
        return f"{self.chip} training, {self.max_seqs} sequences"

    def lines(self, verbose: bool) -> Iterator[str]:
        step, *arguments = training_step(self.max_seqs)
        memory = chips.compile_for(self.chip, step, *arguments).memory_analysis()
        inputs = sum(math.prod(x.shape) * x.dtype.itemsize for x in arguments[:3])
        temporary = memory.temp_size_in_bytes
        yield f"| {self.label} | {temporary / 2**20:.0f} | {temporary / inputs:.2f} |"


TABLES: dict[tuple[str, ...], list[Any]] = {
    (
        *("Backward loop", "Instructions for each MFLOP", "attention_mgpu's", "Ratio"),
        *("In masked blocks", "Spilled bytes"),
    ): [LoopsCase("sm_90a"), LoopsCase("sm_80")],
    ("Both passes", "Temporary MiB", "Over Q, K and V"): [MemoryCase(4), MemoryCase(256)],
}
