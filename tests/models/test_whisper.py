"""whisper-tiny, against transformers' stored transcripts in float32. It downloads 150 MB."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_paged_attn as jpa
from tests import DATA
from tests.support import oracle, speech, tiny

pytest.importorskip("transformers", reason="loading checkpoints needs the `models` extra")

GOLDEN = json.loads((DATA / "whisper.json").read_text())
PROMPT, CASES, EOS = GOLDEN["prompt_ids"], GOLDEN["cases"], 50257
GREEDY = jpa.SamplingParams(temperature=0, max_tokens=20)
ATOL = 3e-4 + oracle.SLACK.lse


def load(dtype=jnp.float32):
    return jpa.models.load_whisper(speech.NAME, dtype, "xla")


def assert_golden(case, tokens, logprobs):
    assert list(tokens) == case["new_ids"]
    np.testing.assert_allclose(logprobs, case["logprobs"], atol=ATOL, rtol=0)


def transcribe(model, **options):
    engine = jpa.Engine(model, max_num_seqs=4, eos_token_ids=[EOS], **options)
    prompts = [jpa.Prompt(PROMPT, encoder_input=mel) for mel in speech.spectrograms()]
    return engine, engine.generate(prompts, GREEDY)


@pytest.mark.optimized
@pytest.mark.slow
def test_an_engine_transcribes_four_clips_in_one_batch():
    engine, outputs = transcribe(load())
    for case, out in zip(CASES, outputs, strict=True):
        assert_golden(case, out.token_ids, out.logprobs)
    longest = max(len(case["new_ids"]) for case in CASES)
    assert engine.stats.encoder_runs == 4 and engine.stats.steps <= longest + 1
    with pytest.raises(ValueError, match=r"must have shape \[80, 3000\], got \[80, 200\]"):
        engine.add_request(jpa.Prompt(PROMPT, encoder_input=np.zeros((80, 200))))
    with pytest.raises(ValueError, match="holds NaN or Inf"):
        engine.add_request(jpa.Prompt(PROMPT, encoder_input=np.full((80, 3000), np.nan)))


@pytest.mark.optimized
@pytest.mark.exhaustive
def test_bfloat16_differs_only_at_a_near_tie():
    _, outputs = transcribe(load(jnp.bfloat16))
    for case, out in zip(CASES, outputs, strict=True):
        pairs = enumerate(zip(out.token_ids, case["new_ids"], strict=False), 1)
        shared = slice(next((count for count, (a, b) in pairs if a != b), None))
        np.testing.assert_allclose(out.logprobs[shared], case["logprobs"][shared], atol=0.15)


@pytest.mark.optimized
@pytest.mark.exhaustive
def test_a_rollout_transcribes_them():
    options = {"eos_token_ids": [EOS], "max_num_seqs": 1, "encoder_inputs": speech.spectrograms()}
    got = jpa.rollout(load(), [PROMPT] * 4, [4] * 4, jax.random.key(0), GREEDY, **options)
    for case, tokens, length, logprobs, _ in zip(CASES, *jax.device_get(got), strict=True):
        assert_golden(case, tokens[:length], logprobs[:length])


@pytest.mark.optimized
@pytest.mark.exhaustive
def test_the_uncached_pass_agrees_and_reaches_the_encoder():
    ids, mel = np.array(PROMPT + CASES[1]["new_ids"]), speech.spectrograms()[1:2]

    def loss(model, mel):
        kv = model.encode(mel, None, jpa.Batch.from_padded(np.ones((1, 1500), bool)))
        own, cross = (jpa.Batch.unpaged([len(ids) - 1], n) for n in (None, [1500]))
        hidden, _ = model(ids[:-1], None, own, encoder_caches=kv, encoder_batch=cross)
        return -jax.nn.log_softmax(model.logits(hidden))[np.arange(3, len(ids) - 1), ids[4:]].sum()

    value, grads = nnx.jit(nnx.value_and_grad(loss))(load(), mel)
    np.testing.assert_allclose(value, -sum(CASES[1]["logprobs"]), atol=ATOL)
    assert all(0 < abs(x).max() < np.inf for x in jax.tree.leaves(grads))


def test_another_model_is_refused_by_name(tmp_path):
    with pytest.raises(ValueError, match="not 'whisper'; from_pretrained loads"):
        jpa.models.load_whisper(tiny.save(tmp_path, "llama"))
    config = {"model_type": "whisper", "activation_function": "relu"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(NotImplementedError, match="activation_function='relu'"):
        jpa.models.load_whisper(tmp_path)
    with pytest.raises(NotImplementedError, match="load_whisper loads this one"):
        jpa.models.from_pretrained(tmp_path)
