"""Bad meshes. An abstract one needs no devices, so these run in the suite's own process."""

import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AbstractMesh, AxisType

import jax_paged_attn as jpa
from benchmarks import sizes
from jax_paged_attn import cli
from tests import ROOT
from tests.serving.toy import Toy

SIZES = {"num_pages": 2, "page_size": 16}


def mesh(kind=AxisType.Auto, device=None, **axes):
    return AbstractMesh((*axes.values(),), (*axes,), (kind,) * len(axes), abstract_device=device)


def cache(heads=8, dim=64, **where):
    return jax.eval_shape(
        lambda: jpa.KVCache.create(**SIZES, num_kv_heads=heads, head_dim=dim, **where)
    )


def batch():
    return jpa.Batch.create([3], [3], [[0]], page_size=16)


def attend(heads, cache, wrap=lambda f: f):
    q = jax.ShapeDtypeStruct((3, heads, 64), jnp.bfloat16)
    return jax.eval_shape(wrap(jpa.paged_attention), q, cache, batch())


def layer(**options):
    return nnx.eval_shape(lambda: jpa.nn.PagedAttention(64, **options, rngs=nnx.Rngs(0)))


def decoder(devices, **options):
    shape = {"vocab_size": 8, "hidden_size": 8, "num_layers": 1, "head_dim": 2}
    config = jpa.models.DecoderConfig(**shape, **options)
    return jpa.models.Decoder(config, rngs=nnx.Rngs(0), mesh=mesh(model=devices))


def roll_out(prompts, model_mesh=None, **options):
    def run(tokens, lengths):
        return jpa.rollout(Toy(mesh=model_mesh), tokens, lengths, jax.random.key(0), **options)

    return jax.eval_shape(run, np.ones((prompts, 2), np.int32), np.ones(prompts, np.int32))


def with_everything_whole(function):
    return jax.shard_map(function, mesh=mesh(model=2), in_specs=jax.P(), out_specs=jax.P())


def in_another_mesh():
    split = cache(mesh=mesh(model=2))
    with jax.sharding.use_abstract_mesh(mesh(model=4)):
        attend(8, split)


def call_with_a_plain_cache():
    x = jax.ShapeDtypeStruct((3, 64), jnp.float32)
    return layer(num_heads=2, mesh=mesh(model=2))(x, cache(2, 32), batch())


def with_only_q_split():
    heads = jax.NamedSharding(mesh(AxisType.Explicit, model=2), jax.P(None, "model"))
    q = jax.ShapeDtypeStruct((3, 8, 64), jnp.bfloat16, sharding=heads)
    jax.eval_shape(jpa.paged_attention, q, cache(), batch())


MISTAKES = {
    r"axis 'model' has 3 devices.* num_kv_heads=8; the nearest sizes that work are 2 and 4": (
        lambda: cache(mesh=mesh(model=3))
    ),
    r"12 devices.* num_kv_heads=8; the nearest sizes that work are 8 and 16": (
        lambda: cache(mesh=mesh(model=12))
    ),
    r"head_axis is 'model', but the mesh has axes \{'x': 2, 'y': 4\}": (
        lambda: cache(mesh=mesh(x=2, y=4))
    ),
    r"8 devices.* num_heads=12 and num_kv_heads=4; the nearest sizes that work are 4 and 12": (
        lambda: attend(12, cache(4, mesh=mesh(model=8)))
    ),
    r"2 devices.* num_heads=9 and num_kv_heads=3; the nearest sizes that work are 1 and 3": (
        lambda: layer(num_heads=9, num_kv_heads=3, head_dim=8, mesh=mesh(model=2))
    ),
    r"4 devices.* intermediate_size=6 .*the nearest size that works is 2$": (
        lambda: decoder(4, num_heads=4, num_kv_heads=4, intermediate_size=6)
    ),
    r"axis 'data' has 4 devices.* prompts=6; the nearest sizes that work are 3 and 6": (
        lambda: roll_out(6, mesh=mesh(data=4))
    ),
    r"data_axis is 'data', but the mesh has axes \{'model': 2\}": (
        lambda: roll_out(2, mesh=mesh(model=2))
    ),
    r"data_axis is 'model', but must be an axis .* other than the model's 'model'": (
        lambda: roll_out(2, both := mesh(data=2, model=2), mesh=both, data_axis="model")
    ),
    r"data_axis is 'data'.* leave out mesh for a model that is only split": (
        lambda: roll_out(2, mesh(model=2), mesh=mesh(model=2))
    ),
    r"'data': 2.* but the model is split over .* give both one mesh": (
        lambda: roll_out(2, mesh(model=2), mesh=mesh(data=2, model=2))
    ),
    r"so its cache must be too": (
        lambda: layer(num_heads=4, mesh=mesh(model=2)).init_cache(**SIZES, mesh=mesh(model=4))
    ),
    r"q has its heads split over mesh axis 'model'.* give the cache mesh=": with_only_q_split,
    r"its cache is not split likewise": call_with_a_plain_cache,
    r"with cache.specs in in_specs": (
        lambda: attend(8, cache(mesh=mesh(model=2)), with_everything_whole)
    ),
    r"the mesh in context is \{'model': 4\}, but mesh= was \{'model': 2\}": in_another_mesh,
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named_with_its_numbers(message):
    with pytest.raises(ValueError, match=message):
        MISTAKES[message]()


@pytest.mark.parametrize(
    "use",
    [
        lambda model: model.embed(jnp.zeros(3, jnp.int32)),
        lambda model: model.logits(jnp.zeros((3, 8))),
        lambda model: model.layers[0].gate_up(jnp.zeros((3, 8))),
        lambda model: model.layers[0].down(jnp.zeros((3, 6))),
    ],
    ids=["embed", "logits", "columns", "rows"],
)
def test_whole_weights_in_a_shard_map_are_refused(use):
    """They would give a vocabulary twice as wide, or twice a projection's sum."""
    model = nnx.eval_shape(lambda: decoder(2, num_heads=2, num_kv_heads=2, intermediate_size=6))
    with pytest.raises(ValueError, match=r"all of a layer's \w+ on each device of 'model'"):
        jax.eval_shape(with_everything_whole(use), model)


def test_a_mesh_must_be_a_mesh():
    with pytest.raises(TypeError, match=r"mesh must be a jax\.sharding\.Mesh, got int"):
        cache(mesh=8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("generate --tensor-parallel 999 a", "is 999, but jax.device_count() is"),
        ("generate --tensor-parallel 0 a", "--tensor-parallel must be at least 1"),
        ("compile --target cpu --tensor-parallel 6", "nearest sizes that work are 4 and 8"),
    ],
)
def test_the_command_refuses_a_bad_size(arguments, message, capsys):
    assert cli.main(arguments.split()) == 2
    assert message in capsys.readouterr().err


def test_the_command_compiles_one_chips_heads(monkeypatch):
    asked, report = {}, types.SimpleNamespace(compiles=True, copies_cache=False)
    monkeypatch.setattr(cli, "compile_report", lambda **given: asked.update(given) or report)
    assert cli.main(["compile", "--target=v5e", "--num-heads=64", "--tensor-parallel=16"]) == 0
    assert asked == {"target": "v5e", "num_heads": 4, "num_kv_heads": 1, "head_dim": 128}


def test_backends_are_asked_about_one_shard():
    """A block of 64 such heads outgrows a v4's VMEM, and one of 8 does not."""
    device = jax.sharding.AbstractDevice(device_kind="TPU v4", num_cores=1, platform="tpu")
    q, plain, step = jax.ShapeDtypeStruct((3, 64, 256), jnp.bfloat16), cache(64, 256), batch()

    def refusal(devices, split):
        with jax.sharding.use_abstract_mesh(slice_ := mesh(device=device, model=devices)):
            pages = cache(64, 256, mesh=slice_) if split else plain
            return jpa.backends.explain(q, pages, step)["mosaic_tpu"]

    assert "VMEM" in refusal(1, True) and refusal(8, True) is None and "mesh=" in refusal(8, False)


def test_the_manual_has_the_sizes_that_its_command_prints():
    page = (ROOT / "docs/sharding.md").read_text()
    assert re.search(r"^\| Model .*?\n\n", page, re.M | re.S)[0].strip() == "\n".join(sizes.table())
