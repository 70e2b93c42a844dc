"""A model's perplexity with each 8-bit cache, against a bfloat16 cache on the same tokens."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import numpy as np

import jax_paged_attn as jpa
from jax_paged_attn.models.tokenizer import load_tokenizer

_PER_TOKEN = {"k_scale": "per_token", "v_scale": "per_token"}
CACHES: dict[str, dict[str, Any]] = {
    "bfloat16": {"dtype": "bfloat16"},
    "int8, per-token scales": {"dtype": "int8", **_PER_TOKEN},
    "float8_e4m3fn, per-token scales": {"dtype": "float8_e4m3fn", **_PER_TOKEN},
    "float8_e4m3fn, scales of 1": {"dtype": "float8_e4m3fn"},
}
_PAGE_SIZE = 64


def losses(model: Any, passages: np.ndarray, cache_options: dict[str, Any]) -> np.ndarray:
    """Each token's, after a passage's first. All K and V are read back from the cache."""
    length = passages.shape[1] - 1
    pages = -(-length // _PAGE_SIZE)
    batch = jpa.Batch.create([length], [length], [list(range(pages))], page_size=_PAGE_SIZE)

    @jax.jit
    def run(model: Any, tokens: jax.Array) -> jax.Array:
        caches = model.init_caches(num_pages=pages, page_size=_PAGE_SIZE, **cache_options)
        return -model.logprobs(model(tokens[:-1], caches, batch)[0], tokens[1:])

    return np.concatenate([run(model, tokens) for tokens in passages], dtype=np.float64)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="default: the language reference in pydoc")
    parser.add_argument("--passages", type=int, default=6, help="evenly spaced (default: 6)")
    parser.add_argument("--length", type=int, default=1024, help="in tokens (default: 1024)")
    args = parser.parse_args(argv)

    text = args.text.read_text() if args.text else "\n".join(dict.fromkeys(topics.values()))
    tokens = np.array(load_tokenizer(args.model).encode(text, verbose=False), np.int32)
    if len(tokens) < (needed := args.passages * (args.length + 1)):
        parser.error(f"the text has {len(tokens)} tokens, but the passages need {needed}")
    passages = np.stack([x[: args.length + 1] for x in np.array_split(tokens, args.passages)])
    model, baseline = jpa.models.from_pretrained(args.model), None

    print(f"{args.model} in {model.dtype}, on {args.passages} passages of {args.length} tokens\n")
    print("| Cache | Perplexity | Against bfloat16 | Standard error |\n|---|---|---|---|")
    for name, options in CACHES.items():
        loss = losses(model, passages, options)
        baseline = loss if baseline is None else baseline
        change = loss - baseline
        cells = f"{np.exp(loss.mean()):.4f}", f"{np.expm1(change.mean()):+.2%}"
        print(f"| {name} | {' | '.join(cells)} | {change.std() / len(change) ** 0.5:.2%} |")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
