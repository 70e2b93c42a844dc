"""Counts instructions, thread blocks and launches, ours and attention_mgpu's. Needs no GPU.

The shapes are Llama-3-8B's, and the kernels those that `implementation=None` picks. These are the
compiler's output and not times: they leave out every latency, and the memory's bandwidth.
"""

import argparse
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import jax

import jax_paged_attn as jpa
from benchmarks import backward_counts, sass
from benchmarks.gpu_launches import layer_launches
from benchmarks.gpu_work import shared_out
from benchmarks.sass_loops import Trip, matmul_trips, steady_trip
from benchmarks.sizes import MODELS
from benchmarks.worker import Worker
from benchmarks.workloads import Workload, workloads
from jax_paged_attn.diagnostics import chips

MODEL = MODELS["Llama-3-8B"]
CONTEXT = 4096
# The tokens and the sequences of a batch in each mode.
BATCHES = {"decode": (64, 64), "extend": (4 * CONTEXT, 4), "mixed": (2112, 64)}
_FLOAT8 = "float8_e4m3fn"
_COLUMNS = "matmul", "float", "exp", "convert", "shared"
_SECONDS = 600  # For one case.


def _batch(mode: Any, page_size: int = 64) -> jpa.Batch:
    tokens, seqs = BATCHES[mode]
    padding: Any = {"max_tokens": tokens, "max_seqs": seqs, "max_pages": CONTEXT // page_size}
    return jpa.Batch.create([], [], [], page_size=page_size, mode=mode, **padding)


def ours(mode: str, page_size: int = 64, dtype: str = "bfloat16") -> tuple[Any, ...]:
    """A jitted call of `paged_attention`, and then its arguments."""
    batch = _batch(mode, page_size)
    heads: Any = {"num_kv_heads": MODEL.num_kv_heads, "head_dim": MODEL.head_dim}
    cache = jax.eval_shape(
        lambda: jpa.KVCache.create(num_pages=40000, page_size=page_size, dtype=dtype, **heads)
    )
    q = jax.ShapeDtypeStruct((batch.max_tokens, MODEL.num_heads, MODEL.head_dim), "bfloat16")
    return jax.jit(jpa.paged_attention), q, cache, batch


def peer() -> tuple[Any, ...]:
    """The same for JAX's FlashAttention-3, causal, on contiguous K and V and in float16."""
    from jax.experimental.pallas.ops.gpu import attention_mgpu

    config = attention_mgpu.TuningConfig(64, 128, max_concurrent_steps=2, causal=True)
    q, kv = (
        jax.ShapeDtypeStruct((4, CONTEXT, heads, MODEL.head_dim), "float16")
        for heads in (MODEL.num_heads, MODEL.num_kv_heads)
    )
    return jax.jit(functools.partial(attention_mgpu.attention, config=config)), q, kv, kv


class LoopCase(NamedTuple):
    what: str
    chip: str
    program: Callable[[], tuple[Any, ...]]

    @property
    def label(self) -> str:
        return f"{self.chip} {self.what}"

    def lines(self, verbose: bool) -> Iterator[str]:
        kernels = sass.compile_kernels(self.chip, *self.program())
        trips = [(kernel, trip) for kernel in kernels if (trip := steady_trip(kernel.code))]
        if not trips:
            raise RuntimeError(f"no loop has matmuls in {[kernel.name for kernel in kernels]}")
        for kernel, trip in trips:
            label = self.label if len(trips) == 1 else f"{self.label}: {kernel.name}"
            yield _row(label, *self._cells(kernel, trip))
            yield from kernel.warnings
            if verbose:
                yield from _listing(kernel, trip)

    def _cells(self, kernel: sass.Kernel, trip: Trip) -> Iterator[object]:
        kinds = sass.count_kinds(trip.path)
        yield trip.flops // (4 * MODEL.head_dim)  # Each score takes a row of K and a row of V.
        yield from (len(trip.path), len(trip.loop), *(kinds[kind] for kind in _COLUMNS))
        by_mma = any(instruction.base == "HMMA" for instruction in trip.path)
        yield f"{kinds['shared'] / kinds['matmul']:.2f}" if by_mma else ""
        yield from (kernel.registers, kernel.spill_bytes, kernel.blocks_that_fit(self.chip))


class LayerCase(NamedTuple):
    mode: str
    chip: str

    @property
    def label(self) -> str:
        return f"{self.chip} layer, {self.mode}"

    def lines(self, verbose: bool) -> Iterator[str]:
        added, besides = layer_launches(self.chip, MODEL, _batch(self.mode))
        yield _row(self.label, added.total(), besides)
        if verbose:
            yield from (f"{count:6} {name}" for name, count in added.items() if count)


class WorkCase(NamedTuple):
    workload: Workload
    max_seqs: int
    chip: str = "sm_90a"

    @property
    def label(self) -> str:
        return f"{self.chip} work, {self.workload.name}"

    def lines(self, verbose: bool) -> Iterator[str]:
        work = shared_out(self.chip, self.workload, self.max_seqs)
        launched = " + ".join(map(str, work.launched.values()))
        cells = launched, work.busy, f"{work.imbalance:.2f}", f"{work.reads:.2f}"
        yield _row(self.label, self.max_seqs, *cells)
        if verbose:
            yield from (f"{count:6} {name}" for name, count in work.launched.items())


def _planned_workloads() -> Iterator[tuple[Workload, int]]:
    """Those at Llama-3-8B's heads, each with as many rows as sequences. The mix also has more."""
    for workload in workloads():
        if (workload.page_size, workload.head_dim) == (64, MODEL.head_dim):
            yield workload, len(workload.lengths)
            if workload.name.startswith("mix"):
                yield workload, 256


def _listing(kernel: sass.Kernel, steady: Trip) -> Iterator[str]:
    yield f"    {kernel.name}: {kernel.threads} threads, {kernel.shared_bytes} bytes shared"
    for trip in matmul_trips(kernel.code):
        kinds = ", ".join(f"{n} {kind}" for kind, n in sass.count_kinds(trip.path).most_common())
        yield f"    the loop at {trip.path[0].address:05x} takes {len(trip.path)}: {kinds}"
    yield from (f"    {instruction}" for instruction in steady.path)


def _row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


# Each table's headings, and its cases. A case has a `label`, a `chip` and `lines(verbose)`.
TABLES: dict[tuple[str, ...], Sequence[Any]] = {
    (
        *("Steady loop", "Scores", "Instructions", "With every branch"),
        *(kind.capitalize() for kind in _COLUMNS),
        *("Shared for each `mma`", "Registers", "Spilled bytes", "Blocks that fit"),
    ): [
        LoopCase("JAX's attention_mgpu", "sm_90a", peer),
        LoopCase("prefill, bfloat16", "sm_90a", functools.partial(ours, "extend")),
        LoopCase("prefill, float8", "sm_90a", functools.partial(ours, "extend", dtype=_FLOAT8)),
        LoopCase("decode, page 64", "sm_90a", functools.partial(ours, "decode")),
        LoopCase("decode, page 16", "sm_90a", functools.partial(ours, "decode", 16)),
        LoopCase("decode, float8", "sm_90a", functools.partial(ours, "decode", dtype=_FLOAT8)),
        LoopCase("prefill", "sm_100a", functools.partial(ours, "extend")),
        LoopCase("decode", "sm_100a", functools.partial(ours, "decode")),
        LoopCase("prefill", "sm_80", functools.partial(ours, "extend")),
        LoopCase("prefill", "sm_89", functools.partial(ours, "extend")),
    ],
    (
        *("Work", "`max_seqs`", "Thread blocks launched", "Busy"),
        *("Busiest over an even share", "Reads of K and V"),
    ): [WorkCase(workload, seqs) for workload, seqs in _planned_workloads()],
    ("Launches", "In each layer", "Once a step"): [
        LayerCase("decode", "sm_90a"),
        LayerCase("mixed", "sm_90a"),
    ],
    **backward_counts.TABLES,
}


def _count(case: Any, verbose: bool) -> dict[str, Any]:
    return {"status": "ok", "lines": list(case.lines(verbose))}


def _in_a_fresh_process(case: Any, verbose: bool) -> list[str]:
    with mock.patch.dict(os.environ, chips.ENVIRONMENT):
        worker = Worker(_SECONDS)
        result = worker.run(_SECONDS, _count, case, verbose)
        worker.close()
    if result["status"] != "ok":
        raise SystemExit(f"{case.label}: {result.get('log', result['note'])}")
    return result["lines"]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", default=[""], help="keep the cases whose label has one of these texts"
    )
    parser.add_argument(
        "--list", action="store_true", help="list a trip's instructions, and a layer's kernels"
    )
    args = parser.parse_args(argv)
    labels = [case.label for cases in TABLES.values() for case in cases]
    for text in args.only:
        if not any(text in label for label in labels):
            parser.error(f"--only {text!r} matches none of: {'; '.join(labels)}")
    if missing := chips.missing_compiler("sm_90a"):
        parser.error(missing)

    for headings, cases in TABLES.items():
        if chosen := [case for case in cases if any(text in case.label for text in args.only)]:
            print(_row(*headings), "|---" * len(headings) + "|", sep="\n")
            for case in chosen:
                print(*_in_a_fresh_process(case, args.list), sep="\n", flush=True)
            print()
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
