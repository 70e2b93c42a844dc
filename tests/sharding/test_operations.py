"""The operations on a mesh give what they give on one device, with no collective."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jax_paged_attn as jpa
from jax_paged_attn.backends.dispatch import infer
from tests.conftest import make_backend
from tests.sharding.worker import AUTO, EXPLICIT, make_mesh, on_eight_devices
from tests.support import options, oracle
from tests.support.scenario import Scenario, Shapes

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
# Four KV heads: two on a device, then one, and then each on two devices.
SHAPES = Shapes(8, 4, dtype=jnp.float32, max_seqs=4, max_kv_len=64, pool_tokens=256)
PREFILL = dataclasses.replace(SHAPES, mode="extend")  # One kernel less to compile.
LENGTHS = [(19, 40), (1, 33), (0, 20), (5, 25)]
BY_HEAD = ["alibi", "sinks", "bias", "score_mod", "mask_mod", "q_scale", "output_scale"]
HEADS = P(None, "model")
MESHES = [slow(2, AUTO), slow(4, EXPLICIT), slow(8, AUTO)]


def collectives(compiled):
    kinds = (
        "all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute|collective-broadcast"
    )
    return sorted(re.findall(rf" ({kinds})(?:-start)?\(", compiled.as_text()))


def on_mesh(cache, mesh):
    pages = jax.device_get(cache.to_pages())
    return jpa.KVCache.from_pages(*pages, "HND", cache.k_scale, cache.v_scale, mesh=mesh)


def by_head(mesh, *arrays):
    """Split where the devices divide the heads."""
    specs = (P() if x.shape[1] % mesh.shape["model"] else HEADS for x in arrays)
    return [
        jax.device_put(x, jax.NamedSharding(mesh, s)) for x, s in zip(arrays, specs, strict=True)
    ]


def assert_same_pages(got, want):
    for a, b in zip(got.to_pages(), want.to_pages(), strict=True):
        assert a.shape == b.shape and np.asarray(a).tobytes() == np.asarray(b).tobytes()


def prepared(shapes=SHAPES, names=BY_HEAD):
    """An int8 cache with a scale for each head, and every option that has a value for each."""
    rng = np.random.default_rng(0)
    stored, meant, scales = options.quantized(Scenario.random(shapes, LENGTHS), "int8", rng)
    q, cache, batch = stored.paged()
    cache = options.narrowed(cache, "int8", scales)
    return meant, q, cache, batch, options.draw_all(names, rng, shapes)


def check_step(devices, kind, name):
    """The write brings this step's K and V, and attention must find them."""
    mesh, backend = make_mesh(kind, model=devices), make_backend(name)
    scenario, q, full, batch, chosen = prepared()
    k, v = scenario.new_kv()
    cache = on_mesh(jpa.write_kv(full, 0 * k, 0 * v, batch), mesh)

    @functools.partial(jax.jit, donate_argnums=0)
    def step(cache, q, k, v):
        cache = jpa.write_kv(cache, k, v, batch, implementation=backend)
        given = chosen | {"return_lse": True, "implementation": backend}
        return jpa.paged_attention(q, cache, batch, **given), cache

    arrays = by_head(mesh, q, k, v)
    compiled = step.lower(cache, *arrays).compile()
    (out, lse), cache = compiled(cache, *arrays)
    oracle.assert_matches(scenario, out, lse, **chosen)
    assert_same_pages(cache, full)
    assert out.sharding.shard_shape(out.shape)[1] == 8 // devices
    return compiled


@pytest.mark.parametrize(("devices", "kind"), [slow(2, EXPLICIT), slow(4, AUTO), (8, EXPLICIT)])
@on_eight_devices
def test_a_step_has_no_collective_and_its_options_follow_the_global_head(devices, kind):
    assert collectives(check_step(devices, kind, "xla")) == []


@pytest.mark.parametrize(("devices", "kind"), MESHES)
@on_eight_devices
@pytest.mark.cases(exhaustive="Auto")
def test_the_tpu_kernels_run_on_each_shard(devices, kind):
    check_step(devices, kind, "mosaic_tpu")


@dataclasses.dataclass(frozen=True)
class Recorder(jpa.backends.XLA):
    """Keeps the call that each device is given."""

    calls = {}  # noqa: RUF012

    def _attend(self, call, mode):
        def keep(index, call):
            self.calls[int(index)] = jax.device_get(call)

        jax.debug.callback(keep, jax.lax.axis_index("model"), call)
        return super()._attend(call, mode)


@pytest.mark.slow
@pytest.mark.parametrize("devices", [2, 4, 8])
@on_eight_devices
@pytest.mark.cases(exhaustive="2|8")
def test_the_gpu_kernels_are_right_on_what_each_shard_is_given(devices):
    """Their interpreter does not run under `shard_map`, so it takes each device's call alone."""
    backend, mesh = make_backend("mosaic_gpu"), make_mesh(model=devices)
    names = [name for name in BY_HEAD if name != "bias"]  # With it, decode would not run.
    scenario, q, cache, batch, chosen = prepared(
        dataclasses.replace(PREFILL if devices == 4 else SHAPES, dtype="bfloat16"), names
    )
    cache = on_mesh(cache, mesh)
    with pytest.raises(NotImplementedError, match="interpreter runs on one device"):
        jpa.paged_attention(q, cache, batch, implementation=backend)
    Recorder.calls.clear()
    jpa.paged_attention(q, cache, batch, **chosen, return_lse=True, implementation=Recorder())
    jax.effects_barrier()
    shards = [infer(backend, Recorder.calls[i]) for i in range(devices)]
    out, lse = (np.concatenate(parts, axis=1) for parts in zip(*shards, strict=True))
    oracle.assert_matches(scenario, out, lse, **chosen)


@dataclasses.dataclass(frozen=True)
class Users(jpa.backends.Backend):
    """It knows nothing of meshes, and numbers its heads from 0."""

    supported_options = frozenset({"score_mod", "mask_mod"})

    def extend(self, call):
        return jpa.backends.Reference().extend(dataclasses.replace(call, head_ids=None))


@pytest.mark.slow
@pytest.mark.parametrize("backend_", [jpa.backends.Reference(), Users()], ids=["reference", "own"])
@on_eight_devices
def test_other_backends_get_the_global_head_too(backend_):
    scenario, q, cache, batch, chosen = prepared(names=["score_mod", "mask_mod"])
    cache = on_mesh(cache, make_mesh(EXPLICIT, data=2, model=4))
    out = jpa.paged_attention(q, cache, batch, **chosen, implementation=backend_)
    oracle.assert_matches(scenario, out, None, **chosen)


@pytest.mark.parametrize(
    ("name", "sizes", "manual"),
    [
        slow("xla", {"model": 8}, {"model"}),
        slow("reference", {"data": 2, "model": 4}, {"model"}),
        slow("mosaic_tpu", {"model": 2}, {"model"}),
    ],
)
@on_eight_devices
def test_inside_a_users_shard_map(name, sizes, manual):
    """Sinks come as shards, and the other options for all heads."""
    mesh, backend = make_mesh(**sizes), make_backend(name)
    scenario, q, full, batch, chosen = prepared(PREFILL)
    k, v = scenario.new_kv()
    cache = on_mesh(jpa.write_kv(full, 0 * k, 0 * v, batch), mesh)
    k, v = (x.repeat(max(sizes["model"] // 4, 1), axis=1) for x in (k, v))
    in_specs = cache.specs, P(), HEADS, HEADS, HEADS, P("model")

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=in_specs, out_specs=(HEADS, cache.specs), axis_names=manual)
    def step(cache, batch, q, k, v, sinks):
        cache = jpa.write_kv(cache, k, v, batch, implementation=backend)
        given = chosen | {"sinks": sinks, "implementation": backend}
        return jpa.paged_attention(q, cache, batch, **given), cache

    out, cache = step(cache, batch, q, k, v, chosen["sinks"])
    oracle.assert_matches(scenario, out, None, **chosen)
    assert_same_pages(cache, full)


@pytest.mark.parametrize("name", [slow("xla"), slow("mosaic_tpu")])
@on_eight_devices
def test_replicas_with_plain_caches_inside_a_users_shard_map(name):
    mesh, backend = make_mesh(data=2), make_backend(name)
    shapes = dataclasses.replace(SHAPES, q_heads=2, kv_heads=1, mode="decode")
    scenarios = [Scenario.random(shapes, [(1, 9 + 20 * i), (1, 4)], seed=i) for i in range(2)]
    joined = jax.tree.map(lambda *x: np.concatenate(x), *(s.paged() for s in scenarios))
    attend = functools.partial(jpa.paged_attention, implementation=backend)
    out = jax.jit(jax.shard_map(attend, mesh=mesh, in_specs=P("data"), out_specs=P("data")))(
        *joined
    )
    for scenario, own in zip(scenarios, np.split(np.asarray(out), 2), strict=True):
        oracle.assert_matches(scenario, own, None)


@pytest.mark.parametrize(("devices", "kind"), MESHES)
@on_eight_devices
@pytest.mark.cases(exhaustive="2-Auto")
def test_shared_prefixes_and_attention_weights(devices, kind):
    scenario = options.with_prefix(Scenario.random(PREFILL, LENGTHS), 16)
    q, plain, batch = scenario.paged()
    cache, batch = on_mesh(plain, make_mesh(kind, model=devices)), options.share_pages(batch, 16)
    chosen = options.draw_all(["alibi", "score_mod"], np.random.default_rng(0), SHAPES)
    out = jpa.shared_prefix_attention(q, cache, batch, 16, **chosen)
    oracle.assert_matches(scenario, out, None, **chosen)
    got, want = (jpa.attention_weights(q, x, batch, **chosen) for x in (cache, plain))
    np.testing.assert_allclose(got, want, atol=1e-6)


@pytest.mark.parametrize(("devices", "kind"), [slow(2, EXPLICIT), slow(4, AUTO), slow(8, EXPLICIT)])
@on_eight_devices
def test_a_stacked_float8_cache_is_written_read_and_copied(devices, kind):
    mesh, rng = make_mesh(kind, model=devices), np.random.default_rng(0)
    sizes = {"num_pages": 6, "page_size": 4, "num_kv_heads": 4, "head_dim": 24, "v_head_dim": 8}
    sizes |= {"num_layers": 2, "dtype": "float8_e4m3fn", "k_scale": rng.uniform(1, 2, (2, 4))}
    batch = jpa.Batch.create([7, 2], [7, 2], [[3, 1], [4]], page_size=4)
    k, v = (rng.standard_normal((9, 4, dim), np.float32) for dim in (24, 8))

    def run(cache, other):
        cache = jpa.write_kv(jpa.write_kv(cache, k, v, batch, 1), 2 * k, -v, batch, 0)
        cache = jpa.copy_slots(jpa.copy_pages(cache, [3, -1], [0, 2]), [16, 13], [9, 4])
        other = jpa.copy_pages(other, [0, 1], [5, 2], source=cache)  # Out, and back in.
        cache = jpa.copy_pages(cache, [5], [5], source=other)
        return cache, other, jpa.read_kv(cache, batch, 0, layer=1)

    plain = jpa.KVCache.create(**sizes)
    got, want = run(jpa.KVCache.create(**sizes, mesh=mesh), plain), run(plain, plain)
    assert_same_pages(got[0], want[0])
    assert_same_pages(got[1], want[1])
    for a, b in zip(got[2], want[2], strict=True):
        np.testing.assert_array_equal(a, b)
    assert (got[0].num_kv_heads, got[0].nbytes) == (4, devices * 2 * 6 * 4 * (128 + 128))

    def copies(cache, ids):
        return jpa.copy_slots(jpa.copy_pages(cache, ids, ids + 1), ids, ids + 1)

    assert collectives(jax.jit(copies).lower(got[0], np.arange(2)).compile()) == []


@pytest.mark.parametrize(
    ("devices", "how", "name"),
    [
        slow(2, "shown by q", "xla"),
        slow(8, "mesh=", "xla"),
        slow(4, "shard_map", "xla"),
        slow(2, "mesh=", "mosaic_tpu"),
    ],
)
@on_eight_devices
@pytest.mark.cases(exhaustive="8-mesh")
def test_ragged_attention_has_the_same_values_and_gradients(devices, how, name):
    mesh = make_mesh(EXPLICIT if how == "shown by q" else AUTO, model=devices)
    rng, batch = np.random.default_rng(0), jpa.Batch.unpaged([13, 1, 6], max_tokens=24)
    shapes = (24, 8, 64), (24, 4, 64), (24, 4, 64), (8,), (24, 1, 24), (8,)
    arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]

    def attend(q, k, v, sinks, bias, table, **more):
        if name == "xla":  # A kernel's mod cannot close over an array.
            more["score_mod"] = lambda scores, at: scores * (1 + table[at.head] / 4)
        more |= {"dropout_rate": 0.25, "dropout_rng": jax.random.key(0)}
        return jpa.ragged_attention(q, k, v, batch, sinks=sinks, bias=bias, **more)

    def with_gradients(function, arrays):
        def both(*arrays):
            out, pull_back = jax.vjp(function, *arrays)
            return out, pull_back(jnp.cos(out))

        return jax.jit(both)(*arrays)

    want = with_gradients(functools.partial(attend, implementation="reference"), arrays)
    split = functools.partial(attend, mesh=mesh, implementation=make_backend(name))
    if how == "shown by q":
        split, arrays = attend, [*by_head(mesh, *arrays[:3]), *arrays[3:]]
    if how == "shard_map":
        split = jax.shard_map(split, mesh=mesh, in_specs=(HEADS,) * 3 + (P(),) * 3, out_specs=HEADS)
    got = with_gradients(split, arrays)
    assert got[0].sharding.shard_shape(got[0].shape)[1] == 8 // devices
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=2e-5, rtol=1e-5), got, want)


@pytest.mark.parametrize(("devices", "kind"), MESHES)
@on_eight_devices
@pytest.mark.cases(exhaustive="2-Auto")
def test_latent_attention_splits_the_query_heads(devices, kind):
    mesh, rng = make_mesh(kind, model=devices), np.random.default_rng(0)
    batch = jpa.Batch.create([7, 1], [7, 1], [[3, 1], [2]], page_size=4, mode="extend")
    q, q_rope, latent, k_rope = (
        rng.standard_normal(shape, np.float32) for shape in ((8, 8, 32), (8, 8, 8), (8, 32), (8, 8))
    )
    chosen = {"scale": 0.2, "score_mod": options.score_mod, "sinks": np.arange(8) / 4}

    @functools.partial(jax.jit, static_argnames="implementation")
    def step(cache, q, q_rope, implementation=None):
        cache = jpa.copy_pages(jpa.write_latent(cache, latent, k_rope, batch), [3], [0])
        indices = np.tile([0, 2, 5], (8, 1))
        outs = (
            jpa.mla_attention(
                q, q_rope, cache, batch, indices=x, **chosen, implementation=implementation
            )
            for x in (None, indices)
        )
        return *outs, cache

    sizes = {"num_pages": 4, "page_size": 4, "latent_dim": 32, "rope_dim": 8, "dtype": "float32"}
    sizes |= {"k_scale": 2, "v_scale": 0.5}
    operands = jpa.LatentCache.create(**sizes, mesh=mesh), *by_head(mesh, q, q_rope)
    compiled = step.lower(*operands).compile()
    got, want = compiled(*operands), step(jpa.LatentCache.create(**sizes), q, q_rope, "reference")
    np.testing.assert_allclose(got[:2], want[:2], atol=1e-5)
    assert_same_pages(got[2], want[2])
    assert_same_pages(jpa.LatentCache.from_pages(*want[2].to_pages(), mesh=mesh), want[2])
    assert collectives(compiled) == [] and got[2].nbytes == want[2].nbytes


@pytest.mark.slow
@on_eight_devices
def test_the_small_operations_take_heads_split_over_an_explicit_axis():
    x = np.random.default_rng(0).standard_normal((6, 4, 8), np.float32)
    batch = jpa.Batch.unpaged([4], max_tokens=6)

    @jax.jit
    def run(x):
        turned = jpa.apply_rope(x, batch.positions, rotary_dim=4)
        merged = jpa.merge_attention(x, x[..., 0], turned, x[..., 1])
        return merged, jpa.calibrate_scale(x, "int8", batch, per_head=True)

    got = run(*by_head(make_mesh(EXPLICIT, model=4), x))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-6), got, run(x))


@pytest.mark.parametrize(("devices", "kind"), [(2, AUTO), (8, EXPLICIT)])
@pytest.mark.exhaustive
@on_eight_devices
def test_per_token_scales_are_sharded_with_their_heads(devices, kind):
    mesh, plain = make_mesh(kind, model=devices), Scenario.random(PREFILL, LENGTHS)
    meant, q, full, batch = options.with_token_scales(plain, "int8", {})
    k, v = meant.new_kv()
    cache = on_mesh(jpa.write_kv(full, 0 * k, 0 * v, batch), mesh)

    def step(cache, q, k, v):
        cache = jpa.write_kv(cache, k, v, batch)
        return jpa.paged_attention(q, cache, batch), cache

    arrays = by_head(mesh, q, k, v)
    compiled = jax.jit(step).lower(cache, *arrays).compile()
    out, cache = compiled(cache, *arrays)
    oracle.assert_matches(meant, out, None)
    assert collectives(compiled) == []
    values, scales = jpa.paged_attention(
        arrays[0], cache, batch, output_scale="per_token", out_dtype="int8"
    )
    steps = np.asarray(scales)[:, None, None]
    assert (abs(np.asarray(values) * steps - np.asarray(out)) <= 0.501 * steps).all()

    sizes = {"num_pages": full.num_pages, "page_size": 16, "num_kv_heads": 4, "head_dim": 64}
    sizes |= {"dtype": "int8", "k_scale": "per_token", "v_scale": "per_token"}
    every, want = np.arange(full.num_pages), np.asarray(cache.v_scale)
    for target in None, mesh:
        copied = jpa.copy_pages(jpa.KVCache.create(**sizes, mesh=target), every, every, cache)
        np.testing.assert_array_equal(copied.v_scale, want)
    np.testing.assert_allclose(want, full.v_scale, rtol=1e-6)
