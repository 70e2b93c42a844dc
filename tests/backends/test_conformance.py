"""One suite for every backend, against float64. Whatever must not be read holds NaN."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_paged_attn as jpa
from jax_paged_attn.backends.target import find_target
from pallas_kernels.gpu.config import ARCHS
from tests.conftest import OTHER_TILINGS, WRITERS
from tests.emulator.backend import EmulatedGPU
from tests.support import oracle
from tests.support.scenario import Scenario, Shapes

# Interpreting is slow and so is each new configuration: cases are small and share their shapes.
SMALL = Shapes(q_heads=2, kv_heads=1)
LONG = Shapes(2, 1, page_size=32, max_tokens=200, max_seqs=4, max_kv_len=1024, pool_tokens=2048)
PROBE_RTOL = 1e-6 + oracle.SLACK.out
like = dataclasses.replace
every_jax = pytest.mark.cases(every_jax="^(reference|xla|mosaic_.pu|emulated-sm_90a)$")


def attend(backend, operands, **options):
    out, lse = jpa.paged_attention(*operands, return_lse=True, implementation=backend, **options)
    return np.asarray(out), np.asarray(lse)


def conforms(backend, shapes, lengths, seed=0, **options):
    scenario = Scenario.random(shapes, lengths, seed)
    oracle.assert_matches(
        scenario, *attend(backend, scenario.paged(seed=seed), **options), **options
    )


def small_blocks(backend):
    if backend.name == "reference":
        return backend
    block_q, block_kv = {"xla": (24, 64), "mosaic_tpu": (32, 128), "mosaic_gpu": (64, 64)}[
        backend.name
    ]
    return like(backend, block_q=block_q, block_kv=block_kv)


def interpreted(backend):
    return getattr(backend, "interpret", False)


def simulated(backend):
    """Whether a call takes about a second, even once it has compiled."""
    return interpreted(backend) or isinstance(backend, EmulatedGPU)


def gpu_of(backend):
    if backend.interpret:
        return ARCHS[backend.interpret_as]
    target = backend.target if isinstance(backend, EmulatedGPU) else find_target()
    return ARCHS[target.compute_capability]


def widest(backend):
    return jnp.float16 if backend.name == "mosaic_gpu" else jnp.float32


def probe(backend, lengths, first_value=0, mode="mixed", **options):
    """With q = 0 and V[j] = j, the output is the mean visible position and the LSE ln(count)."""
    scenario = Scenario.random(like(SMALL, dtype=widest(backend), mode=mode), lengths)
    values = [np.indices(v.shape)[0] + first_value for v in scenario.v]
    out, lse = attend(
        backend, like(scenario, q=[0 * q for q in scenario.q], v=values).paged(), **options
    )
    rows = sum(q_len for q_len, _ in lengths)
    assert (out == out[:, :1, :1]).all()
    return out[:rows, 0, 0], lse[:rows, 0]


@pytest.mark.core
@every_jax
@pytest.mark.cases(every_jax="sm_89")
def test_stale_values_do_not_leak(backend):
    scenario = Scenario.random(SMALL, [(1, 1), (1, 3), (2, 3)])
    clean = attend(backend, scenario.paged(poison=0))
    oracle.assert_matches(scenario, *clean)
    for poison in np.nan, np.inf:
        dirty = attend(backend, scenario.paged(poison))
        assert [x.tobytes() for x in dirty] == [x.tobytes() for x in clean]


@pytest.mark.core
@every_jax
def test_nan_in_one_sequence_stays_there(backend):
    scenario = Scenario.random(SMALL, [(3, 20), (2, 40), (1, 30), (1, 5), (4, 4)])
    q, k, v = (
        [x * np.nan if seq in (1, 2) else x for seq, x in enumerate(arrays)]
        for arrays in (scenario.q, scenario.k, scenario.v)
    )
    clean, _ = attend(backend, scenario.paged())
    dirty, _ = attend(backend, Scenario(SMALL, q, k, v).paged())
    assert np.isnan(dirty[3:6].astype(float)).all()
    assert np.delete(dirty, np.s_[3:6], 0).tobytes() == np.delete(clean, np.s_[3:6], 0).tobytes()


def test_empty_sequence(backend):
    out, lse = probe(backend, [(1, 5), (1, 0), (1, 7)])
    np.testing.assert_allclose(out, [2, 0, 3], rtol=PROBE_RTOL)
    np.testing.assert_allclose(lse, [np.log(5), -np.inf, np.log(7)], 1e-5, oracle.SLACK.lse)


def test_causal_mask_is_aligned_to_the_last_key(backend):
    np.testing.assert_allclose(probe(backend, [(2, 5)])[0], [1.5, 2], rtol=PROBE_RTOL)


def test_more_queries_than_keys(backend):
    np.testing.assert_allclose(probe(backend, [(5, 2)], 1)[0], [0, 0, 0, 1, 1.5], rtol=PROBE_RTOL)


@pytest.mark.core
@every_jax
def test_all_padding(backend):
    out, lse = attend(backend, Scenario.random(SMALL, [(0, 0), (0, 9)]).paged())
    assert (out == 0).all() and np.isneginf(lse).all()


def test_a_one_token_prompt_sees_only_itself(backend):
    scenario = Scenario.random(SMALL, [(1, 100), (1, 50), (1, 1)])
    out, lse = attend(backend, scenario.paged())
    oracle.assert_matches(scenario, out, lse)
    np.testing.assert_array_equal(out[2, 0].astype(float), scenario.v[2][0, 0])


def test_merge_uses_the_backends_base(backend):
    def part(keys, value):
        q, k = np.zeros((1, 2, 64)), np.ones((keys, 1, 64))
        operands = Scenario(SMALL, [q], [k], [value * k]).paged()
        return jpa.paged_attention(*operands, return_lse=True, implementation=backend)

    out, lse = jpa.merge_attention(*part(3, 0), *part(1, 1))
    assert (out[0] == 0.25).all() and not out[1:].any()
    np.testing.assert_allclose(lse[0], np.log(4), rtol=1e-5, atol=oracle.SLACK.lse)


@pytest.mark.core
def test_order_of_sequences(backend):
    """All 120 orders; where that is slow, five that put each sequence in each place."""
    whole = Scenario.random(SMALL, [(1, 20), (3, 3), (0, 7), (1, 1), (5, 18)])
    orders = itertools.permutations(range(5))
    if simulated(backend):
        orders = (np.roll(range(5), shift) for shift in range(5))
    for order in orders:
        scenario = Scenario(SMALL, *([x[i] for i in order] for x in (whole.q, whole.k, whole.v)))
        oracle.assert_matches(scenario, *attend(backend, scenario.paged()))


@pytest.mark.parametrize("seed", range(4))
def test_random_batches(backend, seed):
    rng = np.random.default_rng(seed)
    for _ in range(1 if simulated(backend) else 25):
        q_lens = rng.choice([0, 1, 1, 2, 3, 7, 8], size=rng.integers(1, 5))
        kv_lens = rng.choice([0, 1, 15, 16, 17, 63, 64, 65, 127, 128], size=len(q_lens))
        conforms(backend, SMALL, list(zip(q_lens, kv_lens, strict=True)), rng.integers(1000))


@pytest.mark.core
@every_jax
def test_a_batch_with_no_padding(backend):
    conforms(backend, SMALL, [(7, 7), (2, 128), (3, 9), (2, 2), (9, 20), (2, 5), (5, 5), (2, 17)])


@pytest.mark.cases(slow="xla|mosaic")
def test_many_tiles_and_blocks(backend):
    # The short sequence is first, since a stale buffer holds NaN only until a long one fills it.
    conforms(small_blocks(backend), LONG, [(3, 5), (1, 700), (130, 390), (66, 66)])


@pytest.mark.core
@every_jax
@pytest.mark.cases(exhaustive="sm_80")
@pytest.mark.tcgen05
def test_default_block_sizes(backend):
    conforms(backend, LONG, [(5, 9), (140, 780), (1, 1024)])


@pytest.mark.parametrize("backend", OTHER_TILINGS, indirect=True)
@pytest.mark.slow
def test_the_tilings_of_other_chips(backend):
    conforms(backend, LONG, [(5, 9), (1, 3), (70, 330), (1, 700)])


@pytest.mark.core
@every_jax
@pytest.mark.cases(exhaustive="sm_80")
def test_skewed_decode(backend):
    """On a wide chip the long sequences are split, and the NaN in one must not reach the others."""
    scenario = Scenario.random(like(LONG, mode="decode"), [(1, 2), (1, 770), (1, 0), (1, 520)])
    clean = attend(backend, scenario.paged())
    oracle.assert_matches(scenario, *clean)
    v = [x * np.nan if seq < 2 else x for seq, x in enumerate(scenario.v)]
    dirty = attend(backend, like(scenario, v=v).paged())
    assert dirty[0][2:].tobytes() == clean[0][2:].tobytes()


@pytest.mark.cases(slow="mosaic", exhaustive="xla")
def test_a_short_chunk_and_drafts_deep_in_a_context(backend):
    """They are too few tiles to fill a GPU, so their keys are split."""
    conforms(backend, LONG, [(40, 1000)])
    conforms(backend, LONG, [(4, 1024), (3, 530)])


@pytest.mark.core
@pytest.mark.cases(exhaustive="sm_8|gpu-8")
def test_a_long_sequence_ends_the_rows(backend):
    """Its last window overruns Q, and the row count is no multiple of any tile."""
    conforms(backend, like(LONG, q_heads=1, max_tokens=141, max_seqs=2), [(3, 3), (138, 150)])


@pytest.mark.parametrize("mode", ["decode", "extend"])
@pytest.mark.cases(slow="xla|mosaic", exhaustive="(xla|mosaic_.pu)-decode")
def test_modes(backend, mode):
    long = 1 if mode == "decode" else 11
    conforms(backend, like(SMALL, mode=mode), [(1, 40), (0, 3), (long, 70), (1, 0), (1, 1)])


@pytest.mark.cases(exhaustive="xla|mosaic")
def test_one_row(backend):
    conforms(backend, like(SMALL, max_tokens=1, max_seqs=2), [(0, 4), (1, 19)])


@pytest.mark.cases(slow="mosaic", exhaustive="xla")
def test_scale_and_no_causal_mask(backend):
    conforms(backend, SMALL, [(4, 70), (1, 9), (6, 2)], scale=0.3, is_causal=False)


def test_large_scores(backend):
    scenario = Scenario.random(SMALL, [(3, 90), (1, 128)])
    scenario = like(scenario, q=[32 * abs(q) for q in scenario.q], k=[-abs(k) for k in scenario.k])
    out, lse = attend(backend, scenario.paged())
    assert lse[:4].max() < -88  # Where exp underflows in float32.
    oracle.assert_matches(scenario, out, lse)


@pytest.mark.parametrize("size", [2.0**12, 2.0**30, 2.0**60])
def test_enormous_scores_pick_the_best_key(backend, size):
    """A scale that is folded into the exponent leaves a rounding error, which must not overflow."""
    q, k = np.zeros((3, 2, 64)), np.zeros((70, 1, 64))
    q[..., 0], k[:, 0, 0] = 3 * size, (np.arange(70) * 11 % 70 - 20) * size
    v = np.indices(k.shape)[0]
    out, _ = attend(backend, Scenario(SMALL, [q], [k], [v]).paged())
    assert (out[:3] == k[:68, 0, 0].argmax()).all()


@pytest.mark.cases(exhaustive="xla|mosaic")
def test_without_lse(backend):
    scenario = Scenario.random(SMALL, [(4, 30), (1, 9)])
    oracle.assert_matches(
        scenario, jpa.paged_attention(*scenario.paged(), implementation=backend), None
    )


@pytest.mark.parametrize(("q_heads", "kv_heads"), [(9, 3), (28, 4), (2, 2), (64, 4), (71, 1)])
@pytest.mark.cases(slow="xla|mosaic", exhaustive="(xla|mosaic_.pu)-(2-2|64-4|71-1)")
def test_head_ratios(backend, q_heads, kv_heads):
    mode = "mixed" if q_heads < 10 else "decode"
    shapes = Shapes(q_heads, kv_heads, mode=mode, max_tokens=8, max_seqs=2)
    scenario = Scenario.random(shapes, [(1, 21), (5 if mode == "mixed" else 1, 9)])
    oracle.assert_matches(scenario, *attend(backend, scenario.paged()))
    out, _ = attend(backend, like(scenario, v=[np.indices(v.shape)[1] for v in scenario.v]).paged())
    np.testing.assert_allclose(
        out[0, :, 0].astype(float), np.arange(q_heads) // (q_heads // kv_heads), rtol=2**-7
    )


@pytest.mark.slow
@pytest.mark.cases(exhaustive="xla|mosaic")
def test_an_odd_group_in_prefill(backend):
    conforms(backend, Shapes(14, 2, max_tokens=8, max_seqs=2), [(3, 21), (5, 9)])


@pytest.mark.parametrize(
    ("head_dim", "v_head_dim", "page_size"),
    [(80, 80, 16), (128, 128, 128), (96, 64, 48), (192, 128, 256), (256, 256, 64)],
)
@pytest.mark.cases(slow="xla|mosaic", exhaustive="(xla|mosaic_.pu)-(192|256)-|xla-(96|128)")
def test_head_dims_and_page_sizes(backend, head_dim, v_head_dim, page_size):
    shapes = Shapes(
        2, 2, head_dim, v_head_dim, page_size, max_seqs=2, max_kv_len=300, pool_tokens=1024
    )
    conforms(backend, shapes, [(13, 33), (1, 290)])


@pytest.mark.cases(slow="xla|mosaic", exhaustive="xla|sm_8")
def test_heads_of_512(backend):
    shapes = Shapes(2, 1, 512, 512, max_tokens=40, max_seqs=2, max_kv_len=160)
    on_hopper = backend.name == "mosaic_gpu" and gpu_of(backend).wgmma
    if backend.name.startswith("mosaic") and not on_hopper:
        with pytest.raises(NotImplementedError, match="head_dim is 512"):
            conforms(backend, shapes, [(1, 1)])
    else:
        conforms(backend, shapes, [(35, 70), (1, 150)])


@pytest.mark.parametrize("page_size", [1, 5, 1000])
@pytest.mark.cases(slow="1000", exhaustive="^5$")
def test_xla_takes_any_sizes(page_size):
    shapes = Shapes(6, 2, 10, 7, page_size, jnp.float32, max_kv_len=600, pool_tokens=4000)
    conforms(jpa.backends.XLA(), shapes, [(13, 33), (1, 590), (9, 300)])


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.cases(slow="xla-float16")
def test_other_dtypes(backend, dtype):
    shapes, lengths = like(SMALL, dtype=jnp.dtype(dtype).type), [(9, 100), (1, 77)]
    if (backend.name, dtype) in {("mosaic_tpu", "float16"), ("mosaic_gpu", "float32")}:
        with pytest.raises(NotImplementedError, match=f"q is {dtype}"):
            conforms(backend, shapes, lengths)
    else:
        conforms(backend, shapes, lengths)


@pytest.mark.parametrize("backend", ["reference", "xla", "mosaic_tpu"], indirect=True)
@pytest.mark.cases(slow="xla|mosaic")
def test_float32_queries_on_a_bfloat16_cache(backend):
    scenario = Scenario.random(SMALL, [(9, 100), (1, 77)])
    q, cache, batch = scenario.paged()
    wide = like(scenario, shapes=like(SMALL, dtype=jnp.float32))
    oracle.assert_matches(wide, *attend(backend, (q.astype(jnp.float32), cache, batch)))


@pytest.mark.parametrize("backend", WRITERS, indirect=True)
@pytest.mark.parametrize(("real", "page"), [(3, 0), (0, 0), (3, -1), (3, 2), (3, 2**30)])
def test_a_write_changes_only_real_rows_slots_in_the_pool(backend, real, page):
    marked = np.full((2, 16, 1, 64), 7, jnp.bfloat16)
    rows = np.where(np.indices((8, 1, 64))[0] < real, 1, np.nan).astype(jnp.bfloat16)
    written = write_from_slot_5(backend, marked.copy(), rows, real, page).to_pages("NHD")
    marked[0, 5 : 5 + real * (page == 0)] = 1
    assert [np.asarray(x).tobytes() for x in written] == [marked.tobytes()] * 2


@functools.partial(jax.jit, static_argnums=0)
def write_from_slot_5(backend, pages, rows, count, page):
    lengths = jnp.stack([0, count]), jnp.stack([5 + count]), jnp.full((1, 1), page)
    batch = jpa.Batch.from_arrays(*lengths, page_size=16, max_tokens=8)
    cache = jpa.KVCache.from_pages(pages, pages, "NHD")
    return jpa.write_kv(cache, rows, rows, batch, implementation=backend)


@pytest.mark.cases(slow="xla|mosaic")
def test_write_then_attend_in_a_scan_over_a_stacked_cache(backend):
    layers = [Scenario.random(SMALL, [(6, 6), (1, 1)], seed) for seed in range(2)]
    batch = layers[0].paged()[2]
    rows = [(s.paged()[0], *s.new_kv()) for s in layers]
    nan = np.full((2, 32, 1, 16, 64), np.nan, jnp.bfloat16)

    def layer(cache, x):
        index, q, k, v = x
        cache = jpa.write_kv(cache, k, v, batch, index, backend)
        return cache, jpa.paged_attention(q, cache, batch, layer=index, implementation=backend)

    xs = np.arange(2), *map(np.stack, zip(*rows, strict=True))
    _, outs = jax.lax.scan(layer, jpa.KVCache.from_pages(nan, nan), xs)
    for scenario, out in zip(layers, outs, strict=True):
        oracle.assert_matches(scenario, out, None)


@pytest.mark.parametrize("mode", ["mixed", "decode"])
@pytest.mark.cases(slow="xla|mosaic", exhaustive="(xla|mosaic_.pu)-decode")
def test_a_bad_sequence_under_jit_harms_no_other(backend, mode):
    """Wild page ids, a length past the table and a broken promise of decode, all unchecked."""
    scenario = Scenario.random(like(SMALL, mode="mixed"), [(1, 30), (4, 40), (1, 9)])
    q, cache, good = scenario.paged()
    table = good.page_table.at[1, :2].set(jnp.array([10**9, -7]))
    batch = jax.jit(lambda *x: jpa.Batch.from_arrays(*x, page_size=16, max_tokens=32, mode=mode))(
        good.cu_q_lens, good.kv_lens.at[1].set(10**6), table
    )
    out = jax.jit(lambda *x: jpa.paged_attention(*x, implementation=backend))(q, cache, batch)
    others = Scenario(SMALL, *([x[0], x[2]] for x in (scenario.q, scenario.k, scenario.v)))
    oracle.assert_matches(others, np.pad(np.asarray(out)[[0, 5]], ((0, 30), (0, 0), (0, 0))), None)


@pytest.mark.slow
@pytest.mark.cases(exhaustive="reference")
def test_pages_beyond_4_gib(backend):
    if interpreted(backend):
        pytest.skip(
            "an interpreter indexes with NumPy, and its copies of this pool need over 24 GB"
        )
    scenario = Scenario.random(Shapes(1, 1, 256, 64, page_size=256), [(5, 5), (1, 1)])
    pages = 2**32 // (256 * 256 * 2) + 2
    q, (k, v) = scenario.paged()[0], scenario.new_kv()
    cache = jpa.KVCache.create(
        num_pages=pages, page_size=256, num_kv_heads=1, head_dim=256, v_head_dim=64
    )
    # Wrapped offsets would land on pages 0 and 1, so those stay empty.
    start, end = (
        jpa.Batch.create([5, 1], [5, 1], [[first], [first + 1]], page_size=256, max_tokens=32)
        for first in (2, pages - 2)
    )
    for batch in start, end:
        cache = jax.jit(jpa.write_kv, donate_argnums=0)(cache, k, v, batch)
    near, far = (attend(backend, (q, cache, batch)) for batch in (start, end))
    oracle.assert_matches(scenario, *far)
    assert near[0].tobytes() == far[0].tobytes()


@pytest.mark.parametrize("dropped", [0, 500, 1023])
def test_the_tolerances_catch_one_missing_key(dropped):
    scenario = Scenario.random(LONG, [(1, 1024)])
    k, v = ([np.delete(x[0], dropped, axis=0)] for x in (scenario.k, scenario.v))
    result = attend("xla", like(scenario, k=k, v=v).paged())
    with pytest.raises(AssertionError):
        oracle.assert_matches(scenario, *result)
