"""Penalties, biases and allowed tokens, against their definitions in float64."""

import itertools
import json
import math

import jax
import numpy as np
import pytest

import jax_paged_attn as jpa
from jax_paged_attn.serving.defaults import sampling_params_of
from tests.serving.toy import PROMPTS, VOCAB, greedy, make_engine
from tests.serving.words import Counter
from tests.support import oracle

TOLERANCE = 2e-4 + oracle.SLACK.lse
CONSTRAINTS = [
    {"repetition_penalty": 3.0},
    {},
    {"presence_penalty": 0.7, "frequency_penalty": -0.4},
    {"logit_bias": {3: 2.5, 8: -math.inf, 20: -1}, "repetition_penalty": 0.5},
    {"allowed_token_ids": [1, 5, 9, 33], "frequency_penalty": 0.3},
    {"min_tokens": 9, "stop_token_ids": range(0, VOCAB, 2)},
    {"allowed_token_ids": [4, 5], "logit_bias": {4: 1}, "min_tokens": 3},
]


def changed_logits(logits, prompt, new, params):
    logits = np.float64(logits)
    for token, bias in (params.logit_bias or {}).items():
        logits[token] += bias
    for token in {*prompt, *new}:
        logits[token] *= params.repetition_penalty ** -np.sign(logits[token])
    for token in set(new):
        logits[token] -= params.presence_penalty + params.frequency_penalty * new.count(token)
    for token in range(VOCAB):
        is_early_stop = token in params.stop_token_ids and len(new) < params.min_tokens
        if is_early_stop or token not in (params.allowed_token_ids or [token]):
            logits[token] = -np.inf
    return logits


@jax.jit
def all_logits(model, tokens, batch):
    return model.logits(model(tokens, None, batch)[0])


def assert_constrained(model, prompt, params, out):
    tokens = [*prompt, *out.token_ids]
    batch = jpa.Batch.unpaged([len(tokens)], max_tokens=64)
    rows = np.asarray(all_logits(model, np.pad(tokens, (0, 64 - len(tokens))), batch))
    for i, token in enumerate(out.token_ids):
        own = np.float64(rows[len(prompt) - 1 + i])
        assert out.logprobs[i] == pytest.approx(
            own[token] - np.logaddexp.reduce(own), abs=TOLERANCE
        )
        logits = changed_logits(own, prompt, out.token_ids[:i], params)
        if params.temperature == 0:
            assert token == logits.argmax()
        else:
            logits /= params.temperature
            want = logits[token] - np.logaddexp.reduce(logits)
            assert out.sampling_logprobs[i] == pytest.approx(want, abs=TOLERANCE)
    assert len(out.token_ids) >= params.min_tokens


@pytest.mark.parametrize("drafts", [None, pytest.param(2, marks=pytest.mark.slow)])
def test_any_mix_follows_the_definitions_with_siblings_and_preemption(drafts, engine, model):
    plain, engine = engine, make_engine(model, num_speculative_tokens=2) if drafts else engine
    mix = list(itertools.product([0, 0.8], CONSTRAINTS))
    prompts = [PROMPTS[i % len(PROMPTS)] for i in range(len(mix))]
    params = [
        jpa.SamplingParams(temperature=temperature, seed=1, n=2, max_tokens=18, **constraint)
        for temperature, constraint in mix
    ]
    before, outputs = engine.stats, engine.generate(prompts, params)
    assert engine.stats.preemptions > before.preemptions
    assert (engine.stats.accepted_draft_tokens > 0) == bool(drafts)
    for i, (prompt, own) in enumerate(zip(prompts, params, strict=True)):
        for out, solo in zip(outputs[2 * i :], plain.generate([prompt], own), strict=False):
            assert_constrained(model, prompt, own, out)
            assert out.token_ids == solo.token_ids


def test_a_constraint_that_changes_nothing_keeps_a_seeds_tokens(engine):
    params = [jpa.SamplingParams(seed=5, top_p=0.9, **x) for x in ({}, {"logit_bias": {0: 0}})]
    plain, constrained = engine.generate([PROMPTS[2]] * 2, params)
    assert constrained.token_ids == plain.token_ids


def test_a_request_that_asks_for_nothing_runs_no_further_program(engine, monkeypatch):
    monkeypatch.setattr("jax_paged_attn.serving.loop.ExtendedStep.__init__", None)
    engine.generate(PROMPTS, jpa.SamplingParams(logit_bias={}, repetition_penalty=1, max_tokens=3))


@pytest.mark.slow
def test_more_rows_and_more_biases_than_one_program_takes():
    sizes = {"max_num_seqs": 40, "max_num_batched_tokens": 40, "num_pages": 40}
    bias = dict.fromkeys(range(50), 1.0)
    params = [greedy(1, logit_bias=bias | {i: 200}, logprobs=1024) for i in range(40)]
    outputs = make_engine(Counter(), **sizes).generate([[7]] * 40, params)
    assert [out.token_ids for out in outputs] == [[i] for i in range(40)]
    assert all(len(out.top_logprobs[0]) == 50 and out.top_logprobs[0][8] == 0 for out in outputs)


def test_without_max_tokens_a_request_runs_to_the_longest_length(engine):
    (out,) = engine.generate([PROMPTS[1]], greedy(None))
    assert (len(out.token_ids), out.finish_reason) == (engine.max_model_len - 30, "length")


@pytest.mark.slow
def test_stop_strings_wait_for_min_tokens(llm):
    options = {"allowed_token_ids": [9], "stop": "w9", "max_tokens": 8}
    (out,) = llm.generate("w3", min_tokens=3, **options)
    assert (out.text, out.token_ids, out.finish_reason) == (" w9 w9 w9 ", [9] * 4, "stop")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"repetition_penalty": 0}, "repetition_penalty must be from 1e-06"),
        ({"presence_penalty": math.nan}, "presence_penalty must be from"),
        ({"frequency_penalty": "1"}, "frequency_penalty must be a Real"),
        ({"logit_bias": {"5": 1}}, "each key of logit_bias must be a Python int"),
        ({"logit_bias": {5: math.inf}}, r"logit_bias\[5\], unless it is -inf, must be"),
        ({"logit_bias": {2**70: 1}}, r"logit_bias of prompts\[1\] holds"),
        ({"allowed_token_ids": []}, "allowed_token_ids is empty"),
        ({"allowed_token_ids": [-1]}, r"allowed_token_ids of prompts\[1\] holds -1"),
        ({"min_tokens": 17}, "min_tokens is 17, but max_tokens 16"),
        ({"min_tokens": 64, "max_tokens": None}, "max_model_len leaves it 63"),
        ({"logprobs": True}, "logprobs must be a Python int"),
        ({"prompt_logprobs": 1025}, "prompt_logprobs must be at most 1024"),
        ({"regex": "a"}, r"has a regex, which needs Engine\(tokenizer"),
        (
            {"allowed_token_ids": [1], "logit_bias": {1: -math.inf}},
            r"prompts\[1\] cannot start: no token is allowed.*logit_bias and allowed_token_ids",
        ),
        ({"allowed_token_ids": [1], "stop_token_ids": [1], "min_tokens": 1}, "and min_tokens"),
    ],
)
def test_bad_constraints_are_refused(engine, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        engine.generate([[1], [2]], [greedy(), jpa.SamplingParams(**options)])


@pytest.mark.parametrize("name", ["min_tokens", "logprobs", "frequency_penalty", "max_tokens"])
def test_loops_under_jit_refuse_what_only_an_engine_does(model, name):
    params, key = (
        jpa.SamplingParams(**{name: None if name == "max_tokens" else 2}),
        jax.random.key(0),
    )
    with pytest.raises(ValueError, match=f"params.{name}"):
        jpa.rollout(model, [[1]], [1], key, params)
    if name != "max_tokens":
        with pytest.raises(ValueError, match=f"params.{name}"):
            jpa.sample(np.zeros((1, 4), np.float32), key, params)


def test_params_are_hashable_and_keep_their_own_copy_of_a_bias():
    params = jpa.SamplingParams(logit_bias=(bias := {1: 2}), json_schema={"type": "null"})
    bias[1] = 3
    assert {params: 1}[jpa.SamplingParams(logit_bias={1: 2}, json_schema='{"type": "null"}')]


@pytest.mark.parametrize(
    ("config", "fields"),
    [
        ({}, {"temperature": 0}),
        ({"temperature": 0.6, "top_p": 0.9, "num_beams": 1}, {"temperature": 0}),
        ({"do_sample": True, "top_k": 0, "top_p": 0.9, "min_p": None}, {"top_p": 0.9}),
        (
            {"repetition_penalty": 1.1, "max_new_tokens": 9, "suppress_tokens": [3]},
            {"temperature": 0, "repetition_penalty": 1.1, "max_tokens": 9}
            | {"logit_bias": {3: -math.inf}},
        ),
    ],
)
def test_a_generation_config_means_what_it_does_in_transformers(config, fields):
    assert sampling_params_of(config) == jpa.SamplingParams(**{"max_tokens": None} | fields)


def test_a_checkpoints_defaults_apply_only_where_they_are_passed(llm, folder):
    path = folder / "generation_config.json"
    path.write_text(json.dumps({"do_sample": True, "temperature": 0.6, "typical_p": 0.5}))
    try:
        with pytest.warns(UserWarning, match="sets typical_p"):
            params = llm.get_default_sampling_params()
        assert len(llm.generate("w3", ignore_eos=True)[0].token_ids) == 16
    finally:
        path.unlink()
    assert params == jpa.SamplingParams(temperature=0.6, max_tokens=None)
