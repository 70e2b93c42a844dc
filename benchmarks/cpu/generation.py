"""SmolLM2-135M in float32, beside transformers' `generate_batch`. Needs torch.

16 random prompts of 16 to 512 tokens get 64 greedy tokens each. Loading and warm-up are not timed.
"""

import argparse
from collections.abc import Callable

import numpy as np

import jax_paged_attn as jpa
from benchmarks.cpu.clock import timed

MODEL, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 64

Tokens = list[list[int]]


def random_prompts() -> Tokens:
    rng = np.random.default_rng(0)
    lengths = rng.permutation(np.geomspace(16, 512, 16).round().astype(int)).tolist()
    return [rng.integers(100, 40000, length).tolist() for length in lengths]


def engine(prompts: Tokens) -> Callable[[], Tokens]:
    # With a prefix cache, every round after the first would skip its prefill.
    llm = jpa.LLM(MODEL, "float32", enable_prefix_caching=False)
    params = jpa.SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)
    llm.generate(prompts, params)
    return lambda: [out.token_ids for out in llm.generate(prompts, params)]


def generate_batch(prompts: Tokens, batch_tokens: int) -> Callable[[], Tokens]:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.float32, attn_implementation="sdpa"
    )

    def run(prompts: Tokens, new_tokens: int) -> Tokens:
        outputs = model.generate_batch(
            prompts,
            transformers.GenerationConfig(
                max_new_tokens=new_tokens, do_sample=False, eos_token_id=-1
            ),
            transformers.ContinuousBatchingConfig(
                page_size=32, num_blocks=256, max_batch_tokens=batch_tokens
            ),
        )
        by_prompt = {tuple(out.prompt_ids): out.generated_tokens for out in outputs.values()}
        return [by_prompt[tuple(prompt)] for prompt in prompts]

    run(prompts[:2], 2)
    return lambda: run(prompts, NEW_TOKENS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--peer-batch-tokens", type=int, default=256)
    args = parser.parse_args()
    prompts = random_prompts()
    runs = {
        "`LLM.generate`": engine(prompts),
        "`generate_batch`": generate_batch(prompts, args.peer_batch_tokens),
    }
    rounds = [[timed(run) for run in runs.values()] for _ in range(args.rounds)]
    (ours, tokens), (peer, peer_tokens) = map(min, zip(*rounds, strict=True))

    print("| | Seconds | CPU seconds | New tokens a second |\n|---|---|---|---|")
    for name, timing in zip(runs, (ours, peer), strict=True):
        rate = len(prompts) * NEW_TOKENS / timing.wall
        print(f"| {name} | {timing.wall:.1f} | {timing.cpu:.1f} | {rate:.0f} |")
    same = sum(a == b for a, b in zip(tokens, peer_tokens, strict=True))
    print(f"\n{peer.wall / ours.wall:.2f}x; {same} of {len(prompts)} outputs are identical")


if __name__ == "__main__":
    main()
