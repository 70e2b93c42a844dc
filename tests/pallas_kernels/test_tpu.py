"""What only the TPU kernels have: trials, two cores, and the cache write."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_paged_attn as jpa
from pallas_kernels.tiles import Sequences
from pallas_kernels.tpu.config import Chip, TPUConfig
from pallas_kernels.tpu.plan import plan
from pallas_kernels.variant import Variant
from tests.backends.test_conformance import LONG, attend, conforms, like, small_blocks
from tests.support import oracle
from tests.support.scenario import Scenario, Shapes

on_tpu = pytest.mark.parametrize("backend", ["mosaic_tpu"], indirect=True)
on_two_cores = pytest.mark.parametrize("backend", ["mosaic_tpu-v5p"], indirect=True)


@on_tpu
@pytest.mark.parametrize("boost", [3, 8, 40])
@pytest.mark.slow
def test_a_distant_key_may_outweigh_the_near_ones(backend, boost):
    """By e**(about 6 * boost): within a trial's range, past its limit, and past float32's."""
    scenario = Scenario.random(LONG, [(9, 600)])
    q, k = abs(scenario.q[0]), scenario.k[0].copy()
    k[[5, 200]] = boost
    scenario = like(scenario, q=[q], k=[k])
    oracle.assert_matches(scenario, *attend(small_blocks(backend), scenario.paged()))


@on_tpu
@pytest.mark.slow
def test_a_neighbour_cannot_fail_a_trial(backend):
    calm = Scenario.random(LONG, [(9, 600), (5, 5)])
    results = [
        attend(small_blocks(backend), like(calm, q=[calm.q[0], calm.q[1] * x]).paged())
        for x in (1, 1024, np.nan)
    ]
    assert len({out[:9].tobytes() + lse[:9].tobytes() for out, lse in results}) == 1


@on_two_cores
@pytest.mark.parametrize(
    "lengths",
    [[(3, 5), (1, 700), (130, 390), (1, 66)], [(0, 9), (1, 40)], [(33, 33), (1, 9)], [(0, 0)]],
    ids=["both busy", "one decode", "one block each", "idle"],
)
@pytest.mark.slow
def test_two_cores(backend, lengths):
    conforms(small_blocks(backend), LONG, lengths)


def test_two_cores_share_a_causal_prompt_by_its_work():
    config = TPUConfig(
        128, 512, Chip(0, 0, cores=2), jnp.bfloat16, jnp.bfloat16, None, False, interpret=True
    )
    seqs = Sequences(*jnp.array([[0], [4096], [4096]]))
    tiles, steps = plan(seqs, Variant(1.0), config, tokens=4096, tile_rows=128)
    keys = np.split(np.asarray(tiles.all().key_stop), steps.first_step[1:2])
    assert steps.first_step[2] == 32 and abs(keys[0].sum() / keys[1].sum() - 1) < 0.15


@on_tpu
@pytest.mark.slow
def test_heads_in_several_trips(backend):
    """At this size the heads no longer fit in one trip of the unrolled loop."""
    shapes = Shapes(16, 4, 128, 128, 128, max_tokens=128, max_kv_len=2048, pool_tokens=2048)
    conforms(like(backend, block_kv=1024), like(shapes, mode="extend", max_seqs=1), [(20, 1100)])


def random_slots(rng, tokens):
    """Runs of any length and alignment in any order, some sharing a tile, some skipped."""
    runs = np.split(np.arange(384), np.sort(rng.integers(384, size=rng.choice([3, 30, 200]))))
    runs = [run if rng.random() < 0.8 else run * 0 - 1 for run in runs]
    return np.concatenate([runs[i] for i in rng.permutation(len(runs))])[:tokens]


@on_tpu
@pytest.mark.parametrize(("dtype", "tokens"), [("bfloat16", 100), ("float32", 20)])
def test_the_write_kernel_stores_the_bits_that_a_scatter_does(backend, dtype, tokens, monkeypatch):
    monkeypatch.setattr("pallas_kernels.tpu.config._WRITE_ROWS", 32)  # For several grid steps.
    rng = np.random.default_rng(0)

    def noise(*shape):  # Finite, and denormal too.
        return (rng.integers(64, size=(*shape, jnp.dtype(dtype).itemsize), dtype=np.uint8)).view(
            jnp.dtype(dtype)
        )[..., 0]

    cache = jpa.KVCache.from_pages(noise(8, 3, 48, 64), noise(8, 3, 48, 80))
    k, v = noise(tokens, 3, 64), noise(tokens, 3, 80)
    for _ in range(4):
        batch = jpa.Batch.from_arrays(
            [0, tokens], [tokens], [list(range(8))], page_size=48, max_tokens=tokens,
            slots=random_slots(rng, tokens),
        )  # fmt: skip
        assert "paged_write" in str(
            jax.make_jaxpr(jpa.write_kv, (4, 5))(cache, k, v, batch, None, backend)
        )
        got, want = (jpa.write_kv(cache, k, v, batch, None, x).to_pages() for x in (backend, "xla"))
        assert [np.asarray(x).tobytes() for x in got] == [np.asarray(x).tobytes() for x in want]


@on_tpu
def test_a_write_has_gradients(backend):
    cache = jpa.KVCache.create(
        num_pages=1, page_size=16, num_kv_heads=1, head_dim=64, dtype=jnp.float32
    )
    batch = jpa.Batch.create([2], [2], [[0]], page_size=16, max_tokens=3)

    def total(k):
        return jpa.write_kv(cache, k, k, batch, implementation=backend).to_pages()[0].sum()

    assert jax.grad(total)(jnp.zeros((3, 1, 64)))[:, 0, 0].tolist() == [1, 1, 0]


@on_tpu
def test_a_write_runs_inside_shard_map(backend):
    mesh, by_page = jax.sharding.Mesh(jax.devices()[:1], ("x",)), jax.P("x")
    cache = jpa.KVCache.create(num_pages=1, page_size=16, num_kv_heads=1, head_dim=64)
    batch, k = jpa.Batch.create([2], [2], [[0]], page_size=16), jnp.ones((2, 1, 64))

    @jax.shard_map(mesh=mesh, in_specs=by_page, out_specs=by_page)
    def write(cache, k):
        return jpa.write_kv(cache, k, k, batch, implementation=backend)

    assert np.asarray(jax.jit(write)(cache, k).to_pages()[0], np.float32).sum() == 128
