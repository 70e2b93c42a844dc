"""The lightning indexer, and attention over the keys that it chooses."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_paged_attn as jpa
from tests.support import latents, options, oracle
from tests.support.latents import SCALE, attend, paged

SIZES = {"page_size": 16, "max_tokens": 48, "max_seqs": 6, "max_kv_len": 1200, "pool_tokens": 4096}
KEYS = latents.shapes(4, 32, 0, dtype=jnp.float32, **SIZES)
LATENTS = latents.shapes(3, 32, 8, dtype=jnp.float32, **SIZES)
LENGTHS = [(1, 1200), (0, 5), (37, 700), (1, 3), (4, 2), (1, 0)]
with_gathers = pytest.mark.parametrize("backend", ["reference", "xla"], indirect=True)


def best_keys(scenario, weights, top_k, is_causal=True):
    """In float64, from the definition."""
    chosen = np.full((scenario.shapes.max_tokens, top_k), -1)
    rows = (
        (q, k, len(k) - len(qs) + i)
        for qs, k in zip(scenario.q, scenario.k, strict=True)
        for i, q in enumerate(qs)
    )
    for row, (q, k, position) in enumerate(rows):
        visible = k[: max(position + 1, 0) if is_causal else None, 0]
        scores = np.float64(weights[row]) @ np.maximum(q @ visible.T, 0)
        best = np.argsort(-scores, kind="stable")[:top_k]
        chosen[row, : len(best)] = best
    return chosen


def weights_for(scenario, draw):
    return scenario.rows([draw((len(q), 4)) for q in scenario.q], np.nan).astype(np.float32)


def index(scenario, weights, **options):
    q, _, cache, batch = paged(scenario)
    return np.asarray(jpa.lightning_index(q, weights, cache, batch, **options))


@pytest.fixture(params=["cpu", pytest.param("accelerator", marks=pytest.mark.slow)])
def tiling(request, monkeypatch):
    """The tiles that the indexer has on a GPU or TPU, on any device."""
    if request.param == "accelerator":
        target = jpa.backends.target.Target("gpu", "any")
        monkeypatch.setattr(jpa.backends.call, "target_of", lambda *_: target)


@pytest.mark.parametrize(
    ("top_k", "is_causal"), [(24, True), pytest.param(100, False, marks=pytest.mark.slow)]
)
@pytest.mark.cases(every_jax="cpu-24")
def test_the_indexer_picks_what_float64_picks(tiling, top_k, is_causal):
    scenario = latents.random(KEYS, LENGTHS)
    weights = weights_for(scenario, np.random.default_rng(0).standard_normal)
    got = index(scenario, weights, top_k=top_k, is_causal=is_causal)
    assert got.dtype == np.int32
    np.testing.assert_array_equal(got, best_keys(scenario, weights, top_k, is_causal))


def test_ties_go_to_the_lower_position():
    """Small integers make many equal scores, and zeros of both signs."""
    scenario = latents.random(KEYS, LENGTHS)
    q, k = ([np.round(x * 0.4) for x in xs] for xs in (scenario.q, scenario.k))
    scenario = latents.with_keys(dataclasses.replace(scenario, q=q), k)
    weights = weights_for(
        scenario, lambda shape: np.random.default_rng(0).integers(-2, 2, shape) * 1.0
    )
    weights[0] = -1
    np.testing.assert_array_equal(
        index(scenario, weights, top_k=24), best_keys(scenario, weights, 24)
    )


@pytest.mark.slow
def test_the_indexer_reads_nothing_behind_a_window():
    scenario = latents.random(KEYS, [(1, 600)])
    weights = weights_for(scenario, np.random.default_rng(0).standard_normal)
    recent = latents.with_keys(scenario, [scenario.k[0][500:]])
    q, _, cache, batch = paged(options.behind_window(scenario, {"sliding_window": 100}))
    batch = batch.with_page_table(np.where(np.arange(75) < 31, -1, batch.page_table))
    got = jpa.lightning_index(q, weights, cache, batch, top_k=24, sliding_window=100)
    np.testing.assert_array_equal(got[0], best_keys(recent, weights, 24)[0] + 500)


@pytest.mark.slow
def test_the_indexer_reads_a_layer_of_an_8_bit_cache_in_decode():
    shapes = dataclasses.replace(KEYS, mode="decode", max_kv_len=64)
    scenario = latents.random(shapes, [(1, 60), (0, 0), (1, 7)])
    scenario = latents.with_keys(scenario, [np.round(k * 20) for k in scenario.k])
    weights = weights_for(scenario, np.random.default_rng(0).standard_normal)
    q, _, cache, batch = paged(scenario, poison=99)
    stacked = (jnp.stack([0 * x, x]).astype("int8") for x in cache.to_pages())
    cache = jpa.LatentCache.from_pages(*stacked, k_scale=0.05)
    got = jpa.lightning_index(q, weights, cache, batch, top_k=80, layer=1)
    np.testing.assert_array_equal(got, best_keys(scenario, weights, 80))


@pytest.mark.slow
@pytest.mark.optimized
def test_the_indexers_memory_does_not_follow_the_context():
    def temporary(tokens, context):
        sizes = {"page_size": 64, "latent_dim": 128, "rope_dim": 0}
        cache = jax.eval_shape(lambda: jpa.LatentCache.create(num_pages=4096, **sizes))
        batch = jpa.Batch.create(
            [], [], [], page_size=64, max_tokens=tokens, max_pages=context // 64
        )
        q, weights = (jax.ShapeDtypeStruct((tokens, 64, *x), "float32") for x in ([128], []))
        choose = jax.jit(lambda *x: jpa.lightning_index(*x, top_k=256))
        return choose.lower(q, weights, cache, batch).compile().memory_analysis().temp_size_in_bytes

    small, large = temporary(256, 4096), temporary(1024, 131072)
    assert large - small < 2 * 1024 * 256 * 4  # Twice the result; all scores would take 32 GiB.


def as_mask(indices, keys):
    return (indices[..., None] == np.arange(keys)).any(axis=1)


@with_gathers
@pytest.mark.parametrize(
    "names", [[], ["non-causal", "cap", "sinks", "bias", "mask_mod", "sliding"]]
)
@pytest.mark.cases(slow="xla")
def test_attention_over_indices(backend, names):
    """They are unordered, and include repeats, padding, the future and positions past the end."""
    rng, scenario = np.random.default_rng(0), latents.random(LATENTS, LENGTHS)
    chosen = options.draw_all(names, rng, LATENTS)
    indices = rng.integers(-200, 1300, (48, 60))
    indices[:, :20], indices[:, 20:23] = indices[:, 40:], [-1, 2**31 - 1, -(2**31) + 1]
    indices[::2, 23:26] = 0, 2, 3
    operands = paged(options.behind_window(scenario, chosen))
    result = attend(backend, operands, indices=indices, **chosen)
    oracle.assert_matches(scenario, *result, scale=SCALE, mask=as_mask(indices, 1200), **chosen)


@pytest.mark.slow
def test_keys_that_were_not_chosen_are_not_read():
    scenario, indices = latents.random(LATENTS, [(2, 900)]), np.tile([5, 700, -1], (48, 1))
    unread = np.where(np.isin(np.arange(900), [5, 700])[:, None, None], scenario.k[0], np.nan)
    result = attend("xla", paged(latents.with_keys(scenario, [unread])), indices=indices)
    oracle.assert_matches(scenario, *result, scale=SCALE, mask=as_mask(indices, 1200))


@with_gathers
@pytest.mark.cases(slow="xla")
def test_sparse_equals_dense_when_the_context_fits(backend):
    lengths = [(1, 60), (20, 45), (3, 3)]
    keys, scenario = latents.random(KEYS, lengths), latents.random(LATENTS, lengths)
    indices = index(keys, weights_for(keys, np.random.default_rng(0).standard_normal), top_k=60)
    sparse = attend(backend, paged(scenario), indices=indices)
    oracle.assert_matches(scenario, *sparse, scale=SCALE)
    np.testing.assert_allclose(
        sparse[0], attend(backend, paged(scenario))[0], atol=2e-6 + oracle.SLACK.out
    )


@pytest.mark.parametrize("backend", ["mosaic_tpu", "mosaic_gpu"], indirect=True)
def test_the_kernels_refuse_indices(backend):
    operands = paged(latents.random(latents.shapes(), [(1, 1)]))
    with pytest.raises(NotImplementedError, match="lack indices"):
        attend(backend, operands, indices=np.zeros((32, 1), int))
    joined = jnp.concatenate(operands[:2], axis=-1), *operands[2:]
    dense, sparse = (
        jpa.backends.explain(*joined, implementation=backend, indices=indices)
        for indices in (None, np.zeros((32, 1), int))
    )
    assert dense[backend.name] is sparse["xla"] is None and "indices" in sparse[backend.name]


def test_bad_input_names_the_argument():
    q, _, cache, batch = paged(latents.random(KEYS, [(1, 1)]))
    with_rope = paged(latents.random(LATENTS, [(1, 1)]))[2]
    good = {"q": q, "weights": q[..., 0], "cache": cache, "batch": batch, "top_k": 1}
    for message, bad in {
        "top_k must be at least 1, got 0": {"top_k": 0},
        "top_k must be a Python int": {"top_k": None},
        "q must have shape .*latent_dim=32": {"q": q[..., :5]},
        "weights must have shape .*heads=4": {"weights": q[:, :3, 0]},
        "cache must have rope_dim=0": {"cache": with_rope},
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            jpa.lightning_index(**good | bad)
