"""The host's time in a step of 256 running requests, and how it grows with the queue and the pool.

That is the CPU time of the thread that calls `step`: scheduling, packing the batch, launching it,
reading the sampled tokens and making every request's output. The model, which does next to nothing,
runs on other threads.
"""

import argparse
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jax_paged_attn as jpa

RUNNING, VOCAB = 256, 64
# Layers of the model, requests in the queue, and pages in the pool.
SETTINGS = [(1, 100, 16_384), (1, 10_000, 100_000), (32, 10_000, 100_000)]


class Hollow(nnx.Module):
    """A model that computes next to nothing, but has a decoder's eight arrays a layer.

    Their number matters, since `jit` takes time over each argument. A model that scans over stacked
    layers has only as many as one layer.
    """

    def __init__(self, layers: int) -> None:
        self.layers = layers
        self.weights = nnx.List([nnx.Param(jnp.ones(1)) for _ in range(6 * layers)])

    def init_caches(self, *, num_pages: int, page_size: int) -> list[jax.Array]:
        return [jnp.zeros(num_pages) for _ in range(2 * self.layers)]

    def __call__(self, token_ids: jax.Array, caches: Any, batch: jpa.Batch) -> Any:
        return token_ids + jnp.concatenate([weight[...] for weight in self.weights]).sum(), caches

    def logits(self, hidden: jax.Array) -> jax.Array:
        return jax.nn.one_hot(hidden % VOCAB, VOCAB)


class Load:
    """An engine whose queue stays as long as it was, while requests come and go."""

    def __init__(self, model: Hollow, waiting: int, pages: int) -> None:
        self._size, self._rng = RUNNING + waiting, np.random.default_rng(0)
        self.engine = jpa.Engine(
            model,
            num_pages=pages,
            page_size=16,
            max_num_seqs=RUNNING,
        )
        for _ in range(1000):  # Compiles, and spreads the requests' ages.
            self.step()

    def step(self) -> float:
        """Tops up the queue, and times a step."""
        while self.engine.num_unfinished < self._size:
            prompt = self._rng.integers(0, VOCAB, self._rng.integers(32, 256)).tolist()
            params = jpa.SamplingParams(temperature=0, max_tokens=int(self._rng.integers(128, 768)))
            self.engine.add_request(prompt, params)
        started = time.thread_time()
        self.engine.step(overlap=True)
        return time.thread_time() - started


def in_turns(loads: list[Load], steps: int) -> list[list[float]]:
    """The milliseconds of each one's steps. They take turns, so that all meet the same noise."""
    times: list[list[float]] = [[] for _ in loads]
    for _ in range(10):
        for load, taken in zip(loads, times, strict=True):
            taken += [1e3 * load.step() for _ in range(steps // 10)]
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    steps = parser.parse_args().steps
    loads = [Load(Hollow(layers), *sizes) for layers, *sizes in SETTINGS]
    times = in_turns(loads, steps)
    print("| Layers | Running | Waiting | Pages | Median | Mean |\n|---|---|---|---|---|---|")
    for (layers, waiting, pages), load, taken in zip(SETTINGS, loads, times, strict=True):
        print(
            f"| {layers} | {load.engine.stats.running} | {waiting:,} | {pages:,} "
            f"| {np.median(taken):.2f} ms | {np.mean(taken):.2f} ms |"
        )


if __name__ == "__main__":
    main()
