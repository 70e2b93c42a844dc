"""What a model gains from a cache for each kind of layer, and what the host pays for it.

The first two tables are counts, from the engine's own sizing and books. The last is CPU time.
"""

import argparse
import inspect
import itertools
import types
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jax_paged_attn as jpa
from benchmarks.cpu.host import VOCAB, Hollow, Load, in_turns
from jax_paged_attn.common.windows import layer_windows
from jax_paged_attn.serving.caches import Footprint
from jax_paged_attn.serving.config import sizing
from jax_paged_attn.serving.config.limits import Limits
from jax_paged_attn.serving.scheduling.continuation import Continuation
from jax_paged_attn.serving.scheduling.kind import CachedPrefix
from jax_paged_attn.serving.scheduling.kv_manager import KVCacheManager

GEMMA_3_27B = jpa.models.DecoderConfig(
    vocab_size=262208,
    hidden_size=5376,
    intermediate_size=21504,
    num_layers=62,
    num_heads=32,
    num_kv_heads=16,
    head_dim=128,
    max_position_embeddings=131072,
    sliding_windows=tuple(None if layer % 6 == 5 else 1024 for layer in range(62)),
)
LENGTH, PAGE_SIZE = 32768, 64
FREE_GIGABYTES = [106, 266, 586]  # What its bfloat16 weights leave of 2, 4 and 8 H100s.
ONE_KIND, THREE_KINDS = (None, None, None), (None, 128, "state")


def default_limits(model: Any, free: int, *, stacked: bool) -> Limits:
    """A stacked cache has one page table for all layers."""
    with layer_windows(True):
        caches = jax.eval_shape(
            lambda: model.init_caches(num_pages=1, page_size=PAGE_SIZE, stacked=stacked)
        )
    memory = {"bytes_limit": free, "bytes_in_use": 0}
    device = types.SimpleNamespace(platform="tpu", memory_stats=lambda: memory)
    defaults = inspect.signature(jpa.Engine).parameters
    options: Any = {name: defaults[name].default for name in sizing.OPTIONS}
    options |= {"page_size": PAGE_SIZE, "max_model_len": LENGTH, "max_num_seqs": 256}
    return sizing.choose_limits(model, [device], Footprint.of(caches), **options)


def sequences_that_fit(limits: Limits) -> int:
    """Prefills one after another in whole chunks, and keeps each, until a pool runs out."""
    manager = KVCacheManager(limits, prefix_caching=False)
    for count in range(limits.max_seqs):
        sequence = Continuation(count, [0] * LENGTH, LENGTH, LENGTH, jpa.SamplingParams())
        allocation = manager.allocate(sequence, CachedPrefix(0))
        while allocation.num_computed < LENGTH:
            if manager.reserve(sequence, allocation, limits.max_tokens) < limits.max_tokens:
                return count
            allocation.num_computed += limits.max_tokens
            manager.free_behind_windows(sequence, allocation, allocation.num_computed - 1)
    return limits.max_seqs


def capacity() -> None:
    model = nnx.eval_shape(lambda: jpa.models.Decoder(GEMMA_3_27B, rngs=nnx.Rngs(0)))
    print("| Free memory | One page table | One for each window | Ratio |\n|---|--:|--:|--:|")
    for free in FREE_GIGABYTES:
        one, each = (
            sequences_that_fit(default_limits(model, free * 10**9, stacked=stacked))
            for stacked in (True, False)
        )
        print(f"| {free} GB | {one} | {each} | {each / one:.2f} |")


class HollowMix(Hollow):
    """With the smallest real cache for each layer: of a window, of None, or of a "state"."""

    def __init__(self, kinds: tuple[Any, ...]) -> None:
        super().__init__(len(kinds))
        self.kinds = kinds

    def init_caches(self, *, num_pages: int, page_size: int, num_states: int = 1) -> Any:
        heads: Any = {"num_kv_heads": 1, "head_dim": 1, "dtype": "float8_e5m2"}
        heads |= {"num_pages": num_pages, "page_size": page_size}
        return [
            jpa.StateCache.create(num_states=num_states, like=[jnp.zeros(1)] * 2)
            if kind == "state"
            else jpa.KVCache.create(**heads, sliding_window=kind)
            for kind in self.kinds
        ]

    def __call__(self, token_ids: jax.Array, caches: Any, batch: jpa.Batch) -> Any:
        caches = [x.write(x.read(batch), batch) if type(x) is jpa.StateCache else x for x in caches]
        return super().__call__(token_ids, caches, batch)


def next_turns() -> None:
    """Eight chats of eight turns, side by side, each with 5 to 200 tokens and as long a reply."""
    print("| Page size | Mean history | Recomputed, mean | Recomputed, most |\n|---|--:|--:|--:|")
    for page_size in 16, 128:
        rng, chats = np.random.default_rng(0), list[list[int]]([] for _ in range(8))
        engine = jpa.Engine(HollowMix(THREE_KINDS), num_pages=4096, page_size=page_size)
        histories, recomputed = [], []
        for turn in range(8):
            prompts = [x + rng.integers(0, VOCAB, rng.integers(5, 200)).tolist() for x in chats]
            params = [jpa.SamplingParams(max_tokens=n) for n in rng.integers(5, 200, 8).tolist()]
            with jpa.diagnostics.record_steps(engine) as steps:
                outputs = engine.generate(prompts, params)
            records = list(itertools.chain.from_iterable(step.requests for step in steps))
            for chat, out in zip(chats, outputs, strict=True) if turn else ():
                hit = max(x.prefix_hit_tokens for x in records if x.request_id == out.request_id)
                histories.append(len(chat))
                recomputed.append(len(chat) - hit)
            chats = [prompt + out.token_ids for prompt, out in zip(prompts, outputs, strict=True)]
        means = f"{np.mean(histories):.0f} | {np.mean(recomputed):.0f}"
        print(f"| {page_size} | {means} | {max(recomputed)} |")


def host_time() -> None:
    loads = [Load(HollowMix(kinds), 100, 16_384) for kinds in (ONE_KIND, THREE_KINDS)]
    one, three = map(np.median, in_turns(loads, 1000))
    print("| Three full layers | Full, window and recurrent | Ratio |\n|--:|--:|--:|")
    print(f"| {one:.2f} ms | {three:.2f} ms | {three / one:.2f} |")


def main() -> None:
    tables = {"capacity": capacity, "turns": next_turns, "host": host_time}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=tables)
    only = parser.parse_args().only
    for name in [only] if only else tables:
        tables[name]()
        print(flush=True)


if __name__ == "__main__":
    main()
