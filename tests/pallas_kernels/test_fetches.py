"""Which pages the Pallas kernels copy, counted copy by copy in the interpreters."""

import collections
import types

import jax
import numpy as np
import pytest

import jax_paged_attn as jpa
from tests.support import latents, options, oracle
from tests.support.scenario import Scenario, Shapes

# K is wider than V, which tells their copies apart. No other test has these shapes, or its trace.
SHAPES = Shapes(1, 1, 192, 64, page_size=64, max_tokens=24, max_kv_len=1024, pool_tokens=4096)
pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize("backend", ["mosaic_tpu", "mosaic_gpu"], indirect=True),
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="only an interpreter can count"),
]


@pytest.fixture
def fetched(backend, monkeypatch):
    """How often each page of K has been copied."""
    counts = collections.Counter()

    def note(source):
        if getattr(source, "ref", source).shape == (64, 64, 256):
            page = source.transforms[0].indices[0]
            jax.debug.callback(lambda page: counts.update([int(page)]), page)

    if backend.name == "mosaic_tpu":
        from jax.experimental.pallas import tpu

        def counting(source, *rest, honest=tpu.make_async_copy):
            copy = honest(source, *rest)
            return types.SimpleNamespace(start=lambda: (note(source), copy.start()), wait=copy.wait)

        monkeypatch.setattr(tpu, "make_async_copy", counting)
    else:
        from jax.experimental.pallas import mosaic_gpu as gpu

        def counting(source, *rest, honest=gpu.copy_gmem_to_smem):
            note(source)
            honest(source, *rest)

        monkeypatch.setattr(gpu, "copy_gmem_to_smem", counting)
    return counts


def test_pages_behind_a_window_are_not_fetched(backend, fetched):
    scenario = Scenario.random(SHAPES, [(1, 1000), (20, 900)])
    q, cache, batch = scenario.paged()
    out = jpa.paged_attention(q, cache, batch, sliding_window=150, implementation=backend)
    oracle.assert_matches(scenario, out, None, sliding_window=150)
    jax.effects_barrier()
    table = np.asarray(batch.page_table)
    assert set(fetched) == {*table[0, 850 // 64 : 16], *table[1, 731 // 64 : 15]}
    assert fetched.total() <= 9  # Of the 31 that the sequences have.


def test_a_shared_prefix_is_fetched_once_a_tile(backend, fetched):
    shapes = Shapes(**vars(SHAPES) | {"mode": "decode", "max_tokens": 8})
    scenario = options.with_prefix(Scenario.random(shapes, [(1, 257 + i) for i in range(6)]), 256)
    q, cache, batch = scenario.paged()
    batch = options.share_pages(batch, 256)
    out = jpa.shared_prefix_attention(q, cache, batch, 256, implementation=backend)
    oracle.assert_matches(scenario, out, None)
    jax.effects_barrier()
    assert [fetched[page] for page in np.asarray(batch.page_table)[0, :4]] == [1] * 4


@pytest.mark.exhaustive
def test_a_latent_is_fetched_once_as_key_and_value(backend, fetched):
    """Its pool has the shape that is counted."""
    sizes = {"page_size": 64, "max_tokens": 2, "max_kv_len": 1024, "pool_tokens": 4096}
    scenario = latents.random(latents.shapes(4, 256, mode="decode", **sizes), [(1, 300), (1, 64)])
    result = latents.attend(backend, latents.paged(scenario))
    oracle.assert_matches(scenario, *result, scale=latents.SCALE)
    jax.effects_barrier()
    assert list(fetched.values()) == [1] * 6
