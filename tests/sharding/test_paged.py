"""`paged` and `dot_product_attention` with weights on a mesh."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jax_paged_attn as jpa
from tests.sharding.worker import AUTO, EXPLICIT, make_mesh, on_eight_devices
from tests.transform.test_paged import ENGINE, GREEDY, PROMPTS, generated
from tests.transform.uncached import (
    DIM,
    POSITIONS,
    SEQUENCES,
    VOCAB,
    WIDTH,
    assert_generated,
    causal,
    tiny,
    tiny_params,
    weights,
)

BY_HEAD = P(None, None, "model")
SPECS = {"embed": P(), "q": BY_HEAD, "k": BY_HEAD, "v": BY_HEAD, "o": P(None, "model")}


def whole_params(seed=0):
    heads = {"q": (2, WIDTH, 4, DIM), "k": (2, WIDTH, 2, DIM), "v": (2, WIDTH, 2, DIM)}
    return weights(seed, embed=(VOCAB, WIDTH), **heads, o=(2, 4, DIM, WIDTH))


def sharded(mesh, params):
    return {
        name: jax.device_put(x, jax.NamedSharding(mesh, SPECS[name])) for name, x in params.items()
    }


def forward(params, tokens, positions, attend=causal):
    def layer(x, w):
        out = attend(*(jnp.einsum("bsd,dhk->bshk", x, w[name]) / 2 for name in "qkv"))
        is_typed = jax.typeof(x).sharding.mesh.explicit_axes
        summed = {"out_sharding": jax.typeof(x).sharding} if is_typed else {}
        return x + jnp.einsum("bshk,hkd->bsd", out, w["o"], **summed) / 4, None

    x = jax.nn.one_hot(tokens, VOCAB) @ params["embed"] + jnp.sin(positions)[..., None]
    x, _ = jax.lax.scan(layer, x, {name: params[name] for name in "qkvo"})
    return x @ params["embed"].T


of_jax = functools.partial(
    forward, attend=functools.partial(jax.nn.dot_product_attention, is_causal=True)
)


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
@pytest.mark.cases(slow=AUTO, exhaustive=EXPLICIT)
@on_eight_devices
def test_the_caches_follow_the_weights_onto_their_mesh(kind):
    mesh = make_mesh(kind, model=2)
    model = jpa.paged(forward, sharded(mesh, whole_params()))
    (cache,) = model.init_caches(num_pages=1, page_size=4)
    assert cache.storage.num_shards == 2
    engine = jpa.Engine(model, **ENGINE)
    engine.update_weights(whole_params(1))
    assert_generated(generated(engine), PROMPTS, of_jax, whole_params(1))


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
@pytest.mark.parametrize("heads", [1, 2])
@on_eight_devices
def test_a_rollout_over_replicas(kind, heads):
    mesh = make_mesh(kind, data=2, model=heads)
    model = jpa.paged(forward, sharded(mesh, whole_params()))
    tokens = np.array([PROMPTS[0], PROMPTS[1] + [0] * 7])
    result = jax.device_get(
        jpa.rollout(model, tokens, [9, 2], jax.random.key(0), GREEDY, mesh=mesh)
    )
    outputs = list(zip(result.tokens.tolist(), result.logprobs, strict=True))
    assert_generated(outputs, PROMPTS, of_jax, whole_params())


@pytest.mark.exhaustive
@on_eight_devices
def test_a_named_mesh_must_divide_the_heads():
    with pytest.raises(ValueError, match="4 devices, which cannot split num_heads=2"):
        jpa.paged(tiny, tiny_params(), mesh=make_mesh(model=4))


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
@on_eight_devices
def test_training_over_data_and_heads_gathers_nothing(kind):
    mesh = make_mesh(kind, data=2, model=2)

    def gradients(attend):
        def loss(*args):
            return jnp.tanh(forward(*args, attend=attend)).sum()

        return jax.jit(jax.grad(loss))

    want = gradients(of_jax.keywords["attend"])(whole_params(), SEQUENCES, POSITIONS)
    ids = jax.device_put((SEQUENCES, POSITIONS), jax.NamedSharding(mesh, P("data")))
    with jax.set_mesh(mesh):
        ours = gradients(functools.partial(causal, implementation="xla", mesh=mesh))
        compiled = ours.lower(sharded(mesh, whole_params()), *ids).compile()
        got = compiled(sharded(mesh, whole_params()), *ids)
    assert "all-gather" not in compiled.as_text()
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-3, rtol=1e-4), got, want)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
@on_eight_devices
def test_replicas_share_options_but_not_dropout(kind):
    mesh, x = make_mesh(kind, data=2), weights(x=(1, 5, 2, DIM))["x"].repeat(4, axis=0)
    split = jax.device_put(x, jax.NamedSharding(mesh, P("data")))
    named = {"mesh": mesh} if kind == AUTO else {}

    def loss(sinks, x, **options):
        by_seq = {"score_mod": lambda scores, at: scores * (1 + at.seq)}
        out = causal(x, x, x, sinks=sinks, query_seq_lengths=[5, 2, 3, 4], **by_seq, **options)
        return jnp.tanh(out).sum()

    want = jax.jit(jax.value_and_grad(loss))(jnp.ones(2), x)
    dropout = {"dropout_rate": 0.5, "dropout_rng": jax.random.key(0)}
    with jax.set_mesh(mesh):
        got = jax.jit(jax.value_and_grad(functools.partial(loss, **named)))(jnp.ones(2), split)
        dropped = np.asarray(causal(split, split, split, **dropout, **named))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), got, want)
    assert abs(dropped[:2] - dropped[2:]).max() > 0.1
