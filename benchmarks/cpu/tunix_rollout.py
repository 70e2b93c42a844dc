"""`PagedRollout` beside Tunix's default rollout, on one model object. Needs the `tunix` extra.

The model is Tunix's Llama with SmolLM2-135M's sizes and random float32 weights. Each of 16 rows
gets 64 greedy tokens, and none stops early. Compilation is not timed.
"""

import argparse
import functools
import types
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from tunix.models.llama3 import model as llama
from tunix.rl.rollout.base_rollout import CacheConfig, RolloutConfig
from tunix.rl.rollout.vanilla_rollout import VanillaRollout

from benchmarks.cpu.clock import timed
from jax_paged_attn.integrations.tunix import PagedRollout

ROWS, NEW_TOKENS, LONGEST, VOCAB = 16, 64, 512, 49152
HEADS = {"num_kv_heads": 3, "head_dim": 64}
TOKENIZER = types.SimpleNamespace(
    encode=None, decode=str, pad_id=lambda: 0, bos_id=lambda: 1, eos_id=lambda: 2
)


def mixed(count: int) -> list[int]:
    return np.geomspace(16, LONGEST, count).round().astype(int).tolist()


# The prompts' lengths, and how many rows each prompt has.
WORKLOADS = {
    "mixed": (mixed(ROWS), 1),
    "groups": (mixed(ROWS // 4), 4),
    "equal": ([LONGEST] * ROWS, 1),
}


def random_model(layers: int) -> Any:
    sizes = {"vocab_size": VOCAB, "embed_dim": 576, "hidden_dim": 1536, "num_heads": 9, **HEADS}
    config = llama.ModelConfig(
        num_layers=layers, **sizes, rope_theta=100_000, norm_eps=1e-5, weight_tying=True
    )
    model = nnx.eval_shape(lambda: llama.Llama3(config, rngs=nnx.Rngs(0)))
    normal = np.random.default_rng(0).normal
    nnx.update(
        model,
        jax.tree.map(lambda x: jnp.float32(normal(x.ndim == 1, 0.03, x.shape)), nnx.state(model)),
    )
    return model


def random_prompts(lengths: list[int], repeats: int) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    prompts = [rng.integers(100, VOCAB, length) for length in rng.permutation(lengths)]
    return [prompt for prompt in prompts for _ in range(repeats)]


def complete(rollout: Any, prompts: list[np.ndarray], config: RolloutConfig) -> list[list[int]]:
    rollout.release_for_training()  # As between a trainer's steps. It empties the prefix cache.
    output = rollout.generate(None, config, prompt_token_ids=prompts)
    assert all(len(row) == NEW_TOKENS for row in output.tokens)
    return [row.tolist() for row in output.tokens]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    args = parser.parse_args()
    config = RolloutConfig(
        max_tokens_to_generate=NEW_TOKENS,
        max_prompt_length=LONGEST,
        kv_cache_size=LONGEST + NEW_TOKENS,
        temperature=1.0,
        top_p=None,
        eos_tokens=[VOCAB],
        return_logprobs=True,
    )
    model = random_model(args.layers)
    ours = PagedRollout(rollout_actor=model, tokenizer=TOKENIZER, rollout_config=config)
    cache = CacheConfig(config.kv_cache_size, num_layers=args.layers, **HEADS)
    default = VanillaRollout(model, TOKENIZER, cache)
    complete(default, random_prompts(*WORKLOADS["mixed"]), config)  # All have the same shapes.

    print("| Prompts | Ours | Tunix's | Speed-up | In CPU time | Identical rows |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in args.workloads:
        prompts = random_prompts(*WORKLOADS[name])
        runs = [functools.partial(complete, x, prompts, config) for x in (ours, default)]
        runs[0]()
        rounds = [[timed(run) for run in runs] for _ in range(args.rounds)]
        (paged, tokens), (peer, peer_tokens) = map(min, zip(*rounds, strict=True))
        same = sum(a == b for a, b in zip(tokens, peer_tokens, strict=True))
        print(
            f"| {name} | {paged.wall:.1f} s | {peer.wall:.1f} s | {peer.wall / paged.wall:.2f}x "
            f"| {peer.cpu:.1f} s / {paged.cpu:.1f} s = {peer.cpu / paged.cpu:.2f}x | {same} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
