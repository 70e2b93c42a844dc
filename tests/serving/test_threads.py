"""Several threads, and half-read streams, on one engine."""

import contextlib
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest
from flax import nnx

import jax_paged_attn as jpa
from tests.serving.toy import PROMPTS, finish, greedy

REQUESTS = [
    (prompt, params)
    for prompt in PROMPTS
    for params in (greedy(7), jpa.SamplingParams(seed=len(prompt), max_tokens=5, n=2))
]
PATIENCE = 120  # Seconds, after which a thread is taken to hang.


@pytest.fixture(autouse=True)
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.fixture
def solo(engine):
    """The tokens of each request's continuations."""
    return [tokens(engine.generate([prompt], params)) for prompt, params in REQUESTS]


def tokens(outputs):
    return [out.token_ids for out in sorted(outputs, key=lambda out: out.index)]


@contextlib.contextmanager
def meanwhile(action):
    """Repeats `action` on another thread."""
    done = threading.Event()

    def repeat():
        while not done.wait(1e-4):
            action()

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(repeat)
        try:
            yield
        finally:
            done.set()
        future.result(PATIENCE)


def test_reading_the_counters_changes_no_token(engine, solo):
    with meanwhile(lambda: (engine.stats, engine.num_free_pages, engine.num_unfinished)):
        before = engine.stats.computed_tokens
        engine.generate([[1]], greedy(30))
        assert engine.stats.computed_tokens - before == 30  # Nothing was thrown away.
        for (prompt, params), want in zip(REQUESTS, solo, strict=True):
            assert tokens(engine.generate([prompt], params)) == want


def test_requests_are_added_and_aborted_while_another_thread_steps(engine, solo):
    rng, ids, aborted, ends = random.Random(0), [], {}, []

    def step():
        ends.extend(out for out in engine.step(overlap=True) if out.finish_reason)

    with meanwhile(step):
        for request in REQUESTS * 3:
            ids.append(engine.add_request(*request))
            if rng.random() < 0.4 and (out := engine.abort(rng.choice(ids[-3:]))):
                aborted[out.request_id] = out
    while engine.num_unfinished:
        step()
    for request_id, want in zip(ids, solo * 3, strict=True):
        if out := aborted.get(request_id):
            assert out.token_ids == want[out.index][: len(out.token_ids)]
        else:
            assert tokens(out for out in ends if out.request_id == request_id) == want
    assert 0 < len(aborted) < len(ids)


@pytest.mark.parametrize("seed", range(3))
def test_any_thread_may_call_any_method(engine, model, solo, seed):
    state = jax.device_get(nnx.state(model))

    def generate(i):
        assert tokens(engine.generate([REQUESTS[i][0]], REQUESTS[i][1])) == solo[i]

    def stream(i):
        outputs = list(engine.stream([REQUESTS[i][0]], REQUESTS[i][1]))
        assert tokens(out for out in outputs if out.finish_reason) == solo[i]

    def drop_a_stream(i):
        out = next(engine.stream([REQUESTS[i][0]], REQUESTS[i][1]))
        assert out.token_ids == solo[i][out.index][: len(out.token_ids)]

    others = [
        lambda i: engine.abort(engine.add_request(*REQUESTS[i])),
        lambda _: engine.step(),
        lambda _: engine.release_pool(),
        lambda _: engine.rebuild_pool(),
        lambda _: engine.update_weights(state),
        lambda _: engine.stats,
    ]

    def work(thread):
        rng = random.Random(f"{seed} {thread}")
        for action in rng.choices([generate, stream, drop_a_stream] * 3 + others, k=25):
            action(rng.randrange(len(REQUESTS)))

    with ThreadPoolExecutor(4) as pool:
        assert len(list(pool.map(work, range(4), timeout=PATIENCE))) == 4


def test_threads_share_an_llm(llm):
    params = jpa.SamplingParams(seed=0, max_tokens=5, stop="w9 w9")

    def answer(i):
        messages = [{"role": "w3", "content": f"w{i}"}]
        if i % 2:
            return "".join(out.new_text for out in llm.stream_chat(messages, params))
        return llm.generate(f"w{i}", params)[0].text

    want = [answer(i) for i in range(4, 20)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, range(4, 20), timeout=PATIENCE)) == want


def test_a_half_read_stream_holds_nothing_up_and_can_be_read_on(engine, solo):
    kept = engine.stream([PROMPTS[0]], greedy(7))
    next(kept)
    assert tokens(engine.generate([REQUESTS[2][0]], REQUESTS[2][1])) == solo[2]
    added = engine.add_request(*REQUESTS[4])
    assert tokens([finish(engine)[added]]) == solo[4]
    assert tokens(list(kept)[-1:]) == solo[0]


def test_a_stream_read_on_another_thread_yields_what_its_maker_adds(engine, solo):
    stream = engine.stream([PROMPTS[0]], greedy(7))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(next, stream).result(PATIENCE)
        added = engine.add_request(*REQUESTS[4])
        outputs = pool.submit(list, stream).result(PATIENCE)
    assert (
        tokens(out for out in outputs if out.request_id == added and out.finish_reason) == solo[4]
    )


def test_a_call_from_inside_a_call_is_refused(engine, monkeypatch):
    monkeypatch.setattr(engine._loop, "watchers", [lambda *_: engine.abort(0)])
    with pytest.raises(RuntimeError, match="from inside one of its own calls"):
        engine.generate([[1]])
