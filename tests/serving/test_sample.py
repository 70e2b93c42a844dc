"""`jpa.sample`: its arguments. `test_sampling.py` has the distributions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_paged_attn as jpa
from tests.project.test_modes import MODES, switched_on
from tests.serving.test_sampling import CASES, LOGITS, ROWS, distribution
from tests.support import oracle

KEY = jax.random.key(0)
TILED = np.tile(LOGITS, (ROWS, 1))
EACH = [jpa.SamplingParams(**CASES[i % len(CASES)]) for i in range(ROWS)]
ARRAYS = {
    "temperature": np.array([min(p.temperature, 3e38) for p in EACH], np.float32),
    "top_k": np.array([min(p.top_k or 16, 16) for p in EACH], np.int32),
    "top_p": np.array([p.top_p for p in EACH], np.float32),
    "min_p": np.array([p.min_p for p in EACH], np.float32),
}
traced = jax.jit(jpa.sample)


def assert_same(got, want):
    np.testing.assert_array_equal(got.tokens, want.tokens)
    np.testing.assert_allclose(got[1:], want[1:], atol=1e-6)


@pytest.mark.every_jax
def test_one_key_gives_each_row_a_draw_of_its_own():
    params = jpa.SamplingParams(**CASES[-1])
    want, drawn = distribution(params), jpa.sample(TILED, KEY, params)
    np.testing.assert_allclose(np.bincount(drawn.tokens, minlength=16) / ROWS, want, atol=0.025)
    np.testing.assert_allclose(
        drawn.sampling_logprobs, np.log(want[drawn.tokens]), atol=1e-5 + oracle.SLACK.lse
    )
    assert_same(jpa.sample(TILED, jax.random.PRNGKey(0), params), drawn)
    assert_same(jpa.sample(TILED, KEY, jpa.SamplingParams(top_k=2), **CASES[-1]), drawn)
    assert (jpa.sample(TILED, jax.random.key(1), params).tokens != drawn.tokens).mean() > 0.3


def test_each_row_may_have_its_own_options_static_or_traced():
    mixed = jpa.sample(TILED, KEY, EACH)
    assert_same(traced(TILED, KEY, **ARRAYS), mixed)
    for i, params in enumerate(EACH[: len(CASES)]):
        alone = jpa.sample(TILED, KEY, params)
        assert_same(*jax.tree.map(lambda x, i=i: np.asarray(x)[i :: len(CASES)], (mixed, alone)))


def test_with_a_key_for_each_row_its_place_does_not_matter():
    keys = jax.random.split(KEY, ROWS)
    forwards, backwards = (jpa.sample(TILED, k).tokens for k in (keys, keys[::-1]))
    np.testing.assert_array_equal(forwards, backwards[::-1])
    assert len(np.unique(forwards)) > 10


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("temperature", x) for x in (-1, np.nan, np.inf)),
        *(("top_k", x) for x in (0, -1)),
        *(("top_p", x) for x in (0, 1.1, np.nan)),
        *(("min_p", x) for x in (-0.1, 2)),
    ],
)
def test_a_value_out_of_range_is_refused_or_if_traced_gives_its_row_nan(name, value):
    options = ARRAYS | {name: ARRAYS[name].copy()}
    options[name][7] = value
    for given in options[name], value:
        with pytest.raises(ValueError, match=f"{name} must be .*, got {value}"):
            jpa.sample(TILED, KEY, **{name: given})
    got, want = (jax.device_get(traced(TILED, KEY, **x)) for x in (options, ARRAYS))
    assert np.isnan(got.logprobs[7]) and np.isnan(got.sampling_logprobs[7])
    assert_same(*jax.tree.map(lambda x: np.delete(x, 7), (got, want)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"logits": LOGITS}, r"logits must have shape \[rows, vocab\], got \[16\]"),
        ({"logits": TILED[:, :0]}, "logits must have at least one token"),
        ({"logits": np.ones((3, 4), np.int32)}, "logits must be bfloat16, float16 or float32"),
        ({"key": 0}, "key must be a random key"),
        ({"key": np.zeros(3, np.uint32)}, "key"),
        ({"key": jax.random.split(KEY)}, "one for each of 3 rows; got shape .2."),
        ({"params": EACH[:2]}, "params has 2 entries, but logits has 3 rows"),
        ({"params": [*EACH[:2], None]}, r"params\[2\] must be a SamplingParams"),
        ({"params": jpa.SamplingParams(seed=0)}, "params.seed=0: it draws from key"),
        ({"params": jpa.SamplingParams(n=2)}, "params.n=2: repeat the rows"),
        ({"params": jpa.SamplingParams(cache_salt="a")}, "params.cache_salt"),
        ({"top_p": [0.5, 0.5]}, "top_p must be a number, or have one for each of 3 rows"),
        ({"top_k": 1.5}, "top_k must hold integers"),
        ({"temperature": True}, "temperature must hold real numbers"),
    ],
)
def test_bad_arguments_are_refused_by_name(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jpa.sample(**{"logits": TILED[:3], "key": KEY} | changes)


@pytest.mark.slow
@pytest.mark.parametrize("vocab", [16, pytest.param(5000, marks=pytest.mark.exhaustive)])
def test_modes_and_vmap_change_nothing(vocab):
    logits = np.random.default_rng(0).normal(0, 2, (len(CASES), vocab)).astype(np.float32)
    options = {name: x[: len(CASES)] for name, x in ARRAYS.items()}
    want = traced(logits, KEY, **options)
    with switched_on(MODES):
        got = jax.vmap(lambda x: jpa.sample(x, KEY, **options))(logits[None])
    assert [x.dtype for x in got] == [jnp.int32, jnp.float32, jnp.float32]
    assert_same(jax.tree.map(lambda x: x[0], got), want)
