"""`LatentAttention` with its indexer on a mesh, against the same without one."""

import functools

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax import P

import jax_paged_attn as jpa
from tests.sharding.test_layers import X, close, two_sequences
from tests.sharding.test_operations import collectives
from tests.sharding.worker import AUTO, EXPLICIT, make_mesh, on_eight_devices

pytestmark = pytest.mark.slow
SIZES = {"num_pages": 4, "page_size": 4}


def layer(mesh=None):
    sizes = dict.fromkeys(["latent_dim", "rope_dim", "nope_dim", "v_head_dim", "index_dim"], 8)
    sizes |= {"num_heads": 8, "top_k": 3, "index_heads": 3, "implementation": "reference"}
    return jpa.nn.LatentAttention(32, **sizes, rngs=nnx.Rngs(0), mesh=mesh)


def serve(graph, state, cache, x, batch):
    return nnx.merge(graph, state)(x, cache, batch)[0]


@nnx.jit
def train(layer, x):
    def loss(x):
        y, _ = layer(x, None, jpa.Batch.unpaged([7, 4], max_tokens=12))
        return jnp.sin(y).sum(), y

    return jax.grad(loss, has_aux=True)(x)


@functools.cache
def on_one_device():
    return jax.device_get(train(layer(), X))


@pytest.mark.parametrize(
    ("devices", "kind", "how"),
    [(2, EXPLICIT, "only the cache"), (4, AUTO, "shard_map"), (8, EXPLICIT, "the layer")],
)
@on_eight_devices
@pytest.mark.cases(exhaustive="8-Explicit")
def test_it_gives_the_same_results_with_one_collective(devices, kind, how):
    mesh = make_mesh(kind, model=devices)
    split = layer(None if how == "only the cache" else mesh)
    (graph, state), cache = nnx.split(split), split.init_cache(**SIZES, mesh=mesh)
    step = functools.partial(serve, graph)
    if how == "shard_map":
        in_specs = jax.tree.map(lambda x: x.sharding.spec, state), P(), P(), P()
        step = jax.shard_map(step, mesh=mesh, in_specs=in_specs, out_specs=P())
    compiled = jax.jit(step).lower(state, cache, X, two_sequences()).compile()
    close(compiled(state, cache, X, two_sequences()), on_one_device()[1])
    assert collectives(compiled) == ["all-gather" if how == "only the cache" else "all-reduce"]
    if how == "the layer":
        close(train(split, X), on_one_device())
        close(jpa.nn.gather_state(split), nnx.state(layer()), atol=0)
