"""Users' own shardings, backends and states, beside the package's `mesh=`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import P

import jax_paged_attn as jpa
from jax_paged_attn.serving.execution.weights import Weights
from pallas_kernels.variant import At
from tests.serving.toy import Toy
from tests.sharding.worker import AUTO, EXPLICIT, make_mesh, on_eight_devices

pytestmark = pytest.mark.slow
SIZES = {"num_pages": 2, "page_size": 4, "num_kv_heads": 4, "head_dim": 128, "dtype": "float32"}


def on(mesh, x, *spec):
    return jax.device_put(x, jax.NamedSharding(mesh, P(*spec)))


def two_tokens():
    return np.ones((2, 4, 128), np.float32), jpa.Batch.create([2], [2], [[0]], page_size=4)


@dataclasses.dataclass(frozen=True)
class Echo(jpa.backends.Backend):
    axis: str | None = None

    def extend(self, call):
        return jax.lax.psum(call.q, self.axis) if self.axis else call.q, None


@on_eight_devices
def test_a_users_backend_may_have_collectives_and_split_heads():
    mesh, (q, batch), cache = make_mesh(EXPLICIT, x=2), two_tokens(), jpa.KVCache.create(**SIZES)

    @jax.shard_map(mesh=mesh, in_specs=P("x"), out_specs=P())
    def summed(q):
        return jpa.paged_attention(q[0], cache, batch, implementation=Echo("x"))

    assert (jax.jit(summed)(on(mesh, np.stack([q, q]), "x")) == 2).all()
    with jax.set_mesh(mesh):
        split = on(mesh, q, None, "x")
        assert (jpa.paged_attention(split, cache, batch, implementation=Echo()) == 1).all()


@on_eight_devices
def test_a_subclass_of_ours_sees_the_global_head():
    @dataclasses.dataclass(frozen=True)
    class Heads(jpa.backends.Reference):
        def extend(self, call):
            local = jnp.indices(call.q.shape)[1]
            return call.score_mod(call.q, At(local, local, local, local)), None

    (q, batch), cache = two_tokens(), jpa.KVCache.create(**SIZES, mesh=make_mesh(model=2))
    options = {"score_mod": lambda s, at: s * at.head, "implementation": Heads()}
    out = np.asarray(jpa.paged_attention(q, cache, batch, **options))
    assert out[0, :, 0].tolist() == [0, 1, 2, 3]


@on_eight_devices
def test_prompts_that_a_user_shards_keep_their_logits_sharded():
    mesh, model = make_mesh(AUTO, data=4), Toy(implementation="reference")
    vocab = model.head.kernel.shape[1]
    prompts = on(mesh, np.ones((12, 2), np.int32), "data"), on(mesh, np.full(12, 2), "data")
    run = jax.jit(lambda *x: jpa.rollout(model, *x, jax.random.key(0)).tokens)
    hlo = run.lower(*prompts).compile().as_text()
    assert f"f32[3,{vocab}]" in hlo and f"f32[12,{vocab}]" not in hlo


@on_eight_devices
def test_a_plain_state_reaches_abstract_stacked_and_served_models_split():
    mesh = make_mesh(AUTO, model=2)

    def layer(key, mesh=None):
        return jpa.nn.PagedAttention(16, num_heads=2, qk_norm=True, rngs=nnx.Rngs(key), mesh=mesh)

    def layouts(arrays):
        return [(x.shape, x.sharding.shard_shape(x.shape), len(x.devices())) for x in arrays]

    plain, split = nnx.state(layer(1)), layer(0, mesh)
    want = layouts(jax.tree.leaves(split))
    abstract = nnx.eval_shape(lambda: layer(0, mesh))
    nnx.update(abstract, jpa.nn.place_state(abstract, plain))
    assert layouts(jax.tree.leaves(abstract)) == want
    jax.tree.map(np.testing.assert_array_equal, jpa.nn.gather_state(abstract), plain)
    nnx.update(split, plain)
    assert layouts(Weights(split, mesh).arrays) == want

    stacked = nnx.vmap(lambda key: layer(key, mesh))(jax.random.split(jax.random.key(0), 3))
    weights = Weights(stacked, mesh)
    again = weights.checked(jpa.nn.gather_state(stacked))
    jax.tree.map(np.testing.assert_array_equal, again, weights.arrays)
