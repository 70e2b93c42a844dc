"""Cost follows the real lengths: nothing on the `xla` path goes over the whole page table."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_paged_attn as jpa
from jax_paged_attn.cache import PageStorage

SEQS, WIDTH = 8, 2**17 + 1  # Every other size is far smaller.
SIZES = {"num_pages": 4, "page_size": 16, "num_layers": 2}
X = np.ones((4, 2, 8), np.float32)


def wide_batch():
    sizes = {"page_size": 16, "max_seqs": SEQS, "max_pages": WIDTH}
    return jpa.Batch.create([3, 1], [19, 17], [[0, 1], [0, 2]], **sizes)


def kv_cache():
    return jpa.KVCache.create(**SIZES, num_kv_heads=2, head_dim=8)


def step(batch, layer):
    cache = jpa.write_kv(kv_cache(), X, X, batch, layer)
    return jpa.paged_attention(X, cache, batch.advance(), layer=layer, implementation="xla")


def shared_prefix(batch, layer):
    return jpa.shared_prefix_attention(X, kv_cache(), batch, 16, layer=layer, implementation="xla")


def sparse(batch, layer):
    keys, latents = (jpa.LatentCache.create(**SIZES, latent_dim=8, rope_dim=n) for n in (0, 8))
    indices = jpa.lightning_index(X, X[..., 0], keys, batch, top_k=4, layer=layer)
    return jpa.mla_attention(X, X, latents, batch, scale=1, indices=indices, layer=layer)


def computed_sizes(jaxpr):
    """Of each operation's results. A loop or a call may hand the table on as it is."""
    for equation in jaxpr.eqns:
        inner = list(jax.extend.core.jaxprs_in_params(equation.params))
        for body in inner:
            yield from computed_sizes(body)
        if not inner and equation.primitive.name not in ("device_put", "stop_gradient"):
            yield from (x.aval.size for x in equation.outvars)


@pytest.mark.parametrize("program", [step, shared_prefix, sparse])
def test_no_operation_computes_an_array_as_wide_as_the_table(program):
    assert max(computed_sizes(jax.make_jaxpr(program)(wide_batch(), 1).jaxpr)) < WIDTH


def test_the_host_copies_no_table_to_check_a_batch_or_to_advance_it():
    batch, cache = wide_batch(), kv_cache()

    def checked():
        jax.eval_shape(lambda: jpa.write_kv(cache, X, X, batch, 0))
        return batch.advance()

    checked()  # Tracing takes memory too, but only once.
    tracemalloc.start()
    try:
        advanced = checked()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < SEQS * WIDTH
    assert advanced.kv_lens[:2].tolist() == [20, 18]


def test_read_kv_gathers_only_the_pages_in_use(monkeypatch):
    gathered, gather = [], PageStorage.gather

    def watched(cache, pages, layer):
        gathered.append(len(pages))
        return gather(cache, pages, layer)

    monkeypatch.setattr(PageStorage, "gather", watched)
    pages = jnp.arange(4 * 16, dtype=jnp.float32).reshape(4, 1, 16, 1)
    k, _ = jpa.read_kv(jpa.KVCache.from_pages(pages, pages), wide_batch(), 1)
    assert k.ravel().tolist() == [*range(16), 32]
    assert gathered == [2]
