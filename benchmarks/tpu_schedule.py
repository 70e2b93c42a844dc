"""Counts VLIW bundles in our TPU kernels and in JAX's ragged_paged_attention. Needs no TPU.

The shapes are Llama-3-8B's heads, or DeepSeek-V3's latents, in bfloat16. A bundle takes about a
cycle, but these are the compiler's plans and not times: they leave out HBM's latency and bandwidth.
"""

import argparse
import functools
import math
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import jax

import jax_paged_attn as jpa
from benchmarks.bundles import Loop, dump_settings, schedule
from benchmarks.worker import Worker
from benchmarks.workloads import Workload
from jax_paged_attn.backends.call import describe_call
from jax_paged_attn.diagnostics import chips
from pallas_kernels.tpu.config import ROW_TILE, TPUConfig, units_to_unroll, write_rows

HEADS, KV_HEADS, DIM = 32, 8, 128
LATENT_HEADS, LATENT_DIM, ROPE_DIM = 128, 512, 64
TOKENS, SEQS, CONTEXT = 512, 64, 8192
_KERNELS = "paged_", "plan_tiles"
_TILE = 128, 512  # The queries and keys that prefill figures are scaled to.
_EDGE_KEYS = 256  # Our kernel takes a masked tile in subblocks of this many keys.
# Whole prompts: their tokens, and how many of those go in a call.
PROMPTS = {
    "a prompt of 512": (512, 512),
    "a prompt of 8192, in chunks of 512": (8192, 512),
    "a prompt of 8192, in one call": (8192, 8192),
}


class Peaks(NamedTuple):
    """A chip's peak rates per cycle: its published rates, divided by the clock that they imply."""

    hbm_bytes: float
    mxu_flops: int  # At heads of 128, which fill half of a 256 x 256 MXU.
    full_mxu_flops: int


PEAKS = {
    "v5e": Peaks(819e9 / 1.5e9, 131072, 131072),
    "v6e": Peaks(1640e9 / 1.75e9, 262144, 524288),
    "tpu7x": Peaks(3700e9 / 2.2e9, 262144, 524288),
}
Figures = dict[str, float]


def _array(*shape: int, dtype: str = "bfloat16") -> Any:
    return jax.ShapeDtypeStruct(shape, dtype)


def _paged(page_size: int, mode: Any, tokens: int = TOKENS) -> tuple[jpa.KVCache, jpa.Batch]:
    sizes = {"num_pages": 8192, "page_size": page_size, "num_kv_heads": KV_HEADS, "head_dim": DIM}
    padding = {"max_tokens": tokens, "max_seqs": SEQS, "max_pages": CONTEXT // page_size}
    cache = jax.eval_shape(lambda: jpa.KVCache.create(**sizes))  # type: ignore[arg-type]
    return cache, jpa.Batch.create([], [], [], page_size=page_size, mode=mode, **padding)  # type: ignore[arg-type]


@jax.jit
def _attend(cache: jpa.KVCache, batch: jpa.Batch, q: jax.Array) -> jax.Array:
    """`q` and the output may be `[tokens, heads * dim]`, as between a model's projections."""
    return jpa.paged_attention(q.reshape(len(q), HEADS, DIM), cache, batch).reshape(q.shape)


@functools.partial(jax.jit, donate_argnums=0)
def _write(cache: jpa.KVCache, batch: jpa.Batch, *rows: jax.Array) -> jpa.KVCache:
    k, v = (x.reshape(len(x), KV_HEADS, DIM) for x in rows)
    return jpa.write_kv(cache, k, v, batch)


def _config(chip: str, cache: jpa.KVCache, batch: jpa.Batch, heads: int = HEADS) -> TPUConfig:
    q = _array(batch.max_tokens, heads, cache.storage.format.q_dim)
    with chips.targeting(chip) as place:
        call = describe_call(*place((q, cache, batch)))
    return jpa.backends.MosaicTPU()._config(call, decode=batch.mode == "decode")


def _take(operations: dict[str, Loop], prefix: str) -> Loop:
    (name,) = (name for name in operations if name.startswith(prefix))
    return operations.pop(name)


def _glue(operations: dict[str, Loop]) -> int:
    for name, operation in operations.items():
        if operation.inner:
            raise ValueError(f"{name} has a loop, and the schedule does not say how long")
    return sum(operation.own for operation in operations.values())


def _planning(operations: dict[str, Loop]) -> tuple[int, int]:
    """The bundles of tile planning, which a model runs once for all its layers.

    Returns those per call, including the check of every sequence, and those per tile.
    """
    plan = _take(operations, "plan_tiles")
    sequence, step, empty = plan.children(3)
    return plan.own + SEQS * sequence.own + empty.own, sequence.children(1)[0].own + step.own


def ours_decode(chip: str, page_size: int) -> Figures:
    operands = _paged(page_size, "decode", SEQS)
    operations = schedule(chip, _attend, *operands, _array(SEQS, HEADS * DIM))
    return _decode_figures(operations, _config(chip, *operands), page_size)


def ours_latent_decode(chip: str, page_size: int) -> Figures:
    sizes = {"latent_dim": LATENT_DIM, "rope_dim": ROPE_DIM, "page_size": page_size}
    cache = jax.eval_shape(lambda: jpa.LatentCache.create(num_pages=8192, **sizes))  # type: ignore[arg-type]
    batch = _paged(page_size, "decode", SEQS)[1]
    q = (_array(SEQS, LATENT_HEADS, dim) for dim in (LATENT_DIM, ROPE_DIM))
    attend = jax.jit(functools.partial(jpa.mla_attention, scale=192**-0.5))
    operations = schedule(chip, attend, *q, cache, batch)
    # XLA pads Q and clears the output in loops, whose length the schedule does not give.
    kernels = {name: x for name, x in operations.items() if name.startswith(_KERNELS)}
    figures = _decode_figures(
        kernels, _config(chip, jpa.KVCache(cache.storage), batch, LATENT_HEADS), page_size
    )
    del figures["per call, glue included"]
    return {name.replace("KV token", "latent"): count for name, count in figures.items()}


def _decode_figures(operations: dict[str, Loop], config: TPUConfig, page_size: int) -> Figures:
    kernel = _take(operations, "paged_decode")
    (step,) = kernel.children(1)
    opening, sequence = step.children(2)
    (block,) = sequence.children(1)
    start, wait, edge = block.children(3)  # A whole block runs none of these.
    plan_call, plan_tile = _planning(operations)
    first_fetch = 2 * (opening.own + opening.children(1)[0].own * config.block_kv // page_size)
    return {
        "per KV token": block.own / config.block_kv,
        "per KV token, in a partly filled block": edge.own / config.block_kv_masked
        + (start.own + wait.own) / min(page_size, config.block_kv_masked),
        "per sequence": sequence.own + step.own / config.block_q + plan_tile,
        "per call, glue included": kernel.own + first_fetch + plan_call + _glue(operations),
    }


def ours_prefill(chip: str, page_size: int) -> Figures:
    operands = _paged(page_size, "extend")
    operations = schedule(chip, _attend, *operands, _array(TOKENS, HEADS * DIM))
    kernel, config = _take(operations, "paged_prefill"), _config(chip, *operands)
    (step,) = kernel.children(1)
    opening, tile = step.children(2)
    begin, block, end = tile.children(3)
    start, wait, trial, edge = block.children(4)
    scores = config.block_q * HEADS // KV_HEADS * config.block_kv
    trips = KV_HEADS // units_to_unroll(operands[0].storage.format, KV_HEADS, scores)
    edge.children(0)  # All heads are unrolled there.
    pages, parts = config.block_kv // page_size, config.block_kv // config.block_kv_masked
    to_tile = math.prod(_TILE) / (config.block_q * config.block_kv)
    plan_call, plan_tile = _planning(operations)
    first_fetch = 2 * (opening.own + opening.children(1)[0].own * pages)
    masked = block.own + parts * edge.own + pages * (start.own + wait.own)
    return {
        "per unmasked tile": (block.own + trips * trial.own) * to_tile,
        "per masked tile": masked * to_tile,
        "per 128 queries": step.own + tile.own + KV_HEADS * (begin.own + end.own) + plan_tile,
        "per call, glue included": kernel.own + first_fetch + plan_call + _glue(operations),
    }


def ours_write(chip: str, page_size: int) -> Figures:
    cache, batch = _paged(page_size, "extend")
    rows = [_array(TOKENS, KV_HEADS * DIM)] * 2
    operations = schedule(chip, _write, cache, batch, *rows)
    kernel = _take(operations, "paged_write")
    (step,) = kernel.children(1)
    stage, group = step.children(2)
    block = write_rows(cache.storage.format, _config(chip, cache, batch).chip, TOKENS) or math.nan
    run = sum(loop.own for loop in group.children(4))  # As if each run read its row tile.
    return {
        "per token of K and V, in prefill": (stage.own + run) / ROW_TILE
        + (step.own + group.own) / block,
        "per token of K and V, in decode": stage.own / ROW_TILE
        + run
        + group.own * ROW_TILE / (2 * block),
        "per call, glue included": kernel.own + _glue(operations),
    }


def ours_relayout(chip: str, page_size: int) -> Figures:
    """The relayout copies that XLA adds when operands are stored as `[tokens, heads, dim]`."""
    cache, batch = _paged(page_size, "extend")
    figures = {}
    for label, program, heads in (
        ("Q and the output", _attend, [HEADS]),
        ("K and V", _write, [KV_HEADS] * 2),
    ):
        by_head, flat = (
            schedule(chip, program, cache, batch, *(_array(TOKENS, *shape(n)) for n in heads))
            for shape in (lambda n: (n, DIM), lambda n: (n * DIM,))
        )
        with_copies, without = (
            _glue({name: x for name, x in operations.items() if not name.startswith(_KERNELS)})
            for operations in (by_head, flat)
        )
        figures[f"per token of {label}"] = (with_copies - without) / TOKENS
    return figures


def _peer(page_size: int, vmem_mib: int = 60, **blocks: int) -> tuple[Any, ...]:
    from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

    ints = (SEQS,), (SEQS, CONTEXT // page_size), (SEQS + 1,), (1,)
    return (
        jax.jit(
            functools.partial(ragged_paged_attention, vmem_limit_bytes=vmem_mib << 20, **blocks)
        ),
        _array(TOKENS, HEADS, DIM),
        _array(8192, page_size, 2 * KV_HEADS, DIM),
        *(_array(*shape, dtype="int32") for shape in ints),
    )


def _peer_loops(chip: str, page_size: int, queries: int, keys: int) -> tuple[int, ...]:
    """The bundles of a call, a block of queries, a sequence and a block of keys."""
    blocks = {"num_queries_per_block": queries, "num_kv_pages_per_block": keys // page_size}
    operations = schedule(chip, *_peer(page_size, **blocks))
    kernel = _take(operations, "ragged_paged_attention")
    (step,) = kernel.children(1)
    (sequence,) = step.children(1)
    (block,) = sequence.children(1)
    block.children(0)
    return kernel.own + _glue(operations), step.own, sequence.own, block.own


def peer_decode(chip: str, page_size: int) -> Figures:
    queries, keys = 8, 1024
    call, step, sequence, block = _peer_loops(chip, page_size, queries, keys)
    return {
        "per KV token": block / keys,
        "per sequence": sequence + step / queries,
        "per call, glue included": call,
    }


def peer_prefill(chip: str, page_size: int) -> Figures:
    call, step, sequence, block = _peer_loops(chip, page_size, *_TILE)
    return {
        "per unmasked tile": block,
        "per masked tile": block,
        "per 128 queries": step + sequence,
        "per call, glue included": call,
    }


def our_tiles(last_query: int, kv_len: int) -> tuple[int, float]:
    """The unmasked and masked tiles of the 128 queries up to a position, under a causal mask.

    Ours stops at the diagonal, and runs only the subblocks of that tile that hold a visible key.
    """
    unmasked, last_key = divmod(last_query, _TILE[1])
    return unmasked, (last_key // _EDGE_KEYS + 1) * _EDGE_KEYS / _TILE[1]


def peer_tiles(last_query: int, kv_len: int) -> tuple[int, float]:
    """JAX's kernel masks every tile, and goes on to the last key even past the diagonal."""
    return 0, math.ceil(kv_len / _TILE[1])


def _chunks(tokens: int, chunk: int) -> list[tuple[int, int]]:
    """The `q_len` and `kv_len` of each call."""
    return [
        (min(chunk, tokens - done), min(done + chunk, tokens)) for done in range(0, tokens, chunk)
    ]


def prompt_bundles(
    figures: Figures, tiles: Callable[[int, int], tuple[int, float]], tokens: int, chunk: int
) -> float:
    """A whole causal prompt's count, derived from a kernel's prefill figures and its tiling."""
    total = 0.0
    for q_len, kv_len in _chunks(tokens, chunk):
        total += figures["per call, glue included"]
        for first_query in range(kv_len - q_len, kv_len, _TILE[0]):
            unmasked, masked = tiles(min(first_query + _TILE[0], kv_len) - 1, kv_len)
            total += figures["per 128 queries"]
            total += unmasked * figures["per unmasked tile"] + masked * figures["per masked tile"]
    return total


def prompt_floor(chip: str, tokens: int, chunk: int) -> float:
    """For each call, the MXU's cycles for its visible keys or HBM's, whichever are more."""
    calls, peaks = (Workload("", (lengths,)) for lengths in _chunks(tokens, chunk)), PEAKS[chip]
    return sum(max(call.flops / peaks.mxu_flops, call.bytes / peaks.hbm_bytes) for call in calls)


def _with_prompts(figures: Figures, tiles: Callable[[int, int], tuple[int, float]]) -> Figures:
    return figures | {
        f"derived: {name}": prompt_bundles(figures, tiles, *sizes)
        for name, sizes in PROMPTS.items()
    }


def _seconds_to_compile(chip: str, jitted: Any, *args: Any) -> Figures:
    """The compile time, with tracing and lowering but not loading the compiler or Pallas."""
    import jax.experimental.pallas.tpu

    chips.compile_for(chip, jax.jit(lambda x: x + 1), _array(8))
    began = time.process_time()
    chips.compile_for(chip, jitted, *args)
    return {"CPU seconds for a mixed batch": time.process_time() - began}


def ours_compile(chip: str, page_size: int) -> Figures:
    operands = _array(TOKENS, HEADS, DIM), *_paged(page_size, "mixed")
    return _seconds_to_compile(chip, jax.jit(jpa.paged_attention), *operands)


def peer_compile(chip: str, page_size: int) -> Figures:
    """The compile time of JAX's kernel, with the blocks that it picks for `jax.devices()[0]`."""
    with mock.patch.object(jax, "devices", return_value=[chips.device(chip)]):
        return _seconds_to_compile(chip, *_peer(page_size, vmem_mib=120))


class ScheduleCase(NamedTuple):
    what: str
    chip: str
    page_size: int
    ours: Callable[[str, int], Figures]
    peer: Callable[[str, int], Figures] | None

    @property
    def label(self) -> str:
        return f"{self.what}, {self.chip}, page {self.page_size}"

    @property
    def floors(self) -> Figures:
        peaks, token_bytes = PEAKS[self.chip], 2 * 2 * KV_HEADS * DIM
        return {
            "per KV token": token_bytes / peaks.hbm_bytes,
            "per latent": max(
                2 * (LATENT_DIM + ROPE_DIM) / peaks.hbm_bytes,
                2 * LATENT_HEADS * (2 * LATENT_DIM + ROPE_DIM) / peaks.full_mxu_flops,
            ),
            "per unmasked tile": 4 * math.prod(_TILE) * HEADS * DIM / peaks.mxu_flops,
            "per token of K and V, in prefill": 2 * token_bytes / peaks.hbm_bytes,
            **{f"derived: {name}": prompt_floor(self.chip, *x) for name, x in PROMPTS.items()},
        }


CASES = [
    *(ScheduleCase("decode", chip, 128, ours_decode, peer_decode) for chip in PEAKS),
    ScheduleCase("decode", "v6e", 16, ours_decode, peer_decode),
    *(ScheduleCase("latent", chip, 128, ours_latent_decode, None) for chip in PEAKS),
    *(ScheduleCase("prefill", chip, 128, ours_prefill, peer_prefill) for chip in ("v5e", "v6e")),
    ScheduleCase("write", "v6e", 128, ours_write, None),
    ScheduleCase("relayout", "v6e", 128, ours_relayout, None),
    ScheduleCase("compile", "v6e", 128, ours_compile, peer_compile),
]


def _measure(count: Callable[[str, int], Figures], chip: str, page_size: int) -> dict[str, Any]:
    return {"status": "ok", "figures": count(chip, page_size)}


def _cell(value: float | None) -> str:
    return "" if value is None else f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def rows(case: ScheduleCase, ours: Figures, peer: Figures) -> Iterator[str]:
    """The case's lines of the table, from what was counted. `peer` may be empty."""
    if case.what == "prefill":
        ours, peer = _with_prompts(ours, our_tiles), peer and _with_prompts(peer, peer_tiles)
    for nth, (name, value) in enumerate(ours.items()):
        cells = map(_cell, (value, peer.get(name), case.floors.get(name)))
        yield f"| {' | '.join(['' if nth else case.label, name, *cells])} |"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="keep the cases whose label has this text")
    parser.add_argument("--no-peer", action="store_true", help="its prefill compiles for minutes")
    args = parser.parse_args(argv)
    if not (cases := [case for case in CASES if args.only in case.label]):
        parser.error(f"--only {args.only!r} matches no case")
    if missing := chips.missing_compiler("v6e"):
        parser.error(missing)

    print("| Case | Bundles | Ours | JAX's | Floor |\n|---|---|---|---|---|")
    for case in cases:
        counts = [case.ours, *([case.peer] if case.peer and not args.no_peer else [])]
        with tempfile.TemporaryDirectory() as folder:
            dumps = {} if case.what == "compile" else dump_settings(folder)  # They take time.
            with mock.patch.dict(os.environ, chips.ENVIRONMENT | dumps):
                worker = Worker(seconds=1800)
                results = [worker.run(900, _measure, f, case.chip, case.page_size) for f in counts]
                worker.close()
        for failure in (result for result in results if result["status"] != "ok"):
            raise SystemExit(f"{case.label}: {failure['note']}")
        ours, peer, *_ = *(result["figures"] for result in results), {}
        print(*rows(case, ours, peer), sep="\n", flush=True)
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
