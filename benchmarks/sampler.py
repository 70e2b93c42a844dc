"""The sampler's passes over the vocabulary, a sampled step's CUDA graphs, and its cost on a CPU.

The first two are counted in programs that are compiled for an H100, which need not be present.
They are not times. Each stands beside the same with bisection, which is the route of a TPU.
"""

import argparse
import dataclasses
import functools
import os
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jax_paged_attn as jpa
from benchmarks.compiled import Launches, cuda_graphs, passes
from benchmarks.cpu.clock import timed
from benchmarks.sizes import MODELS
from benchmarks.worker import Worker
from jax_paged_attn.diagnostics import chips
from jax_paged_attn.serving.config.limits import Limits, Pool
from jax_paged_attn.serving.execution import inputs, records, traced
from jax_paged_attn.serving.sampling import SamplingTensors, bisection, draw

CHIP = "sm_90a"
MODEL = dataclasses.replace(MODELS["Llama-3-8B"], num_layers=2)
SEQS, PAGE_SIZE, PAGES = 64, 64, 64
TOKENS = {"decode": SEQS, "mixed": 512}
FILTERS = "top_k", "top_p", "min_p"
_SECONDS = 600  # For one table.

_GREEDY, _PLAIN = jpa.SamplingParams(temperature=0), jpa.SamplingParams()
_FILTERED = jpa.SamplingParams(top_k=50, top_p=0.9)
# The options of a batch's first row, and those of its others.
MIXES = {
    "All greedy": (_GREEDY, _GREEDY),
    "One filtered, the others greedy": (_FILTERED, _GREEDY),
    "All with a temperature": (_PLAIN, _PLAIN),
    "One filtered, the others with a temperature": (_FILTERED, _PLAIN),
    "All filtered": (_FILTERED, _FILTERED),
}


def bisecting() -> Any:
    """A context in which a new trace bisects, and takes the whole batch at once."""
    return mock.patch.object(draw, "route_for", lambda *_: draw.Route(bisection))


def _tensors(each: Sequence[jpa.SamplingParams]) -> SamplingTensors:
    rows = (SamplingTensors.of(params, seed) for seed, params in enumerate(each))
    return SamplingTensors(*map(np.stack, zip(*rows, strict=True)))


def sampler_passes(chip: str, filters: Sequence[str], rows: int = SEQS) -> int:
    """Of the whole sampler. The other filters are off by constants, so the compiler drops them."""
    off = _tensors([_PLAIN] * rows)

    def sample(logits: jax.Array, options: dict[str, jax.Array], counts: jax.Array) -> Any:
        return draw.sample(logits, off._replace(**options), counts)

    logits = jax.ShapeDtypeStruct((rows, MODEL.vocab_size), jnp.bfloat16)
    options = {name: getattr(off, name) for name in ("seed", "temperature", *filters)}
    compiled = chips.compile_for(chip, jax.jit(sample), logits, options, np.zeros(rows, np.int32))
    return passes(compiled.as_text(), rows * MODEL.vocab_size)


def _model_and_caches() -> tuple[Any, Any]:
    model: Any = nnx.eval_shape(lambda: jpa.models.Decoder(MODEL, rngs=nnx.Rngs(0)))
    pool = {"num_pages": SEQS * PAGES, "page_size": PAGE_SIZE}
    return model, jax.eval_shape(lambda: model.init_caches(**pool))


def engine_step(mode: str) -> Launches:
    """The function that an engine jits, without the weights that making an engine takes."""
    model, caches = _model_and_caches()
    graph, state = nnx.split(model)
    weights: Any = types.SimpleNamespace(model=functools.partial(nnx.merge, graph))
    shape = inputs.StepShape(mode == "decode", TOKENS[mode], SEQS, SEQS, PAGES, 1, False, 0)
    limits = Limits(
        pools=(Pool(window=None, span=None, num_pages=SEQS * PAGES, page_size=PAGE_SIZE),),
        page_size=PAGE_SIZE,
        max_seqs=SEQS,
        max_tokens=TOKENS[mode],
        max_len=PAGES * PAGE_SIZE,
    )
    pool, structure = jax.tree.flatten((caches, None, np.zeros((SEQS, PAGES), np.int32)))
    draws = records.as_words(np.zeros(SEQS, inputs.DRAW))
    words = records.as_words(np.zeros((), inputs.inputs_dtype(shape)))
    step = functools.partial(traced.run_step, [weights], structure, limits, None, shape)
    return cuda_graphs(CHIP, jax.jit(step, donate_argnums=1), state, pool, draws, words, {})


def own_step(mode: Any) -> Launches:
    """`make_step` and `sample` under a plain `jit`, with every option traced."""
    model, caches = _model_and_caches()
    step = jpa.make_step(model)

    def sampled(state: Any, token_ids: Any, caches: Any, batch: Any, key: Any, options: Any) -> Any:
        logits, caches = step(state, token_ids, caches, batch)
        return jpa.sample(logits, key, **options), caches

    padding: Any = {"max_tokens": TOKENS[mode], "max_seqs": SEQS, "max_pages": PAGES}
    batch = jpa.Batch.create([], [], [], page_size=PAGE_SIZE, mode=mode, **padding)
    options = _tensors([_FILTERED] * SEQS)._asdict()
    del options["seed"]
    operands = nnx.state(model), np.zeros(TOKENS[mode], np.int32), caches, batch
    jitted = jax.jit(sampled, donate_argnums=2)
    return cuda_graphs(CHIP, jitted, *operands, jax.random.key(0), options)


def _both_routes(count: Callable[[], Any]) -> tuple[Any, Any]:
    ours = count()
    jax.clear_caches()  # Or an inner `jit` would keep the route that it was traced with.
    with bisecting():
        bisected = count()
    jax.clear_caches()
    return ours, bisected


def _passes_table(_: argparse.Namespace) -> Iterator[tuple[Any, ...]]:
    def column() -> list[int]:
        none, *each = (sampler_passes(CHIP, names) for names in ([], *zip(FILTERS), FILTERS))
        return [none, *(count - none for count in each)]

    labels = "With no filter", *(f"Added by `{name}`" for name in FILTERS), "Added by all three"
    yield "Passes over the vocabulary", "Histograms", "Bisection"
    yield from zip(labels, *_both_routes(column), strict=True)


def _graphs_table(_: argparse.Namespace) -> Iterator[tuple[Any, ...]]:
    yield "CUDA graphs, and operations outside them", "Histograms", "Bisection"
    for name, step in ("Engine", engine_step), ("`make_step` and `sample`", own_step):
        for mode in TOKENS:
            found = _both_routes(functools.partial(step, mode))
            yield f"{name}, {mode}", *(f"{x.graphs} and {len(x.outside)}" for x in found)


def _cpu_table(args: argparse.Namespace) -> Iterator[tuple[Any, ...]]:
    logits = jnp.asarray(np.random.default_rng(0).normal(0, 3, (args.rows, args.vocab)), "float32")
    counts = np.zeros(args.rows, np.int32)

    def compiled() -> Any:
        return jax.jit(draw.sample).lower(logits, _tensors([_PLAIN] * args.rows), counts).compile()

    def run(program: Any, tensors: SamplingTensors) -> np.ndarray:
        return np.asarray(program(logits, tensors, counts).tokens)

    programs = _both_routes(compiled)
    yield f"CPU time for {args.rows} x {args.vocab}, ms", "Ours", "Bisection of the whole batch"
    for name, (first, others) in MIXES.items():
        tensors = _tensors([first] + [others] * (args.rows - 1))
        runs = [functools.partial(run, program, tensors) for program in programs]
        np.testing.assert_array_equal(runs[0](), runs[1]())
        rounds = [[timed(each)[0].cpu for each in runs] for _ in range(args.rounds)]
        yield name, *(f"{1e3 * seconds:.1f}" for seconds in np.min(rounds, axis=0))


TABLES = {"passes": _passes_table, "graphs": _graphs_table, "cpu": _cpu_table}


def _lines(table: str, args: argparse.Namespace) -> dict[str, Any]:
    headings, *rows = TABLES[table](args)
    rows = [headings, ("---",) * len(headings), *rows]
    return {"status": "ok", "lines": [f"| {' | '.join(map(str, row))} |" for row in rows]}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=TABLES, default=[*TABLES], help="tables")
    parser.add_argument("--rows", type=int, default=32, help="on the CPU (default: 32)")
    parser.add_argument("--vocab", type=int, default=MODEL.vocab_size, help="on the CPU")
    parser.add_argument("--rounds", type=int, default=5, help="the fastest counts (default: 5)")
    args = parser.parse_args(argv)
    if args.only != ["cpu"] and (missing := chips.missing_compiler(CHIP)):
        parser.error(f"{missing}; or pass --only cpu")

    for table in args.only:
        with mock.patch.dict(os.environ, chips.ENVIRONMENT):
            worker = Worker(_SECONDS)
            result = worker.run(_SECONDS, _lines, table, args)
            worker.close()
        if result["status"] != "ok":
            raise SystemExit(f"{table}: {result.get('log', result['note'])}")
        print(*result["lines"], "", sep="\n", flush=True)
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
