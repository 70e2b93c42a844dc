"""Pages and work that requests share, and what must never be shared."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_paged_attn as jpa
from tests.serving.toy import PROMPTS, Toy, assert_greedy, finish, greedy, make_engine
from tests.support import oracle

PROMPT = PROMPTS[1] + PROMPTS[4][:2]  # Eight whole pages.


def run(engine, prompt, params=None):
    """The output, and how many tokens came from the prefix cache."""
    before = engine.stats.prefix_hit_tokens
    (out,) = engine.generate([prompt], params or greedy())
    return out, engine.stats.prefix_hit_tokens - before


def pool(engine):
    return np.array(engine._loop.runner.caches[1].to_pages()[0])


def test_a_prompt_wholly_in_the_prefix_cache_writes_no_shared_page(engine, model):
    first, hits = run(engine, PROMPT, greedy(1))
    before = pool(engine)
    assert (hits, before.any(axis=(1, 2, 3)).nonzero()[0].tolist()) == (0, list(range(8)))
    second, hits = run(engine, PROMPT)
    assert (hits, second.token_ids[:1]) == (28, first.token_ids)
    assert_greedy(model, PROMPT, second)
    # The last page is computed again, for its logits, and the new one takes its place.
    np.testing.assert_array_equal(pool(engine)[:7], before[:7])


def test_the_same_page_after_a_different_one_is_no_hit(engine, model):
    a, b, c = PROMPT[:4], PROMPT[4:8], PROMPT[8:13]
    assert run(engine, a + c)[1] == run(engine, b + c)[1] == 0
    out, hits = run(engine, a + b + c)
    assert hits == 4
    assert_greedy(model, a + b + c, out)


def test_a_salt_keeps_prefixes_apart(engine):
    salts = [None, "a", "", "None", "a"]
    assert [run(engine, PROMPT[:5], greedy(1, cache_salt=s))[1] for s in salts] == [0, 0, 0, 0, 4]


def test_the_least_recently_used_prefix_is_evicted_first_and_from_its_end(engine):
    old, new = [1] * 21, [2] * 21
    for prompt in old, new, old, [3] * 32:  # Five pages each are kept, and then eight are needed.
        run(engine, prompt, greedy(1))
    assert run(engine, old, greedy(1))[1] == 20
    assert run(engine, new, greedy(1))[1] == 8  # It lost two pages then, and one just now.


def test_embeddings_replace_their_tokens_and_are_part_of_the_key(engine, model):
    table, mask = np.asarray(model.embed.embedding[...]), np.isin(np.arange(17), [5, 6, 7, 16])
    ids, meant = np.array(PROMPT[:17]), np.array(PROMPT[:17])
    hits = []
    for token, rows in (9, mask), (9, slice(None)), (10, mask):
        meant[mask] = token
        out, hit = run(engine, jpa.Prompt(ids, table[meant][rows], mask))
        assert_greedy(model, meant, out)
        hits.append(hit)
    assert [*hits, run(engine, ids)[1]] == [0, 16, 4, 4]


def test_new_weights_need_no_compilation_and_get_no_stale_hit(engine, model, compilations):
    other = Toy(seed=1)
    run(engine, PROMPT)
    running = engine.add_request(PROMPTS[2], greedy(8))
    (early,) = engine.step(overlap=True)
    compilations.clear()
    engine.update_weights(nnx.state(other))
    late = finish(engine)[running]
    out, hits = run(engine, PROMPT)
    engine.update_weights(jax.device_get(nnx.to_pure_dict(nnx.state(model))))
    restored, _ = run(engine, PROMPT)
    assert (hits, compilations) == (0, [])
    assert_greedy(other, PROMPT, out)
    assert_greedy(model, PROMPT, restored)
    del late.token_ids[0], late.logprobs[0]
    assert_greedy(other, PROMPTS[2] + early.token_ids, late, length=7)


def test_weights_changed_in_the_model_itself_get_no_stale_hit(engine, model):
    run(engine, PROMPT)
    original, other = nnx.to_pure_dict(nnx.state(model)), Toy(seed=1)
    nnx.update(model, nnx.state(other))
    out, hits = run(engine, PROMPT)
    nnx.update(model, original)
    assert hits == 0
    assert_greedy(other, PROMPT, out)


@pytest.mark.parametrize(
    ("bad", "named"),
    [
        ({"kernel": np.zeros((40, 16), np.float32)}, r"head.kernel as float32\[40, 16\]"),
        ({"kernel": np.zeros((16, 40), jnp.bfloat16)}, "head.kernel as bfloat16"),
        ({"scale": np.zeros(1)}, "head.scale, which the model lacks"),
    ],
)
def test_weights_that_do_not_fit_change_nothing(engine, model, bad, named):
    with pytest.raises(ValueError, match=named):
        engine.update_weights({"head": {"bias": np.arange(40, dtype=np.float32), **bad}})
    assert_greedy(model, PROMPTS[2], run(engine, PROMPTS[2])[0])


def test_releasing_the_pool_frees_it_and_requests_go_on_afterwards(engine, model, compilations):
    running = engine.add_request(PROMPTS[2], greedy())
    engine.step(overlap=True)
    arrays = jax.tree.leaves(engine._loop.runner.caches)
    engine.release_pool()
    assert all(array.is_deleted() for array in arrays)
    engine.rebuild_pool()
    out = finish(engine)[running]
    assert compilations == []
    assert_greedy(model, PROMPTS[2], out)


def test_n_samples_share_their_prompt_and_copy_only_its_last_page(engine):
    params = jpa.SamplingParams(n=3, seed=5, max_tokens=5)
    before = engine.stats
    outputs = engine.generate([PROMPTS[1]], params)  # Apart, they would need 27 pages of the 16.
    after = engine.stats
    assert [out.index for out in outputs] == [0, 1, 2]
    assert len({tuple(out.token_ids) for out in outputs}) == 3
    assert (after.copied_pages - before.copied_pages, after.preemptions) == (2, before.preemptions)
    assert after.computed_tokens - before.computed_tokens == 30 + 2 + 3 * 4
    alone, _ = run(engine, PROMPTS[1], jpa.SamplingParams(seed=5, max_tokens=5))
    assert alone.token_ids == outputs[0].token_ids


def test_more_samples_than_request_slots_are_each_right(engine, model):
    for out in engine.generate([PROMPTS[2]], greedy(n=5)):
        assert_greedy(model, PROMPTS[2], out)


@pytest.mark.slow
def test_a_model_with_pages_of_its_own_shares_only_whole_ones(model):
    class Own(Toy):
        def init_caches(self, **sizes):
            return [cache.to_pages() for cache in super().init_caches(**sizes)]

        def __call__(self, token_ids, caches, batch):
            caches = [jpa.KVCache.from_pages(*pages) for pages in caches]
            hidden, caches = super().__call__(token_ids, caches, batch)
            return hidden, [cache.to_pages() for cache in caches]

    engine = make_engine(Own(), enable_prefix_caching=False)
    for out in engine.generate([PROMPTS[2]], greedy(n=2)):
        assert_greedy(model, PROMPTS[2], out)
    assert (engine.stats.prefix_hit_tokens, engine.stats.copied_pages) == (4, 0)


@pytest.fixture(scope="module")
def checked_engine(model):
    return make_engine(model, num_speculative_tokens=3, check_kv=True)


def test_drafts_save_steps_and_change_no_output(engine, checked_engine):
    params = [greedy(30), greedy(20, n=2), jpa.SamplingParams(temperature=0.3, seed=1)] * 2
    before = engine.stats.steps
    plain, drafted = (e.generate(PROMPTS, params) for e in (engine, checked_engine))
    for a, b in zip(plain, drafted, strict=True):
        assert (a.token_ids, a.finish_reason) == (b.token_ids, b.finish_reason)
        np.testing.assert_allclose(a.logprobs, b.logprobs, atol=5e-5 + oracle.SLACK.lse)
    stats = checked_engine.stats
    assert 0 < stats.accepted_draft_tokens < stats.draft_tokens
    assert stats.steps < engine.stats.steps - before


def test_the_checking_mode_finds_an_overwritten_page_and_the_engine_recovers(checked_engine, model):
    engine = checked_engine
    request = engine.add_request(PROMPTS[2], greedy())
    engine.step()
    (pages,) = engine._loop.scheduler.kv_manager.tables[0].pages.values()
    engine._loop.runner._copy_pages({0: [(pages[1], pages[0])]})
    with pytest.raises(RuntimeError, match=rf"page {pages[0]} .* 0 of request {request}"):
        engine.step()
    assert_greedy(model, PROMPTS[2], finish(engine)[request])
