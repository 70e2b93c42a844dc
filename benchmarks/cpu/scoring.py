"""Multiple choice on SmolLM2-135M in float32, beside lm-evaluation-harness's transformers backend.

It needs the `lm-eval` extra and `pip install "lm-eval[hf]"`. Each context is a passage of random
words, and has 4 choices of several words. Both get the harness's own requests. Loading and
compilation are not timed.
"""

import argparse
from typing import Any

import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from benchmarks.cpu.clock import timed
from jax_paged_attn.integrations.lm_eval import PagedLM

MODEL, CHOICES = "HuggingFaceTB/SmolLM2-135M-Instruct", 4


def questions(tokenizer: Any, count: int, length: int, choice_length: int, seed: int) -> list[Any]:
    """Each word is one token. Contexts have from 3/4 to 5/4 of `length`."""
    spelled = (tokenizer.decode(token) for token in range(1000, 8000))
    words = [word for word in spelled if word.startswith(" ") and word[1:].isalpha()]
    rng, requests = np.random.default_rng(seed), []
    for size in np.linspace(0.75 * length, 1.25 * length, count).astype(int):
        context = "".join(rng.choice(words, size))
        for i in range(CHOICES):
            choice = "".join(rng.choice(words, choice_length))
            requests.append(Instance("loglikelihood", {}, (context, choice), i))
    return requests


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contexts", type=int, default=50)
    parser.add_argument("--length", type=int, default=512, help="a context's mean tokens")
    parser.add_argument("--choice-length", type=int, default=6)
    parser.add_argument("--peer-batch-size", type=int, default=4)
    args = parser.parse_args()
    ours = PagedLM(MODEL, dtype="float32")
    peer = HFLM(MODEL, dtype="float32", device="cpu", batch_size=args.peer_batch_size)
    sizes = args.length, args.choice_length
    requests = questions(ours.tokenizer, args.contexts, *sizes, seed=0)
    ours.loglikelihood(requests, disable_tqdm=True)  # Compiles what these requests need.
    ours.engine.release_pool()  # Empties the prefix cache.
    peer.loglikelihood(questions(ours.tokenizer, 1, 16, 2, seed=1), disable_tqdm=True)

    before = ours.engine.stats.computed_tokens
    mine, got = timed(lambda: ours.loglikelihood(requests, disable_tqdm=True))
    theirs, want = timed(lambda: peer.loglikelihood(requests, disable_tqdm=True))
    print("| | Seconds | CPU seconds |\n|---|--:|--:|")
    print(f"| `PagedLM` | {mine.wall:.1f} | {mine.cpu:.1f} |")
    print(f"| `HFLM` | {theirs.wall:.1f} | {theirs.cpu:.1f} |")
    error = max(abs(a[0] - b[0]) for a, b in zip(got, want, strict=True))
    print(
        f"\n{theirs.cpu / mine.cpu:.2f}x by CPU time. Ours ran "
        f"{ours.engine.stats.computed_tokens - before} tokens. The choices' log-probabilities "
        f"differ by at most {error:.1e}."
    )


if __name__ == "__main__":
    main()
