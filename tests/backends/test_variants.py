"""The options of attention on every backend, against float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_paged_attn as jpa
from tests.backends.test_conformance import (
    SMALL,
    attend,
    like,
    probe,
    simulated,
    small_blocks,
    widest,
)
from tests.conftest import MAIN_BACKENDS, OTHER_TILINGS, emulated
from tests.support import options, oracle
from tests.support.scenario import Scenario, Shapes

WIDE = Shapes(4, 2, page_size=32, max_tokens=80, max_seqs=4, max_kv_len=500, pool_tokens=2048)
FOUR = ["reference", "xla", "mosaic_tpu", "mosaic_gpu"]
main_backends = pytest.mark.parametrize("backend", MAIN_BACKENDS, indirect=True)
slow = pytest.mark.slow


def conforms(backend, names, lengths, rng, shapes=WIDE, cache_dtype=None, prefix=None):
    """`prefix` fills whole pages."""
    chosen = options.draw_all(names, rng, shapes)
    meant = stored = Scenario.random(shapes, lengths, rng.integers(1000))
    if prefix:
        meant = stored = options.with_prefix(stored, prefix)
    if cache_dtype:
        stored, meant, scales = options.quantized(stored, cache_dtype, rng)
    q, cache, batch = (stored if prefix else options.behind_window(stored, chosen)).paged()
    if cache_dtype:
        cache = options.narrowed(cache, cache_dtype, scales)
    common = {"return_lse": True, "implementation": small_blocks(backend), **chosen}
    if prefix:
        shared = options.share_pages(batch, prefix)
        result = jpa.shared_prefix_attention(q, cache, shared, prefix - 5, **common)
    else:
        result = jpa.paged_attention(q, cache, batch, **common)
    oracle.assert_matches(meant, *map(np.asarray, result), **chosen)


@pytest.mark.parametrize("seed", [0, *(pytest.param(i, marks=slow) for i in (1, 2))])
@main_backends
@pytest.mark.cases(exhaustive="xla|emulated|mosaic_.pu-[12]")
def test_random_options_on_random_batches(backend, seed):
    for nth in range(1 if simulated(backend) else 3):
        rng = np.random.default_rng([seed, nth, FOUR.index(backend.name)])
        prefix = rng.choice([0, 0, 64, 160])
        q_lens = [rng.choice([1, 2]), *rng.choice([0, 1, 1, 2, 7, 26], size=rng.integers(1, 4))]
        kv_lens = prefix + rng.choice([0, 1, 31, 64, 129, 257, 340], size=len(q_lens))
        lengths = list(zip(q_lens, kv_lens, strict=True))
        dtype = rng.choice([None, None, None, *options.EIGHT_BIT])
        conforms(backend, options.random_names(rng), lengths, rng, WIDE, dtype, prefix)


# Between them these have every option. The first two reach decode, and the last only prefill.
SETS = {
    "causal": (["sliding", "cap", "alibi", "sinks", "q_scale"], "float8_e4m3fn", None),
    "mods": (["non-causal", "local", "sqrt alibi", "score_mod", "mask_mod", "sinks"], None, 160),
    "arrays": (["mask", "bias", "cap", "output_scale"], "int8", None),
}
LENGTHS = [(3, 165), (1, 480), (70, 420), (1, 161)]


@pytest.mark.core
@pytest.mark.parametrize("name", SETS)
@pytest.mark.cases(
    slow="mosaic|xla-(mods|arrays)",
    exhaustive=r"sm_80|8\.9|(sm_89|accelerator)-(mods|arrays)",
    every_jax="sm_90a",
)
def test_options_together(backend, name):
    names, dtype, prefix = SETS[name]
    conforms(backend, names, LENGTHS, np.random.default_rng(3), WIDE, dtype, prefix)


@pytest.mark.parametrize(
    "backend", ["mosaic_tpu", "mosaic_gpu", *emulated("sm_90a")], indirect=True
)
@slow
def test_the_widest_tiles_take_options(backend):
    """Hopper's two consumers, and a TPU's unmasked blocks."""
    names, rng = ["cap", "alibi", "sinks", "score_mod"], np.random.default_rng(0)
    chosen = options.draw_all(names, rng, WIDE) | {"sliding_window": 400}
    scenario = Scenario.random(like(WIDE, mode="extend"), [(78, 500)])
    paired = like(backend, block_q=128, block_kv=128)
    oracle.assert_matches(scenario, *attend(paired, scenario.paged(), **chosen), **chosen)


@main_backends
@pytest.mark.cases(slow="xla", exhaustive="emulated")
def test_a_window_is_not_one_key_too_wide(backend):
    for window, mean in (4, 7.5), (1, 9):
        out, lse = probe(backend, [(1, 10)], mode="decode", sliding_window=window)
        bounds = {"atol": 1e-5 + oracle.SLACK.lse, "rtol": 1e-7 + oracle.SLACK.out}
        np.testing.assert_allclose([out[0], lse[0]], [mean, np.log(window)], **bounds)


@main_backends
@pytest.mark.cases(slow="xla", exhaustive="emulated")
def test_the_cap_comes_before_the_mask(backend):
    assert probe(backend, [(2, 2)], mode="extend", logits_soft_cap=1)[0].tolist() == [0, 0.5]


@main_backends
@pytest.mark.parametrize(
    ("sqrt", "want"), [(False, [1.320157, 2.084576]), (True, [1.241442, 1.867349])]
)
@pytest.mark.cases(slow="xla", exhaustive="emulated")
def test_alibi_counts_from_the_sequences_start(backend, sqrt, want):
    out, _ = probe(backend, [(2, 4)], mode="extend", alibi_slopes=[0.5, 0.5], sqrt_alibi=sqrt)
    np.testing.assert_allclose(
        out, want, rtol=max(2e-6, jnp.finfo(out.dtype).eps) + oracle.SLACK.out
    )


@pytest.mark.slow
def test_alibi_slopes_for_odd_head_counts_whole_and_in_shards():
    slopes = jpa.alibi_slopes(6)
    np.testing.assert_array_equal(slopes, 2.0 ** -np.array([2, 4, 6, 8, 1, 3]))
    np.testing.assert_array_equal(jpa.alibi_slopes(8), 2.0 ** -np.arange(1, 9))
    whole = Scenario.random(Shapes(6, 2, dtype=jnp.float32), [(4, 30)])
    shards = [
        attend("xla", shard.paged(), alibi_slopes=slopes[3 * i : 3 * i + 3])[0]
        for i in range(2)
        for shard in [
            Scenario(
                like(whole.shapes, q_heads=3, kv_heads=1),
                *([np.split(x[0], 2, axis=1)[i]] for x in (whole.q, whole.k, whole.v)),
            )
        ]
    ]
    oracle.assert_matches(whole, np.concatenate(shards, axis=1), None, alibi_slopes=slopes)


@pytest.mark.parametrize("backend", [*MAIN_BACKENDS, *OTHER_TILINGS[:1]], indirect=True)
@pytest.mark.cases(slow="xla")
def test_a_sink_counts_once_however_the_keys_are_split(backend):
    shapes = like(
        SMALL, mode="decode", max_tokens=4, max_kv_len=1024, pool_tokens=2048, page_size=64
    )
    scenario = Scenario.random(shapes, [(1, 1000), (1, 0)])
    out, lse = attend(backend, scenario.paged(), sinks=[8, -np.inf])
    oracle.assert_matches(scenario, out, lse, sinks=[8, -np.inf])
    assert lse[1:3].tolist() == [[8, -np.inf], [-np.inf, -np.inf]]


@main_backends
@pytest.mark.cases(slow="xla", exhaustive="emulated")
def test_pages_behind_the_window_may_be_freed(backend):
    scenario = Scenario.random(SMALL, [(1, 100), (5, 120)])
    q, cache, batch = options.behind_window(scenario, {"sliding_window": 20}).paged()
    table = np.array(batch.page_table)
    table[0, :5] = table[1, :6] = -1
    freed = q, cache, batch.with_page_table(table)
    oracle.assert_matches(scenario, *attend(backend, freed, sliding_window=20), sliding_window=20)
    with pytest.raises(ValueError, match="row 0 needs entry 4"):
        attend(backend, freed, sliding_window=21)


@main_backends
@pytest.mark.cases(slow="xla", exhaustive="emulated")
def test_a_scale_applies_on_the_way_in_and_out(backend):
    dtype = widest(backend)
    cache = jpa.KVCache.create(
        num_pages=2, page_size=16, num_kv_heads=1, head_dim=64, dtype="float8_e5m2", v_scale=2
    )
    batch = jpa.Batch.create([1], [1], [[1]], page_size=16, mode="decode")
    x = jnp.full((1, 1, 64), 8, dtype)
    cache = jpa.write_kv(cache, x, x, batch, implementation=backend)
    assert cache.to_pages()[1][1, 0, 0, 0] == 4 and jpa.read_kv(cache, batch, 0)[1][0, 0, 0] == 8
    assert (jpa.paged_attention(x, cache, batch, implementation=backend) == 8).all()


@main_backends
@pytest.mark.cases(slow="xla", exhaustive="emulated")
def test_8_bit_queries_and_outputs(backend):
    scenario = Scenario.random(like(SMALL, mode="extend"), [(5, 30), (1, 9)])
    scenario = like(scenario, q=[np.round(20 * q) for q in scenario.q])
    q, cache, batch = scenario.paged(poison=0)
    scales = {"q_scale": 0.05, "output_scale": 0.004}
    out = jpa.paged_attention(
        q.astype(jnp.int8), cache, batch, out_dtype=jnp.int8, implementation=backend, **scales
    )
    want, _, size = oracle.attend_all(scenario, **scales)
    assert out.dtype == jnp.int8 and abs(want).max() > 200
    assert (abs(np.asarray(out) - want.clip(-127, 127)) <= 0.5 + size * 2**-8).all()


@pytest.mark.parametrize("backend", ["reference", "xla"], indirect=True)
@pytest.mark.cases(slow="xla", every_jax="reference|xla")
def test_a_mod_may_close_over_traced_arrays(backend):
    scenario = Scenario.random(SMALL, [(5, 30), (1, 9)])

    def by_distance(table):
        return lambda s, at: s + table[at.head, abs(at.q_pos - at.kv_pos) % 7]

    @jax.jit
    def run(table, *operands):
        return jpa.paged_attention(*operands, score_mod=by_distance(table), implementation=backend)

    for table in np.random.default_rng(0).normal(size=(2, 2, 7)).astype(np.float32):
        out = run(table, *scenario.paged())
        oracle.assert_matches(scenario, out, None, score_mod=by_distance(table))


@pytest.mark.parametrize("backend", ["reference", "xla"], indirect=True)
@pytest.mark.cases(slow="xla")
def test_under_jit_keys_past_a_mask_are_hidden(backend):
    scenario, mask = Scenario.random(SMALL, [(5, 30), (1, 40)]), np.ones((32, 20), bool)
    out = jax.jit(lambda *x: jpa.paged_attention(*x, mask=mask, implementation=backend))(
        *scenario.paged()
    )
    oracle.assert_matches(scenario, out, None, mask=np.pad(mask, ((0, 0), (0, 20))))


@pytest.mark.parametrize("backend", ["reference", "xla"], indirect=True)
@pytest.mark.cases(exhaustive="xla")
def test_sequences_may_have_freed_different_pages_of_their_prefix(backend):
    scenario = options.with_prefix(Scenario.random(SMALL, [(1, 100), (0, 0), (3, 70)]), 64)
    q, cache, batch = scenario.paged()
    table = np.array(options.share_pages(batch, 64).page_table)
    table[0, :3], table[1] = (-1, 31, 10**6), 10**6
    attend = functools.partial(
        jpa.shared_prefix_attention, sliding_window=45, implementation=backend
    )
    for run, prefix_len in (attend, 64), (jax.jit(attend), 64), (attend, 3), (attend, 0):
        out = run(q, cache, batch.with_page_table(table), prefix_len)
        oracle.assert_matches(scenario, out, None, sliding_window=45)


@pytest.mark.parametrize(
    "backend",
    [
        "xla",
        *(pytest.param(x, marks=slow) for x in ["xla-accelerator", "mosaic_tpu", "mosaic_gpu"]),
        *emulated("sm_89", "sm_90a"),
    ],
    indirect=True,
)
@pytest.mark.slow
@pytest.mark.cases(exhaustive="sm_89")
def test_batch_invariant_bits_do_not_depend_on_batch_mates(backend):
    backend = like(backend, batch_invariant=True)
    shapes = Shapes(2, 1, page_size=128, max_kv_len=2048, pool_tokens=8192)
    own = Scenario.random(shapes, [(40, 2048)])
    oracle_scenario = Scenario(like(shapes, max_tokens=1), [own.q[0][-1:]], own.k, own.v)

    def last_row(q_len, mates, **sizes):
        others = Scenario.random(shapes, mates, seed=1)
        mine = [own.q[0][-q_len:]], own.k, own.v
        arrays = (x + y for x, y in zip((others.q, others.k, others.v), mine, strict=True))
        out, lse = attend(backend, Scenario(like(shapes, **sizes), *arrays).paged())
        row = sum(n for n, _ in mates) + q_len - 1
        return out[row : row + 1], lse[row : row + 1]

    alone = last_row(1, [], max_tokens=1, max_seqs=1, mode="decode")
    oracle.assert_matches(oracle_scenario, *alone)
    crowded = {"max_tokens": 100, "max_seqs": 33, "max_kv_len": 4096}
    for q_len, mates in (1, [(1, 3 + i) for i in range(32)]), (1, [(77, 90)]), (40, [(3, 3)]):
        got = last_row(q_len, mates, **crowded)
        assert [x.tobytes() for x in got] == [x.tobytes() for x in alone]
