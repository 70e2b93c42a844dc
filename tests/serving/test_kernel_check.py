"""Warm-up's check of the attention calls that an engine's steps make."""

import dataclasses
import itertools
import types
from collections.abc import Callable

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jax_paged_attn as jpa
from jax_paged_attn.backends import call as call_module
from jax_paged_attn.backends import dispatch
from jax_paged_attn.serving import core
from jax_paged_attn.serving.checks import kernel_check
from tests.conftest import emulated
from tests.diagnostics.test_check import H100, LostWrite, needs_gpu_kernels
from tests.emulator.backend import recording_launches
from tests.serving.toy import Toy, make_engine


@dataclasses.dataclass(frozen=True)
class OneKeyShort(jpa.backends.Reference):
    when: Callable = lambda call: True

    def extend(self, call):
        batch = dataclasses.replace(call.batch, kv_lens=call.batch.kv_lens - self.when(call))
        return super().extend(dataclasses.replace(call, batch=batch))


class Direct(nnx.Module):
    """Has none of our layers: `attend(x, cache, batch)` calls the operations itself."""

    def __init__(self, attend, create=jpa.KVCache.create, dim=8, **cache):
        self.embed = nnx.Embed(10, dim, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
        cache = cache or {"num_kv_heads": 1, "head_dim": dim}
        self.attend, self.create = attend, lambda **sizes: create(**cache | sizes)

    def init_caches(self, **sizes):
        return self.create(**sizes)

    def __call__(self, token_ids, cache, batch):
        out, cache = self.attend(self.embed(token_ids)[:, None], cache, batch)
        return out[:, 0], cache

    def logits(self, hidden):
        return self.embed.attend(hidden)


def plain(implementation, writer=None, **options):
    def attend(x, cache, batch):
        cache = jpa.write_kv(cache, x, x, batch, implementation=writer or implementation)
        return jpa.paged_attention(x, cache, batch, implementation=implementation, **options), cache

    return attend


def small_engine(model, **options):
    return make_engine(model, **{"max_num_seqs": 1} | options)


def calls_of(engine, embed_dim=None):
    return kernel_check.distinct_calls(engine._loop.runner.trace_calls(embed_dim))


def check_kernels(engine):
    engine._core.check_kernels(None)


def assert_found(engine, described):
    with pytest.raises(RuntimeError, match=f"away from the reference.*{described}"):
        check_kernels(engine)


def test_warm_up_checks_the_kernels_on_an_accelerator(monkeypatch, capsys, compilations):
    gpu = types.SimpleNamespace(platform="gpu")
    monkeypatch.setattr(core, "find_target", lambda *_: gpu)
    wrong = small_engine(Direct(plain(OneKeyShort())))
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"away from the reference.*OneKeyShort"):
            wrong.warmup()
    right = small_engine(Direct(plain("reference")))
    right.warmup()
    assert "2/2" in capsys.readouterr().err
    compilations.clear()
    monkeypatch.setattr(core, "check_kernels", None)
    right.warmup()
    assert compilations == []


def test_a_fault_above_64_rows_is_found():
    model = Direct(plain(OneKeyShort(lambda call: call.batch.cu_q_lens[-1] > 64)))
    engine = small_engine(model, max_num_batched_tokens=128, num_pages=32)
    # Those are all that matter here, and each smaller shape would cost two compilations.
    del engine._loop.runner._shapes[:-1]
    assert_found(engine, "128 rows in mixed mode")


@pytest.mark.parametrize(
    ("when", "options", "cache_options", "described"),
    [
        (lambda call: call.batch.mode == "decode", {}, {}, "decode mode"),
        (lambda call: call.sinks is not None, {"sinks": [0.0]}, {}, "sinks"),
        (lambda call: call.cache.dtype.itemsize == 1, {}, {"dtype": "float8_e5m2"}, "float8_e5m2"),
    ],
    ids=["decode", "option", "8-bit cache"],
)
def test_a_fault_in_one_kind_of_call_is_found(when, options, cache_options, described):
    model = Direct(plain(OneKeyShort(when), **options))
    assert_found(small_engine(model, cache_options=cache_options), described)


def test_a_fault_with_latents_is_found():
    def attend(x, cache, batch):
        cache = jpa.write_latent(cache, x[:, 0], x[:, 0, :4], batch)
        backend = OneKeyShort(lambda call: bool(call.latent))
        return jpa.mla_attention(
            x, x[..., :4], cache, batch, scale=1, implementation=backend
        ), cache

    assert_found(
        small_engine(Direct(attend, jpa.LatentCache.create, latent_dim=8, rope_dim=4)), "latent"
    )


@pytest.mark.slow
@pytest.mark.core
@pytest.mark.parametrize("backend", ["mosaic_tpu", *emulated("sm_90a")], indirect=True)
def test_the_real_kernels_pass(backend):
    """At more rows than a replay fills, which on Hopper takes two consumers."""
    model = Direct(plain(backend, sliding_window=70), dim=64)
    sizes = {"max_num_batched_tokens": 640, "max_num_seqs": 4, "max_model_len": 128}
    engine = small_engine(model, page_size=32, num_pages=16, **sizes)
    del engine._loop.runner._shapes[:-1]
    with recording_launches() as launches:
        check_kernels(engine)
    threads = {kernel.launch.threads for kernel, *_ in launches}
    assert threads == ({128, 384} if backend.name == "mosaic_gpu" else set())


def test_a_mod_that_random_arrays_do_not_suit_is_no_mismatch():
    def attend(x, cache, batch):
        length = 512 + 0 * x[0, 0, 0].astype(jnp.float32)  # Traced, as a weight is.
        return plain("reference", score_mod=lambda s, at: s / jnp.sqrt(jnp.log(length)))(
            x, cache, batch
        )

    engine = small_engine(Direct(attend))
    del engine._loop.runner._shapes[1:]
    with pytest.warns(UserWarning, match="not checked, since score_mod gives NaN"):
        check_kernels(engine)


def test_a_fault_in_another_backends_write_is_found():
    assert_found(small_engine(Direct(plain("reference", LostWrite()))), "written by LostWrite")


@pytest.mark.slow
def test_a_right_backend_passes_with_arrays_that_the_step_computes():
    def attend(x, cache, batch):
        gain, keys = x[0, 0, 0].astype(jnp.float32), batch.page_table.shape[1] * batch.page_size
        options = {
            "sliding_window": 5000,
            "alibi_slopes": gain[None],
            "mask": jnp.ones((len(x), keys), bool),
            "bias": jnp.zeros((len(x), 1, keys), x.dtype),
            "score_mod": lambda scores, at: scores * gain,
            "implementation": "reference",
        }
        cache = jpa.write_kv(cache, x, x, batch, layer=2)
        out = jpa.shared_prefix_attention(x, cache, batch, batch.kv_lens[0] * 0, layer=2, **options)
        return out + jpa.ragged_attention(x, x, x, batch, implementation="reference"), cache

    engine = small_engine(Direct(attend, num_kv_heads=1, head_dim=8, num_layers=3))
    assert [call.consecutive_pages for *_, call in calls_of(engine)] == [False, True] * 2
    check_kernels(engine)


def test_a_backend_with_collectives_is_left_unchecked_with_a_warning():
    class Summing(jpa.backends.Reference):
        def extend(self, call):
            return jax.lax.psum(call.q, "x"), None

    mesh = jax.sharding.Mesh(jax.devices()[:1], ("x",))
    attend = jax.shard_map(plain(Summing()), mesh=mesh, in_specs=jax.P(), out_specs=jax.P())
    with pytest.warns(UserWarning, match="Summing.* is not checked, since it needs its shard_map"):
        check_kernels(small_engine(Direct(attend)))


def test_calls_are_seen_through_a_jitted_function_that_was_traced_before():
    model = Direct(jax.jit(plain("reference")))
    assert [len(calls_of(small_engine(model))) for _ in range(2)] == [2, 2]


def test_layers_are_checked_once_for_each_set_of_options():
    def attend(x, cache, batch):
        for window, step in itertools.product([None, 4, 4], [2, 2, 3]):
            options = {"sliding_window": window, "mask_mod": lambda at, n=step: at.kv_pos % n == 0}
            jpa.paged_attention(x, cache, batch, **options)
        return x, cache

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dispatch, "_infer_everywhere", lambda _, call: call.q)  # To save its trace.
        calls = calls_of(small_engine(Direct(attend)))
    assert [len(call.q) for *_, call in calls] == [1] * 4 + [8] * 4


def test_steps_with_embeddings_are_checked_too():
    class SeesImagesWhole(Toy):
        def __call__(self, token_ids, caches, batch, *, embeds=None, embed_mask=None):
            x, cache = self.layers[0](
                self.embed(token_ids), caches[0], batch, is_causal=embeds is None
            )
            return x, [cache, caches[1]]

    calls = calls_of(small_engine(SeesImagesWhole()), embed_dim=16)
    assert [call.is_causal for *_, call in calls] == [True, True, False]


@needs_gpu_kernels
def test_on_hopper_ten_shapes_are_three_checks(monkeypatch):
    monkeypatch.setattr(call_module, "target_of", lambda *_: H100)
    monkeypatch.setattr(dispatch, "_infer_everywhere", lambda _, call: call.q)
    sizes = {"page_size": 64, "max_num_seqs": 32, "max_num_batched_tokens": 512}
    calls = calls_of(make_engine(Direct(plain(None), dim=64), **sizes, num_pages=64))
    assert [
        (len(call.q), [backend._config(x, decode=d).consumers for x, d in backend._launches(call)])
        for backend, _, call in calls
    ] == [(32, [1]), (64, [1]), (512, [2, 1])]
    (lengths,) = kernel_check.batches_for(calls[-1][-1])
    assert max(q_len for q_len, _ in lengths) > 256 and max(kv_len for _, kv_len in lengths) > 2048
