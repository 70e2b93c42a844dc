"""`jpa.sample` on logits that are sharded."""

import functools

import jax
import numpy as np
import pytest
from jax import NamedSharding, P

import jax_paged_attn as jpa
from tests.sharding.worker import AUTO, EXPLICIT, make_mesh, on_eight_devices

pytestmark = pytest.mark.slow
SPECS = {"rows": P("data"), "vocab": P(None, "model"), "both": P("data", "model"), "keys": P()}
OPTIONS = {"top_k": np.int32([5, 10**6, 30, 1]), "top_p": np.float32([1, 0.5, 0.9, 1])}
VOCABS = {"histogram": 4100, "bisection": 100}


def operands(search):
    logits = np.random.default_rng(0).normal(0, 2, (4, VOCABS[search])).astype(np.float32)
    return logits, jax.random.split(jax.random.key(0), 4)


@pytest.mark.parametrize("split", SPECS)
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
@pytest.mark.parametrize("search", VOCABS)
@on_eight_devices
@pytest.mark.cases(exhaustive="rows|vocab|keys|bisection|Auto")
def test_sharding_changes_no_token(search, kind, split):
    mesh, (logits, keys) = make_mesh(kind, data=2, model=2), operands(search)
    want = jpa.sample(logits, keys, **OPTIONS)
    if split == "keys":
        keys = jax.device_put(keys, NamedSharding(mesh, P("data")))
    else:
        logits = jax.device_put(logits, NamedSharding(mesh, SPECS[split]))
    got = jpa.sample(logits, keys, **OPTIONS)
    np.testing.assert_array_equal(got.tokens, want.tokens)
    np.testing.assert_allclose(got[1:], want[1:], atol=1e-5)
    if split in ("rows", "both"):
        assert got.tokens.sharding.shard_shape((4,)) == (2,)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
@on_eight_devices
def test_inside_a_shard_map(kind):
    mesh, (logits, keys) = make_mesh(kind, data=2), operands("histogram")
    sample = functools.partial(jpa.sample, top_p=0.9)
    mapped = jax.jit(jax.shard_map(sample, mesh=mesh, in_specs=P("data"), out_specs=P("data")))
    got = mapped(*jax.device_put((logits, keys), NamedSharding(mesh, P("data"))))
    np.testing.assert_array_equal(got.tokens, sample(logits, keys).tokens)
