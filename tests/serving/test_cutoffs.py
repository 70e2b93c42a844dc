"""Both searches for a filter's cutoff against a sort in float64, and the routes that use them."""

import functools
import re

import jax
import numpy as np
import pytest

import jax_paged_attn as jpa
from jax_paged_attn.backends.target import Target
from jax_paged_attn.serving.sampling import bisection, histogram, sample
from jax_paged_attn.serving.sampling.draw import Route, route_for
from tests.serving.test_sampling import stacked

each_search = pytest.mark.parametrize(
    "search", [histogram, bisection], ids=lambda x: x.__name__.rpartition(".")[2]
)
each_vocab = pytest.mark.parametrize("vocab", [1, 2, 255, 256, 5001])
ROUTES = {
    "gpu": Route(histogram),
    "cpu": Route(histogram, row_by_row=True),
    "tpu": Route(bisection),
}


def awkward_gaps(vocab):
    """Rows that each hold a 0, as those of the sampler do."""
    rng, few = np.random.default_rng(vocab), np.float32([0, 1.2e-38, 1, 88, 3e38, np.inf])
    one, ulps = np.float32(1).view(np.int32), rng.integers(-3000, 3000, vocab, np.int32)
    rows = [
        abs(rng.normal(8, 3, vocab)),
        np.zeros(vocab),
        rng.integers(0, 40, vocab) / 8,  # Ties, as in bfloat16.
        (one + ulps).view(np.float32),  # Neighbours, on both sides of every digit's edge.
        np.exp(rng.uniform(-80, 80, vocab)),
        np.where(rng.random(vocab) < 0.9, np.inf, rng.exponential(1, vocab)),
        np.full(vocab, np.inf),
        rng.choice(few, vocab),
    ]
    gaps = np.array(rows, np.float32)
    gaps[np.arange(len(gaps)), rng.integers(0, vocab, len(gaps))] = 0
    return gaps


@each_search
@each_vocab
@pytest.mark.cases(slow="5001-histogram", exhaustive="^[12]-|256|5001-bisection")
def test_top_k_finds_the_kth_gap(search, vocab):
    gaps, find = awkward_gaps(vocab), jax.jit(search.top_k_cutoff)
    ordered = np.pad(np.sort(gaps), [(0, 0), (0, 1)], constant_values=np.inf)
    for k in *range(1, vocab, 1 + vocab // 100), vocab, vocab + 1, 2**31 - 1:
        got = find(gaps, np.full(len(gaps), k, np.int32))
        np.testing.assert_array_equal(got, ordered[:, min(k - 1, vocab)], err_msg=f"{k=}")


def assert_top_p(gaps, p, cutoffs, slack):
    """The cutoff is a token's gap. With that token there is enough, and without it too little."""
    weights = np.exp(-gaps.astype(float))
    shares, cutoffs = weights / weights.sum(axis=1, keepdims=True), np.asarray(cutoffs)[:, None]
    assert (gaps == cutoffs).any(axis=1).all(), p
    assert ((shares * (gaps <= cutoffs)).sum(axis=1) >= p - slack).all(), p
    assert ((shares * (gaps < cutoffs)).sum(axis=1) < p + slack).all(), p


@each_search
@each_vocab
@pytest.mark.cases(slow="5001-histogram", exhaustive="^[12]-|256|5001-bisection")
def test_top_p_keeps_the_fewest_that_are_enough(search, vocab):
    gaps, find = awkward_gaps(vocab), jax.jit(search.top_p_cutoff)
    for p in np.float32([1.2e-38, 1e-9, *np.linspace(0.01, 0.99, 50), 0.99999, 1 - 2**-24]):
        assert_top_p(gaps, float(p), find(gaps, np.full(len(gaps), p)), slack=4e-7)


@pytest.mark.slow
@pytest.mark.parametrize("vocab", [2**18 - 1, pytest.param(2**18, marks=pytest.mark.exhaustive)])
def test_fixed_point_neither_overflows_nor_loses_a_long_tail(vocab):
    """In the first row, each token of the tail weighs less than a whole part's last bit."""
    spread = np.random.default_rng(0).random(vocab)
    gaps = np.float32([21 + spread, spread, 1e-7 * spread])
    gaps[:, 5], find = 0, jax.jit(histogram.top_p_cutoff)
    for p in np.float32([0.3, 0.9999, 0.99999]):
        assert_top_p(gaps, float(p), find(gaps, np.full(3, p)), slack=2e-7)


@functools.cache
def sampler(platform):
    return jax.jit(functools.partial(sample, route=ROUTES[platform]))


def mixed_batch():
    options = [
        {"temperature": 0},
        {},
        {"top_k": 40},
        {"top_k": 10**12},
        {"top_p": 0.9},
        {"top_p": 1e-300},
        {"top_p": 1 - 1e-7},
        {"temperature": 3, "top_k": 900, "top_p": 0.95, "min_p": 0.2},
    ]
    logits = np.round(np.random.RandomState(0).normal(0, 16, (len(options), 1000))) / 8
    logits[:, ::7] = -np.inf
    sampling = stacked([jpa.SamplingParams(**x) for x in options], range(len(options)))
    return logits.astype(np.float32), sampling


SEEDED_TOKENS = [
    [943, 947, 415, 781, 842, 656, 32, 316],
    [943, 354, 544, 118, 900, 656, 54, 374],
    [943, 705, 88, 449, 243, 656, 404, 275],
    [943, 750, 789, 207, 535, 656, 486, 548],
]
LAST_SAMPLING_LOGPROBS = [0.0, -8.5541, -4.5331, -6.5825, -4.2876, 0.0, -5.2632, -4.7756]


@pytest.mark.every_jax
@pytest.mark.parametrize("platform", ROUTES)
@pytest.mark.cases(slow="gpu", exhaustive="tpu")
def test_a_seed_gives_the_same_tokens_on_every_route_and_in_every_release(platform):
    logits, sampling = mixed_batch()
    for count, want in enumerate(SEEDED_TOKENS):
        drawn = sampler(platform)(logits, sampling, np.full(len(logits), count, np.int32))
        assert drawn.tokens.tolist() == want
    np.testing.assert_allclose(drawn.sampling_logprobs, LAST_SAMPLING_LOGPROBS, atol=1e-3)


@pytest.mark.parametrize("platform", ROUTES)
@pytest.mark.cases(slow="gpu", exhaustive="tpu")
def test_a_broken_row_gets_nan_and_harms_no_other(platform):
    (logits, sampling), counts = mixed_batch(), np.zeros(8, np.int32)
    for row in range(len(logits)):
        for columns, value in (3, np.nan), (3, -np.nan), (3, np.inf), (slice(None), -np.inf):
            broken = logits.copy()
            broken[row, columns] = value
            drawn = jax.device_get(sampler(platform)(broken, sampling, counts))
            assert np.flatnonzero(np.isnan(drawn.logprobs)).tolist() == [row]
            assert np.delete(drawn.tokens - SEEDED_TOKENS[0], row).tolist() == [0] * 7
            assert 0 <= drawn.tokens[row] < logits.shape[1]


def test_a_gpu_scatters_only_integers_whose_sums_have_no_order():
    traced = sampler("gpu").trace(*mixed_batch(), np.zeros(8, np.int32))
    assert set(re.findall(r":(\w+)\[[\d,]*\] = scatter", str(traced.jaxpr))) == {"u32"}


@pytest.mark.exhaustive
@pytest.mark.parametrize("platform", ROUTES)
def test_logprobs_have_the_gradient_of_a_log_softmax(platform):
    (logits, sampling), counts = mixed_batch(), np.zeros(8, np.int32)
    got = jax.grad(lambda x: sampler(platform)(x, sampling, counts).logprobs.sum())(logits)
    weights = np.exp(logits.astype(float))
    want = np.eye(logits.shape[1])[SEEDED_TOKENS[0]] - weights / weights.sum(1, keepdims=True)
    np.testing.assert_allclose(got, want, atol=1e-6)


@pytest.mark.parametrize("platform", ROUTES)
def test_each_platform_takes_its_route(platform):
    assert route_for(Target(platform, ""), 32000) == ROUTES[platform]
