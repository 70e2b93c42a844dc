"""The engine's requests, steps and failures."""

import copy
import dataclasses
import pickle

import jax
import numpy as np
import pytest
from flax import nnx

import jax_paged_attn as jpa
from tests.serving.toy import (
    PROMPTS,
    VOCAB,
    Toy,
    assert_greedy,
    finish,
    greedy,
    interrupted,
    make_engine,
)


@pytest.mark.every_jax
def test_continuous_batching_equals_recomputation(engine, model):
    outputs = engine.generate(PROMPTS, greedy())
    for i, (prompt, out) in enumerate(zip(PROMPTS, outputs, strict=True)):
        assert_greedy(model, prompt, out)
        assert (out.finish_reason, out.prompt_index, out.text) == ("length", i, None)


def test_a_prompt_joins_in_chunks_and_emits_nothing_until_its_end(engine, model):
    first = engine.add_request(PROMPTS[0], greedy())
    engine.step()
    second = engine.add_request(PROMPTS[3], greedy())
    emitted = [[out.request_id for out in engine.step()] for _ in range(3)]
    assert emitted == [[first], [first], [first, second]]  # 16 tokens, 7 a step.
    assert_greedy(model, PROMPTS[3], finish(engine)[second])


def test_an_idle_row_emits_no_token(engine):
    busy = engine.add_request(PROMPTS[2], greedy())
    engine.abort(engine.add_request(PROMPTS[0], greedy()))
    assert [(out.request_id, len(out.token_ids)) for out in engine.step()] == [(busy, 1)]
    engine.abort(busy)


def test_overlap_launches_a_step_ahead_and_still_returns_a_token_a_call(engine, model):
    request, before = engine.add_request(PROMPTS[2], greedy()), engine.stats.steps
    for count, overlap in enumerate([True, True, False, True, False], 1):
        (out,) = engine.step(overlap=overlap)
        assert (len(out.token_ids), engine.stats.steps - before) == (count, count + overlap)
        engine.warmup(progress=False)
    assert_greedy(model, PROMPTS[2], finish(engine)[request])


def test_an_output_is_a_plain_value_that_later_steps_leave_alone(engine):
    engine.add_request(PROMPTS[2], greedy())
    (early,), (unread,) = engine.step(), engine.step()
    early.token_ids.append(-1)
    (last,) = finish(engine).values()
    want = dataclasses.replace(
        last,
        token_ids=last.token_ids[:2],
        logprobs=last.logprobs[:2],
        sampling_logprobs=[0, 0],
        finish_reason=None,
    )
    assert pickle.loads(pickle.dumps(unread)) == copy.deepcopy(unread) == unread == want
    assert -1 not in last.token_ids and not hasattr(last, "tokens")


def test_stream_yields_each_token_and_closing_it_aborts(engine):
    whole = engine.generate(PROMPTS[:3], greedy())
    streamed = list(engine.stream(PROMPTS[:3], greedy()))
    for i, final in enumerate(whole):
        own = [(out.token_ids, out.finish_reason) for out in streamed if out.prompt_index == i]
        assert own == [(final.token_ids[:n], "length" if n == 6 else None) for n in range(1, 7)]
    stream = engine.stream(PROMPTS, greedy())
    next(stream)
    assert engine.num_unfinished == 6
    stream.close()


def test_stop_tokens(engine):
    tokens = engine.generate([PROMPTS[2]], greedy())[0].token_ids
    params = [greedy(), greedy(ignore_eos=True), greedy(ignore_eos=True, stop_token_ids=tokens[3])]
    outputs = make_engine(eos_token_ids=[tokens[0]]).generate([PROMPTS[2]] * 3, params)
    assert [(out.token_ids, out.finish_reason) for out in outputs] == [
        (tokens[:1], "stop"),
        (tokens, "length"),
        (tokens[: tokens.index(tokens[3]) + 1], "stop"),
    ]


def test_a_request_that_outgrows_the_pool_ends_by_length(engine):
    long, short = engine.generate([[1] * 60, [2] * 9], greedy(100))
    assert (len(long.token_ids), long.finish_reason) == (4, "length")
    assert (len(short.token_ids), short.finish_reason) == (55, "length")


def test_preemption_changes_neither_greedy_nor_seeded_output(engine):
    params = [greedy(30), *(jpa.SamplingParams(max_tokens=30, seed=s) for s in (2**40, 1))]
    alone = [engine.generate([PROMPTS[2]], p)[0].token_ids for p in params]
    before = engine.stats.preemptions
    assert [out.token_ids for out in engine.generate([PROMPTS[2]] * 3, params)] == alone
    assert engine.stats.preemptions > before and alone[1] != alone[2]


@pytest.mark.parametrize(
    ("prompt", "params", "named"),
    [
        ([], None, "is empty"),
        ([1, VOCAB], None, "holds 40"),
        ([-1], None, "holds -1"),
        ([1] * 64, None, "64 tokens"),
        ([1], greedy(stop="x"), "need Engine.tokenizer"),
        (jpa.Prompt([1, 2], np.zeros((3, 16))), None, "has 3 rows"),
        (jpa.Prompt([1, 2], np.zeros((2, 16)), [True]), None, "1 entries for 2"),
        (jpa.Prompt([1, 2], np.zeros((2, 5))), None, "width 5"),
        (jpa.Prompt([1, 2], np.full((2, 16), np.nan)), None, "holds NaN"),
    ],
)
def test_a_bad_request_is_refused_at_once_and_disturbs_no_other(
    engine, model, prompt, params, named
):
    with pytest.raises(ValueError, match=rf"prompts\[1\].*{named}"):
        engine.generate([PROMPTS[0], prompt], [None, params])
    with pytest.raises(ValueError, match=named):
        engine.add_request(prompt, params)
    short = engine.add_request(PROMPTS[4], greedy())
    assert_greedy(model, PROMPTS[4], finish(engine)[short])


def test_a_model_that_takes_no_embeddings_refuses_them_when_they_are_added():
    class Plain(Toy):
        def __call__(self, token_ids, caches, batch):
            return super().__call__(token_ids, caches, batch)

    with pytest.raises(ValueError, match=r"the model refuses embeds of token_ids.*keyword"):
        make_engine(Plain()).add_request(jpa.Prompt([1], np.zeros((1, 16))))


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"max_model_len": 65}, "max_model_len is 65"),
        ({"sliding_window": 0}, "sliding_window .* None"),
        ({"num_speculative_tokens": -1}, "num_speculative_tokens .* None"),
        ({"memory_fraction": 1.5}, "memory_fraction"),
        ({"num_pages": 2**40}, "num_pages .* at most"),
        ({"max_num_seqs": 10**9}, "max_num_seqs .* at most"),
        ({"max_num_batched_tokens": 2**31}, "max_num_batched_tokens .* at most"),
        ({"num_speculative_tokens": 10**9}, "num_speculative_tokens .* at most"),
    ],
)
def test_bad_options_are_refused(model, options, named):
    with pytest.raises(ValueError, match=named):
        make_engine(model, **options)


def test_the_step_refuses_a_bad_batch_before_it_takes_the_caches(model):
    step, caches = jpa.make_step(model), model.init_caches(num_pages=2, page_size=4)
    for table, rows, named in ([[9]], None, "page 9"), ([[1]], [7], "logit_rows holds 7"):
        batch = jpa.Batch.create([2], [2], table, page_size=4)
        with pytest.raises(ValueError, match=named):
            step(nnx.state(model), [1, 2], caches, batch, rows)
    assert not caches[0].to_pages()[0].any()


def test_nan_logits_are_reported(engine, model):
    engine.update_weights({"head": {"bias": np.full(VOCAB, np.nan, np.float32)}})
    with pytest.warns(RuntimeWarning, match=r"request \d+ hold NaN"):
        engine.generate([[1], [2]], [greedy(1), jpa.SamplingParams(max_tokens=1, top_p=0.5)])
    engine.update_weights(nnx.state(model))


@pytest.mark.parametrize("overlap", [False, True])
def test_abort(engine, model, overlap):
    ids = [engine.add_request(PROMPTS[i], greedy()) for i in (0, 4, 1, 2)]
    engine.step(overlap=overlap)
    with pytest.raises(RuntimeError, match="4 unfinished"):
        engine.generate([[1]])
    aborted = engine.abort(ids[0])
    assert_greedy(model, PROMPTS[0], aborted, length=1)
    assert aborted.finish_reason == "abort"
    assert engine.abort(ids[3]).token_ids == [] and engine.abort(ids[3]) is None
    outputs = finish(engine, overlap=overlap)
    assert list(outputs) == ids[1:3] and engine.step() == []
    assert_greedy(model, PROMPTS[4], outputs[ids[1]])
    assert_greedy(model, PROMPTS[1], outputs[ids[2]])


def test_ctrl_c_at_any_line_of_a_step_loses_nothing(engine):
    prompts, params = [PROMPTS[4], PROMPTS[0]], [greedy(2), greedy(4, n=2)]
    want = [out.token_ids for out in engine.generate(prompts, params)]
    for line in range(1, 10_000):
        ids = [engine.add_request(*request) for request in zip(prompts, params, strict=True)]
        outputs = engine.step(overlap=True)
        got_there = interrupted(lambda seen=outputs: seen.extend(engine.step(overlap=True)), line)
        while engine.num_unfinished:
            outputs += engine.step()
        ends = {(out.request_id, out.index): out for out in outputs if out.finish_reason}
        got = [ends[key].token_ids for key in [(ids[0], 0), (ids[1], 0), (ids[1], 1)]]
        assert got == want and engine.num_free_pages == 16, line
        assert all(len(out.logprobs) == len(out.token_ids) for out in outputs)
        if not got_there:
            break
    assert line > 100


def test_ctrl_c_in_generate_leaves_an_idle_engine(engine, model):
    for line in range(300, 3000, 97):
        assert interrupted(lambda: engine.generate(PROMPTS, greedy()), line)
        assert (engine.num_unfinished, engine.num_free_pages) == (0, 16)
    assert_greedy(model, PROMPTS[1], engine.generate([PROMPTS[1]], greedy())[0])


@pytest.mark.slow
def test_a_step_takes_only_the_columns_of_a_wide_table_that_it_needs(monkeypatch):
    widths = []

    class Watched(Toy):
        def __call__(self, token_ids, caches, batch):
            widths.append(batch.page_table.shape[1])
            return super().__call__(token_ids, caches, batch)

    monkeypatch.setattr("jax_paged_attn.serving.execution.inputs._CHEAP_TABLE", 2)
    engine = make_engine(Watched(), max_num_seqs=1)
    widths.clear()
    (out,) = engine.generate([PROMPTS[2]], greedy())  # It outgrows two pages as it decodes.
    assert widths == [2, 2, 16]
    assert_greedy(Toy(), PROMPTS[2], out)


@pytest.mark.slow
def test_the_engine_and_rollout_work_in_jaxs_strictest_modes(engine, model):
    params = jpa.SamplingParams(seed=1, top_k=5, top_p=0.9, max_tokens=4, n=2)
    want = [out.token_ids for out in engine.generate([PROMPTS[2]], params)]
    with jax.enable_x64(), jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        outputs = make_engine(model, max_num_seqs=2).generate([PROMPTS[2]], params)
        rolled = jpa.rollout(model, [PROMPTS[2]], [7], jax.random.key(0), greedy())
    assert [out.token_ids for out in outputs] == want
    assert rolled.tokens[0].tolist() == engine.generate([PROMPTS[2]], greedy())[0].token_ids


def test_a_call_past_the_limit_is_refused_before_any_of_it_is_made(engine):
    with pytest.raises(ValueError, match="65536000 continuations"):
        engine.stream([[3]] * 1000, greedy(n=2**16))


def test_counters(engine):
    before = engine.stats
    engine.add_request(PROMPTS[3], greedy(3))
    engine.add_request(PROMPTS[0], greedy(2))
    engine.step()
    assert (engine.stats.running, engine.stats.waiting, engine.stats.used_pages) == (1, 1, 2)
    finish(engine)
    after = engine.stats
    assert after.steps - before.steps == 4
    assert after.generated_tokens - before.generated_tokens == 5
    assert after.computed_tokens - before.computed_tokens == 18 + 2
    assert (after.used_pages, after.cached_pages) == (0, 4) and after.peak_used_pages >= 6
    assert after.tokens_per_second == after.generated_tokens / after.seconds
