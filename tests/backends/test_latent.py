"""Latent attention on every backend, against float64. Whatever must not be read holds NaN."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_paged_attn as jpa
from tests.conftest import MAIN_BACKENDS, WRITERS, emulated
from tests.support import latents, options, oracle
from tests.support.absent_chips import kernels_in
from tests.support.latents import SCALE, attend, paged
from tests.support.scenario import Scenario, Shapes

like = dataclasses.replace
SMALL = latents.shapes(max_tokens=16, max_seqs=4)
every_backend = pytest.mark.parametrize(
    "backend", ["reference", "xla", "mosaic_tpu", "mosaic_gpu", *emulated("sm_90a")], indirect=True
)
kernels_are_slow = pytest.mark.parametrize("backend", MAIN_BACKENDS, indirect=True)


def conforms(backend, scenario, **options):
    result = attend(backend, paged(scenario), **options)
    oracle.assert_matches(scenario, *result, scale=SCALE, **options)
    return result


def widest(backend):
    return jnp.float16 if backend.name == "mosaic_gpu" else jnp.float32


@pytest.mark.core
@kernels_are_slow
def test_stale_values_and_padding_do_not_leak(backend):
    scenario = latents.random(SMALL, [(1, 1), (1, 3), (2, 3), (1, 0)])
    dirty = conforms(backend, scenario)
    for poison in 0, np.inf:
        other = attend(backend, paged(scenario, poison))
        assert [x.tobytes() for x in other] == [x.tobytes() for x in dirty]
    out, lse = conforms(backend, latents.random(SMALL, [(0, 0), (0, 9)]))
    assert (out == 0).all() and np.isneginf(lse).all()


@kernels_are_slow
@pytest.mark.cases(exhaustive="mosaic_gpu")
def test_nan_in_one_sequence_stays_there(backend):
    scenario = latents.random(SMALL, [(3, 20), (2, 40), (1, 30), (1, 100)])
    clean, _ = conforms(backend, scenario)
    q, k = (
        [x * np.nan if seq in (1, 2) else x for seq, x in enumerate(arrays)]
        for arrays in (scenario.q, scenario.k)
    )
    dirty, _ = attend(backend, paged(latents.with_keys(like(scenario, q=q), k)))
    assert np.isnan(dirty[3:6].astype(float)).all()
    assert np.delete(dirty, np.s_[3:6], 0).tobytes() == np.delete(clean, np.s_[3:6], 0).tobytes()


@kernels_are_slow
@pytest.mark.cases(slow="xla", exhaustive="mosaic_gpu", every_jax="reference|xla")
def test_absorbed_attention_equals_the_expanded_form(backend):
    """At DeepSeek-V3's widths. Small integers in the queries make their absorption exact."""
    heads, lengths, rng = 4, [(5, 5), (1, 300), (9, 140)], np.random.default_rng(0)
    sizes = {"page_size": 64, "max_tokens": 16, "max_seqs": 4, "max_kv_len": 320}
    stored = latents.random(
        latents.shapes(heads, 512, dtype=widest(backend), pool_tokens=1024, **sizes), lengths
    )
    k_up, v_up = rng.integers(-1, 2, (heads, 512, 128)) / 16, rng.normal(size=(heads, 512, 128))
    q_nope = [rng.integers(-2, 3, (len(q), heads, 128)) / 2 for q in stored.q]
    q_rope, c, k_rope = (
        [x[..., part] for x in xs]
        for xs, part in [(stored.q, np.s_[512:]), (stored.k, np.s_[:512]), (stored.k, np.s_[512:])]
    )

    def joined(firsts, seconds):
        return [np.concatenate(pair, axis=-1) for pair in zip(firsts, seconds, strict=True)]

    expanded = Scenario(
        like(stored.shapes, kv_heads=heads),
        joined(q_nope, q_rope),
        joined(
            [np.einsum("kc,hcd->khd", x[:, 0], k_up) for x in c],
            [x.repeat(heads, 1) for x in k_rope],
        ),
        [np.einsum("kc,hcd->khd", x[:, 0], v_up) for x in c],
    )
    want, want_lse, _ = oracle.attend_all(expanded)  # At its default scale, 192 ** -0.5.

    absorbed = like(stored, q=joined([np.einsum("qhd,hcd->qhc", q, k_up) for q in q_nope], q_rope))
    mean, lse = attend(backend, paged(absorbed), scale=192**-0.5)
    oracle.assert_matches(absorbed, mean, lse, scale=192**-0.5)
    got = np.einsum("qhc,hcd->qhd", mean.astype(float), v_up)
    assert abs(got - want).max() < oracle.OUT_TOLERANCE[mean.dtype.name] * abs(want).max()
    np.testing.assert_allclose(lse, want_lse, atol=oracle.LSE_TOLERANCE, rtol=2e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "backend",
    ["xla", "xla-accelerator", "mosaic_tpu", "mosaic_gpu", *emulated("sm_90a")],
    indirect=True,
)
@pytest.mark.cases(exhaustive="xla|mosaic_gpu")
def test_many_tiles_and_blocks(backend):
    shapes = latents.shapes(
        1, 256, 32, page_size=32, max_tokens=80, max_seqs=4, max_kv_len=2304, pool_tokens=4096
    )
    conforms(backend, latents.random(shapes, [(3, 5), (1, 2200), (70, 700), (1, 130)]))


@pytest.mark.slow
@every_backend
@pytest.mark.parametrize("heads", [128, 20])
@pytest.mark.cases(exhaustive="20-(xla|mosaic)")
def test_many_heads_in_decode(backend, heads):
    shapes = latents.shapes(heads, mode="decode", max_tokens=4, max_seqs=2)
    conforms(backend, latents.random(shapes, [(1, 70), (1, 9)]))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["mosaic_tpu"], indirect=True)
def test_heads_that_take_two_matmuls_in_prefill(backend):
    shapes = latents.shapes(40, mode="extend", max_tokens=4, max_seqs=2)
    scenario = latents.random(shapes, [(1, 70), (2, 9)])
    conforms(backend, scenario, alibi_slopes=np.linspace(0, 0.1, 40, dtype=np.float32))


@pytest.mark.slow
@every_backend
@pytest.mark.parametrize(
    "names", [["sliding", "cap", "alibi", "sinks", "score_mod"], ["non-causal", "mask", "bias"]]
)
@pytest.mark.cases(exhaustive="names1-(xla|mosaic)")
def test_options(backend, names):
    chosen = options.draw_all(names, np.random.default_rng(1), SMALL)
    scenario = latents.random(SMALL, [(5, 100), (1, 128), (4, 4)])
    result = attend(backend, paged(options.behind_window(scenario, chosen)), **chosen)
    oracle.assert_matches(scenario, *result, scale=SCALE, **chosen)


@kernels_are_slow
@pytest.mark.parametrize(("dtype", "width"), [("float8_e4m3fn", 256), ("int8", 128)])
@pytest.mark.cases(slow="xla", exhaustive="int8-128-(xla|mosaic)")
def test_8_bit_latents(backend, dtype, width):
    shapes = like(SMALL, head_dim=width + 64, v_head_dim=width, max_kv_len=256)
    lengths, scales = [(2, 3), (1, 250), (6, 140)], {"k_scale": 1 / 8, "v_scale": 1 / 32}
    steps = np.where(np.arange(width + 64) < width, scales["v_scale"], scales["k_scale"])
    drawn = latents.random(shapes, lengths)
    bits = [np.clip(k / steps, -127, 127).astype(jnp.dtype(dtype)).astype(float) for k in drawn.k]
    *q, cache, batch = paged(latents.with_keys(drawn, bits), 99 if dtype == "int8" else np.nan)
    cache = jpa.LatentCache.from_pages(*(x.astype(dtype) for x in cache.to_pages()), **scales)
    meant = latents.with_keys(drawn, [k * steps for k in bits])
    oracle.assert_matches(meant, *attend(backend, (*q, cache, batch)), scale=SCALE)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["xla", "mosaic_tpu", "mosaic_gpu"], indirect=True)
def test_batch_invariance(backend):
    backend = like(backend, batch_invariant=True)
    together = latents.random(SMALL, [(1, 30), (7, 120)])
    alone = Scenario(SMALL, [together.q[1][-1:]], together.k[1:], together.v[1:])
    assert conforms(backend, together)[0][7].tobytes() == conforms(backend, alone)[0][0].tobytes()


@pytest.mark.slow
@pytest.mark.parametrize("rope_dim", [0, 3])
def test_xla_takes_any_widths(rope_dim):
    shapes = latents.shapes(3, 10, rope_dim, page_size=5, dtype=jnp.float32)
    conforms("xla", latents.random(shapes, [(13, 33), (1, 90)]))


@pytest.mark.slow
def test_unequal_scales_do_not_overflow_float16():
    scenario = latents.random(latents.shapes(dtype=jnp.float16), [(2, 9)])
    *q, cache, batch = paged(scenario)
    meant = latents.with_keys(scenario, [scenario.k[0] * np.repeat([2.0**-16, 1], [128, 64])])
    result = attend("xla", (*q, cache.with_scales(v_scale=2.0**-16), batch), out_dtype="float32")
    oracle.assert_matches(meant, *result, out_dtype=np.float32, scale=SCALE)


def test_a_backend_must_say_that_it_takes_latents():
    @dataclasses.dataclass(frozen=True)
    class Mine(jpa.backends.Backend):
        def extend(self, call):
            raise AssertionError

    with pytest.raises(NotImplementedError, match="lack latent"):
        attend(Mine(), paged(latents.random(SMALL, [(1, 1)])))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chip", "heads", "dims", "dtype"),
    [
        *((chip, 128, (512, 64), "bfloat16") for chip in ("v5e", "v6e", "tpu7x")),
        ("v5e", 20, (256, 32), "float8_e4m3fn"),
        ("v4", 3, (128, 64), "float32"),
    ],
)
def test_the_tpu_kernels_compile(chip, heads, dims, dtype):
    batch = jpa.Batch.create([], [], [], page_size=128, max_tokens=64, max_seqs=8, max_pages=64)
    compiled = latents.compile_latent(chip, batch, heads, *dims, dtype, return_lse=heads != 128)
    assert kernels_in(compiled) == ["decode", "prefill", "write"]
    assert compiled.memory_analysis().temp_size_in_bytes < 64 << 20  # The pool is over 250 MiB.


# The cache.


def marked(rope_dim=64, **options):
    pages = (np.full((2, 16, dim), 7, jnp.bfloat16) for dim in (128, rope_dim))
    return jpa.LatentCache.from_pages(*pages, **options)


@functools.partial(jax.jit, static_argnums=0)
def write_from_slot_5(backend, cache, rows, count, page):
    lengths = jnp.stack([0, count]), jnp.stack([5 + count]), jnp.full((1, 1), page)
    batch = jpa.Batch.from_arrays(*lengths, page_size=16, max_tokens=8)
    return jpa.write_latent(cache, rows, 2 * rows[:, : cache.rope_dim], batch, None, backend)


@pytest.mark.parametrize("backend", WRITERS, indirect=True)
@pytest.mark.parametrize("rope_dim", [64, 0])
@pytest.mark.cases(slow="^0-xla")
def test_a_write_changes_only_real_rows_slots(backend, rope_dim):
    for real, page in (3, 0), (0, 0), (3, -1), (3, 2):
        rows = np.where(np.indices((8, 128))[0] < real, 1, np.nan).astype(jnp.bfloat16)
        got = write_from_slot_5(backend, marked(rope_dim), rows, real, page).to_pages()
        want = [np.array(x) for x in marked(rope_dim).to_pages()]
        for pages, value in zip(want, (1, 2), strict=True):
            pages[0, 5 : 5 + real * (page == 0)] = value
        assert [np.asarray(x).tobytes() for x in got] == [x.tobytes() for x in want]


def test_writes_scale_and_saturate():
    sizes = {"num_pages": 1, "page_size": 4, "latent_dim": 2, "rope_dim": 2}
    batch = jpa.Batch.create([1], [1], [[0]], page_size=4)
    cache = jpa.LatentCache.create(**sizes, dtype="float8_e4m3fn", k_scale=4, v_scale=2)
    cache = jpa.write_latent(cache, jnp.array([[8.0, 1e4]]), jnp.array([[8.0, -1e4]]), batch)
    assert [x[0, 0].astype(float).tolist() for x in cache.to_pages()] == [[4, 448], [2, -448]]
    assert [x.tolist() for x in jpa.read_latent(cache, batch, 0)] == [[[8, 896]], [[8, -1792]]]
    one = jpa.LatentCache.create(**sizes, dtype="int8", k_scale=0.5)
    assert one.k_scale == one.v_scale == 0.5 and one.with_scales(v_scale=2).v_scale == 2


def test_copies_move_both_parts_in_every_layer():
    latent, rope = np.split(np.arange(2 * 3 * 2 * 5, dtype=np.float32).reshape(2, 3, 2, 5), [4], -1)
    cache = jpa.LatentCache.from_pages(latent, rope)
    assert repr(cache).startswith(
        "LatentCache(num_layers=2, num_pages=3, page_size=2, latent_dim=4"
    )
    moved = jpa.copy_slots(jpa.copy_pages(cache, [0, 1], [1, 0]), [4], [5])
    for got, old in zip(moved.to_pages(), (latent, rope), strict=True):
        want = old[:, [1, 0, 2]]
        want[:, 2, 1] = want[:, 2, 0]
        np.testing.assert_array_equal(got, want)
    back = jpa.copy_pages(moved, [0, 1, 2], [0, 1, 2], source=cache)
    np.testing.assert_array_equal(back.to_pages()[1], rope)


@pytest.mark.slow
@pytest.mark.optimized
def test_a_step_does_not_copy_the_pool():
    *q, _, batch = paged(latents.random(SMALL, [(3, 20), (1, 9)]))

    @functools.partial(jax.jit, donate_argnums=0)
    def step(cache):
        cache = jpa.write_latent(cache, *(x[:, 0] for x in q), batch, 1)
        chosen = {"indices": jnp.zeros((16, 4), int)}
        outs = [jpa.mla_attention(*q, cache, batch, scale=1, layer=1, **x) for x in ({}, chosen)]
        return cache, outs

    def temporary(pages):
        sizes = {"page_size": 16, "latent_dim": 128, "rope_dim": 64, "num_layers": 2}
        cache = jax.eval_shape(lambda: jpa.LatentCache.create(num_pages=pages, **sizes))
        return step.lower(cache).compile().memory_analysis().temp_size_in_bytes

    assert temporary(64) == temporary(4096)


def bad_calls():
    q_latent, q_rope = jnp.zeros((1, 2, 128)), jnp.zeros((1, 2, 64))
    cache, batch = marked(), jpa.Batch.create([1], [1], [[0]], page_size=16)
    plain = Scenario.random(Shapes(), [(1, 1)]).paged()[1]
    sizes = {"num_pages": 1, "page_size": 4, "latent_dim": 2}

    def mla(*operands, **options):
        operands += (q_latent, q_rope, cache, batch)[len(operands) :]
        return lambda: jpa.mla_attention(*operands, **options)

    return {
        "argument: 'scale'": mla(),
        "scale is required": mla(scale=None),
        "scale must be positive": mla(scale=0),
        r"q_latent must have shape .*latent_dim=128.*\[1, 2, 64\]": mla(q_rope, scale=1),
        "q_rope must have shape .*rope_dim=64": mla(q_latent, q_latent, scale=1),
        "q_rope must have shape .*heads=2": mla(q_latent, q_rope[:, :1], scale=1),
        "must be a LatentCache, got KVCache": mla(q_latent, q_rope, plain, scale=1),
        "indices must hold integers": mla(scale=1, indices=[[0.5]]),
        "indices must have shape .*top_k at least 1": mla(scale=1, indices=np.zeros((1, 0), int)),
        "must be a KVCache, got LatentCache": lambda: jpa.paged_attention(q_rope, cache, batch),
        "source must be a LatentCache": lambda: jpa.copy_pages(cache, [0], [1], plain),
        "latent must have shape": lambda: jpa.write_latent(cache, q_rope[0], q_rope[0], batch),
        "k_rope must be an array": lambda: jpa.write_latent(cache, q_latent[:, 0], None, batch),
        "rope_dim must be at least 0": lambda: jpa.LatentCache.create(**sizes, rope_dim=-1),
        "int8 needs": lambda: jpa.LatentCache.create(**sizes, rope_dim=2, dtype="int8"),
        "rope_pages must have shape": lambda: jpa.LatentCache.from_pages(q_latent, q_rope[:, :1]),
    }


def test_bad_input_names_the_argument():
    for message, call in bad_calls().items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
