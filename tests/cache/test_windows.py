"""Caches that declare a sliding window, and batches with a table for each."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_paged_attn as jpa

pytestmark = pytest.mark.every_jax

PAGES, SIZE = {None: 24, 5: 9}, 4
HEADS = {"page_size": SIZE, "num_kv_heads": 1, "head_dim": 8, "dtype": jnp.float32}


def poisoned(window):
    cache = jpa.KVCache.create(num_pages=PAGES, sliding_window=window, **HEADS)
    return jax.tree.map(lambda x: x * np.nan, cache)


def probe(cache, batch, values):
    """With q = 0, each row's output is the mean of the values that it sees."""
    v = jnp.broadcast_to(values.astype(jnp.float32)[:, None, None], (batch.max_tokens, 1, 8))
    cache = jpa.write_kv(cache, 0 * v, v, batch, implementation="reference")
    options = {"sliding_window": cache.sliding_window, "implementation": "reference"}
    return jpa.paged_attention(0 * v, cache, batch, **options)[:, 0, 0], cache


@jax.jit
def step(pages, caches, q_lens, parents, done, values):
    pages, src, dst = pages.release(done).fork(parents)
    forked = pages.kv_lens
    pages, batch = pages.extend(q_lens, max_tokens=len(values))
    results = [probe(jpa.copy_pages(cache, src, dst), batch, values) for cache in caches]
    return pages, forked, batch.q_lens, *map(list, zip(*results, strict=True))


def test_an_allocator_keeps_each_window_in_a_pool_of_its_own():
    rng, seqs, longest, refused = np.random.default_rng(0), [[], [], []], 0, 0
    pages = jpa.PageAllocator.create(num_pages=PAGES, page_size=SIZE, max_seqs=3, max_pages=12)
    caches = [poisoned(window) for window in PAGES]
    assert [cache.num_pages for cache in caches] == [24, 9] and pages.num_pages == PAGES
    for _ in range(300):
        done, values, asked = rng.random(3) < 0.04, rng.integers(0, 999, 12), rng.integers(0, 5, 3)
        parents = np.where(rng.random(3) < 0.1, rng.integers(0, 3, 3), range(3))
        pages, forked, q_lens, outs, caches = step(pages, caches, asked, parents, done, values)
        seqs = [[] if done[p] else seqs[p][:n] for p, n in zip(parents, forked, strict=True)]
        row, refused = 0, refused + (q_lens < asked).sum()
        for seq, q_len in zip(seqs, q_lens.tolist(), strict=True):
            for _ in range(q_len):
                seq.append(values[row])
                got = [np.asarray(out)[row] for out in outs]
                np.testing.assert_allclose(got, [np.mean(seq), np.mean(seq[-5:])], rtol=1e-5)
                row += 1
        longest = max(longest, sum(map(len, seqs)))
    assert longest > 2 * PAGES[5] * SIZE and refused
    assert pages.release([True] * 3).num_free_pages == PAGES


def test_a_batch_made_by_hand_finds_each_caches_table():
    first = jpa.Batch.create([8], [8], {5: [[1, 0]], None: [[20, 21]]}, page_size=SIZE)
    tables = {None: [[20, 21, 22]], 5: [[-1, 0, 1]]}
    second = jpa.Batch.create([1], [9], tables, page_size=SIZE, max_tokens=8)
    assert second.page_table[0, 2] == 22 and second.for_window(5).slots[0] == 4
    for window, want in (None, 4.5), (5, 7):
        cache = poisoned(window)
        for batch in first, second, second.advance():
            out, cache = probe(cache, batch, batch.positions)
        assert out[0] == pytest.approx(want)
    for read in jpa.read_kv, jax.jit(jpa.read_kv):
        assert read(cache, batch, 0)[1][:10, 0, 0].tolist() == [0] * 5 + [5, 6, 7, 8, 9]


@pytest.mark.parametrize(
    "options", [{}, {"sliding_window": 6}, {"local_window_size": (5, 0)}, {"is_causal": False}]
)
def test_a_query_that_looks_further_back_than_its_cache_is_refused(options):
    batch, q = jpa.Batch.create([1], [1], [[0]], page_size=SIZE), np.ones((1, 1, 8), np.float32)
    cache = jpa.KVCache.create(num_pages=1, sliding_window=5, **HEADS)
    latents = jpa.LatentCache.create(
        num_pages=1, page_size=SIZE, latent_dim=8, rope_dim=8, sliding_window=5
    )
    for call in [
        lambda: jpa.paged_attention(q, cache, batch, **options),
        lambda: jpa.shared_prefix_attention(q, cache, batch, 0, **options),
        lambda: jpa.attention_weights(q, cache, batch, **options),
        lambda: jpa.mla_attention(q, q, latents, batch, scale=1, **options),
    ]:
        with pytest.raises(ValueError, match=r"the query sees .* keeps only sliding_window=5"):
            jax.eval_shape(call)


def test_a_cache_never_takes_another_pools_table():
    x, cache = np.ones((1, 1, 8), np.float32), poisoned(5)
    for table, message in ([[0]], "single page table"), ({None: [[0]]}, "none for .*window=5"):
        with pytest.raises(ValueError, match=message):
            jpa.write_kv(cache, x, x, jpa.Batch.create([1], [1], table, page_size=SIZE))
    with pytest.raises(ValueError, match=r"num_pages has entries for the windows \[None, 5\]"):
        poisoned(7)


def test_a_layers_cache_has_the_layers_window_where_each_window_has_a_pool():
    def window(asked=None, **options):
        layer = nnx.eval_shape(
            lambda: jpa.nn.PagedAttention(8, num_heads=1, rngs=nnx.Rngs(0), **options)
        )
        sizes = {"num_pages": {None: 1, 3: 1, 4: 1}, "page_size": 4}
        return layer.init_cache(**sizes | (asked or {})).sliding_window

    assert [window(), window(sliding_window=3), window(local_window_size=(3, 0))] == [None, 3, 4]
    assert window({"sliding_window": None}, sliding_window=3) is None
    assert window({"num_pages": 1, "sliding_window": 5}, sliding_window=3) == 5


def test_with_one_pool_a_layers_cache_serves_any_window():
    local, full = (
        jpa.nn.PagedAttention(8, num_heads=1, sliding_window=window, rngs=nnx.Rngs(0))
        for window in (4, None)
    )
    batch, x = jpa.Batch.create([1], [1], [[0]], page_size=SIZE), np.ones((1, 8), np.float32)
    sizes = {"num_pages": 1, "page_size": SIZE}

    def calls():
        local(x, local.init_cache(**sizes), batch, sliding_window=8)
        full(x, local.init_cache(**sizes, num_layers=2), batch, layer=1)
        both = local.init_cache(**sizes), full.init_cache(**sizes)
        return jax.tree.map(lambda *pools: jnp.stack(pools), *both)

    assert jax.eval_shape(calls).sliding_window is None
