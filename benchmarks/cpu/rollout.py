"""`rollout`'s temporaries as prompts grow, and its speed with refills against without.

The model has random weights, and two layers of SmolLM2-135M's width, in float32.
"""

import argparse
import functools
import heapq
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.tree_util import Partial

import jax_paged_attn as jpa
from benchmarks.cpu.clock import timed

CONFIG = jpa.models.DecoderConfig(
    vocab_size=4096,
    hidden_size=576,
    intermediate_size=1536,
    num_layers=2,
    num_heads=9,
    num_kv_heads=3,
    head_dim=64,
)
STOP, SHORTEST, LONGEST = 0, 16, 512  # A token, and the lengths of outputs.
OUTPUTS: dict[str, Callable[[int], np.ndarray]] = {
    "log-uniform": lambda count: np.geomspace(SHORTEST, LONGEST, count),
    "uniform": lambda count: np.linspace(SHORTEST, LONGEST, count),
    "equal": lambda count: np.full(count, 64),
}


class Measured(jpa.models.Decoder):
    """It notes the size of each pool that it makes."""

    pool_bytes: Any = []  # noqa: RUF012

    def init_caches(self, **options: Any) -> Any:
        caches = super().init_caches(**options)
        self.pool_bytes.append(sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(caches)))
        return caches


def memory(model: Measured, prompts: int, length: int, n: int, **options: Any) -> tuple[int, int]:
    """The bytes of the pool, and of XLA's other temporaries. It compiles, and runs nothing."""
    graph, state = nnx.split(model)
    params = jpa.SamplingParams(max_tokens=64, n=n)

    def run(state: Any, *arguments: Any) -> jpa.Rollout:
        tokens, lengths, key = arguments
        return jpa.rollout(nnx.merge(graph, state), tokens, lengths, key, params, **options)

    model.pool_bytes.clear()
    arguments = np.zeros((prompts, length), np.int32), np.full(prompts, length), jax.random.key(0)
    analysis: Any = jax.jit(run).lower(state, *arguments).compile().memory_analysis()
    pool = max(model.pool_bytes)
    return pool, analysis.temp_size_in_bytes - pool


def report_memory(model: Measured, prompts: int = 32, n: int = 16, length: int = 1000) -> None:
    print(f"{prompts} prompts with n={n}, in MiB\n")
    print(f"| Prefill | Pool | Beyond it, at {length} tokens | Pool | At {10 * length} | Ratio |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, budget in ("In chunks", None), ("In one batch", prompts * 10 * length):
        short, long = (
            memory(model, prompts, x, n, max_num_batched_tokens=budget)
            for x in (length, 10 * length)
        )
        sizes = " | ".join(f"{x / 2**20:,.0f}" for x in (*short, *long))
        print(f"| {name} | {sizes} | {long[1] / short[1]:.2f} |", flush=True)


def stop_at(
    ends: jax.Array, logits: jax.Array, tokens: jax.Array, length: jax.Array, row: jax.Array
) -> jax.Array:
    """A `logits_processor` that gives each row exactly `ends[row]` tokens."""
    return jnp.where(
        (jnp.arange(len(logits)) == STOP) == (length + 1 == ends[row]), logits, -jnp.inf
    )


def generate(
    model: Any, tokens: np.ndarray, lengths: np.ndarray, ends: np.ndarray, **options: Any
) -> np.ndarray:
    """The new tokens."""
    params = jpa.SamplingParams(temperature=0, max_tokens=LONGEST, stop_token_ids=[STOP])
    processor = Partial(stop_at, ends)
    key = jax.random.key(0)
    result = jpa.rollout(model, tokens, lengths, key, params, logits_processor=processor, **options)
    np.testing.assert_array_equal(result.lengths, ends)
    return np.asarray(result.tokens)


def in_batches(run: Callable[..., np.ndarray], rows: int, *arrays: np.ndarray) -> np.ndarray:
    starts = range(0, len(arrays[0]), rows)
    return np.concatenate([run(*(x[i : i + rows] for x in arrays)) for i in starts])


def decode_steps(ends: np.ndarray, rows: int) -> tuple[int, int]:
    """The counts without refills and with, from the lengths alone."""
    free_at = [0] * rows
    for length in ends.tolist():
        heapq.heapreplace(free_at, free_at[0] + length)
    return int(ends.reshape(-1, rows).max(axis=1).sum()), max(free_at)


def report_refills(model: Any, batches: int, rows: int, rounds: int, names: list[str]) -> None:
    rng, prompts = np.random.default_rng(0), batches * rows
    tokens = rng.integers(1, CONFIG.vocab_size, (prompts, 128))
    lengths = rng.integers(16, 129, prompts)
    plain = functools.partial(generate, model)
    runs = functools.partial(in_batches, plain, rows), functools.partial(plain, max_num_seqs=rows)
    for run in runs:
        run(tokens, lengths, np.ones(prompts, np.int32))  # Compiles.

    print(f"{prompts} prompts in {rows} rows, without refills and with\n")
    print("| Output lengths | Decode steps | CPU seconds | Speed-up | Identical rows |")
    print("|---|--:|--:|--:|--:|")
    for name in names:
        ends = np.random.default_rng(1).permutation(OUTPUTS[name](prompts).round().astype(np.int32))
        jobs = [functools.partial(run, tokens, lengths, ends) for run in runs]
        turns = [[timed(job) for job in jobs] for _ in range(rounds)]
        without, refilled = (min(turn[i][0].cpu for turn in turns) for i in range(2))
        same = (turns[0][0][1] == turns[0][1][1]).all(axis=1).sum()
        steps = " and ".join(map(str, decode_steps(ends, rows)))
        seconds = f"{without:.1f} and {refilled:.1f}"
        print(f"| {name} | {steps} | {seconds} | {without / refilled:.2f}x | {same} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["memory", "refills"])
    parser.add_argument("--rows", type=int, default=16)
    parser.add_argument("--batches", type=int, default=8, help="prompts for each row")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--outputs", nargs="+", choices=OUTPUTS, default=list(OUTPUTS))
    args = parser.parse_args()
    model = Measured(CONFIG, dtype=jnp.float32, rngs=nnx.Rngs(0))
    if args.only != "refills":
        report_memory(model)
        print()
    if args.only != "memory":
        report_refills(model, args.batches, args.rows, args.rounds, args.outputs)


if __name__ == "__main__":
    main()
