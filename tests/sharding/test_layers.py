"""Layers and the decoder on a mesh, against the same without one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import P

import jax_paged_attn as jpa
from jax_paged_attn.models import checkpoint
from tests.sharding.test_operations import collectives
from tests.sharding.worker import AUTO, EXPLICIT, make_mesh, on_eight_devices
from tests.support import options, tiny

pytestmark = pytest.mark.slow
X = np.random.default_rng(0).standard_normal((12, 32), np.float32)
QUICK = {"num_heads": 4, "implementation": "reference"}  # It compiles quickest.
LAYER = {
    "num_heads": 8,
    "num_kv_heads": 2,
    "head_dim": 8,
    "v_head_dim": 4,
    "use_bias": True,
    "qk_norm": True,
    "use_sinks": True,
    "alibi_slopes": tuple(jpa.alibi_slopes(8).tolist()),
    "score_mod": options.score_mod,
    "implementation": "reference",
}


def close(got, want, atol=1e-5):
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=atol, rtol=1e-5), got, want)


def two_sequences():
    return jpa.Batch.create([7, 4], [7, 4], [[3, 1], [2]], page_size=4, max_tokens=12)


def layers(mesh):
    """The same random parameters, biases and sinks included, without the mesh and on it."""
    plain, split = (
        jpa.nn.PagedAttention(32, **LAYER, rngs=nnx.Rngs(0), mesh=m) for m in (None, mesh)
    )
    close(jpa.nn.gather_state(split), nnx.state(plain), atol=0)
    rng = np.random.default_rng(1)
    for layer in plain.qkv, plain.out:
        layer.bias.set_value(jnp.asarray(rng.standard_normal(layer.bias.shape, np.float32)))
    plain.sinks.set_value(jnp.arange(8) / 4)
    nnx.update(split, jpa.nn.place_state(split, nnx.state(plain)))
    return plain, split


@nnx.jit
def serve(layer, cache, x, batch):
    y, written = layer(x, cache, batch)
    return y, layer.attend(x, layer.write(x, cache, batch), batch), written


@pytest.mark.parametrize(("devices", "kind"), [(2, AUTO), (8, EXPLICIT)])
@on_eight_devices
@pytest.mark.cases(exhaustive="8-Explicit")
def test_a_layer_serves_and_trains_as_without_a_mesh(devices, kind):
    """On eight devices each KV head has four copies, which a training step must keep equal."""

    @nnx.jit
    def train(layer, x):
        def loss(layer, x):
            return jnp.sin(layer(x, None, jpa.Batch.unpaged([7, 4], max_tokens=12))[0]).sum()

        grads, d_x = nnx.grad(loss, argnums=(0, 1))(layer, x)
        nnx.update(layer, jax.tree.map(lambda w, g: w - 0.1 * g, nnx.state(layer), grads))
        return d_x

    def run(layer):
        d_x = train(layer, X)
        *ys, cache = serve(layer, layer.init_cache(num_pages=4, page_size=4), X, two_sequences())
        return d_x, jpa.nn.gather_state(layer), ys, cache.to_pages()

    plain, split = layers(make_mesh(kind, model=devices))
    close(run(split), run(plain), atol=5e-5)
    assert split.qkv.kernel[...].addressable_shards[0].data.shape == (1, 32, 64 // devices + 12)


@on_eight_devices
def test_a_layer_in_a_users_shard_map_and_with_a_plain_state_or_only_a_split_cache():
    mesh, batch = make_mesh(EXPLICIT, model=4), two_sequences()
    plain, split = layers(mesh)
    sizes = {"num_pages": 4, "page_size": 4}
    want, _, written = serve(plain, plain.init_cache(**sizes), X, batch)
    (graph, state), cache = nnx.split(split), split.init_cache(**sizes)
    in_specs = jax.tree.map(lambda x: x.sharding.spec, state), cache.specs, P(), P()

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=in_specs, out_specs=(P(), cache.specs))
    def step(state, cache, x, batch):
        return nnx.merge(graph, state)(x, cache, batch)

    compiled = step.lower(state, cache, X, batch).compile()
    assert collectives(compiled) == ["all-reduce"]
    close(compiled(state, cache, X, batch)[0], want)
    y, _, cache = serve(plain, plain.init_cache(**sizes, mesh=mesh), X, batch)
    close(y, want)
    close(cache.to_pages(), written.to_pages())
    nnx.update(split, nnx.state(plain))
    close(serve(split, split.init_cache(**sizes), X, batch)[0], want)


@on_eight_devices
def test_gradients_taken_inside_a_users_shard_map():
    mesh = make_mesh(model=4)
    plain, split = layers(mesh)

    def descend(graph, state):
        def loss(state):
            y, _ = nnx.merge(graph, state)(X, None, jpa.Batch.unpaged([7, 4], max_tokens=12))
            return jnp.sin(y).sum()

        return jax.tree.map(lambda w, g: w - 0.1 * g, state, jax.grad(loss)(state))

    graph, state = nnx.split(split)
    specs = jax.tree.map(lambda x: x.sharding.spec, state)
    step = jax.shard_map(descend, mesh=mesh, in_specs=(P(), specs), out_specs=specs)
    nnx.update(split, jax.jit(step)(graph, state))
    close(jpa.nn.gather_state(split), jax.jit(descend)(*nnx.split(plain)), atol=5e-5)


@on_eight_devices
def test_layers_scanned_over_a_stacked_cache_under_set_mesh():
    def run(mesh):
        @nnx.vmap
        def make(key):
            return jpa.nn.PagedAttention(32, **QUICK, rngs=nnx.Rngs(key), mesh=mesh)

        @nnx.jit
        def step(stack, cache, x):
            @nnx.scan(in_axes=(nnx.Carry, 0, 0), out_axes=nnx.Carry)
            def each(carry, layer, index):
                return layer(*carry, two_sequences(), layer=index)

            return each((x, cache), stack, jnp.arange(2))

        stack = make(jax.random.split(jax.random.key(0)))
        nnx.update(stack, jpa.nn.place_state(stack, jpa.nn.gather_state(stack)))
        y, cache = step(stack, stack.init_cache(num_pages=4, page_size=4, num_layers=2), X)
        return jax.device_get((y, cache.to_pages(), jpa.nn.gather_state(stack)))

    want = run(None)
    with jax.set_mesh(mesh := make_mesh(EXPLICIT, data=2, model=2)):
        got = run(mesh)
    close(got, want)


@on_eight_devices
def test_the_linen_layer_takes_a_mesh():
    def run(mesh):
        layer, batch = jpa.linen.PagedAttention(32, **QUICK, mesh=mesh), two_sequences()
        cache = layer.init_cache(num_pages=4, page_size=4)
        variables = jax.jit(layer.init)(jax.random.key(0), X, cache, batch)
        return jax.jit(layer.apply)(variables, X, cache, batch)[0], variables["params"]

    (got, params), (want, _) = run(make_mesh(model=2)), run(None)
    close(got, want)
    assert params["qkv"]["kernel"].addressable_shards[0].data.shape == (1, 32, 48)


@pytest.mark.parametrize(
    ("family", "devices", "kind"), [("llama", 2, EXPLICIT), ("gemma3", 4, AUTO)]
)
@on_eight_devices
def test_a_checkpoint_gives_the_same_logits(family, devices, kind, tmp_path):
    """Two devices divide the vocabulary of 50, and four do not."""
    pytest.importorskip("transformers")
    folder, mesh = tiny.save(tmp_path, family, shards=2), make_mesh(kind, model=devices)
    plain, split = (jpa.models.from_pretrained(folder, None, "reference", m) for m in (None, mesh))
    close(jpa.nn.gather_state(split), nnx.state(plain), atol=0)
    batch, tokens = two_sequences(), np.array(tiny.PROMPT[:12])

    def logits(model):
        caches = model.init_caches(num_pages=4, page_size=4)
        return jpa.make_step(model)(nnx.state(model), tokens, caches, batch, np.arange(11))[0]

    close(logits(split), logits(plain), atol=2e-5)


class Watched:
    """An open checkpoint that notes the share of a tensor that each read takes."""

    def __init__(self, tensor, shares):
        self.tensor, self.shares = tensor, shares

    def get_slice(self, _):
        return self

    def get_shape(self):
        return self.tensor.shape

    def __getitem__(self, index):
        self.shares.append(self.tensor[index].size / self.tensor.size)
        return self.tensor[index]


@on_eight_devices
def test_no_matrix_is_read_whole_or_put_whole_on_a_device(tmp_path):
    pytest.importorskip("transformers")
    tensors, shares = {}, []
    folder = tiny.save(tmp_path, "qwen2", edit=tensors.update)
    files = {name: Watched(x, shares if x.ndim == 2 else []) for name, x in tensors.items()}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoint, "open_tensors", lambda _: files)
        model = jpa.models.from_pretrained(folder, "bfloat16", mesh=make_mesh(model=2))
    assert max(shares) == 0.5
    matrices = [x for x in jax.tree.leaves(nnx.state(model)) if x.size > 256]
    assert len(matrices) == 2 * 4 + 2
    assert {(x.addressable_shards[0].data.size / x.size, x.dtype.name) for x in matrices} == {
        (0.5, "bfloat16")
    }
