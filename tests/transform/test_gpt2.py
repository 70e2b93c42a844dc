"""GPT-2 as a plain function, against transformers' greedy continuations. It downloads 550 MB."""

import json

import jax
import numpy as np
import pytest

import jax_paged_attn as jpa
from benchmarks.cpu import gpt2
from tests import ROOT
from tests.support import oracle

pytest.importorskip("safetensors", reason="loading checkpoints needs the `models` extra")
pytestmark = [pytest.mark.exhaustive, pytest.mark.optimized]

CASES = json.loads((ROOT / "notebooks/data/gpt2.json").read_text())["cases"]
PROMPTS = [case["prompt_ids"] for case in CASES]
GREEDY = jpa.SamplingParams(temperature=0, max_tokens=24)


@pytest.fixture(scope="module")
def model():
    with jax.default_matmul_precision("highest"):
        yield jpa.paged(gpt2.forward, gpt2.load_weights())


def assert_golden(token_ids, logprobs):
    assert token_ids == [case["new_ids"] for case in CASES]
    want = [case["logprobs"] for case in CASES]
    np.testing.assert_allclose(logprobs, want, atol=5e-4 + oracle.SLACK.lse, rtol=0)


def test_golden_tokens_from_an_engine(model):
    engine = jpa.Engine(model, num_pages=128, max_num_seqs=4, max_num_batched_tokens=64)
    assert engine.max_model_len == gpt2.POSITIONS
    outputs = engine.generate(PROMPTS, GREEDY)
    assert_golden([out.token_ids for out in outputs], [out.logprobs for out in outputs])


def test_golden_tokens_from_a_rollout(model):
    lengths = [*map(len, PROMPTS)]
    tokens = np.array([prompt + [0] * (max(lengths) - len(prompt)) for prompt in PROMPTS])
    result = jpa.rollout(model, tokens, lengths, jax.random.key(0), GREEDY)
    assert_golden(result.tokens.tolist(), result.logprobs)
