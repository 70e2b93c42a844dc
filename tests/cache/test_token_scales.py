"""Scales that are found from the values: for each token and head of a cache, and of an output."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_paged_attn as jpa
from pallas_kernels.formats import largest
from tests.backends.test_conformance import small_blocks
from tests.backends.test_variants import LENGTHS, WIDE
from tests.conftest import emulated, make_backend
from tests.serving.toy import PROMPTS, Toy, greedy, logprobs_after, make_engine
from tests.support import options, oracle
from tests.support.options import EIGHT_BIT
from tests.support.scenario import Scenario, Shapes

PER_TOKEN = {"dtype": "int8", "k_scale": "per_token", "v_scale": "per_token"}
SIZES = {"num_pages": 4, "page_size": 4, "num_kv_heads": 2, "head_dim": 8}
BATCH = jpa.Batch.create([6], [7], [[2, 0]], page_size=4, max_tokens=8)
K, V = np.float32(
    np.random.default_rng(0).normal(size=(2, 8, 2, 8))
    * 10.0 ** np.random.default_rng(1).integers(-9, 9, (2, 8, 2, 1))
)


def written(k=K, v=V, layer=None, **changes):
    return jpa.write_kv(jpa.KVCache.create(**SIZES | PER_TOKEN | changes), k, v, BATCH, layer)


def assert_same(got, want):
    jax.tree.map(np.testing.assert_array_equal, got, want)


@pytest.mark.every_jax
@pytest.mark.parametrize(("dtype", "step"), [("int8", 1 / 127), ("float8_e4m3fn", 32 / 448)])
def test_each_head_of_each_token_fills_the_range(dtype, step):
    cache = written(dtype=dtype)
    for got, x, pages in zip(jpa.read_kv(cache, BATCH, 0), (K, V), cache.to_pages(), strict=True):
        peak = abs(x[:6]).max(axis=-1, keepdims=True)
        assert (abs(got[1:] - x[:6]) <= 0.5001 * step * peak).all()
        assert set(abs(np.float32(pages)).max(axis=-1).flat) == {0, largest(cache.dtype)}
    assert np.count_nonzero(cache.k_scale) == 6 * 2  # Padding rows leave none.
    assert cache.nbytes == sum(x.nbytes for x in jax.tree.leaves(cache))


def test_zeros_stay_zeros_and_an_overflow_is_not_hidden():
    k = K.copy()
    k[0, 0], k[1, 0, 3], k[2, 0, 3] = 0, np.inf, np.nan
    got = np.asarray(jpa.read_kv(written(k), BATCH, 0)[0][1:])
    assert not got[0, 0].any() and np.isnan(got[1:3, 0]).all() and np.isfinite(got[:, 1]).all()


@pytest.mark.every_jax
def test_the_scales_go_wherever_their_tokens_go():
    cache = written(layer=1, num_layers=2)
    want = jpa.read_kv(cache, BATCH, 0, 1)
    empty = jpa.KVCache.create(**SIZES | PER_TOKEN, num_layers=2)
    copied = jpa.copy_pages(empty, [2, 0], [1, 3], source=cache)
    assert_same(jpa.read_kv(copied, BATCH.with_page_table([[1, 3]]), 0, 1), want)
    moved = jpa.copy_slots(cache, [9, 2], [2, 9])
    order = np.array([0, 6, 2, 3, 4, 5, 1])
    assert_same(jpa.read_kv(moved, BATCH, 0, 1), tuple(x[order] for x in want))
    loaded = jpa.KVCache.from_pages(*cache.to_pages("NHD"), "NHD", cache.k_scale, cache.v_scale)
    assert_same(loaded, cache)


def conforms(backend, dtype, names=(), shapes=WIDE, lengths=LENGTHS, prefix=None):
    rng = np.random.default_rng(0)
    chosen, plain = options.draw_all(names, rng, shapes), Scenario.random(shapes, lengths)
    meant, q, cache, batch = options.with_token_scales(plain, dtype, chosen, prefix)
    common = {"return_lse": True, "implementation": backend, **chosen}
    if prefix:
        result = jpa.shared_prefix_attention(q, cache, batch, prefix - 5, **common)
    else:
        result = jpa.paged_attention(q, cache, batch, **common)
    oracle.assert_matches(meant, *map(np.asarray, result), **chosen)


BACKENDS = ["reference", "xla", "xla-accelerator", "mosaic_gpu", "mosaic_gpu-8.9"]
BACKENDS += emulated("sm_80", "sm_89", "sm_90a", "sm_100a")
HALF = dataclasses.replace(WIDE, dtype=jnp.float16, page_size=16)
ROOM = {"max_tokens": 80, "max_seqs": 4, "max_kv_len": 512, "pool_tokens": 2048}
CALLS = {
    "int8": {"dtype": "int8"},
    "options": {"dtype": EIGHT_BIT[0], "names": ["sliding", "cap", "sinks", "output_scale"]},
    # Its scales alone would make every weight underflow.
    "float16": {"dtype": "float8_e5m2", "shapes": HALF},
    "prefix": {"dtype": "int8", "names": ["mask", "q_scale"], "prefix": 160},
    "wide": {"dtype": "int8", "shapes": Shapes(4, 1, 256, 128, 256, **ROOM)},
}


@pytest.mark.core
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("backend", BACKENDS, indirect=True)
@pytest.mark.cases(slow="^(?!reference)", exhaustive="^(?!(reference|xla|emulated-sm_90a)-int8)")
def test_attention_against_float64(backend, call):
    # On a GPU the default blocks reach the prefill of two consumers, and the decode of one.
    keeps_blocks = backend.name == "mosaic_gpu" and call != "prefix"
    conforms(backend if keeps_blocks else small_blocks(backend), **CALLS[call])


def test_the_tpu_kernels_and_a_users_backend_refuse():
    class Mine(jpa.backends.Backend):
        extend = jpa.backends.Reference.extend

    for backend, said in (make_backend("mosaic_tpu"), "per-token scales"), (Mine(), "token_scales"):
        with pytest.raises(NotImplementedError, match=said):
            jpa.paged_attention(K, written(), BATCH, implementation=backend)


def test_what_cannot_have_them_is_refused():
    pages, scales = np.zeros((4, 2, 3, 8), np.int8), np.ones((4, 3, 2), np.float32)
    latent = {"num_pages": 1, "page_size": 4, "latent_dim": 8, "rope_dim": 8}
    for said, call in {
        "must both be": lambda: written(v_scale=1.0),
        "is for an 8-bit dtype": lambda: written(dtype="bfloat16"),
        'k_scale must be numbers or "per_token"': lambda: written(k_scale="dynamic"),
        "v_scale cannot be set": lambda: written().with_scales(v_scale=2),
        "only for KVCache.create": lambda: jpa.KVCache.create(**SIZES).with_scales("per_token"),
        "not a LatentCache": lambda: jpa.LatentCache.create(**latent, **PER_TOKEN),
        "k_scale must have shape": lambda: jpa.KVCache.from_pages(pages, pages, "HND", scales),
        "source may differ": lambda: jpa.copy_pages(
            written(), [0], [0], jpa.KVCache.create(**SIZES, dtype="int8", k_scale=1, v_scale=1)
        ),
        "needs an 8-bit out_dtype": lambda: jpa.paged_attention(
            K, written(), BATCH, output_scale="per_token"
        ),
    }.items():
        with pytest.raises(ValueError, match=said):
            call()


@pytest.mark.parametrize("dtype", EIGHT_BIT)
def test_an_output_takes_a_scale_for_each_token(dtype):
    shapes = Shapes(dtype=jnp.float32)
    scenario = Scenario.random(shapes, [(9, 9), (1, 100)])
    given = {"output_scale": "per_token", "out_dtype": dtype, "implementation": "reference"}
    (values, scales), lse = jpa.paged_attention(*scenario.paged(), **given, return_lse=True)
    want, want_lse, _ = oracle.attend_all(scenario)
    peaks = abs(want).max(axis=(1, 2))
    np.testing.assert_allclose(scales * largest(values.dtype), peaks, rtol=1e-5, atol=1e-30)
    np.testing.assert_allclose(lse, want_lse, atol=1e-4)
    step = 1 / 127 if dtype == "int8" else float(jnp.finfo(dtype).eps)
    error = abs(np.float64(values) * np.float64(scales)[:, None, None] - want).max(axis=(1, 2))
    assert values.dtype == dtype and (error <= 0.501 * step * peaks).all()
    assert_same(jpa.paged_attention(*scenario.paged(), **given)[1], scales)


class Quantized(Toy):
    def init_caches(self, **options):
        return [layer.init_cache(**options) for layer in self.layers]


@pytest.mark.exhaustive
def test_an_engine_needs_no_calibration():
    model = Quantized()
    sizes = {"max_num_seqs": 2, "num_pages": 9, "host_cache_bytes": 2**20}
    engine = make_engine(model, cache_options=PER_TOKEN, check_kv=True, **sizes)
    engine.generate([PROMPTS[2]], greedy(1))
    engine.generate([PROMPTS[1]], greedy(5))  # It pushes the first prompt's page out to the host.
    outputs = engine.generate([PROMPTS[2]], greedy(4, n=2))
    assert engine.stats.restored_pages
    assert engine.stats.copied_pages and outputs[0].token_ids == outputs[1].token_ids
    for out in outputs:
        want = logprobs_after(model, PROMPTS[2] + out.token_ids)[len(PROMPTS[2]) - 1 : -1]
        assert 1e-5 < abs(want[range(4), out.token_ids] - out.logprobs).max() < 0.1
