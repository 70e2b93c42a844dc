"""The sampler, against filters written with a sort."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_paged_attn as jpa
from jax_paged_attn.serving.sampling import SamplingTensors, gumbel, sample
from tests.support import oracle

ROWS = 4000
LOGITS = np.append(np.random.default_rng(0).normal(0, 1.5, 15), -np.inf).astype(np.float32)
CASES = [
    {"temperature": 2.0},
    {"top_k": 3},
    {"top_k": 1},
    {"top_k": 10**12},
    {"top_p": 0.7},
    {"top_p": 1e-9},
    {"min_p": 0.2},
    {"min_p": 1.0},
    {"temperature": 1e-30},
    {"temperature": 1e300},
    {"temperature": 1.7, "top_k": 8, "top_p": 0.8, "min_p": 0.05},
]


draw = jax.jit(sample)


def stacked(params, seeds):
    rows = [SamplingTensors.of(p, seed) for p, seed in zip(params, seeds, strict=True)]
    return SamplingTensors(*map(np.stack, zip(*rows, strict=True)))


def run(params, seeds, counts=0):
    sampling = stacked(params, seeds)
    counts = np.broadcast_to(counts, ROWS).astype(np.int32)
    return jax.device_get(draw(np.tile(LOGITS, (ROWS, 1)), sampling, counts))


def distribution(params):
    order = np.argsort(-LOGITS)
    p = np.exp((LOGITS[order].astype(float) - LOGITS.max()) / params.temperature)
    p[params.top_k or len(p) :] = 0
    p[np.cumsum(p) - p >= params.top_p * p.sum()] = 0
    p[p < params.min_p * p[0]] = 0
    return (p / p.sum())[np.argsort(order)]


@pytest.mark.parametrize("options", CASES, ids=str)
def test_draws_follow_the_filtered_distribution(options):
    params = jpa.SamplingParams(**options)
    want, drawn = distribution(params), run([params] * ROWS, range(ROWS))
    np.testing.assert_allclose(np.bincount(drawn.tokens, minlength=16) / ROWS, want, atol=0.025)
    np.testing.assert_allclose(
        drawn.sampling_logprobs, np.log(want[drawn.tokens]), atol=1e-5 + oracle.SLACK.lse
    )
    np.testing.assert_allclose(
        drawn.logprobs, jax.nn.log_softmax(LOGITS)[drawn.tokens], atol=1e-6 + oracle.SLACK.lse
    )


def test_a_stream_depends_on_its_seed_and_count_and_on_no_other_row():
    each = [jpa.SamplingParams(**options) for options in [{"temperature": 0}, *CASES]]
    counts = np.arange(ROWS)
    mixed = run([each[i % len(each)] for i in counts], [2**63 + 5] * ROWS, counts)
    for i, params in enumerate(each):
        alone = run([params] * ROWS, [2**63 + 5] * ROWS, counts)
        for a, b in zip(alone, mixed, strict=True):
            np.testing.assert_array_equal(a[i :: len(each)], b[i :: len(each)])
    assert len(set(alone.tokens)) > 3
    assert (alone.tokens != run([params] * ROWS, [5] * ROWS, counts).tokens).any()


def test_top_k_of_1_is_greedy_where_logits_tie():
    logits = jnp.tile(jnp.array([3, 19.01, 19.04, -2], jnp.bfloat16), (64, 1))
    each = [jpa.SamplingParams(temperature=0), *[jpa.SamplingParams(top_k=1)] * 63]
    sampling = stacked(each, range(64))
    assert draw(logits, sampling, np.zeros(64, np.int32)).tokens.tolist() == [1] * 64


@pytest.mark.parametrize(("bits", "want"), [(0, -2.8), (2**31, 0.37), (2**32 - 1, 22.2)])
def test_the_noise_is_finite_and_high_for_extreme_bits(monkeypatch, bits, want):
    monkeypatch.setattr(jax.random, "bits", lambda _, shape, dtype: jnp.full(shape, bits, dtype))
    noise = gumbel(np.zeros((1, 2), np.uint32), np.zeros(1, np.int32), 1)
    assert noise.item() == pytest.approx(want, abs=0.05)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_far_tail_of_a_large_vocabulary_gets_its_share():
    logits = jnp.zeros((32, 262_144)).at[:, 1:].set(-17.5)
    sampling = stacked([jpa.SamplingParams()] * 32, range(32))
    counts = (np.full(32, count, np.int32) for count in range(4096 // 32))
    in_tail = sum(int((draw(logits, sampling, count).tokens > 0).sum()) for count in counts)
    assert abs(in_tail - 26.8) < 3 * 5.2


@pytest.mark.parametrize(
    "options",
    [
        *({"temperature": x} for x in (-1, np.nan, np.inf, "1")),
        *({"top_k": x} for x in (0, -1, -2, 1.5)),
        *({"top_p": x} for x in (0, 1.1, np.nan)),
        *({"min_p": x} for x in (-0.1, 2)),
        *({"stop": x} for x in ("", [3], 3)),
        *({"n": 0}, {"n": 10**9}, {"max_tokens": 0}, {"seed": -1}, {"cache_salt": 3}),
    ],
    ids=str,
)
def test_bad_values_are_refused_by_name(options):
    with pytest.raises((ValueError, TypeError), match=rf"\b{next(iter(options))}\b"):
        jpa.SamplingParams(**options)
