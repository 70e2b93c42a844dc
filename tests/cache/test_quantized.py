"""8-bit caches: rounding, scales and calibration."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_paged_attn as jpa
from pallas_kernels.formats import widen
from tests.conftest import WRITERS
from tests.support.options import EIGHT_BIT

pytestmark = pytest.mark.every_jax

SIZES = {"num_pages": 2, "page_size": 16, "num_kv_heads": 2, "head_dim": 64}


def rows(values):
    return np.float32(values)[:, None, None] * np.ones((2, 64), np.float32)


@pytest.mark.parametrize("backend", WRITERS, indirect=True)
@pytest.mark.parametrize(
    ("dtype", "values", "stored"),
    [
        ("float8_e4m3fn", [448, 465, 1000, -1000], [448, 448, 448, -448]),
        ("float8_e5m2", [57344, 1e5, -np.inf, 1.2], [57344, 57344, -57344, 1.25]),
        ("int8", [1.6, -1.6, 200, -200], [2, -2, 127, -127]),
    ],
)
def test_a_write_rounds_and_saturates(backend, dtype, values, stored):
    cache = jpa.KVCache.create(**SIZES, dtype=dtype, k_scale=1, v_scale=[2, 4])
    batch = jpa.Batch.create([4], [9], [[1]], page_size=16)
    x = rows(values)
    cache = jpa.write_kv(cache, x, x * np.float32([[2], [4]]), batch, implementation=backend)
    for pages in cache.to_pages("NHD"):
        assert pages.dtype == dtype
        np.testing.assert_array_equal(np.float32(pages[1]), rows([0] * 5 + stored + [0] * 7))
    assert jpa.read_kv(cache, batch, 0)[1][5, :, 0].tolist() == [2 * stored[0], 4 * stored[0]]


@pytest.mark.parametrize("dtype", EIGHT_BIT)
def test_it_takes_half_the_bytes_of_bfloat16(dtype):
    narrow = jpa.KVCache.create(**SIZES, dtype=dtype, k_scale=1, v_scale=1)
    assert 2 * narrow.nbytes == jpa.KVCache.create(**SIZES).nbytes
    assert sum(x.nbytes for x in jax.tree.leaves(narrow)) == narrow.nbytes + 16


@pytest.mark.parametrize("dtype", EIGHT_BIT)
def test_widening_by_arithmetic_is_exact_for_every_byte(dtype):
    values = np.arange(256, dtype=np.uint8).view(jnp.dtype(dtype))
    stored = values if dtype == "int8" else values.view(np.uint8)
    np.testing.assert_array_equal(widen(jnp.asarray(stored), values.dtype), np.float32(values))


def test_scales_are_leaves_that_survive_donation(compilations):
    scale, batch = jnp.array([0.5, 2.0]), jpa.Batch.create([1], [1], [[0]], page_size=16)
    write = jax.jit(jpa.write_kv, donate_argnums=0)
    caches = [
        jpa.KVCache.create(**SIZES, dtype=jnp.float8_e4m3fn, k_scale=x, v_scale=x)
        for x in (scale, None, 4.0)
    ]
    first = write(caches[0], rows([8]), rows([8]), batch)
    compilations.clear()
    others = [write(cache, rows([8]), rows([8]), batch) for cache in caches[1:]]
    assert not compilations and scale.tolist() == [0.5, 2]
    stored = [np.float32(x.to_pages()[0][0, :, 0, 0]).tolist() for x in (first, *others)]
    assert stored == [[16, 4], [8, 8], [2, 2]]
    assert jpa.read_kv(first.with_scales(k_scale=1), batch, 0)[0][0, :, 0].tolist() == [16, 4]


def test_a_stacked_cache_has_scales_for_each_layer():
    scales = np.float32([[1, 2], [4, 8]])
    cache = jpa.KVCache.create(**SIZES, dtype="int8", k_scale=scales, v_scale=scales, num_layers=2)
    batch, x = jpa.Batch.create([1], [1], [[0]], page_size=16), rows([16])

    @jax.jit
    def run(layer):
        written = jpa.write_kv(cache, x, x, batch, layer)
        return written, jpa.paged_attention(x, written, batch, layer=layer, return_lse=True)

    written, (out, lse) = run(1)
    assert written.to_pages()[1][:, 0, :, 0, 0].tolist() == [[0, 0], [4, 2]] and (out == 16).all()
    np.testing.assert_allclose(lse, 16 * 16 * 8, rtol=1e-6)


def test_calibration_sees_only_real_rows():
    x = rows([2, -7, np.nan, 1e9]) * np.float32([[1], [0.5]])
    batch = jpa.Batch.unpaged([2], max_tokens=4)
    assert jpa.calibrate_scale(x, jnp.float8_e4m3fn, batch) == np.float32(7 / 448)
    np.testing.assert_allclose(jpa.calibrate_scale(x, "int8", batch, True), [7 / 127, 3.5 / 127])
    assert jpa.calibrate_scale(x, "int8", jpa.Batch.unpaged([0], max_tokens=4)) == 1
