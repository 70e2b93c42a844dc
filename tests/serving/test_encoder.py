"""Encoder-decoder models in `Engine`, `rollout` and `make_step`, against their uncached pass."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_paged_attn as jpa
from jax_paged_attn.serving.checks.kernel_check import distinct_calls
from jax_paged_attn.serving.config import sizing
from tests.serving.toy import PROMPTS, VOCAB, WIDTH, Toy, finish, greedy, make_engine
from tests.serving.translator import LONGEST, Translator, assert_follows

SOURCES = [np.random.default_rng(n).integers(1, VOCAB, n).tolist() for n in (20, 1, 9, 16, 5)]
ONE_AT_A_TIME = {"max_num_seqs": 1, "max_num_batched_tokens": 16}  # It has the fewest shapes.


def request(prompt, source):
    return jpa.Prompt(prompt, encoder_input=source)


def check(model, prompts, outputs):
    for out in outputs:
        prompt = prompts[out.prompt_index]
        assert_follows(model, prompt.encoder_input, prompt.token_ids, out.token_ids, out.logprobs)


@pytest.mark.exhaustive
def test_the_prefix_cache_tells_encoder_inputs_apart():
    model, source = Translator(), np.array(SOURCES[2])
    engine = make_engine(model, **ONE_AT_A_TIME, num_encoder_pages=15)
    # A trailing 0 is what the first is padded with.
    sources = [source, np.append(source, 0), source[::-1], source.astype(np.uint8)]
    prompts = [request(PROMPTS[2], x) for x in sources]
    check(model, prompts, engine.generate(prompts, greedy(2)))
    assert (engine.stats.encoder_runs, engine.stats.prefix_hit_tokens) == (3, 4)
    engine.generate(prompts[:1], greedy(2, cache_salt="another tenant"))
    assert (engine.stats.encoder_runs, engine.stats.prefix_hit_tokens) == (4, 4)

    engine.add_request(prompts[0], greedy(2, cache_salt="a third"))
    source[:] = 0  # The engine has its own copy.
    (out,) = finish(engine).values()
    assert_follows(model, SOURCES[2], PROMPTS[2], out.token_ids, out.logprobs)


@jax.jit
def _spoilt(cache, is_free):
    return jax.tree.map(lambda x: jnp.where(is_free[:, None, None], jnp.nan, x), cache)


def poison(engine):
    """NaN in each of the encoder's pages that is neither held nor listed."""
    runner, pool = engine._loop.runner, engine._loop.scheduler.kv_manager.encoder.pool
    caches, cache, table = runner._structure.unflatten(runner._pool)
    cache = _spoilt(cache, np.isin(np.arange(cache.num_pages), pool._unused))
    runner._pool = jax.tree.leaves((caches, cache, table))


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, marks=pytest.mark.slow),
        pytest.param({"enable_prefix_caching": False}, marks=pytest.mark.exhaustive),
        pytest.param({"num_speculative_tokens": 2, "check_kv": True}, marks=pytest.mark.exhaustive),
    ],
    ids=["default", "no prefix cache", "drafts and the audit"],
)
def test_a_soak_with_chunks_preemption_siblings_and_aborts(options, compilations):
    rng, model, count = np.random.default_rng(0), Translator(), 80
    engine = make_engine(model, num_pages=12, num_encoder_pages=9, max_num_seqs=4, **options)
    engine.warmup(progress=False)
    poison(engine)
    compilations.clear()
    started, asked, outputs = set(), {}, []

    def watch(scheduled, _):
        first = {scheduled.continuations[i].request_id for i in scheduled.admitted} - started
        assert len(scheduled.encoder_runs) <= len(first)  # Never for a restart, or for a sibling.
        started.update(first)

    engine._loop.watchers.append(watch)
    while len(asked) < count or engine.num_unfinished:
        while len(asked) < count and engine.num_unfinished < 8:
            source = SOURCES[rng.integers(5)][: rng.integers(1, 21) if rng.random() < 0.5 else None]
            prompt = PROMPTS[1][: rng.integers(1, 26)]
            params = greedy(rng.integers(1, 16), n=rng.choice([1, 1, 3]))
            params = dataclasses.replace(params, temperature=float(params.n > 1), seed=len(asked))
            asked[engine.add_request(request(prompt, source), params)] = source, prompt, params
        if rng.random() < 0.05:
            outputs += filter(None, [engine.abort(len(asked) - rng.integers(1, 9))])
        outputs += engine.step(overlap=True)
        poison(engine)
    assert compilations == []

    stats, ended = engine.stats, [out for out in outputs if out.finish_reason]
    assert {out.request_id for out in ended} == set(asked)
    assert {out.finish_reason for out in ended} == {"length", "abort"}
    assert min(stats.preemptions, stats.prefix_hit_tokens, stats.copied_pages) > 0
    assert (stats.encoder_runs < len(started)) == options.get("enable_prefix_caching", True)
    assert not any(engine._loop.scheduler.kv_manager.encoder.pool.ref_counts)
    for out in ended:
        source, prompt, params = asked[out.request_id]
        assert_follows(model, source, prompt, out.token_ids, out.logprobs, greedy=params.n == 1)


@pytest.mark.exhaustive
def test_a_changed_encoder_is_run_again():
    model, prompts = Translator(), [request(PROMPTS[2], SOURCES[2])]
    engine = make_engine(model, **ONE_AT_A_TIME)
    engine.generate(prompts, greedy(2))
    changes = [
        lambda: model.encoder.out.kernel.set_value(-model.encoder.out.kernel[...]),
        lambda: setattr(model.encoder, "scale", 3.0),
        engine.release_pool,
    ]
    for runs, change in enumerate(changes, 2):
        change()
        check(model, prompts, engine.generate(prompts, greedy(2)))
        assert engine.stats.encoder_runs == runs


@pytest.mark.exhaustive
def test_warm_up_checks_the_encoders_attention_and_cross_attention():
    engine = make_engine(Translator("xla"), **ONE_AT_A_TIME)
    calls = [call for *_, call in distinct_calls(engine._loop.runner.trace_calls(None))]
    kinds = {(call.is_causal, call.consecutive_pages) for call in calls}
    assert kinds == {(True, False), (False, False), (False, True)}
    engine._core.check_kernels(None)


def padded(rows, value):
    longest = max(map(len, rows))
    return np.int32([row + [value] * (longest - len(row)) for row in rows]), list(map(len, rows))


@pytest.mark.parametrize("seqs", [3, None])
@pytest.mark.cases(slow="3", exhaustive="None")
def test_a_rollout_encodes_each_prompt_once(seqs):
    class Counted(Translator):
        def encode(self, inputs, caches, batch):
            if caches is not None:
                jax.debug.callback(runs.append, batch.kv_lens[0])
            return super().encode(inputs, caches, batch)

    model, runs = Counted(), []
    sources = [*SOURCES, *(x[::-1] for x in SOURCES)]
    prompts = [PROMPTS[1][: 1 + 2 * i] for i in range(10)]
    inputs, lengths = padded(sources, 10**6)
    params = jpa.SamplingParams(max_tokens=12, n=2, stop_token_ids=range(8))
    options = {"page_size": 4, "max_num_seqs": seqs, "max_num_batched_tokens": 24}
    options |= {"encoder_inputs": inputs, "encoder_lengths": lengths}
    got = jax.device_get(
        jpa.rollout(model, *padded(prompts, 0), jax.random.key(0), params, **options)
    )
    jax.effects_barrier()
    assert runs == lengths and len(set(got.lengths)) > 4
    for row, length in enumerate(got.lengths):
        new = got.tokens[row, :length], got.logprobs[row, :length]
        assert_follows(model, sources[row // 2], prompts[row // 2], *new, greedy=False)


@pytest.mark.exhaustive
def test_make_step_passes_the_encoders_caches_on():
    model, sizes = Translator(), {"num_pages": 2, "page_size": 16}
    batch = jpa.Batch.from_padded(np.ones((1, 9), bool), None, [[1]], 16)
    encoded = jax.jit(model.encode)(
        np.int32([SOURCES[2]]), model.init_encoder_caches(**sizes), batch
    )
    step, own = jpa.make_step(model), jpa.Batch.create([1], [1], [[0]], page_size=16, mode="decode")
    cross = jpa.Batch.create([1], [9], [[1]], page_size=16, positions=[0], mode="decode")
    arguments = nnx.state(model), [7], model.init_caches(**sizes), own
    with pytest.raises(TypeError, match="encoder_caches goes with a model that has"):
        step(*arguments)
    logits, _ = step(*arguments, encoder_caches=encoded, encoder_batch=cross)
    assert_follows(model, SOURCES[2], [7], [3], jax.nn.log_softmax(logits)[0, 3:4], greedy=False)


def test_the_encoders_pool_shares_the_budget(monkeypatch):
    def pages(free, **options):
        monkeypatch.setattr(sizing, "free_bytes", lambda _: free)
        options |= {"page_size": 4, "max_model_len": 64, "memory_fraction": 1}
        engine = jpa.Engine(Translator(), **options)
        return engine.num_pages, engine.num_encoder_pages

    page = 4 * 2 * 128 * 4  # Of one layer.
    assert pages(2**30) == (32 * 16, 32 * 5)
    assert pages(300 * page) == (128, 8 * 5)
    assert pages(300 * page, num_encoder_pages=200) == (32, 200)
    with pytest.raises(ValueError, match=r"128 KiB for full attention, 20 KiB for cross-attention"):
        pages(36 * page)


def test_bad_input_is_refused_by_name():
    model, key = Translator(), jax.random.key(0)
    engine, plain = make_engine(model), make_engine()

    def roll(model=model, **options):
        jpa.rollout(model, [[1], [2]], [1, 1], key, **options)

    for said, call in {
        "must be a Prompt with an encoder_input": lambda: engine.add_request([1]),
        "the model has no encoder_spec": lambda: plain.add_request(request([1], [1])),
        r"\[1 to 20\], got \[21\]": lambda: engine.add_request(request([1], [1] * 21)),
        r"\[1 to 20\], got \[0\]": lambda: engine.add_request(request([1], [])),
        r"\[1 to 20\], got \[1, 1\]": lambda: engine.add_request(request([1], [[1]])),
        "must hold integers, got float": lambda: engine.add_request(request([1], [1.5])),
        "holds 40, but the encoder's tokens": lambda: engine.add_request(request([1], [VOCAB])),
        "longest output needs 5 pages": lambda: make_engine(model, num_encoder_pages=4),
        "num_encoder_pages is given": lambda: make_engine(num_encoder_pages=4),
        "encoder_cache_options is given": lambda: make_engine(encoder_cache_options={"x": 1}),
        "sliding_window=4, but every query": lambda: make_engine(
            model, encoder_cache_options={"sliding_window": 4}
        ),
        "rollout needs encoder_inputs": roll,
        "encoder_inputs is given": lambda: roll(Toy(), encoder_inputs=[[1], [1]]),
        "encoder_inputs has 1 entries for 2": lambda: roll(encoder_inputs=[[1]]),
        r"encoder_inputs\[1\] holds -1": lambda: roll(encoder_inputs=[[1], [-1]]),
        r"encoder_lengths\[0\] is 2": lambda: roll(
            encoder_inputs=[[1]] * 2, encoder_lengths=[2, 1]
        ),
        "min_length must be at most 20": lambda: jpa.EncoderSpec(shape=[LONGEST], min_length=21),
    }.items():
        with pytest.raises((TypeError, ValueError), match=said):
            call()
    assert engine.num_unfinished == 0


def test_a_model_that_would_be_silently_wrong_is_refused():
    class Forgetful(Translator):
        def encode(self, inputs, caches, batch):
            super().encode(inputs, caches, batch)
            return caches

    with pytest.raises(ValueError, match="encode must write each of the caches"):
        make_engine(Forgetful())
    model = Translator()
    options = {"num_heads": 2, "is_causal": False, "alibi_slopes": [1, 2], "rngs": nnx.Rngs(0)}
    model.cross = jpa.nn.PagedAttention(WIDTH, **options)
    with pytest.raises(ValueError, match="alibi_slopes goes by the order of the rows"):
        make_engine(model)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("error::FutureWarning")
def test_jaxs_modes_change_nothing():
    model, prompts = Translator(), [request(PROMPTS[2], SOURCES[2])]
    with jax.enable_x64(), jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        (out,) = make_engine(model, **ONE_AT_A_TIME).generate(prompts, greedy(3))
        arguments = [PROMPTS[2]], [7], jax.random.key(0), greedy(3)
        rolled = jpa.rollout(model, *arguments, encoder_inputs=[SOURCES[2]])
    check(model, prompts, [out])
    assert rolled.tokens.tolist() == [out.token_ids]
