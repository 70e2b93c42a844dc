"""The cache, and what writes by scatter and copies do to it."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_paged_attn as jpa

pytestmark = pytest.mark.every_jax

DTYPES = [jnp.bfloat16, jnp.float16, jnp.float32]


def numbered(pages=4, dtype=jnp.float32, layers=()):
    """Pages of 4 slots, in which K holds the slot's number and V minus that."""
    k = np.arange(np.prod([*layers, pages, 4])).reshape(*layers, pages, 4, 1, 1) * np.ones((2, 3))
    return jpa.KVCache.from_pages(k.astype(dtype), -k[..., :2].astype(dtype), "NHD")


def slots_of(cache):
    k, v = (np.asarray(x, np.float64) for x in cache.to_pages("NHD"))
    np.testing.assert_array_equal(k[..., :2], -v)
    return k[..., 0, 0].ravel().tolist()


def rows(values):
    k = np.array(values, np.float32)[:, None, None] * np.ones((2, 3), np.float32)
    return k, -k[..., :2]


@pytest.fixture(params=["eager", "donated"])
def write(request):
    return jpa.write_kv if request.param == "eager" else jax.jit(jpa.write_kv, donate_argnums=0)


def traced_batch(*arrays, **options):
    return jax.jit(lambda *x: jpa.Batch.from_arrays(*x, page_size=4, **options))(
        *map(np.array, arrays)
    )


def test_create():
    cache = jpa.KVCache.create(
        num_pages=5, page_size=16, num_kv_heads=3, head_dim=80, v_head_dim=64
    )
    k, v = cache.to_pages()
    assert (k.shape, v.shape, k.dtype) == ((5, 3, 16, 80), (5, 3, 16, 64), jnp.bfloat16)
    assert not k.any() and not v.any()
    assert cache.nbytes == sum(leaf.nbytes for leaf in jax.tree.leaves(cache))
    assert "num_pages=5, page_size=16" in repr(cache)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layers", [(), (2,)])
def test_layouts_round_trip(dtype, layers):
    rng = np.random.default_rng(0)
    k, v = (rng.normal(size=(*layers, 5, 3, 4, dim)).astype(dtype) for dim in (7, 6))
    cache = jpa.KVCache.from_pages(k, v)
    assert (cache.num_pages, cache.num_kv_heads, cache.page_size) == (5, 3, 4)
    assert cache.num_layers == (layers[0] if layers else None)
    np.testing.assert_array_equal(cache.to_pages("NHD")[0], k.swapaxes(-2, -3))
    again = jpa.KVCache.from_pages(*cache.to_pages("NHD"), layout="NHD").to_pages()
    assert [np.asarray(x).tobytes() for x in again] == [k.tobytes(), v.tobytes()]


def test_one_array_as_both_k_and_v_can_be_donated():
    pages = jnp.ones((2, 4, 1, 128))
    cache = jax.jit(lambda c: c, donate_argnums=0)(jpa.KVCache.from_pages(pages, pages, "NHD"))
    np.testing.assert_array_equal(cache.to_pages("NHD")[1], pages)


@pytest.mark.parametrize("dtype", DTYPES)
def test_only_real_rows_are_written(write, dtype):
    batch = jpa.Batch.create([2, 0, 1], [5, 3, 1], [[2, 0], [3], [1]], page_size=4, max_tokens=8)
    cache = write(numbered(dtype=dtype), *rows([100, 101, 102, *[np.nan] * 5]), batch)
    want = list(range(16))  # The last slot, where -1 would wrap to, keeps its 15.
    want[11], want[0], want[4] = 100, 101, 102
    assert slots_of(cache) == want


def test_all_padding_changes_nothing(write):
    batch = jpa.Batch.create([], [], [], page_size=4, max_tokens=3)
    assert slots_of(write(numbered(), *rows([np.nan] * 3), batch)) == list(range(16))


def test_the_old_cache_is_unchanged():
    cache = numbered()
    jpa.write_kv(cache, *rows([99]), jpa.Batch.create([1], [1], [[0]], page_size=4))
    assert slots_of(cache) == list(range(16))


def test_given_slots(write):
    batch = jpa.Batch.from_arrays(
        [0, 3], [3], [[0]], page_size=4, max_tokens=4, slots=[9, -5, 2, 7]
    )
    want = list(range(16))
    want[9], want[2] = 100, 102
    assert slots_of(write(numbered(), *rows([100, 101, 102, 103]), batch)) == want


@pytest.mark.parametrize("page", [-1, 4, 2**30, 2**30 + 1, 2**31 - 1])
def test_under_jit_a_bad_page_drops_the_write(page):
    batch = traced_batch([0, 1], [1], [[page]], max_tokens=1)
    cache = jax.jit(jpa.write_kv)(numbered(layers=(2,)), *rows([99]), batch, 0)
    assert slots_of(cache) == list(range(32))


@pytest.mark.parametrize(("layer", "slot"), [(0, 4), (1, 20), (2, None), (-1, None)])
def test_a_write_reaches_only_its_layer(layer, slot):
    batch = jpa.Batch.create([1], [1], [[1]], page_size=4)
    cache = jax.jit(jpa.write_kv)(numbered(layers=(2,)), *rows([99]), batch, layer)
    assert slots_of(cache) == [99 if i == slot else i for i in range(32)]


def test_under_jit_growing_past_the_table_writes_nothing():
    batch = jax.jit(lambda b: b.advance())(jpa.Batch.create([1], [4], [[2]], page_size=4))
    assert slots_of(jax.jit(jpa.write_kv)(numbered(), *rows([99]), batch)) == list(range(16))


def test_writes_round_and_saturate():
    batch = jpa.Batch.create([3], [3], [[0]], page_size=4)
    cache = jpa.write_kv(numbered(dtype=jnp.float16), *rows([1e6, -1e6, 2051.0]), batch)
    assert slots_of(cache)[:3] == [65504, -65504, 2052]


def test_read_kv():
    batch = jpa.Batch.create([1, 0], [2, 6], [[0], [3, 1]], page_size=4)
    k, v = jpa.read_kv(numbered(), batch, 1)
    assert (k[:, 0, 0].tolist(), v.shape) == ([12, 13, 14, 15, 4, 5], (6, 2, 2))
    k, _ = jax.jit(jpa.read_kv)(numbered(layers=(2,)), batch, 1, 1)
    assert k[:, 0, 0].tolist() == [28, 29, 30, 31, 20, 21, 0, 0]


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_copies_read_before_they_write_and_skip_padding(transform):
    src, dst = np.array([0, 1, -1, 2]), np.array([1, 0, 2, -1])
    cache = transform(jpa.copy_pages)(numbered(layers=(2,), dtype=jnp.bfloat16), src, dst)
    assert slots_of(cache)[::4] == [4, 0, 8, 12, 20, 16, 24, 28]


def test_copies_between_pools():
    source = jax.device_put(numbered(pages=8, layers=(2,)), jax.devices("cpu")[0])
    cache = jpa.copy_pages(numbered(layers=(2,)), [7], [0], source=source)
    assert slots_of(cache)[::4] == [28, 4, 8, 12, 60, 20, 24, 28]


def test_under_jit_copies_out_of_range_are_dropped():
    cache = jax.jit(jpa.copy_pages)(numbered(layers=(2,)), np.array([4, 0]), np.array([0, 4]))
    assert slots_of(cache) == list(range(32))


@pytest.mark.parametrize("copy", [jpa.copy_slots, jax.jit(jpa.copy_slots, donate_argnums=0)])
def test_copy_slots_reads_before_it_writes_in_every_layer(copy):
    cache = copy(numbered(2, layers=(2,)), np.array([1, 6, -1, 3]), np.array([6, 1, 0, -1]))
    assert slots_of(cache) == [0, 6, 2, 3, 4, 5, 1, 7, 8, 14, 10, 11, 12, 13, 9, 15]


def test_pages_go_to_pinned_host_memory_and_back():
    pages = np.arange(2 * 3 * 4 * 8, dtype=np.float32).reshape(2, 3, 1, 4, 8)
    cache = jpa.KVCache.from_pages(pages, -pages)
    pinned = jnp.zeros(()).sharding.with_memory_kind("pinned_host")
    host = jax.device_put(jpa.KVCache.from_pages(0 * pages, 0 * pages), pinned)
    host = jpa.copy_pages(host, [2], [1], source=cache)
    assert {x.sharding.memory_kind for x in jax.tree.leaves(host)} == {"pinned_host"}
    back = jpa.copy_pages(cache, [1, -1], [0, 1], source=host)
    np.testing.assert_array_equal(back.to_pages()[1], -pages[:, [2, 1, 2]])


def test_a_pickle_is_the_same_cache_or_is_refused():
    pages = np.arange(8, dtype=np.float32).reshape(1, 1, 2, 4)
    cache = pickle.loads(pickle.dumps(jpa.KVCache.from_pages(pages, pages)))
    np.testing.assert_array_equal(cache.to_pages()[0], pages)
    vars(cache)["_k"] = vars(cache).pop("storage").k
    with pytest.raises(ValueError, match="pickled in another layout"):
        pickle.loads(pickle.dumps(cache))
