"""Adapters on split projections, and JAX's modes, against the same without a mesh."""

import tempfile

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax import P, lax

import jax_paged_attn as jpa
from tests.models import test_training as training
from tests.nn.test_adapters import (
    BATCH,
    FIELDS,
    IDS,
    SIZES,
    X,
    adapt,
    adapt_decoder,
    as_in_an_engine,
    attention,
    decoder,
    in_halves,
    latent,
    logits,
    lora,
    merged_into,
    params_of,
    qwix_lora,
    served,
    with_qwix,
)
from tests.nn.test_layer_arguments import in_nnx, served_and_trained
from tests.project.test_modes import MODES, switched_on
from tests.sharding.test_layers import close
from tests.sharding.worker import AUTO, EXPLICIT, make_mesh, on_eight_devices

pytestmark = pytest.mark.slow
KINDS = [EXPLICIT, pytest.param(AUTO, marks=pytest.mark.exhaustive)]


@nnx.jit
def train(layer):
    grads = nnx.grad(lambda layer: jnp.sin(layer(X, None, BATCH)[0]).sum())(layer)
    nnx.update(layer, jax.tree.map(lambda w, g: w - 0.01 * g, nnx.state(layer), grads))


@pytest.mark.parametrize("kind", KINDS)
@on_eight_devices
def test_a_lora_around_split_projections_serves_and_trains(kind):
    """On four devices each KV head has two copies."""
    plain, split = attention(), attention(mesh=make_mesh(kind, model=4))
    for layer in plain, split:
        layer.qkv, layer.out = lora(layer.qkv)[0], lora(layer.out)[0]
    nnx.update(split, jpa.nn.place_state(split, nnx.state(plain)))
    for layer in plain, split:
        train(layer)
    close(params_of(split), params_of(plain), atol=5e-5)
    close(in_halves(split), served(plain), atol=5e-5)


@pytest.mark.exhaustive
@on_eight_devices
def test_a_lora_on_latent_attention_in_a_users_shard_map():
    mesh = make_mesh(model=2)
    split, merged = latent(mesh=mesh), latent()
    adapt(lora, split, merged, "q", "out")
    state = jpa.nn.place_state(split, nnx.state(split))
    specs = jax.tree.map(lambda x: x.sharding.spec, state)

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(specs, P()), out_specs=P())
    def step(state, cache):
        return served(nnx.merge(nnx.graphdef(split), state), cache)

    close(step(state, split.init_cache(**SIZES)), served(merged), atol=5e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
@on_eight_devices
def test_a_split_decoder_keeps_adapters_on_its_mlp_and_its_head(kind):
    split, merged = (decoder(m, tie_embeddings=False) for m in (make_mesh(kind, model=4), None))
    adapt_decoder(split, merged, around_table=True)
    close(logits(split), logits(merged), atol=5e-5)


@on_eight_devices
def test_a_split_projection_may_be_replaced_or_given_a_bias_but_not_a_matmul():
    mesh = make_mesh(model=4)
    plain, replaced, biased = (attention(use_bias=False, mesh=m) for m in (None, mesh, mesh))
    plain.qkv.use_bias = True
    plain.qkv.bias = biased.qkv.bias = nnx.data(nnx.Param(jnp.linspace(-1, 1, 32)))
    replaced.qkv = plain.qkv
    close([served(replaced), served(biased)], [served(plain)] * 2)
    biased.set_attributes(dot_general=lax.dot_general)
    with pytest.raises(ValueError, match="dot_general is set on a projection that is split"):
        served(biased)


@pytest.mark.parametrize("kind", KINDS)
@on_eight_devices
def test_qwix_adapts_split_projections_as_plain_ones(kind):
    mesh = make_mesh(kind, model=4)
    plain, split = (with_qwix(attention(mesh=m), qwix_lora()) for m in (None, mesh))
    for layer in plain, split:
        train(layer)
    close(params_of(split), params_of(plain), atol=5e-5)
    want = served(merged_into(attention(), params_of(plain)))
    close([in_halves(split), as_in_an_engine(split)], [want] * 2, atol=5e-5)
    assert split.qkv.kernel[...].addressable_shards[0].data.shape == (16, 8)

    nnx.update(split, nnx.state(attention(mesh=mesh)))
    with pytest.raises(ValueError, match=r"under qwix this kernel must be \[16, 32\]"):
        served(split)
    layer = jpa.linen.PagedAttention(16, **FIELDS, mesh=mesh)
    layer = pytest.importorskip("qwix").apply_lora_to_model(layer, qwix_lora("qkv"))
    with pytest.raises(ValueError, match="a qwix rule covers qkv"):
        jax.eval_shape(layer.init, jax.random.key(0), X, None, BATCH)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
@on_eight_devices
def test_qwix_adapts_split_latent_attention(kind):
    split = with_qwix(latent(mesh=make_mesh(kind, model=2)), qwix_lora())
    assert "kernel_lora_a" in params_of(split)["q"]
    close(served(split), served(merged_into(latent(), params_of(split))), atol=5e-5)


@pytest.mark.exhaustive
@on_eight_devices
def test_qwix_adapts_a_split_decoder():
    qwix = pytest.importorskip("qwix")
    model = decoder(make_mesh(EXPLICIT, model=4))
    model = qwix.apply_lora_to_model(model, qwix_lora(), IDS, None, BATCH, rngs=nnx.Rngs(1))
    assert "kernel_lora_a" in params_of(model)["layers"][0]["gate_up"]
    close(logits(model), logits(merged_into(decoder(), params_of(model))), atol=5e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("make", [attention, latent])
@on_eight_devices
def test_jaxs_modes_change_nothing_on_a_mesh(make):
    def results():
        apply, *state = in_nnx(make(mesh=make_mesh(EXPLICIT, model=4)))
        return jax.jit(lambda *state: served_and_trained(apply, *state, X))(*state)

    want = results()
    with switched_on(MODES):
        got = results()
    close(got, want, atol=5e-5)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("adapt", [training.with_nnx_lora, training.with_qwix_lora])
@pytest.mark.cases(exhaustive="qwix")
@on_eight_devices
def test_a_split_decoder_trains_its_adapters_under_remat_and_is_saved(adapt, kind):
    plain = adapt(training.decoder(layers=1))
    split = adapt(training.decoder(layers=1, remat=True, mesh=make_mesh(kind, model=4)))
    for model in plain, split:
        _, grads = training.loss_and_gradients(model)
        nnx.update(model, jax.tree.map(lambda w, g: w - 0.01 * g, nnx.state(model), grads))
    close(params_of(split), params_of(plain), atol=5e-5)
    pytest.importorskip("transformers")
    with tempfile.TemporaryDirectory() as folder:
        jpa.models.save_pretrained(split, folder)
        loaded = jpa.models.from_pretrained(folder, implementation="reference", dtype="float32")
    close(logits(loaded), logits(plain), atol=5e-5)


@pytest.mark.exhaustive
@on_eight_devices
def test_a_split_engine_with_a_stacked_cache_takes_master_weights():
    mesh = make_mesh(EXPLICIT, model=4)
    master = training.decoder(mesh=mesh, **training.MASTER)
    options = {"num_pages": 4, "page_size": 4, "cache_options": {"stacked": True}}
    engine = jpa.Engine(training.decoder(mesh=mesh, **training.HALF), **options)
    (want,) = jpa.Engine(master, **SIZES).generate([IDS.tolist()], training.GREEDY)
    for state in nnx.state(master), jpa.nn.gather_state(master):
        engine.update_weights(state)
        (got,) = engine.generate([IDS.tolist()], training.GREEDY)
        assert got.token_ids == want.token_ids
        close(got.logprobs, want.logprobs, atol=0.02)
