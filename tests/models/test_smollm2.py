"""A real model, against transformers' greedy continuations in float32. It downloads 270 MB."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_paged_attn as jpa
from tests import DATA
from tests.conftest import make_backend
from tests.emulator.backend import recording_launches
from tests.support import oracle

pytest.importorskip("transformers", reason="loading checkpoints needs the `models` extra")

GOLDEN = json.loads((DATA / "smollm2-135m-instruct.json").read_text())
CASES = GOLDEN["cases"]
GREEDY = jpa.SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)


def assert_golden(outputs):
    for out, case in zip(outputs, CASES, strict=True):
        assert out.token_ids == case["new_ids"], case["name"]
        np.testing.assert_allclose(
            out.logprobs, case["logprobs"], atol=2e-4 + oracle.SLACK.lse, rtol=0
        )


def load(**options):
    return jpa.LLM(GOLDEN["model"], jnp.float32, "xla", num_pages=128, page_size=16, **options)


@pytest.mark.optimized
@pytest.mark.slow
def test_golden_tokens_together():
    outputs = load(max_num_batched_tokens=576).generate([case["prompt"] for case in CASES], GREEDY)
    assert_golden(outputs)
    assert outputs[1].text.startswith(" water and carbon dioxide into glucose")


@pytest.mark.exhaustive
@pytest.mark.optimized
def test_scores_prompt_logprobs_and_runners_up_are_transformers():
    llm = load(max_num_batched_tokens=16, max_num_seqs=1)
    scores = llm.score(*([case[name] for case in CASES] for name in ("prompt_ids", "new_ids")))
    for score, case in zip(scores, CASES, strict=True):
        assert score.is_greedy
        np.testing.assert_allclose(score.logprobs, case["logprobs"], atol=3e-4, rtol=0)
    case = CASES[1]
    (out,) = llm.generate([case["prompt_ids"] + case["new_ids"]], max_tokens=1, prompt_logprobs=2)
    np.testing.assert_allclose(out.prompt_logprobs[-24:], case["logprobs"], atol=3e-4, rtol=0)
    margins = [np.subtract(*top.values()) for top in out.top_prompt_logprobs[-24:]]
    np.testing.assert_allclose(margins, case["margins"], atol=3e-4, rtol=0)


@pytest.mark.exhaustive
@pytest.mark.optimized
def test_golden_tokens_alone_then_chat_and_characters_of_several_tokens():
    llm = load(max_num_batched_tokens=16, max_num_seqs=1)
    assert_golden([llm.generate([case["prompt_ids"]], GREEDY)[0] for case in CASES])
    question = [{"role": "user", "content": "What is the capital of France?"}]
    (answer,) = llm.chat(question, jpa.SamplingParams(temperature=0, max_tokens=40))
    assert "Paris" in answer.text and answer.finish_reason == "stop"
    parts = [out.new_text for out in llm.stream("語🙂 語🙂 語🙂 語🙂", GREEDY)]
    assert "".join(parts).startswith(" 語🙂 語🙂") and "" in parts


@pytest.mark.exhaustive
@pytest.mark.optimized
def test_golden_tokens_in_chunks_of_16_with_drafts():
    llm = load(max_num_batched_tokens=16, num_speculative_tokens=3)
    assert_golden(llm.generate([case["prompt_ids"] for case in CASES], GREEDY))
    assert llm.engine.stats.accepted_draft_tokens > 0


PROMPTS = [CASES[1]["prompt_ids"], CASES[5]["prompt_ids"][:5]]
each_kernel = pytest.mark.parametrize("backend", ["mosaic_tpu", "mosaic_gpu"], indirect=True)


@functools.cache
def through_all_layers(implementation):
    """A prefill step, a mixed step and a decode step. Under `jit`, each would hold 30 kernels."""
    model = jpa.models.from_pretrained(GOLDEN["model"], jnp.bfloat16, implementation)
    caches = model.init_caches(num_pages=2, page_size=32)
    tokens, logprobs = [list(prompt) for prompt in PROMPTS], []
    for q_lens, mode in ([16], "extend"), ([1, 5], "mixed"), ([1, 1], "decode"):
        live = tokens[: len(q_lens)]
        sizes = {"page_size": 32, "max_tokens": 16, "max_seqs": 2, "mode": mode}
        batch = jpa.Batch.create(q_lens, [len(x) for x in live], [[1], [0]][: len(live)], **sizes)
        ids = [token for x, n in zip(live, q_lens, strict=True) for token in x[-n:]]
        hidden, caches = model(np.pad(ids, (0, 16 - len(ids))), caches, batch)
        rows = np.asarray(jax.nn.log_softmax(model.logits(hidden)))[np.cumsum(q_lens) - 1]
        for sequence, row in zip(live, rows, strict=True):
            sequence.append(int(row.argmax()))
            logprobs.append(row.max())
    return tokens, logprobs


@pytest.mark.exhaustive
@pytest.mark.optimized
@each_kernel
def test_the_kernels_generate_what_xla_does_in_bfloat16(backend):
    (tokens, logprobs), want = through_all_layers(backend), through_all_layers("xla")
    assert tokens == want[0] and tokens[0][16:] == CASES[1]["new_ids"][:3]
    np.testing.assert_allclose(logprobs, want[1], atol=0.05)


@functools.cache
def served_with_two_layers(implementation):
    model = jpa.models.from_pretrained(GOLDEN["model"], jnp.bfloat16, implementation)
    model.layers = nnx.List(model.layers[:2])
    engine = jpa.Engine(model, num_pages=4, page_size=32, max_num_seqs=2, max_num_batched_tokens=16)
    return engine.generate(PROMPTS, jpa.SamplingParams(temperature=0, max_tokens=3))


@pytest.mark.slow
@each_kernel
@pytest.mark.cases(exhaustive="mosaic_gpu")
def test_the_engine_serves_with_the_kernels(backend):
    for got, want in zip(*map(served_with_two_layers, (backend, "xla")), strict=True):
        assert got.token_ids == want.token_ids
        np.testing.assert_allclose(got.logprobs, want.logprobs, atol=0.05)


@functools.cache
def served_in_mixed_batches(implementation, layers):
    """One prompt decodes beside the second chunk of another, and then both decode."""
    model = jpa.models.from_pretrained(GOLDEN["model"], jnp.bfloat16, implementation)
    model.layers = nnx.List(model.layers[:layers])
    sizes = {"num_pages": 6, "page_size": 64, "max_num_seqs": 2, "max_num_batched_tokens": 128}
    engine = jpa.Engine(model, **sizes)
    prompts = [CASES[1]["prompt_ids"], CASES[3]["prompt_ids"]]
    with jpa.diagnostics.record_steps(engine) as steps:
        outputs = engine.generate(prompts, jpa.SamplingParams(temperature=0, max_tokens=3))
    assert [request.q_len for request in steps[1].requests] == [1, 103]
    return outputs


@pytest.mark.slow
@pytest.mark.gpu_compiler
@pytest.mark.parametrize(
    "layers", [2, pytest.param(30, marks=[pytest.mark.exhaustive, pytest.mark.optimized])]
)
@pytest.mark.parametrize(("chip", "warpgroups"), [("sm_90a", {1, 3}), ("sm_89", {1})])
@pytest.mark.cases(exhaustive="sm_89")
def test_the_compiled_gpu_kernels_generate_what_xla_does(chip, warpgroups, layers):
    with recording_launches() as launches:
        outputs = served_in_mixed_batches(make_backend(f"emulated-{chip}"), layers)
    assert {kernel.launch.threads // 128 for kernel, *_ in launches} == warpgroups
    assert len(launches) >= 6 * layers  # Two steps of both kernels, and two of decode.
    for got, want in zip(outputs, served_in_mixed_batches("xla", layers), strict=True):
        assert got.token_ids == want.token_ids
        np.testing.assert_allclose(got.logprobs, want.logprobs, atol=0.05)
    if layers == 30:
        assert [x.token_ids for x in outputs] == [CASES[i]["new_ids"][:3] for i in (1, 3)]
