"""GPT-2 in float32 through `paged`, beside its hand port, each in an `Engine`.

8 random prompts of 16 to 128 tokens get 32 greedy tokens each. The two take turns.
"""

import argparse
import functools
import statistics
from typing import Any

import numpy as np

import jax_paged_attn as jpa
from benchmarks.cpu import gpt2
from benchmarks.cpu.clock import timed

PARAMS = jpa.SamplingParams(temperature=0, max_tokens=32)


def generate(engine: jpa.Engine, prompts: list[list[int]]) -> list[list[int]]:
    return [out.token_ids for out in engine.generate(prompts, PARAMS)]


def started(make_model: Any, prompts: list[list[int]]) -> tuple[jpa.Engine, list[list[int]]]:
    """An engine that has compiled what the prompts need, and its outputs for them."""
    # With a prefix cache, every round after the first would skip its prefill.
    sizes: Any = {"num_pages": 128, "max_num_seqs": len(prompts), "max_model_len": gpt2.POSITIONS}
    engine = jpa.Engine(make_model(), **sizes, enable_prefix_caching=False)
    return engine, generate(engine, prompts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    rng, weights = np.random.default_rng(0), gpt2.load_weights()
    prompts = [rng.integers(gpt2.VOCAB, size=round(n)).tolist() for n in np.geomspace(16, 128, 8)]
    models = {
        "`paged`": functools.partial(jpa.paged, gpt2.forward, weights),
        "The hand port": functools.partial(gpt2.hand_port, weights),
    }
    starts = [timed(functools.partial(started, make, prompts)) for make in models.values()]
    runs = [functools.partial(generate, engine, prompts) for _, (engine, _) in starts]
    turns = [[timed(run)[0] for run in runs] for _ in range(rounds)]

    print("| | First run, CPU seconds | New tokens a second | For each CPU second |")
    print("|---|---|---|---|")
    tokens = len(prompts) * int(PARAMS.max_tokens or 0)
    for name, (start, _), timings in zip(models, starts, zip(*turns, strict=True), strict=True):
        wall, cpu = map(statistics.median, zip(*timings, strict=True))
        print(f"| {name} | {start.cpu:.1f} | {tokens / wall:.1f} | {tokens / cpu:.1f} |")
    ratios = sorted(port.cpu / ours.cpu for ours, port in turns)
    same = sum(a == b for a, b in zip(*(outputs for _, (_, outputs) in starts), strict=True))
    print(
        f"\n{statistics.median(ratios):.2f}x by CPU time, from {ratios[0]:.2f} to {ratios[-1]:.2f} "
        f"over the rounds; {same} of {len(prompts)} outputs are identical"
    )


if __name__ == "__main__":
    main()
