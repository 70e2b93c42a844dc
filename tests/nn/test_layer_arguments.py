"""The layers refuse what they would drop or misread, and work under JAX's modes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_paged_attn as jpa
from tests.nn.test_adapters import BATCH, FIELDS, SIZES, X, attention, close, latent
from tests.project.test_modes import ALL, switched_on

KEY = np.zeros(2, np.uint32)


@pytest.mark.parametrize(
    ("make", "fields", "message"),
    [
        (attention, {"use_bias": "no"}, "use_bias"),
        (attention, {"qk_norm": [False]}, "qk_norm"),
        (attention, {"use_sinks": {"on": False}}, "use_sinks"),
        (attention, {"is_causal": "False"}, "is_causal"),
        (attention, {"norm_epsilon": -1.0}, "norm_epsilon"),
        (attention, {"mask_mod": np.ones((6, 6), bool)}, "mask_mod must be a function"),
        (attention, {"dtype": jnp.float32, "param_dtype": jnp.int8}, "param_dtype"),
        (attention, {"num_heads": 2**16, "head_dim": 2**16}, "qkv a matrix of 16 by"),
        (latent, {"index_heads": {}}, "index_heads"),
        (latent, {"use_bias": "no"}, "use_bias"),
        (latent, {"num_heads": 2**16, "latent_dim": 2**16}, "k_up a matrix of"),
        (latent, {"rope_scaling": {"rope_type": "default", "factor": 4}}, "never reads"),
        (latent, {"rope_scaling": {"rope_type": "default", "type": "yarn"}}, "but type 'yarn'"),
    ],
)
def test_a_bad_field_is_refused(make, fields, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nnx.eval_shape(lambda: make(**fields))


@pytest.mark.parametrize("cached", [False, True], ids=["uncached", "cached"])
@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (attention, {"window": 2}, "window"),
        (attention, {"rope_tables": {}}, "rope_tables must be"),
        (attention, {"dropout_rate": 0.5}, "dropout_rng is needed"),
        (attention, {"dropout_rng": 0}, "dropout_rng must be a PRNG key"),
        (attention, {"return_lse": True}, "return_lse is not for a layer"),
        (latent, {"window": 2}, "window"),
        (latent, {"indices": np.zeros((6, 2), np.int32)}, "indices is not for a layer"),
    ],
)
def test_a_call_refuses_an_option_that_it_would_drop(make, options, message, cached):
    def call():
        layer = make()
        return layer(X, layer.init_cache(**SIZES) if cached else None, BATCH, **options)

    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(call)


def test_wrong_containers_are_refused():
    layer = nnx.eval_shape(attention)
    with pytest.raises(TypeError, match=r"rngs must be an nnx\.Rngs"):
        jpa.nn.PagedAttention(16, num_heads=4, rngs=KEY)
    with pytest.raises(TypeError, match=r"the \(k, v\) from write"):
        layer.attend(X, (layer.init_cache(**SIZES),), BATCH)
    with pytest.raises(TypeError, match=r"model must be an nnx\.Module, got State"):
        jpa.nn.gather_state(nnx.state(layer))


@pytest.mark.parametrize("make", [attention, latent])
def test_a_calls_backend_also_writes(make):
    writers = []

    class Watched(jpa.backends.Reference):
        def write(self, *args, **options):
            writers.append(self)
            return super().write(*args, **options)

    def call():
        layer = make()
        return layer(X, layer.init_cache(**SIZES), BATCH, implementation=Watched())

    jax.eval_shape(call)
    assert writers


def test_linen_takes_a_given_dropout_key_unless_it_is_deterministic():
    layer = jpa.linen.PagedAttention(16, **FIELDS, dropout_rate=0.5)
    variables = {"params": nnx.to_pure_dict(nnx.state(attention()))}

    @jax.jit
    def outputs():
        choices = {"deterministic": True}, {"deterministic": False}, {}
        given = [layer.apply(variables, X, None, BATCH, dropout_rng=KEY, **x)[0] for x in choices]
        return layer.apply(variables, X, None, BATCH)[0], *given

    plain, deterministic, dropped, by_default = outputs()
    close([deterministic, dropped], [plain, by_default])
    assert abs(dropped - plain).max() > 0.1


def served_and_trained(apply, params, cache, x):
    def loss(params):
        return apply(params, x, None, BATCH)[0].sum()

    return apply(params, x, cache, BATCH)[0], jax.grad(loss)(params)


def in_nnx(layer):
    graph, params = nnx.split(layer)
    return lambda params, *args: nnx.merge(graph, params)(*args), params, layer.init_cache(**SIZES)


def in_linen(**fields):
    layer = jpa.linen.PagedAttention(16, **FIELDS, **fields)
    return layer.apply, layer.init(KEY, X, None, BATCH), layer.init_cache(**SIZES)


EXTRAS = {"qk_norm": True, "use_sinks": True, "alibi_slopes": (0.5, 0.25, 0.125, 1)}
LAYERS = {
    "attention": lambda **dtypes: in_nnx(attention(**EXTRAS, **dtypes)),
    "latent": lambda **dtypes: in_nnx(latent(top_k=3, **dtypes)),
    "linen": lambda **dtypes: in_linen(**EXTRAS, **dtypes),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.cases(slow="latent")
def test_jaxs_modes_change_no_type(name):
    """The computation is in bfloat16 and the parameters are not, so there is much to promote."""

    def run(x):
        return served_and_trained(*LAYERS[name](dtype=jnp.bfloat16), x)

    with switched_on(ALL):
        y, grads = jax.eval_shape(jax.vmap(run), X[None])
    assert (y.shape, y.dtype) == ((1, *X.shape), jnp.bfloat16)
    assert {x.dtype.name for x in jax.tree.leaves(grads)} == {"float32"}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", LAYERS)
def test_jaxs_modes_change_no_value(name):
    apply, params, cache = LAYERS[name]()
    run = jax.jit(lambda x: served_and_trained(apply, params, cache, x))
    inputs = np.stack([X, X[::-1]])
    want = jax.tree.map(lambda *x: np.stack(x), *map(run, inputs))
    with switched_on(ALL):
        got = jax.vmap(run)(inputs)
    jax.tree.map(close, got, want)
