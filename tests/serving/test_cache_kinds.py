"""Serving a model with full attention, a sliding window and recurrent state."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_paged_attn as jpa
from jax_paged_attn.serving.config.limits import Limits, Pool
from jax_paged_attn.serving.scheduling.continuation import Continuation
from jax_paged_attn.serving.scheduling.scheduler import Scheduler
from tests.serving.hybrid import WINDOW, Hybrid, poison
from tests.serving.toy import PROMPTS, VOCAB, assert_greedy, greedy, logprobs_after, make_engine

MODEL = Hybrid()
LONG = np.random.default_rng(0).integers(0, VOCAB, 60).tolist()


@pytest.fixture(scope="module")
def shared():
    return make_engine(MODEL, num_pages={None: 24, WINDOW: 16}, num_states=6)


@pytest.fixture
def engine(shared):
    shared.release_pool()
    return shared


def generate(engine, prompts, params):
    """Checked against the uncached model. Returns the outputs and how many tokens were computed."""
    before, outputs = engine.stats.computed_tokens, {}
    for out in engine.stream(prompts, params):
        outputs[out.prompt_index, out.index] = out
        poison(engine)
    for (place, _), out in outputs.items():
        assert_greedy(MODEL, prompts[place], out, params.max_tokens)
    return list(outputs.values()), engine.stats.computed_tokens - before


def test_the_model_depends_on_its_state():
    without = Hybrid(recurrent=False)
    assert abs(logprobs_after(MODEL, LONG) - logprobs_after(without, LONG))[-1].max() > 0.1


def test_state_and_windows_follow_requests_through_chunks_and_preemption(engine):
    before = engine.stats.preemptions
    generate(engine, PROMPTS, greedy(30, n=2))
    assert engine.stats.preemptions > before


@pytest.mark.parametrize("reply", [3, 9, 10, 11, 12])
def test_a_chats_next_turn_computes_its_new_tokens_and_at_most_a_page(engine, reply):
    history = LONG[:18]
    for turn in range(3):
        (out,), computed = generate(engine, [history], greedy(reply))
        assert not turn or computed - (reply - 1) <= 5 + engine.page_size
        history = history + out.token_ids + LONG[20 + turn :][:5]


def test_a_reply_that_the_next_turn_leaves_out_costs_only_the_prompts_last_page(engine):
    generate(engine, [LONG[:30]], greedy(20))
    assert generate(engine, [LONG[:40]], greedy(1))[1] == 40 - 28


def test_a_system_prompt_is_a_hit_once_two_prompts_have_parted_there(engine):
    prompts = [LONG[:33] + [first] * 20 for first in range(3)]
    assert [generate(engine, [x], greedy(1))[1] for x in prompts] == [53, 53, 53 - 32]


def test_prompts_that_come_together_wait_for_the_snapshot_where_they_part():
    """The budget has room for all in one step, so only the wait keeps them from starting at 0."""
    stats, pool = jpa.EngineStats(), Pool(window=None, span=None, num_pages=99, page_size=16)
    sizes = {"page_size": 16, "max_seqs": 8, "max_tokens": 1024, "max_len": 128}
    scheduler = Scheduler(Limits(pools=(pool,), num_states=32, **sizes), stats)
    for i in range(8):
        request = Continuation(i, [*range(100), *[100 + i] * 5], 105, 106, greedy())
        request.siblings.append(request)
        scheduler.add(request)
    while scheduler.waiting or scheduler.running:
        scheduler.commit(scheduler.schedule(), [0] * 8, [0.0] * 8, [0.0] * 8)
    assert stats.computed_tokens == 96 + 8 * 9


def test_scoring_runs_a_shared_context_once(engine):
    context, choices, before = LONG[:30], [[i] * 7 for i in range(3)], engine.stats.computed_tokens
    for choice, score in zip(choices, engine.score([context] * 3, choices), strict=True):
        want = logprobs_after(MODEL, context + choice)[np.arange(29, 36), choice]
        np.testing.assert_allclose(score.logprobs, want, atol=1e-4)
    assert engine.stats.computed_tokens - before == 28 + 3 * 8


@pytest.mark.slow
@pytest.mark.every_jax
def test_an_evicted_prefix_comes_back_from_host_memory(compilations):
    sizes = {"num_pages": {None: 12, WINDOW: 5}, "num_states": 2, "max_num_seqs": 1}
    engine = make_engine(MODEL, **sizes, host_cache_bytes=2**20)
    engine.warmup(progress=False)
    compilations.clear()
    prompts = [LONG[start:][:41] for start in range(3)]  # Each fills the pool.
    outputs = [engine.generate([prompt], greedy(2))[0] for prompt in 2 * prompts]
    assert compilations == []
    for prompt, out in zip(2 * prompts, outputs, strict=True):
        assert_greedy(MODEL, prompt, out, 2)
    assert engine.stats.computed_tokens == 3 * 42 + 3 * 2
    host = engine._loop.scheduler.kv_manager.host
    kinds = {x.sharding.memory_kind for page in host._pages.values() for x in page.arrays}
    assert kinds == {"pinned_host"}
    engine.update_weights(nnx.state(MODEL))
    assert generate(engine, prompts[:1], greedy(1))[1] == 41


@pytest.mark.slow
def test_siblings_share_a_prompt_without_the_prefix_cache():
    engine = make_engine(MODEL, num_pages=24, enable_prefix_caching=False)
    for length in 31, 32, 33:
        _, computed = generate(engine, [LONG[:length]], greedy(4, n=3))
        assert computed == length + 2 * (length - (length - 1) // 4 * 4) + 3 * 3


@pytest.mark.slow
def test_windows_beside_full_layers_keep_drafts_copies_and_hits():
    model = Hybrid(recurrent=False)
    engine = make_engine(model, num_pages={None: 30, 6: 9}, num_speculative_tokens=3, check_kv=True)
    prompts = [LONG[:43], LONG[:43], PROMPTS[2]]
    for out in engine.generate(prompts, greedy(30, n=2)):
        assert_greedy(model, prompts[out.prompt_index], out, 30)
    stats = engine.stats
    assert min(stats.accepted_draft_tokens, stats.copied_pages, stats.prefix_hit_tokens) > 0
    pools, _ = engine._loop.runner.caches
    assert [cache.num_pages for cache in pools] == [9, 30]


@pytest.mark.slow
def test_new_weights_remake_the_pools_and_compile_nothing(engine, compilations):
    engine.warmup(progress=False)
    compilations.clear()
    engine.update_weights(nnx.state(MODEL))
    outputs = engine.generate(PROMPTS, greedy(n=2))
    assert compilations == []
    assert_greedy(MODEL, PROMPTS[-1], outputs[-1])


@pytest.mark.slow
@pytest.mark.every_jax
@pytest.mark.parametrize(
    ("n", "seqs"), [(2, 3), pytest.param(1, None, marks=pytest.mark.exhaustive)]
)
def test_rollout_serves_all_three_kinds(n, seqs):
    tokens = np.array([np.pad(x, (0, 30 - len(x))) for x in PROMPTS])
    sizes = {"page_size": 4, "max_num_seqs": seqs, "max_num_batched_tokens": 12}
    lengths, key = list(map(len, PROMPTS)), jax.random.key(0)
    result = jpa.rollout(MODEL, tokens, lengths, key, greedy(40, n=n), **sizes)
    for row, new in enumerate(result.tokens.tolist()):
        prompt = PROMPTS[row // n]
        want = logprobs_after(MODEL, prompt + new)[len(prompt) - 1 : -1]
        np.testing.assert_allclose(result.logprobs[row], want.max(axis=1), atol=1e-4)


class Misusing(Hybrid):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def init_caches(self, *, num_pages, page_size, num_states):
        sizes = {"num_pages": num_pages, "page_size": page_size}
        pages, state = super().init_caches(**sizes, num_states=num_states)
        return [self.layers[0].init_cache(**sizes, sliding_window=WINDOW), pages[1]], state

    def __call__(self, token_ids, caches, batch):
        if self.fault == "own table":
            batch = batch.with_page_table(batch.page_table)
        if self.fault == "own batch":
            self.recurrence(self.embed(token_ids), caches[1], jpa.Batch.unpaged([0], None, 1))
        x, (pages, state) = super().__call__(token_ids, caches, batch)
        if self.fault == "late read":
            state.read(batch)
        return x, (pages, caches[1] if self.fault == "no write" else state)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("own table", "single page table"),
        ("own batch", "which states are its sequences'"),
        ("late read", "read after it was written"),
        ("no write", "returns a StateCache as it got it"),
    ],
)
def test_a_model_that_would_get_another_requests_cache_is_refused(fault, message):
    with pytest.raises(ValueError, match=message):
        make_engine(Misusing(fault), num_pages=4).generate([[1]], greedy(1))


class Unaware(Hybrid):
    """Each habit is sound only while all caches share one pool, and keep all their pages."""

    def __init__(self, habit):
        super().__init__(recurrent=False)
        self.habit = habit

    def init_caches(self, *, num_pages, page_size):
        sizes = {"num_pages": num_pages, "page_size": page_size}
        local, full = (layer.init_cache(**sizes) for layer in self.layers)
        if self.habit == "tree map":
            whole = self.layers[0].init_cache(**sizes, sliding_window=None)
            local = jax.tree.map(jnp.add, local, whole)
        return local, full

    def __call__(self, token_ids, caches, batch):
        local, full = caches or (None, None)
        if caches and batch.mode == "decode" and self.habit == "own table":
            batch = batch.with_page_table(batch.page_table)
        wider = {"sliding_window": 3 * WINDOW} if self.habit == "wider call" else {}
        x, local = self.layers[0](self.embed(token_ids), local, batch, **wider)
        y, full = self.layers[1](x, full, batch)
        return x + y, (local, full)


@pytest.mark.parametrize("habit", ["wider call", "own table", "tree map"])
def test_a_model_that_needs_one_page_table_gets_it(habit):
    with pytest.warns(UserWarning, match="keep the pages behind its layers' sliding windows"):
        assert list(make_engine(Unaware(habit)).num_pages_by_window) == [None]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*keep the pages behind")
def test_the_engine_serves_a_call_that_looks_past_its_layers_window():
    model = Unaware("wider call")
    (out,) = make_engine(model, max_num_seqs=1).generate([LONG[:30]], greedy())
    assert_greedy(model, LONG[:30], out)


@pytest.mark.slow
def test_rollout_serves_a_call_that_looks_past_its_layers_window():
    model, prompt, key = Unaware("wider call"), LONG[:30], jax.random.key(0)
    with pytest.warns(UserWarning, match="the query sees 18 keys"):
        result = jpa.rollout(model, np.array([prompt]), [30], key, greedy(), page_size=4)
    want = logprobs_after(model, prompt + result.tokens[0].tolist())[29:-1]
    np.testing.assert_allclose(result.logprobs[0], want.max(axis=1), atol=1e-4)


def test_bad_options_are_named(model):
    class Fixed(Hybrid):
        def init_caches(self, *, num_pages, page_size):
            return super().init_caches(num_pages=num_pages, page_size=page_size)

    for served, options, message in [
        (MODEL, {"num_speculative_tokens": 2}, "not for a model with a StateCache"),
        (MODEL, {"num_pages": {None: 4}}, r"the model's caches have \[None, 6\]"),
        (MODEL, {"num_states": 0}, "num_states must be at least 1"),
        (MODEL, {"host_cache_bytes": 8}, "a prefix of one page takes 8260 bytes"),
        (MODEL, {"host_cache_bytes": 2**60}, "host_cache_bytes must be at most"),
        (MODEL, {"host_cache_bytes": 2**20, "enable_prefix_caching": False}, "not enabled"),
        (model, {"num_states": 2}, "returns no StateCache"),
        (Fixed(), {}, "needs a parameter num_states"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            make_engine(served, **options)
