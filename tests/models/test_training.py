"""What a trainer needs from the decoder, and its stacked cache."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_paged_attn as jpa
from tests.nn.test_adapters import BATCH, IDS, NORMAL, SIZES, X, close, lora

HALF, MASTER = {"dtype": jnp.bfloat16}, {"dtype": jnp.bfloat16, "param_dtype": jnp.float32}
GREEDY = jpa.SamplingParams(max_tokens=2, temperature=0)


def decoder(layers=2, vocab=32, config=(), **options):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_heads": 4, "num_kv_heads": 2}
    config = jpa.models.DecoderConfig(
        vocab_size=vocab, num_layers=layers, head_dim=4, **sizes, **dict(config)
    )
    options = {"dtype": jnp.float32, "implementation": "reference"} | options
    return jpa.models.Decoder(config, **options, rngs=nnx.Rngs(0))


def loss(model):
    return -model.logprobs(model(IDS, None, BATCH)[0], IDS[::-1], chunk_size=4).sum()


loss_and_gradients = nnx.jit(nnx.value_and_grad(loss))


def with_nnx_lora(model):
    for layer in model.layers:
        layer.gate_up, layer.down = lora(layer.gate_up)[0], lora(layer.down)[0]
        attention = layer.attention
        attention.qkv, attention.out = lora(attention.qkv)[0], lora(attention.out)[0]
    return model


def with_qwix_lora(model):
    qwix = pytest.importorskip("qwix")
    provider = qwix.LoraProvider(module_path=".*", rank=2, alpha=3, lora_b_initializer=NORMAL)
    return qwix.apply_lora_to_model(model, provider, IDS, None, BATCH, rngs=nnx.Rngs(1))


def saved_for_backward(function, *args):
    return jax.tree.leaves(jax.eval_shape(lambda *args: jax.vjp(function, *args)[1], *args))


def test_a_stacked_cache_holds_what_the_list_does():
    model = decoder(config={"sliding_windows": (2, None)})
    scales = {"k_scale": [[1, 2], [4, 8]], "v_scale": 0.5}

    @jax.jit
    def run(caches):
        return model(IDS, caches, BATCH)

    want, listed = run(model.init_caches(**SIZES, **scales, dtype="float8_e4m3fn"))
    got, stacked = run(model.init_caches(**SIZES, **scales, dtype="float8_e4m3fn", stacked=True))
    close(got, want)
    pages = np.stack([np.float32(cache.to_pages()) for cache in listed], axis=1)
    np.testing.assert_array_equal(np.float32(stacked.to_pages()), pages)
    with pytest.raises(ValueError, match="caches stacks 2 layers, but the model has 1"):
        decoder(layers=1)(IDS, stacked, BATCH)


@pytest.mark.exhaustive
def test_an_engine_takes_a_stacked_cache():
    model, params = decoder(), jpa.SamplingParams(max_tokens=3, n=2, seed=0)
    engine = jpa.Engine(model, num_pages=8, page_size=4, cache_options={"stacked": True})
    for out in engine.generate([IDS[:3].tolist()], params):
        ids = np.int32([*IDS[:3], *out.token_ids])
        hidden = jax.jit(lambda ids: model(ids, None, BATCH)[0])(ids)
        close(out.logprobs, model.logprobs(hidden[2:5], ids[3:]))


@pytest.mark.parametrize("chunk_size", [1, 4, 512])
@pytest.mark.cases(exhaustive="^1$", slow="512", every_jax="4")
def test_logprobs_and_their_gradients_match_float64(chunk_size):
    model = decoder(layers=1, config={"final_soft_cap": 2.0})
    targets, weights = np.array([0, 31, 7, 7, 20, 3, 9]), np.arange(7.0)
    hidden = np.float32([*X, -X[0]])

    def weighted(hidden):
        logprobs = model.logprobs(hidden, targets, temperature=0.7, chunk_size=chunk_size)
        return logprobs @ weights, logprobs

    gradient, logprobs = jax.jit(jax.grad(weighted, has_aux=True))(hidden)
    table = np.float64(model.unembed.embedding[...])
    squashed = np.tanh(hidden @ table.T / 2)
    p = np.exp(2 * squashed / 0.7)
    p /= p.sum(-1, keepdims=True)
    close(logprobs, np.log(p[np.arange(7), targets]))
    close(
        gradient, (weights[:, None] * (np.eye(32)[targets] - p) * (1 - squashed**2) / 0.7) @ table
    )


def test_logprobs_take_any_leading_axes_and_refuse_bad_targets():
    model, hidden = decoder(layers=1), X.reshape(2, 3, 16)
    got = jax.jit(model.logprobs)(hidden, np.array([[1, 32, 2], [-1, 3, 4]]))
    want = np.array(jax.nn.log_softmax(model.logits(X)))[np.arange(6), [1, 0, 2, 0, 3, 4]]
    want[[1, 3]] = np.nan
    close(got, want.reshape(2, 3))
    assert jax.eval_shape(model.logprobs, X[:0], IDS[:0]).shape == (0,)
    with pytest.raises(ValueError, match=r"targets.* 32"):
        model.logprobs(hidden, [[1, 32, 2], [0, 3, 4]])
    with pytest.raises(ValueError, match=r"targets must be \[6\], one for each row.*\[5\]"):
        model.logprobs(X, IDS[1:])


@pytest.mark.optimized
@pytest.mark.slow
def test_logprobs_hold_one_chunk_of_logits_in_both_passes():
    model, rows = decoder(layers=1, vocab=2048), 1024
    gradient = jax.grad(lambda *x: x[0].logprobs(*x[1:], chunk_size=32).sum(), argnums=(0, 1))
    compiled = jax.jit(gradient).lower(model, np.ones((rows, 16), "f"), np.arange(rows)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * rows * 2048 / 4


def test_remat_saves_only_each_layers_input():
    def rows_saved(**options):
        batch, ids = jpa.Batch.unpaged([100]), np.zeros(100, np.int32)
        saved = saved_for_backward(lambda model: model(ids, None, batch)[0], decoder(**options))
        return sum(x.size for x in saved if 100 in x.shape and x.dtype == jnp.float32) // 100

    assert 16 <= rows_saved(layers=2, remat=True) - rows_saved(layers=1, remat=True) < 2 * 16
    assert rows_saved(layers=2) - rows_saved(layers=1) > 10 * 16


@pytest.mark.slow
@pytest.mark.parametrize("adapt", [with_nnx_lora, with_qwix_lora])
@pytest.mark.cases(every_jax="qwix", exhaustive="nnx")
def test_remat_changes_no_gradient(adapt):
    plain, remat = (adapt(decoder(layers=1, remat=remat)) for remat in (False, True))
    assert len(jax.tree.leaves(nnx.state(remat, nnx.LoRAParam))) == 8
    want, got = (jax.tree.leaves(loss_and_gradients(model)) for model in (plain, remat))
    assert all(x.any() for x in got)
    jax.tree.map(close, got, want)


def test_remat_advances_an_adapters_dropout_and_allows_a_closure():
    model = decoder(layers=1, remat=True)
    assert jax.eval_shape(lambda: loss(model)).shape == ()
    dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    model.layers[0].down = nnx.Sequential(dropout, model.layers[0].down)
    nnx.jit(loss)(model)
    assert dropout.rngs.count[...] == 1


@pytest.mark.slow
def test_master_weights_compute_as_their_rounded_copy_and_get_float32_gradients():
    master, half = decoder(layers=1, **MASTER), decoder(layers=1, **HALF)
    master.norm.scale[...] += 0.001 * np.arange(16, dtype="f")
    nnx.update(half, jax.tree.map(lambda x: x.astype(jnp.bfloat16), nnx.state(master)))
    value, gradients = loss_and_gradients(master)
    assert {x.dtype.name for x in jax.tree.leaves((master, gradients))} == {"float32"}
    assert (master.param_dtype, half.param_dtype) == (jnp.float32, jnp.bfloat16)
    close(value, nnx.jit(loss)(half))


@pytest.mark.parametrize("adapt", [lambda model: model, with_nnx_lora])
def test_every_layer_computes_in_dtype_beside_float32_weights(adapt):
    model = adapt(decoder(layers=1, **MASTER))
    block, x = model.layers[0], X.astype(jnp.bfloat16)
    outputs = jax.eval_shape(lambda: (block(x, None, BATCH), block.attention.write(x, None, BATCH)))
    caches = model.init_caches(**SIZES)
    assert {x.dtype.name for x in (*jax.tree.leaves(outputs), *caches)} == {"bfloat16"}


@pytest.mark.exhaustive
def test_qwix_adapts_master_weights():
    """It finds a weight by its shape once the layer has rounded it."""
    full, master = (with_qwix_lora(decoder(layers=1, **options)) for options in ({}, MASTER))
    want, got = (nnx.jit(loss)(model) for model in (full, master))
    assert abs(got - want) < 0.2 and abs(want - nnx.jit(loss)(decoder(layers=1))) > 1


@pytest.mark.slow
def test_update_weights_rounds_master_weights():
    master, half = decoder(layers=1, **MASTER), decoder(layers=1, **HALF)
    nnx.update(master, jax.tree.map(lambda x: -1.001 * x, nnx.state(master)))
    engine = jpa.Engine(half, num_pages=4, page_size=4)
    generate = functools.partial(engine.generate, [IDS.tolist()], GREEDY)
    (before,) = generate()
    engine.update_weights(nnx.state(master))
    (got,) = generate()
    engine.update_weights(jax.tree.map(lambda x: x.astype(jnp.bfloat16), nnx.state(master)))
    assert got.logprobs == generate()[0].logprobs != before.logprobs


def test_update_weights_refuses_a_cast_that_loses_more_than_precision():
    engine = jpa.Engine(decoder(layers=1, dtype=jnp.float16), **SIZES)
    with pytest.raises(ValueError, match=r"a value in norm\.scale that overflows float16"):
        engine.update_weights({"norm": {"scale": np.full(16, 1e5, np.float32)}})
    with pytest.raises(ValueError, match=r"state has norm\.scale as int32"):
        engine.update_weights({"norm": {"scale": np.ones(16, np.int32)}})
