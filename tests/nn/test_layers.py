"""The Flax layers, against their definition in NumPy."""

import dataclasses
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jax_paged_attn as jpa
from tests.support import options, oracle

ATOL = 1e-5 + oracle.SLACK.out
SIZES = {"num_heads": 6, "num_kv_heads": 2, "v_head_dim": 5}
X = np.random.default_rng(0).normal(size=(9, 24)).astype(np.float32)
VARIED = {
    "sliding_window": 4,
    "logits_soft_cap": 2.0,
    "alibi_slopes": tuple(jpa.alibi_slopes(6)),
    "sqrt_alibi": True,
    "score_mod": options.score_mod,
    "mask_mod": options.mask_mod,
}


def make(seed=0, **fields):
    fields = SIZES | {"rope_base": None} | fields
    return jpa.nn.PagedAttention(24, **fields, rngs=nnx.Rngs(seed))


def step(start, stop):
    return jpa.Batch.create([stop - start], [stop], [[3, 0, 2]], page_size=4)


def definition(layer, x, source=None, context=None, rotate=lambda x: x, **options):
    """`source` is the layer that projects K and V, from `context`."""
    q = (x @ np.float64(layer.qkv.kernel[...]))[:, :24]
    kv = (x if context is None else context) @ np.float64((source or layer).qkv.kernel[...])
    q, k, v = q.reshape(-1, 6, 4), kv[:, 24:32].reshape(-1, 2, 4), kv[:, 32:].reshape(-1, 2, 5)
    heads, *_ = oracle.attend(rotate(q), rotate(k), v, **options)
    return heads.reshape(-1, 30) @ np.asarray(layer.out.kernel[...])


@pytest.mark.parametrize("fields", [{"scale": 0.7}, VARIED], ids=["plain", "varied"])
@pytest.mark.cases(slow="varied")
def test_in_chunks_and_uncached_it_equals_its_definition(fields):
    layer, sinks = make(use_sinks=True, **fields), np.linspace(-1, 1, 6, dtype=np.float32)
    layer.sinks[...] = jnp.asarray(sinks)
    cache, outs = layer.init_cache(num_pages=4, page_size=4), []
    for start, stop in (0, 4), (4, 8), (8, 9):
        out, cache = layer(X[start:stop], cache, step(start, stop))
        outs.append(out)
    uncached, none = layer(X, None, jpa.Batch.unpaged([9]))
    want = definition(layer, X, sinks=sinks, **fields)
    np.testing.assert_allclose([np.concatenate(outs), uncached], [want, want], atol=ATOL)
    assert none is None


@pytest.mark.parametrize("from_tables", [False, True])
def test_partial_interleaved_rope(from_tables):
    angles = np.arange(9.0)[:, None] * (0.3 if from_tables else 1)

    def rotate(x):
        turned = (x[..., 0] + 1j * x[..., 1]) * np.exp(1j * angles)
        return np.concatenate([np.stack([turned.real, turned.imag], axis=-1), x[..., 2:]], axis=-1)

    layer = make(rope_base=50.0, rope_interleaved=True, rotary_dim=2)
    tables = (np.cos(angles), np.sin(angles)) if from_tables else None
    out, _ = layer(X, None, jpa.Batch.unpaged([9]), rope_tables=tables)
    np.testing.assert_allclose(out, definition(layer, X, rotate=rotate), atol=ATOL)


@pytest.mark.slow
def test_cross_attention_writes_once_and_reads_on():
    layer, encoded = make(is_causal=False), X[:3] + 1
    want = definition(layer, X, context=encoded, is_causal=False)
    cache = layer.write(encoded, layer.init_cache(num_pages=4, page_size=4), step(0, 3))
    for rows in slice(0, 8), slice(8, 9):  # More queries than keys, and then one.
        batch = jpa.Batch.create([len(X[rows])], [3], [[3]], page_size=4)
        np.testing.assert_allclose(layer.attend(X[rows], cache, batch), want[rows], atol=ATOL)
    kv = layer.write(encoded, None, jpa.Batch.unpaged([3]))
    np.testing.assert_allclose(layer.attend(X, kv, jpa.Batch.unpaged([9], [3])), want, atol=ATOL)


@pytest.mark.parametrize("shares_kv", [False, True])
def test_a_sharing_layer_leaves_its_source_alone(shares_kv):
    source, sharer = make(), make(1, shares_kv=shares_kv)
    sharer.qkv.kernel[...] = sharer.qkv.kernel[...].at[:, 24:].set(np.nan)  # Its own K and V.
    assert sharer.qkv.kernel.shape == (24, 24 if shares_kv else 42)
    _, cache = source(X, source.init_cache(num_pages=4, page_size=4), step(0, 9))
    before = jax.device_get(cache.to_pages())
    out = sharer.attend(2 * X, cache, step(0, 9))
    np.testing.assert_allclose(out, definition(sharer, 2 * X, source, X), atol=ATOL)
    jax.tree.map(np.testing.assert_array_equal, cache.to_pages(), before)


def test_a_call_takes_masks_and_an_8_bit_cache():
    layer, mask = make(), np.random.default_rng(0).random((9, 9)) < 0.6
    cache = layer.init_cache(num_pages=4, page_size=4, dtype=jnp.int8, k_scale=0.03, v_scale=0.03)
    out, cache = layer(X, cache, step(0, 9), mask=mask, is_causal=False)
    want = definition(layer, X, mask=mask, rows=slice(9), is_causal=False)
    assert cache.dtype == jnp.int8 and 1e-4 < abs(out - want).max() < 0.05


def test_training_ignores_padding_and_takes_dropout_for_one_call():
    x, batch = np.concatenate([X, np.full((1, 24), np.nan, "f4")]), jpa.Batch.unpaged([9], None, 10)

    def loss(layer):
        out, _ = layer(x, None, batch, dropout_rate=0.5, dropout_rng=jax.random.key(0))
        return out.sum(), out

    grads, out = nnx.jit(nnx.grad(loss, has_aux=True))(make())
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(grads))
    assert abs(out[:9] - definition(make(), X)).max() > 0.1


def test_linen_has_every_field_of_nnx():
    fields = {x.name: x.default for x in dataclasses.fields(jpa.linen.PagedAttention)}
    for name, parameter in inspect.signature(jpa.nn.PagedAttention.__init__).parameters.items():
        if parameter.default is not parameter.empty:
            assert fields[name] == parameter.default


@pytest.mark.slow
def test_linen_serves_and_trains_with_the_same_parameters():
    fields = {"use_bias": True, "qk_norm": True, "use_sinks": True, "dropout_rate": 0.5, **VARIED}
    attention = jpa.linen.PagedAttention(24, **SIZES, **fields)

    class Model(linen.Module):
        @linen.compact
        def __call__(self, *args, **options):
            return attention.copy(name="attention")(*args, **options)

    unpaged = jpa.Batch.unpaged([9])
    variables = Model().init(jax.random.key(0), X, None, unpaged)
    params = variables["params"]["attention"]
    twin = make(rope_base=10000.0, **fields)
    nnx.update(twin, params)
    want, _ = twin(X, None, unpaged)

    cache = attention.init_cache(num_pages=4, page_size=4)
    out, written = jax.jit(Model().apply)(variables, X, cache, step(0, 9))
    halves = attention.apply({"params": params}, X, cache, step(0, 9), method="write")
    read = attention.apply({"params": params}, X, halves, step(0, 9), method="attend")
    np.testing.assert_allclose([out, read], [want, want], atol=ATOL)
    np.testing.assert_allclose(written.to_pages()[0], halves.to_pages()[0], atol=1e-5)

    def loss(variables):
        rngs = {"dropout": jax.random.key(1)}
        out, _ = Model().apply(variables, X, None, unpaged, deterministic=False, rngs=rngs)
        return (out**2).sum(), out

    grads, dropped = jax.jit(jax.grad(loss, has_aux=True))(variables)
    assert abs(dropped - want).max() > 0.1
    assert all(abs(x).max() > 0 for x in jax.tree.leaves(grads))
