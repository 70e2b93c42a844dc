"""`score`, prompt log-probabilities and the top k, against the model's uncached pass."""

import asyncio
import itertools
import json

import jax
import numpy as np
import pytest
from flax import nnx

import jax_paged_attn as jpa
from tests import DATA
from tests.serving.hybrid import Hybrid
from tests.serving.toy import (
    PROMPTS,
    VOCAB,
    Toy,
    finish,
    greedy,
    interrupted,
    logprobs_after,
    make_engine,
)
from tests.serving.words import BOS
from tests.support import oracle, tiny

TOLERANCE = 5e-5 + oracle.SLACK.lse


def assert_top(got, want, k):
    for top, row in zip(got, want, strict=True):
        assert list(top) == np.argsort(-row)[:k].tolist()
        np.testing.assert_allclose(list(top.values()), row[list(top)], atol=TOLERANCE)


def assert_reports(model, prompt, params, out):
    want = logprobs_after(model, [*prompt, *out.token_ids])[:-1]
    of_prompt, of_output = np.split(want, [len(prompt) - 1])
    if params.logprobs is None:
        assert out.top_logprobs is None
    else:
        assert_top(out.top_logprobs, of_output, params.logprobs)
    if params.prompt_logprobs is None:
        assert out.prompt_logprobs is out.top_prompt_logprobs is None
    else:
        own = of_prompt[np.arange(len(of_prompt)), prompt[1:]]
        np.testing.assert_allclose(out.prompt_logprobs, own, atol=TOLERANCE)
        assert_top(out.top_prompt_logprobs, of_prompt, params.prompt_logprobs)


def assert_score(model, context, continuation, score):
    want = logprobs_after(model, [*context, *continuation[:-1]])[len(context) - 1 :]
    assert score.token_ids == continuation
    np.testing.assert_allclose(score.logprobs, want[range(len(want)), continuation], atol=TOLERANCE)
    assert score.is_greedy == (want.argmax(axis=1).tolist() == continuation)


def test_choices_share_their_context(engine, model):
    context = PROMPTS[1]
    best = engine.generate([context], greedy(5))[0].token_ids
    engine.release_pool()
    choices = [best, [*best[:4], (best[4] + 1) % VOCAB], best[:1], PROMPTS[3]]
    before = engine.stats.computed_tokens
    scores = engine.score([context], choices)
    for choice, score in zip(choices, scores, strict=True):
        assert_score(model, context, choice, score)
    assert [score.is_greedy for score in scores] == [True, False, True, False]
    # The context runs once, but for its part of the last page.
    assert engine.stats.computed_tokens - before == 28 + sum(1 + len(x) for x in choices)


def test_a_context_may_have_embeddings(engine, model):
    context = jpa.Prompt([3, 0, 5], model.embed.embedding[9:10], [False, True, False])
    assert_score(model, [3, 9, 5], [7, 8], engine.score([context], [[7, 8]])[0])


def test_a_score_takes_one_token_more_than_the_model_reads(engine, model):
    tokens = (PROMPTS[1] * 3)[: engine.max_model_len + 1]
    pairs = [(tokens[:cut], tokens[cut:]) for cut in (1, 17, len(tokens) - 1)]
    for pair, score in zip(pairs, engine.score(*zip(*pairs, strict=True)), strict=True):
        assert_score(model, *pair, score)
    with pytest.raises(ValueError, match=r"have 66 tokens.*at most 65"):
        engine.score([tokens], [[1]])


@pytest.mark.parametrize("kind", ["plain", "drafts", "recurrent"])
@pytest.mark.cases(slow="drafts", exhaustive="recurrent")
def test_reports_in_any_mix_through_chunks_siblings_and_preemption(kind, engine, model):
    if kind != "plain":
        model = Hybrid() if kind == "recurrent" else model
        engine = make_engine(model, num_speculative_tokens=2 if kind == "drafts" else None)
    asked = itertools.cycle([(3, 0), (None, None), (0, 8), (None, 2), (7, None)])
    prompts, before = [*PROMPTS, [4, 5, 6] * 8] * 2, engine.stats
    params = [
        jpa.SamplingParams(seed=i, top_k=2, max_tokens=20, n=2, logprobs=k, prompt_logprobs=j)
        for i, (k, j) in zip(range(len(prompts)), asked, strict=False)
    ]
    outputs = engine.generate(prompts, params)
    for out in outputs:
        assert_reports(model, prompts[out.prompt_index], params[out.prompt_index], out)
    assert engine.stats.preemptions > before.preemptions
    assert (engine.stats.accepted_draft_tokens > 0) == (kind == "drafts")
    for score in engine.score([PROMPTS[1]], PROMPTS[2:5]):
        assert_score(model, PROMPTS[1], score.token_ids, score)


def test_a_cached_prompt_is_scored_and_each_streamed_output_keeps_its_length(engine, model):
    engine.generate([PROMPTS[1]], greedy(1))
    params = greedy(4, logprobs=2, prompt_logprobs=1)
    for out in list(engine.stream([PROMPTS[1]], params)):
        assert_reports(model, PROMPTS[1], params, out)


@pytest.mark.slow
def test_new_weights_score_the_whole_prompt_again(engine, model):
    params, other = greedy(2, prompt_logprobs=0), Toy(1)
    request = engine.add_request(PROMPTS[1], params)
    assert engine.step() == engine.step() == []
    try:
        engine.update_weights(nnx.state(other))
        assert_reports(other, PROMPTS[1], params, finish(engine)[request])
    finally:
        engine.update_weights(nnx.state(model))


@pytest.mark.exhaustive
def test_an_interrupt_changes_no_report_and_no_constrained_token(engine, model):
    params = greedy(4, logprobs=2, prompt_logprobs=1, frequency_penalty=9, repetition_penalty=2)
    (want,) = engine.generate([PROMPTS[3]], params)
    for line in itertools.count(1, 17):
        request, outputs = engine.add_request(PROMPTS[3], params), []

        def run(outputs=outputs):
            while engine.num_unfinished:
                outputs.extend(engine.step(overlap=True))

        was_interrupted = interrupted(run, line)
        run()
        assert (outputs[-1].request_id, outputs[-1].token_ids) == (request, want.token_ids)
        assert_reports(model, PROMPTS[3], params, outputs[-1])
        if not was_interrupted:
            break


@pytest.mark.slow
def test_scores_are_transformers(llm):
    stored = json.loads((DATA / "tiny_logits.json").read_text())
    want = jax.nn.log_softmax(np.float32(stored["logits"]["llama"]))
    for row, own in zip(stored["rows"], want, strict=True):
        scores = llm.score([tiny.PROMPT[: row + 1]], [[token] for token in range(50)])
        np.testing.assert_allclose([score.logprobs[0] for score in scores], own, atol=3e-4)


@pytest.mark.slow
def test_texts_are_cut_where_their_tokens_part(llm):
    (want,) = llm.score([[BOS, 3, 4]], [[15, 6]])
    given = [("w3 w4", " w15 w6"), ("w3 w4 w1", "5 w6"), ([BOS, 3, 4], "w15 w6")]
    given.append(("w3 w4", [15, 6]))
    assert llm.score(*zip(*given, strict=True)) == [want] * 4
    assert asyncio.run(jpa.AsyncLLM(llm).score("w3 w4", " w15 w6")) == [want]
    assert llm.score("", ["w3 w4"]) == llm.score([[BOS]], [[3, 4]])
    with pytest.raises(ValueError, match=r"continuations\[1\] is empty"):
        llm.score("w3", [" w4", ""])


@pytest.mark.parametrize(
    ("contexts", "continuations", "message"),
    [
        ([[1], [2]], [[1]] * 3, "2 contexts for 3 continuations"),
        ([[1]], [], "1 contexts for 0 continuations"),
        ([[]], [[1]], r"contexts\[0\] is empty"),
        ([[1]], [[1], [VOCAB]], r"continuations\[1\] holds 40"),
        ([1, 2], [[1]], "contexts must be a list of contexts, but is one list"),
        ([[1]], ["w3"], r"continuations\[0\] is text"),
    ],
)
def test_bad_pairs_are_refused(engine, contexts, continuations, message):
    with pytest.raises((TypeError, ValueError), match=message):
        engine.score(contexts, continuations)
