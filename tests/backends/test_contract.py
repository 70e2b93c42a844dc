"""What `Backend` promises to those who subclass it, and what it takes from their declarations."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_paged_attn as jpa
from jax_paged_attn.backends import XLA, Backend, MosaicTPU, Reference

Q, K, V = np.random.default_rng(0).standard_normal((3, 6, 2, 8), np.float32)
# With 2 rows of padding.
BATCH = jpa.Batch.create([3, 1], [3, 1], [[1], [0]], page_size=4, max_tokens=6)
SINKS = np.array([0.5, -1], np.float32)
SIZES = {"num_pages": 2, "page_size": 4, "num_kv_heads": 2, "head_dim": 8, "dtype": "float32"}


def cache(layer=None, **options):
    return jpa.write_kv(jpa.KVCache.create(**SIZES | options), K, V, BATCH, layer)


def gradients(backend):
    def loss(q, k, v, sinks):
        return (jpa.ragged_attention(q, k, v, BATCH, sinks=sinks, implementation=backend) * V).sum()

    return jax.jit(jax.grad(loss, argnums=(0, 1, 2, 3)))(Q, K, V, SINKS)


@pytest.fixture(scope="module")
def expected():
    return gradients("reference")


def assert_close(got, want, factor=1):
    for x, y in zip(got, want, strict=True):
        np.testing.assert_allclose(x, factor * y, atol=1e-5)


@dataclasses.dataclass(frozen=True)
class SmallBlocksForDecode(Backend):
    """The one in docs/backends.md."""

    supported_options = frozenset({"local_window_size", "sinks"})

    def extend(self, call):
        return XLA().extend(call)

    def decode(self, call):
        return XLA(block_kv=64).decode(call)


@dataclasses.dataclass(frozen=True)
class Opaque(Backend):
    """JAX cannot see through it, as it cannot through a kernel."""

    supported_options = frozenset({"sinks"})

    def extend(self, call):
        return jax.lax.stop_gradient(Reference().extend(call))

    def backward(self, call, result, cotangents):
        return XLA().backward(call, result, cotangents)


class Ones:
    def mixed(self, call):
        return jnp.ones_like(call.q), jnp.ones(call.q.shape[:2])


class OverridesMixed(XLA):
    mixed = Ones.mixed


class MixesIn(Ones, XLA):
    pass


@pytest.mark.parametrize("kind", [OverridesMixed, MixesIn])
def test_a_subclass_that_overrides_mixed_does_not_leak_its_padding_rows(kind):
    out, lse = jpa.paged_attention(Q, cache(), BATCH, return_lse=True, implementation=kind())
    assert out[:, 0, 0].tolist() == [1, 1, 1, 1, 0, 0]
    assert lse[4:, 0].tolist() == [-np.inf] * 2


def test_a_backend_that_delegates_has_gradients(expected):
    assert_close(gradients(SmallBlocksForDecode()), expected)


def test_a_backend_that_lists_only_alibi_slopes_is_refused_sqrt_alibi():
    class Linear(SmallBlocksForDecode):
        supported_options = frozenset({"alibi_slopes"})

    options = {"alibi_slopes": [1, 2], "implementation": Linear()}
    assert jpa.backends.explain(Q, cache(), BATCH, **options, sqrt_alibi=False)["custom"] is None
    with pytest.raises(NotImplementedError, match="supported_options lack sqrt_alibi"):
        jpa.paged_attention(Q, cache(), BATCH, **options, sqrt_alibi=True)


def test_a_capability_lasts_until_a_method_is_overridden_and_may_be_declared_again():
    class Tuned(XLA):
        def unsupported(self, call):
            return None

    class Promises(OverridesMixed):
        capabilities = jpa.backends.Capabilities(zeroes_padding=True)

    assert Tuned.capabilities == XLA.capabilities != OverridesMixed.capabilities
    out = jpa.paged_attention(Q, cache(), BATCH, implementation=Promises())
    assert out[:, 0, 0].tolist() == [1] * 6  # It is taken at its word.
    with pytest.raises(TypeError, match="capabilities must be a Capabilities"):
        type("Wrong", (XLA,), {"capabilities": {"zeroes_padding"}})


def test_an_override_of_extend_is_differentiated_and_not_given_its_parents_backward(expected):
    class Doubled(XLA):
        def extend(self, call):
            out, lse = super().extend(call)
            return 2 * out, lse

    assert_close(gradients(Doubled()), expected, factor=2)


def test_an_override_that_jax_cannot_differentiate_keeps_its_parents_backward(expected):
    class Looping(XLA):
        def extend(self, call):
            q = jax.lax.while_loop(lambda q: jnp.isinf(q).any(), jnp.zeros_like, call.q)
            return Reference().extend(dataclasses.replace(call, q=q))

    with pytest.warns(UserWarning, match="cannot differentiate Looping.extend"):
        assert_close(gradients(Looping()), expected)


def test_an_override_that_sets_an_option_with_no_gradient_is_refused():
    class Scaled(XLA):
        def extend(self, call):
            return super().extend(call.replace(q_scale=jnp.full(2, 3.0)))

    with pytest.raises(NotImplementedError, match="gives no gradient for q_scale"):
        gradients(Scaled())


def test_a_mixin_without_a_backward_hides_no_other():
    class Logs(Backend):
        def extend(self, call):
            return super().extend(call)

    class Logged(Logs, Opaque):
        pass

    assert Logged.backward is not Backend.backward


def test_a_borrowed_backward_runs_in_a_users_shard_map():
    mesh, heads = jax.sharding.Mesh(jax.devices()[:1], ("x",)), jax.P(None, "x")

    @jax.shard_map(mesh=mesh, in_specs=heads, out_specs=heads)
    def attend(q):
        return jpa.ragged_attention(q, q, q, BATCH, implementation=Opaque())

    assert jax.eval_shape(jax.grad(lambda q: attend(q).sum()), Q).shape == Q.shape


def test_a_backends_own_backward_is_used(expected):
    assert_close(gradients(Opaque()), expected)


def test_the_default_backward_differentiates_extend(expected):
    class ByDefault(Opaque):
        def backward(self, call, result, cotangents):
            return Reference().backward(call, result, cotangents)

    assert_close(gradients(ByDefault()), expected)


def test_a_backward_that_leaves_out_a_gradient_is_refused():
    class Forgetful(Opaque):
        def backward(self, call, result, cotangents):
            pages = call.raw_pages()
            return {"q": call.q, "k": pages.k, "v": pages.v}

    with pytest.raises(NotImplementedError, match="gives no gradient for sinks"):
        gradients(Forgetful())


def test_a_backend_that_delegates_runs_in_a_users_shard_map():
    mesh, pages = jax.sharding.Mesh(jax.devices()[:1], ("x",)), cache()

    @jax.shard_map(mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    def attend(q):
        return jpa.paged_attention(q, pages, BATCH, implementation=SmallBlocksForDecode())

    assert jax.eval_shape(attend, Q).shape == Q.shape


def test_a_backend_reaches_the_raw_pages_of_its_layer():
    class FirstValue(Backend):
        def extend(self, call):
            pages, (_, heads, dim) = call.raw_pages(), call.q.shape
            rows = pages.v[pages.page_table[call.batch.seq_ids, 0], 0, : heads * dim]
            return rows.reshape(call.q.shape) * pages.v_scale[:, None], None

    stacked = cache(layer=1, num_layers=2, v_scale=[[1, 1], [2, 4]])
    out = jpa.paged_attention(Q, stacked, BATCH, layer=1, implementation=FirstValue())
    np.testing.assert_array_equal(out[:4], V[[0, 0, 0, 3]])


class Negates(XLA):
    def write(self, call):
        return super().write(dataclasses.replace(call, rows=tuple(-x for x in call.rows)))


def test_a_backends_own_write_is_used():
    written = jpa.write_kv(cache(), K, V, BATCH, implementation=Negates())
    np.testing.assert_array_equal(jpa.read_kv(written, BATCH, 0)[1], -V[:3])


@pytest.mark.parametrize(
    ("backend", "sizes", "reason"),
    [
        (MosaicTPU(interpret=True), {}, None),
        (MosaicTPU(interpret=True), {"dtype": "float16"}, "the cache is float16"),
        (MosaicTPU(interpret=True), {"page_size": 8}, "page_size is 8, not a multiple of 16"),
        (XLA(), {}, "it has no write kernel"),
        (Negates(), {}, None),  # What its parent says of its own write is not inherited.
    ],
)
def test_explain_says_when_a_backend_writes_by_scatter(backend, sizes, reason):
    pages = jax.eval_shape(lambda: jpa.KVCache.create(**SIZES | {"page_size": 16} | sizes))
    batch = jpa.Batch.create([6], [6], [[0]], page_size=pages.page_size)
    answers = jpa.backends.explain(Q, pages, batch, implementation=backend)
    assert answers.scatter_writes.get(backend.name) == reason
    assert (f"{backend.name} writes by XLA's scatter: {reason}" in str(answers)) == bool(reason)
    assert list(answers) == ["mosaic_tpu", "mosaic_gpu", "xla", "reference"]
    assert answers["xla"] is None
    assert jax.tree.map(str, answers) == dict(answers)
