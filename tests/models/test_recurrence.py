"""The convolution and the delta rule over ragged batches, against a float64 loop over tokens."""

import jax
import numpy as np
import pytest

import jax_paged_attn as jpa
from jax_paged_attn.models.recurrence import Tokens, causal_conv, delta_rule, delta_rule_from_zero

HEADS, KEY, VALUE, ROWS = 2, 4, 3, 200
# A chunk and one more row, a decode, an idle sequence, and less than a convolution's width.
LENGTHS = [[65, 1, 0, 2, 128], [1, 1, 1, 1, 1], [0, 0, 0, 0, 200], [0] * 5, [41, 41, 41, 41, 1]]


def sequences(lengths):
    return [slice(end - n, end) for n, end in zip(lengths, np.cumsum(lengths), strict=True)]


def random_tokens(lengths):
    """Padding rows are NaN."""
    rng = np.random.default_rng(0)
    q, k, v = (rng.normal(size=(ROWS, HEADS, dim)) for dim in (KEY, KEY, VALUE))
    beta, log_decay = rng.uniform(size=(2, ROWS, HEADS))
    log_decay *= [-0.02, -30]  # A head that remembers, and one whose inverse decay would overflow.
    tokens = q, k / np.linalg.norm(k, axis=-1, keepdims=True), v, beta, log_decay
    for x in tokens:
        x[sum(lengths) :] = np.nan
    return Tokens(*map(np.float32, tokens))


def token_by_token(tokens, states, lengths):
    out, states = np.zeros((ROWS, HEADS, VALUE)), np.array(states, np.float64)
    for state, rows in zip(states, sequences(lengths), strict=True):
        for t, h in np.ndindex(rows.stop - rows.start, HEADS):
            q, k, v, beta, log_decay = (np.float64(x[rows][t, h]) for x in tokens)
            state[h] *= np.exp(log_decay)
            state[h] += np.outer(k, beta * (v - k @ state[h]))
            out[rows][t, h] = q @ state[h]
    return out, states


@pytest.mark.parametrize("lengths", LENGTHS, ids=str)
@pytest.mark.every_jax
def test_the_delta_rule_continues_each_sequence_from_its_state(lengths):
    tokens, batch = random_tokens(lengths), jpa.Batch.unpaged(lengths, max_tokens=ROWS)
    states = np.float32(np.random.default_rng(1).normal(size=(5, HEADS, KEY, VALUE)))
    want = token_by_token(tokens, states, lengths)
    for x, y in zip(jax.jit(delta_rule)(tokens, states, batch), want, strict=True):
        np.testing.assert_allclose(x, y, atol=3e-4)
    whole, _ = token_by_token(tokens, 0 * states, lengths)
    np.testing.assert_allclose(jax.jit(delta_rule_from_zero)(tokens, batch), whole, atol=3e-4)


def test_one_sequences_nan_reaches_no_other():
    lengths, states = LENGTHS[0], np.zeros((5, HEADS, KEY, VALUE), np.float32)
    tokens, batch = random_tokens(lengths), jpa.Batch.unpaged(lengths, max_tokens=ROWS)

    def run():
        cached, _ = jax.jit(delta_rule)(tokens, states, batch)
        return np.stack([cached, jax.jit(delta_rule_from_zero)(tokens, batch)])[:, 65:]

    clean = run()
    for x in tokens:
        x[:65] = np.nan
    np.testing.assert_array_equal(run(), clean)


@pytest.mark.slow
def test_the_gradient_is_the_float64_loops_slope():
    lengths, rng = LENGTHS[0], np.random.default_rng(2)
    tokens, batch = random_tokens(lengths), jpa.Batch.unpaged(lengths, max_tokens=ROWS)
    weights, states = rng.normal(size=(ROWS, HEADS, VALUE)), np.zeros((5, HEADS, KEY, VALUE))
    grads = jax.jit(jax.grad(lambda x: (delta_rule_from_zero(x, batch) * weights).sum()))(tokens)
    for name, x in tokens._asdict().items():
        step = 1e-6 * rng.normal(size=x.shape)
        up, down = (
            token_by_token(tokens._replace(**{name: x + d}), states, lengths)[0]
            for d in (step, -step)
        )
        slope = ((up - down) * weights).sum() / 2
        np.testing.assert_allclose((np.float64(getattr(grads, name)) * step).sum(), slope, 1e-3)


@pytest.mark.parametrize("lengths", LENGTHS, ids=str)
def test_the_convolution_continues_each_sequence_from_its_last_inputs(lengths):
    rng = np.random.default_rng(0)
    x, taps, past = (np.float32(rng.normal(size=s)) for s in [(ROWS, 2), (4, 2), (5, 3, 2)])
    x[sum(lengths) :] = np.nan
    y, kept = jax.jit(causal_conv)(x, taps, past, jpa.Batch.unpaged(lengths, max_tokens=ROWS))
    for seq, rows in enumerate(sequences(lengths)):
        inputs = np.concatenate([past[seq], x[rows]])
        want = [(np.float64(inputs[t : t + 4]) * taps).sum(0) for t in range(len(inputs) - 3)]
        np.testing.assert_allclose(np.asarray(y)[rows], np.reshape(want, (-1, 2)), atol=1e-5)
        np.testing.assert_array_equal(kept[seq], inputs[-3:])
