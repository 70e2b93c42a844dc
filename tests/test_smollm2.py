"""A real model, against transformers' greedy continuations in float32. It downloads 270 MB."""

import functools
import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import jax_paged_attn as jpa

pytest.importorskip("transformers", reason="loading checkpoints needs the `models` extra")

GOLDEN = json.loads((Path(__file__).parent / "data/smollm2-135m-instruct.json").read_text())
CASES = GOLDEN["cases"]
GREEDY = jpa.SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)


def assert_golden(outputs):
    for out, case in zip(outputs, CASES, strict=True):
        assert out.token_ids == case["new_ids"], case["name"]
        np.testing.assert_allclose(out.logprobs, case["logprobs"], atol=2e-4, rtol=0)


def load(**options):
    return jpa.LLM(GOLDEN["model"], jnp.float32, "xla", num_pages=128, page_size=16, **options)


def test_golden_tokens_together():
    outputs = load(max_num_batched_tokens=576).generate([case["prompt"] for case in CASES], GREEDY)
    assert_golden(outputs)
    assert outputs[1].text.startswith(" water and carbon dioxide into glucose")


@pytest.mark.slow
def test_golden_tokens_alone_then_chat_and_characters_of_several_tokens():
    llm = load(max_num_batched_tokens=16, max_num_seqs=1)
    assert_golden([llm.generate([case["prompt_ids"]], GREEDY)[0] for case in CASES])
    question = [{"role": "user", "content": "What is the capital of France?"}]
    (answer,) = llm.chat(question, jpa.SamplingParams(temperature=0, max_tokens=40))
    assert "Paris" in answer.text and answer.finish_reason == "stop"
    parts = [out.new_text for out in llm.stream("語🙂 語🙂 語🙂 語🙂", GREEDY)]
    assert "".join(parts).startswith(" 語🙂 語🙂") and "" in parts


@pytest.mark.slow
def test_golden_tokens_in_chunks_of_16_with_drafts():
    llm = load(max_num_batched_tokens=16, num_speculative_tokens=3)
    assert_golden(llm.generate([case["prompt_ids"] for case in CASES], GREEDY))
    assert llm.engine.stats.accepted_draft_tokens > 0


@functools.cache
def generate_in_bfloat16(implementation):
    prompts = [CASES[1]["prompt_ids"], CASES[5]["prompt_ids"][:5]]
    model = jpa.models.from_pretrained(GOLDEN["model"], jnp.bfloat16, implementation)
    engine = jpa.Engine(model, num_pages=4, page_size=32, max_num_seqs=2, max_num_batched_tokens=16)
    return engine.generate(prompts, jpa.SamplingParams(temperature=0, max_tokens=3))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["mosaic_tpu", "mosaic_gpu"], indirect=True)
def test_the_kernels_generate_what_xla_does_in_bfloat16(backend):
    """All 30 layers, through a prefill step, a mixed step and decode steps."""
    got, want = generate_in_bfloat16(backend), generate_in_bfloat16("xla")
    assert got[0].token_ids == CASES[1]["new_ids"][:3]
    for a, b in zip(got, want, strict=True):
        assert a.token_ids == b.token_ids
        np.testing.assert_allclose(a.logprobs, b.logprobs, atol=0.05)
