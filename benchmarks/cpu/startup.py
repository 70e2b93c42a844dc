"""What a start costs: SmolLM2-135M's first replies, its warm-up, and compilation by depth.

Each job has a new process. All use only the public interface, so an earlier version can be timed.
"""

import argparse
import concurrent.futures
import multiprocessing
import tempfile
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

import jax_paged_attn as jpa
from benchmarks.cpu.clock import Timing, timed
from benchmarks.cpu.generation import MODEL

TURNS = [
    "What is the capital of France?",
    "And of Italy?",
    "Name one thing that a visitor should see in each of those two cities, and say why it is worth "
    "the trip.",
]
BATCH = ["The quick brown fox", "Water boils at", "def fibonacci(n):", "Once upon a time"]
GREEDY = jpa.SamplingParams(temperature=0, max_tokens=16)

Rows = dict[str, Timing]


def first_replies(cache_dir: str | None) -> Rows:
    def converse() -> None:
        messages = []
        for turn in TURNS:
            messages.append({"role": "user", "content": turn})
            messages.append({"role": "assistant", "content": llm.chat(messages, GREEDY)[0].text})
        llm.generate(BATCH, GREEDY)

    load, llm = timed(lambda: jpa.LLM(MODEL, "float32", compilation_cache_dir=cache_dir))
    return {"`LLM(...)`": load, "Three chat turns and a batch of four": timed(converse)[0]}


def warm_up(cache_dir: str, name: str) -> Rows:
    engine = jpa.LLM(MODEL, "float32", compilation_cache_dir=cache_dir).engine
    return {f"`warmup()`, {name}": timed(lambda: engine.warmup(progress=False))[0]}


def by_depth(layers: int) -> Rows:
    """A prefill and a decode, of a model so narrow that running it takes next to no time."""
    sizes: Any = {"hidden_size": 192, "intermediate_size": 512, "num_heads": 3, "num_kv_heads": 1}
    config = jpa.models.DecoderConfig(vocab_size=8192, num_layers=layers, head_dim=64, **sizes)
    model = jpa.models.Decoder(config, dtype="float32", rngs=nnx.Rngs(0))
    engine = jpa.Engine(model, num_pages=64)
    jax.block_until_ready(jax.live_arrays())
    params = jpa.SamplingParams(temperature=0, max_tokens=2)
    return {f"Two shapes at {layers} layers": timed(lambda: engine.generate([[1] * 40], params))[0]}


def report(job: Callable[..., Rows], *arguments: Any) -> None:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for name, timing in pool.submit(job, *arguments).result().items():
            print(f"| {name} | {timing.wall:.1f} | {timing.cpu:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["replies", "warmup", "depth"])
    only = parser.parse_args().only
    print("| | Seconds | CPU seconds |\n|---|--:|--:|", flush=True)
    if only in (None, "replies"):
        report(first_replies, None)
    if only in (None, "warmup"):
        with tempfile.TemporaryDirectory() as cache_dir:
            for name in "with an empty cache", "from the cache":
                report(warm_up, cache_dir, name)
    if only in (None, "depth"):
        for layers in 30, 80:
            report(by_depth, layers)


if __name__ == "__main__":
    main()
