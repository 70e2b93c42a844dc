"""`dot_product_attention` by itself: JAX's function and Flax's, with gradients."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_paged_attn as jpa
from tests.transform.uncached import attention, weights

HEADS, KV_HEADS, DIM, ROWS = 4, 2, 64, 6
RNG = np.random.default_rng(0)
LENGTHS, OTHER_LENGTHS = np.int32([6, 3]), np.int32([2, 5])


def qkv(rows=ROWS, keys=ROWS, batch=(2,)):
    kv = *batch, keys, KV_HEADS, DIM
    return tuple(weights(q=(*batch, rows, HEADS, DIM), k=kv, v=kv).values())


def some_mask(*shape):
    return (RNG.random(shape) < 0.6) | (np.arange(shape[-1]) == 0)


def by_definition(q, k, v, bias=0.0, mask=True, **options):
    """JAX's function in float64, but for the rows that see no key. Also gives the LSE."""
    k, v = (np.float64(x).repeat(HEADS // KV_HEADS, axis=-2) for x in (k, v))
    i, j = np.arange(q.shape[-3])[:, None], np.arange(k.shape[-3])
    left, right = options.get("local_window_size", (np.inf, np.inf))
    seen = mask & (i - j <= left) & (j - i <= (0 if options.get("is_causal") else right))
    for name, index in ("query_seq_lengths", i), ("key_value_seq_lengths", j):
        if name in options:
            seen = seen & (index < options[name][:, None, None, None])
    scores = np.einsum("...qhd,...khd->...hqk", q, k) * options.get("scale", DIM**-0.5) + bias
    powers = np.where(seen, np.exp(scores), 0)
    total = powers.sum(-1, keepdims=True)
    out = np.einsum("...hqk,...khd->...qhd", powers / np.where(total, total, 1), v)
    with np.errstate(divide="ignore"):
        return out, np.log(total[..., 0]).swapaxes(-1, -2)


CASES = {
    "plain": (qkv(), {}),
    "causal": (qkv(), {"is_causal": True, "scale": 0.3}),
    "unbatched": (qkv(batch=()), {"local_window_size": (2, 1)}),
    "mask and bias": (
        qkv(),
        {"mask": some_mask(2, 1, 1, ROWS), "bias": weights(x=(HEADS, ROWS, ROWS))["x"]},
    ),
    "mask by head": (qkv(), {"mask": some_mask(1, HEADS, ROWS, ROWS), "is_causal": True}),
    "cross": (qkv(keys=9), {"query_seq_lengths": LENGTHS, "key_value_seq_lengths": OTHER_LENGTHS}),
    "causal, more keys": (qkv(rows=4), {"is_causal": True, "mask": some_mask(2, 1, 4, ROWS)}),
    "causal, more queries": (qkv(keys=4), {"is_causal": True}),
    "causal, one length": (
        qkv(),
        {"is_causal": True, "query_seq_lengths": LENGTHS, "key_value_seq_lengths": LENGTHS},
    ),
    "causal, two lengths": (
        qkv(),
        {"is_causal": True, "query_seq_lengths": LENGTHS, "key_value_seq_lengths": OTHER_LENGTHS},
    ),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("backend", ["reference", "xla"], indirect=True)
@pytest.mark.cases(slow="reference-(un|mask by|causal, )", exhaustive="xla")
def test_it_computes_what_jax_defines(backend, case):
    arrays, options = CASES[case]
    ours = functools.partial(jpa.dot_product_attention, implementation=backend, **options)
    out, lse = jax.jit(functools.partial(ours, return_residual=True))(*arrays)
    want, want_lse = by_definition(*arrays, **options)
    np.testing.assert_allclose(out, want, atol=2e-6)
    np.testing.assert_allclose(lse, want_lse, atol=2e-6)
    of_jax = jax.jit(functools.partial(jax.nn.dot_product_attention, **options))(*arrays)
    np.testing.assert_allclose(out, of_jax, atol=2e-6)


@pytest.mark.parametrize("backend", ["xla", "mosaic_tpu"], indirect=True)
@pytest.mark.cases(slow="xla", exhaustive="mosaic")
def test_gradients_are_jaxs(backend):
    mask, factors = some_mask(2, HEADS, ROWS, ROWS), qkv()[0][::-1]

    def gradients(attend):
        def loss(q, k, v, bias):
            return (attend(q, k, v, bias, mask, is_causal=True) * factors).sum()

        return jax.jit(jax.grad(loss, (0, 1, 2, 3)))(*qkv(), weights(x=(1, 1, ROWS, ROWS))["x"])

    ours = gradients(functools.partial(jpa.dot_product_attention, implementation=backend))
    for got, want in zip(ours, gradients(jax.nn.dot_product_attention), strict=True):
        np.testing.assert_allclose(got, want, atol=2e-5)


@pytest.mark.every_jax
def test_there_is_no_gradient_of_a_mod_that_has_changed_since_its_call():
    def loss(q, k, v):
        reach = 2
        near = {"mask_mod": lambda at: at.q_pos - at.kv_pos < reach}
        out = jpa.dot_product_attention(q, k, v, implementation="xla", **near)
        reach = 5
        return out.sum()

    with pytest.raises(ValueError, match=r"mask_mod reads a variable that has changed.*w=w"):
        jax.eval_shape(jax.grad(loss), *qkv())


@pytest.mark.exhaustive
def test_padding_may_hold_nan():
    q, k, v = qkv()
    options = {"is_causal": True, "key_value_seq_lengths": OTHER_LENGTHS}
    want, _ = by_definition(q, k, v, **options)
    k[0, 2:] = v[0, 2:] = np.nan
    np.testing.assert_allclose(attention(q, k, v, **options), want, atol=2e-6)


def linen_layer(attend, x, mask, **options):
    layer = nn.MultiHeadDotProductAttention(2, attention_fn=attend, deterministic=False, **options)
    keys = dict.fromkeys(["params", "dropout"], jax.random.key(0))
    return layer.init_with_output(keys, x, mask=mask)[0]


def nnx_layer(attend, x, mask, **options):
    made = {"decode": False, "deterministic": False, "rngs": nnx.Rngs(0)}
    return nnx.MultiHeadAttention(2, 8, attention_fn=attend, **made, **options)(x, mask=mask)


@pytest.mark.parametrize(
    ("layer", "own"),
    [(linen_layer, nn.dot_product_attention), (nnx_layer, nnx.dot_product_attention)],
    ids=["linen", "nnx"],
)
@pytest.mark.cases(exhaustive="linen|nnx")
def test_it_is_an_attention_fn_with_several_batch_axes_and_dropout(layer, own):
    x = weights(x=(2, 3, ROWS, 8))["x"]

    def run(attend, **options):
        return jax.jit(lambda x: layer(attend, x, nn.make_causal_mask(x[..., 0]), **options))(x)

    want = run(own)
    np.testing.assert_allclose(run(attention), want, atol=2e-6)
    assert abs(run(attention, dropout_rate=0.5, broadcast_dropout=False) - want).max() > 0.1
    with pytest.raises(ValueError, match="broadcast_dropout=False"):
        run(attention, dropout_rate=0.5)


def test_dtypes_are_promoted_as_in_flax():
    q, k, v = qkv()
    for dtype, want in (None, jnp.float32), (jnp.float16, jnp.float16):
        run = functools.partial(attention, dtype=dtype, deterministic=True, dropout_rate=0.5)
        assert jax.eval_shape(run, q.astype(jnp.bfloat16), k, v).dtype == want


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key": qkv(batch=(3,))[1]}, r"key must have shape \[batch0=2, "),
        ({"value": qkv(keys=5)[2]}, "value must have shape .*keys=6"),
        ({"query": qkv()[0][:, :, :3]}, "3 heads, which is not a multiple of key's 2"),
        ({"mask": np.ones((3, ROWS, ROWS), bool)}, r"mask must broadcast to \[2, 4, 6, 6\]"),
        ({"mask": np.full((ROWS, ROWS), -np.inf)}, "got -inf, which goes in bias"),
        ({"query_seq_lengths": [7, 1]}, "query_seq_lengths holds 7"),
        ({"key_value_seq_lengths": [1]}, r"key_value_seq_lengths must have shape \[2\]"),
        ({"dropout_rate": 0.1}, "dropout_rng is needed"),
        ({"module": object()}, "module must be None"),
        ({"mask": some_mask(HEADS, 1, ROWS), "score_mod": lambda s, at: s}, "use mask_mod"),
    ],
)
def test_bad_input_is_named(change, message):
    arguments = dict(zip(["query", "key", "value"], qkv(), strict=True)) | change
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: attention(**arguments))
