"""Requests through a tight pool, whose free pages and states are poisoned, against solo runs."""

import dataclasses

import numpy as np
import pytest

import jax_paged_attn as jpa
from jax_paged_attn.serving.frontend.input_processor import sibling_seed
from jax_paged_attn.serving.sampling import gumbel
from tests.serving.hybrid import WINDOW, Hybrid, poison
from tests.serving.toy import Toy, logprobs_after

VOCAB, NEAR_TIE = 12, 1e-4


def random_requests(rng, count):
    stems = rng.integers(0, VOCAB, (6, 40)).tolist()
    for seed in range(count):
        prompt = stems[rng.integers(6)][: rng.integers(41)]
        prompt += rng.integers(0, VOCAB, rng.integers(1, 12)).tolist()
        params = jpa.SamplingParams(
            temperature=rng.choice([0, 0, 0.8]),
            top_k=rng.choice([None, 5]),
            max_tokens=rng.integers(1, 25),
            n=rng.choice([1, 1, 1, 3]),
            seed=seed,
            stop_token_ids=rng.integers(0, VOCAB, rng.integers(2)),
        )
        yield prompt, params


def serve(engine, requests, rng):
    """The last output of each continuation, by the request's place and its own index."""
    queue, places, live, outputs = list(enumerate(requests)), {}, [], []
    while queue or engine.num_unfinished:
        while queue and engine.num_unfinished < 12:
            place, request = queue.pop()
            live = [*live[-11:], engine.add_request(*request)]
            places[live[-1]] = place
        if rng.random() < 0.1:
            outputs += filter(None, [engine.abort(rng.choice(live))])
        outputs += engine.step(overlap=True)
        poison(engine)
    return {(places[out.request_id], out.index): out for out in outputs}


def margin(model, prompt, generation_seed, params, got, want):
    """How far apart two runs' tokens were, with the noise, where the runs first differ."""
    at = next(i for i, (a, b) in enumerate(zip(got, want, strict=False)) if a != b)
    seeds = np.array([divmod(generation_seed, 2**32)], np.uint32)
    noise = params.temperature * gumbel(seeds, np.array([at]), VOCAB)[0]
    scores = logprobs_after(model, prompt + want[:at])[-1] + noise
    return abs(scores[got[at]] - scores[want[at]])


def test_the_model_depends_on_its_whole_context():
    model, tokens = Toy(vocab=VOCAB), np.random.default_rng(0).integers(0, VOCAB, 75)
    for position in range(len(tokens)):
        changed = (tokens + (np.arange(len(tokens)) == position)) % VOCAB
        change = logprobs_after(model, changed)[-1] - logprobs_after(model, tokens)[-1]
        assert abs(change).max() > 10 * NEAR_TIE


THREE_KINDS = {"num_pages": {None: 40, WINDOW: 18}, "num_states": 14}
# A model, and the options of its engines. Drafts rule out overlap, so there is an engine for each.
SOAKS = {
    "full": (Toy, [{"num_pages": 40, "num_speculative_tokens": n} for n in (3, None)]),
    "three kinds": (Hybrid, [THREE_KINDS]),
    "host": (Hybrid, [THREE_KINDS | {"host_cache_bytes": 2**19}]),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kinds", "count"), [("host", 100), ("three kinds", 2000), ("host", 2000), ("full", 2000)]
)
@pytest.mark.cases(exhaustive="2000")
def test_soak(compilations, kinds, count):
    make, each = SOAKS[kinds]
    backend, rng = "xla" if count == 2000 else "reference", np.random.default_rng(0)
    model, requests = make(vocab=VOCAB, implementation=backend), list(random_requests(rng, count))
    sizes = {"page_size": 4, "max_num_seqs": 8, "max_num_batched_tokens": 24, "max_model_len": 80}
    engines = [jpa.Engine(model, **sizes | options) for options in each]
    solo = jpa.Engine(
        make(vocab=VOCAB), num_pages=1, page_size=80, max_num_seqs=1, enable_prefix_caching=False
    )
    for engine in engines:
        engine.warmup(progress=False)
        poison(engine)
    compilations.clear()
    runs = [serve(engine, requests, rng) for engine in engines]
    assert compilations == []
    for engine, options, run in zip(engines, each, runs, strict=True):
        stats = engine.stats
        assert not any(any(x.pool.ref_counts) for x in engine._loop.scheduler.kv_manager.kinds)
        assert min(stats.preemptions, stats.prefix_hit_tokens) > 0
        assert bool(stats.restored_pages) == ("host_cache_bytes" in options)
        assert bool(stats.copied_pages) == (not engine.num_states)
        assert bool(stats.accepted_draft_tokens) == bool(options.get("num_speculative_tokens"))
        assert len({place for (place, _), out in run.items() if out.finish_reason}) == count
        for place, (_, params) in enumerate(requests):
            ends = [getattr(run.get((place, i)), "finish_reason", None) for i in range(params.n)]
            assert all(ends) or "abort" in ends
        assert count / 40 < sum(out.finish_reason == "abort" for out in run.values()) < count / 2

    for place, (prompt, params) in enumerate(requests):
        for index in range(params.n):
            seed = sibling_seed(params.seed, index)
            (want,) = solo.generate([prompt], dataclasses.replace(params, n=1, seed=seed))
            for got in filter(None, (run.get((place, index)) for run in runs)):
                count = len(got.token_ids) if got.finish_reason in ("abort", None) else None
                if got.token_ids == want.token_ids[:count]:
                    np.testing.assert_allclose(got.logprobs, want.logprobs[:count], atol=NEAR_TIE)
                else:
                    gap = margin(model, prompt, seed, params, got.token_ids, want.token_ids)
                    assert gap < NEAR_TIE
