"""The engine and its scheduler, on a small model that is not from `jpa.models`."""

import jax
import numpy as np
import pytest
from flax import nnx

import jax_paged_attn as jpa
from jax_paged_attn.serving import engine as engine_module
from jax_paged_attn.serving.request import Request
from jax_paged_attn.serving.sampling import sample
from jax_paged_attn.serving.scheduler import Scheduler

VOCAB = 40
PROMPTS = [np.random.default_rng(n).integers(0, VOCAB, n).tolist() for n in (1, 30, 7, 16, 3, 21)]


class Toy(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(VOCAB, 16, embedding_init=nnx.initializers.normal(1), rngs=rngs)
        self.attention = jpa.nn.PagedAttention(16, num_heads=2, rngs=rngs)
        self.head = nnx.Linear(16, VOCAB, precision="highest", rngs=rngs)

    def init_caches(self, *, num_pages, page_size):
        return self.attention.init_cache(num_pages=num_pages, page_size=page_size)

    def __call__(self, token_ids, caches, batch):
        return self.attention(self.embed(token_ids), caches, batch)

    def logits(self, hidden):
        return 3 * self.head(hidden)


def make_engine(**options):
    sizes = {"num_pages": 16, "page_size": 4, "max_num_seqs": 3, "max_num_batched_tokens": 8}
    return jpa.Engine(Toy(), **sizes | options)


def greedy(max_tokens=6, **options):
    return jpa.SamplingParams(temperature=0, max_tokens=max_tokens, **options)


def finish(engine):
    outputs = {}
    while engine.num_unfinished:
        outputs |= {out.request_id: out for out in engine.step()}
    return outputs


def request(id=0, prompt_len=1, new=1, temperature=0.0, seed=0):
    return Request(
        id, [0] * prompt_len, prompt_len, prompt_len + new, temperature, seed, frozenset()
    )


@pytest.fixture(scope="module")
def shared_engine():
    return make_engine()


@pytest.fixture
def engine(shared_engine):
    yield shared_engine
    assert (shared_engine.num_unfinished, shared_engine.num_free_pages) == (0, 16)


@pytest.fixture(scope="module")
def expected():
    """Six greedy tokens for each prompt, recomputing the whole sequence for each."""
    model, results = Toy(), []
    step = jpa.make_step(model)
    for prompt in PROMPTS:
        tokens, logprobs = list(prompt), []
        for n in range(len(prompt), len(prompt) + 6):
            batch = jpa.Batch.create([n], [n], [[0]], page_size=64, max_tokens=64)
            caches = model.init_caches(num_pages=1, page_size=64)
            logits, _ = step(nnx.state(model), np.pad(tokens, (0, 64 - n)), caches, batch)
            tokens.append(int(logits[0].argmax()))
            logprobs.append(float(jax.nn.log_softmax(logits[0]).max()))
        results.append((tokens[len(prompt) :], logprobs))
    return results


def test_continuous_batching_equals_recomputation(engine, expected):
    for out, (tokens, logprobs) in zip(engine.generate(PROMPTS, greedy()), expected, strict=True):
        assert (out.token_ids, out.finish_reason) == (tokens, "length")
        np.testing.assert_allclose(out.logprobs, logprobs, atol=2e-5)


def test_a_prompt_joins_in_chunks_while_another_decodes(engine, expected):
    first = engine.add_request(PROMPTS[0], greedy())
    engine.step()
    second = engine.add_request(PROMPTS[3], greedy())
    emitted = [[out.request_id for out in engine.step()] for _ in range(3)]
    assert emitted == [[first], [first], [first, second]]  # 16 tokens, 7 a step.
    assert finish(engine)[second].token_ids == expected[3][0]


def test_stop_tokens(expected):
    tokens = expected[2][0]
    engine = make_engine(eos_token_ids=[tokens[0]])
    params = [
        greedy(),
        greedy(ignore_eos=True),
        greedy(ignore_eos=True, stop_token_ids=[tokens[3]]),
    ]
    assert [
        (out.token_ids, out.finish_reason) for out in engine.generate([PROMPTS[2]] * 3, params)
    ] == [
        (tokens[:1], "stop"),
        (tokens, "length"),
        (tokens[: tokens.index(tokens[3]) + 1], "stop"),
    ]


def test_a_request_that_outgrows_the_pool_ends_by_length(engine):
    (out,) = engine.generate([[1] * 60], greedy(100))
    assert (len(out.token_ids), out.finish_reason) == (4, "length")


@pytest.mark.parametrize(
    ("prompt", "named"),
    [([], "is empty"), ([1, VOCAB], "holds 40"), ([-1], "holds -1"), ([1] * 64, "64 tokens")],
)
def test_a_bad_request_is_refused_at_once_and_disturbs_no_other(engine, expected, prompt, named):
    with pytest.raises(ValueError, match=rf"prompts\[1\].*{named}"):
        engine.generate([PROMPTS[0], prompt])
    with pytest.raises(ValueError, match=named):
        engine.add_request(prompt)
    short = engine.add_request(PROMPTS[4], greedy())
    assert finish(engine)[short].token_ids == expected[4][0]


def test_the_step_refuses_a_bad_batch_before_it_takes_the_caches():
    model = Toy()
    step, caches = jpa.make_step(model), model.init_caches(num_pages=2, page_size=4)
    for table, rows, named in ([[9]], None, "page 9"), ([[1]], [7], "logit_rows holds 7"):
        with pytest.raises(ValueError, match=named):
            step(
                nnx.state(model),
                [1, 2],
                caches,
                jpa.Batch.create([2], [2], table, page_size=4),
                rows,
            )
    assert not caches.to_pages()[0].any()


def test_a_length_that_the_pool_cannot_hold_is_refused():
    with pytest.raises(ValueError, match="max_model_len is 65"):
        make_engine(max_model_len=65)


def test_nan_logits_are_reported():
    model = Toy()
    model.head.bias[...] = model.head.bias[...] * np.nan
    with pytest.warns(RuntimeWarning, match="request 0 hold NaN"):
        jpa.Engine(model, num_pages=1).generate([[1]], greedy(1))


def test_abort(engine, expected):
    ids = [engine.add_request(PROMPTS[i], greedy()) for i in (0, 4, 1, 2)]
    engine.step()
    with pytest.raises(RuntimeError, match="4 unfinished"):
        engine.generate([[1]])
    aborted = engine.abort(ids[0])
    assert (aborted.token_ids, aborted.finish_reason) == (expected[0][0][:1], "abort")
    assert engine.abort(ids[3]).token_ids == [] and engine.abort(ids[3]) is None
    assert [out.token_ids for out in finish(engine).values()] == [expected[4][0], expected[1][0]]
    assert engine.step() == []


def test_an_interrupted_step_loses_nothing(engine, expected, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    running = engine.add_request(PROMPTS[2], greedy())
    engine.step()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(engine_module, "sample", interrupt)
        engine.step()
    assert finish(engine)[running].token_ids == expected[2][0]


def test_a_seed_fixes_the_stream_whatever_shares_the_batch(engine):
    seeded = [jpa.SamplingParams(max_tokens=12, seed=seed) for seed in (2**40, 1, 2)]
    (alone,) = engine.generate([PROMPTS[2]], seeded[0])
    together = engine.generate([PROMPTS[2]] * 3, seeded[::-1])
    assert together[2].token_ids == alone.token_ids != together[0].token_ids


def test_sampling_follows_the_tempered_distribution():
    p = np.array([0.6, 0.3, 0.1])
    requests = [request(temperature=2.0, seed=seed) for seed in range(4000)]
    tokens, logprobs = sample(np.tile(np.log(p), (4000, 1)), requests)
    np.testing.assert_allclose(np.bincount(tokens) / 4000, p**0.5 / (p**0.5).sum(), atol=0.025)
    np.testing.assert_allclose(logprobs, np.log(p)[tokens], atol=1e-6)


def test_the_scheduler_keeps_its_limits_and_never_shares_a_page():
    rng = np.random.default_rng(0)
    scheduler = Scheduler(num_pages=12, page_size=4, max_seqs=4, max_tokens=9)
    requests = [request(i, rng.integers(1, 30), rng.integers(1, 12)) for i in range(200)]
    for r in requests:
        scheduler.add(r)
    while chunks := scheduler.schedule():
        assert len(chunks) <= 4 and sum(size for _, size in chunks) <= 9
        held = [page for r in scheduler.running.values() for page in r.pages]
        assert sorted(held + scheduler.free_pages) == list(range(12))
        assert {r for r in scheduler.running.values() if r.logprobs} <= {r for r, _ in chunks}
        for r, size in chunks:
            r.cached += size
            assert size > 0 and r.cached <= 4 * len(r.pages)
            if not r.uncached:
                r.append(0, 0.0)
            if r.finish_reason:
                scheduler.remove(r.id)
    assert all(r.finish_reason == "length" for r in requests)
