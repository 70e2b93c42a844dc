"""`check_backend`: what it reaches, the faults that it finds, and what it says that it skipped."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_paged_attn as jpa
from jax_paged_attn.backends import call as call_module
from jax_paged_attn.backends import tiled
from jax_paged_attn.backends.call import OPTIONS, max_kv_len
from jax_paged_attn.backends.target import Target
from jax_paged_attn.comparison.compare import worst_error
from jax_paged_attn.diagnostics import check
from jax_paged_attn.diagnostics.cases import CASES, COMBINED_CASES
from pallas_kernels import compat
from pallas_kernels.formats import EIGHT_BIT
from pallas_kernels.gpu.plan import FEWEST_KEYS
from tests.conftest import make_backend

H100 = Target("gpu", "NVIDIA H100 80GB HBM3", "9.0", 132)
L4 = Target("gpu", "NVIDIA L4", "8.9", 58)
T4 = Target("gpu", "Tesla T4", "7.5", 40)
V5E = Target("tpu", "TPU v5 lite")
needs_gpu_kernels = pytest.mark.skipif(not compat.HAS_GPU_KERNELS, reason="needs jax 0.11.2")


def case_named(start, cases=CASES):
    return next(case for case in cases if case.name.startswith(start))


def plan_on(target, monkeypatch, implementation=None):
    """The runs and the skips."""
    monkeypatch.setattr(check, "find_target", lambda: target)
    monkeypatch.setattr(call_module, "target_of", lambda *_: target)
    steps = check.plan(implementation)
    return ([x for x in steps if isinstance(x, kind)] for kind in (check.Run, check.Skipped))


def launches(runs, name):
    return [
        (call, "decode" if decode else "prefill", backend._config(call, decode=decode))
        for case, backend in runs
        if backend.name == name
        for call, decode in backend._launches(case.call())
    ]


@pytest.mark.parametrize("cases", [CASES, COMBINED_CASES], ids=["separate", "combined"])
def test_the_cases_hold_every_option_and_dtype(cases):
    calls = [case.call() for case in cases]
    assert frozenset().union(*(call.options for call in calls)) == OPTIONS
    assert {call.sqrt_alibi for call in calls if call.alibi_slopes is not None} == {False, True}
    assert {call.cache.dtype for call in calls if call.cache.storage.k_scale is not None} == {
        *EIGHT_BIT
    }
    assert {call.q.dtype.name for call in calls} == {"bfloat16", "float16", "float32"}
    assert {str(call.out_dtype) for call in calls} == {"None", "int8", "float8_e4m3fn"}
    for flag in "is_causal", "return_lse", "stacked", "shared_prefix", "batch_invariant", "ragged":
        assert {getattr(case, flag) for case in cases} == {False, True}, flag


@needs_gpu_kernels
def test_every_hopper_kernel_is_reached(monkeypatch):
    runs, skips = plan_on(H100, monkeypatch)
    assert [skip.case for skip in skips] == ["float32", "latents chosen by indices"]
    reached = launches(runs, "mosaic_gpu")
    kinds = {(k, c.consumers, bool(x.latent), x.cache.dtype.name) for x, k, c in reached}
    sixteen, eight = ["bfloat16", "float16"], [dtype.name for dtype in EIGHT_BIT]
    assert kinds >= {
        *(("decode", 1, False, dtype) for dtype in sixteen + eight),
        ("prefill", 1, False, "bfloat16"),
        *(("prefill", 2, False, dtype) for dtype in sixteen + eight),
        *(("prefill", 2, True, dtype) for dtype in ("bfloat16", eight[0])),  # It decodes too.
    }
    keys = [max_kv_len(call) for call, kernel, _ in reached if kernel == "decode"]
    assert min(keys) < 2 * FEWEST_KEYS <= max(keys)  # Without and with split keys.
    for kernel, consumers in ("decode", 1), ("prefill", 2):
        options = [x.options for x, k, c in reached if (k, c.consumers) == (kernel, consumers)]
        assert frozenset().union(*options) >= {*case_named("window").options}
    assert frozenset().union(*(call.options for call, *_ in reached)) == OPTIONS - {"indices"}
    assert any(call.prefix_len is not None for call, *_ in reached)
    assert any(backend.batch_invariant for _, backend in runs)


def test_every_tpu_kernel_is_reached(monkeypatch):
    runs, skips = plan_on(V5E, monkeypatch)
    refused = ["per-token scales", "float16, without an LSE", "latents chosen by indices"]
    assert [skip.case for skip in skips] == refused
    reached = launches(runs, "mosaic_tpu")
    kinds = {(kernel, bool(call.latent), call.cache.dtype.name) for call, kernel, _ in reached}
    dtypes = ["bfloat16", "float32", *(dtype.name for dtype in EIGHT_BIT)]
    for kernel in "decode", "prefill":
        assert kinds >= {(kernel, False, dtype) for dtype in dtypes}
        assert kinds >= {(kernel, True, "bfloat16"), (kernel, True, "float8_e4m3fn")}
    assert frozenset().union(*(call.options for call, *_ in reached)) == OPTIONS - {
        "indices",
        "token_scales",
    }

    from pallas_kernels.tpu import write

    written = set()
    monkeypatch.setattr(write, "write", lambda pools, *_, **__: written.add(dtype) or pools)
    for call in {x.cache.dtype: x for x, *_ in reached}.values():
        pools, dtype = (call.cache.storage.k, call.cache.storage.v), call.cache.dtype.name
        arguments = pools, pools, call.batch.slots
        backend, form = jpa.backends.MosaicTPU(), call.cache.storage.format
        jax.eval_shape(
            lambda *x, b=backend, form=form: b.write(jpa.backends.WriteCall(*x, V5E, form)),
            *arguments,
        )
    assert written == {*dtypes}


@needs_gpu_kernels
def test_a_refused_case_says_why_and_falls_back_only_by_default(monkeypatch):
    runs, skips = plan_on(L4, monkeypatch)
    reasons = {skip.case: skip.reason for skip in skips}
    assert reasons["latents"] == "latent attention needs a Hopper GPU"
    assert {case.name for case, backend in runs if backend.name == "xla"} == {*reasons}

    runs, skips = plan_on(L4, monkeypatch, "mosaic_gpu")
    assert {backend.name for _, backend in runs} == {"mosaic_gpu"}
    assert {skip.case for skip in skips} == {*reasons} and len(runs + skips) == len(CASES)


def test_on_a_t4_xla_is_checked_in_place_of_the_kernels(monkeypatch):
    runs, skips = plan_on(T4, monkeypatch)
    assert [(case, x.name) for case, x in runs] == [(case, "xla") for case in COMBINED_CASES]
    ((case, backend, reason),) = skips
    assert (case, backend) == ("every case", "mosaic_gpu") and "is 7.5" in reason
    with pytest.raises(NotImplementedError, match=r"mosaic_gpu cannot serve any case.* is 7.5"):
        next(jpa.diagnostics.check_backend("mosaic_gpu"))


@dataclasses.dataclass(frozen=True)
class Modest(jpa.backends.Backend):
    """A user's backend. Its loop has no gradient, and it refuses in both of the ways."""

    supported_options = frozenset({"sinks"})

    def unsupported(self, call):
        return None if call.is_causal else "it is causal only"

    def extend(self, call):
        if call.cache.dtype.itemsize == 1:
            raise NotImplementedError("no 8-bit caches")
        q = jax.lax.while_loop(lambda q: jnp.isinf(q).any(), jnp.zeros_like, call.q)
        return jpa.backends.Reference().extend(dataclasses.replace(call, q=q))


def test_a_users_backend_is_checked_on_what_it_takes(monkeypatch):
    names = "window", "non-causal", "float8_e5m2", "latents", "ragged gradients"
    monkeypatch.setattr(check, "CASES", [case_named(name) for name in names])
    with pytest.warns(UserWarning, match="custom was not checked on") as warned:
        (finding,) = jpa.diagnostics.check_backend(Modest())
    case, backend, error = finding
    assert finding.passed and 0 < error < 1 and backend == "custom"
    assert case.endswith(
        "without alibi_slopes, local_window_size, logits_soft_cap, mask_mod, score_mod"
    )
    for reason in "causal only", "no 8-bit caches", "lack latent", "cannot differentiate":
        assert reason in str(warned[0].message)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_xla_passes():
    skips = []
    findings = list(jpa.diagnostics.check_backend("xla", on_skip=skips.append))
    assert [x.case for x in findings if x.passed] == [case.name for case in COMBINED_CASES]
    assert skips == []


@pytest.mark.slow
def test_without_a_fault_the_cases_that_find_them_pass():
    for name in sorted({name for name, _ in FAULTS.values()}):
        assert check.run(case_named(name), jpa.backends.Reference()).passed, name


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.parametrize("name", ["mosaic_tpu", "mosaic_gpu", "emulated-sm_90a"])
def test_the_kernels_pass(name):
    findings = list(jpa.diagnostics.check_backend(make_backend(name), on_skip=print))
    assert len(findings) >= len(CASES) - 4 and [x for x in findings if not x.passed] == []


@dataclasses.dataclass(frozen=True)
class Misreading(jpa.backends.Reference):
    change: Callable = None

    def extend(self, call):
        out, lse = super().extend(dataclasses.replace(call, **self.change(call)))
        return out.astype(call.result_dtype), lse


def without(name, value=None):
    return lambda _: {name: value}


def cache_with(**changes):
    def change(call):
        fields = {name: f(getattr(call.cache.storage, name)) for name, f in changes.items()}
        return {"cache": jpa.KVCache(dataclasses.replace(call.cache.storage, **fields))}

    return change


# For each fault: the case that must find it, and how the backend misreads the call.
FAULTS = {
    "local_window_size": ("window", without("local_window_size", (149, 20))),
    "logits_soft_cap": ("window", without("logits_soft_cap", 3.1)),
    "alibi_slopes": ("window", lambda call: {"alibi_slopes": call.alibi_slopes[::-1]}),
    "sinks": ("window", lambda call: {"sinks": call.sinks[::-1]}),
    "score_mod": ("window", without("score_mod")),
    "mask_mod": ("window", without("mask_mod")),
    "is_causal": ("non-causal", without("is_causal", True)),
    "the window's right": ("non-causal", without("local_window_size", (150, 21))),
    "sqrt_alibi": ("non-causal", without("sqrt_alibi", False)),
    "mask": ("non-causal", lambda call: {"mask": call.mask.at[:, 128].set(True)}),
    "bias": ("non-causal", lambda call: {"bias": call.bias[:, :1]}),
    "q_scale": ("float8_e4m3fn", lambda call: {"q_scale": call.q_scale[::-1]}),
    "output_scale": ("float8_e4m3fn", lambda call: {"output_scale": call.output_scale * 1.03}),
    "k_scale": ("int8", cache_with(k_scale=jnp.flip)),
    "v_scale": ("int8", cache_with(v_scale=jnp.flip)),
    "token_scales": ("per-token", cache_with(token_scales=lambda x: jnp.roll(x, 1, axis=-1))),
    "float8's last bit": ("float8_e5m2", cache_with(v=lambda bits: bits & 0xFE)),
    "layer": ("float8_e5m2", without("layer", 0)),
    "latent": ("latents", lambda call: {"q": call.q.at[..., -1].set(0)}),
    "indices": ("latents chosen", lambda call: {"indices": call.indices[:, 1:]}),
    "dropout_rate": ("ragged, with", lambda call: {"dropout_seeds": call.dropout_seeds + 1}),
}


def test_every_option_has_a_planted_fault():
    assert FAULTS.keys() >= OPTIONS


@pytest.mark.parametrize(
    "fault", [x if x in OPTIONS else pytest.param(x, marks=pytest.mark.slow) for x in FAULTS]
)
@pytest.mark.cases(slow="alibi|sinks|mask|bias|scale|indices|dropout")
def test_a_fault_in_an_option_is_found(fault):
    name, change = FAULTS[fault]
    assert not check.run(case_named(name), Misreading(change)).passed


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_no_option_hides_anothers_fault_in_the_combined_cases(fault):
    own = {"latent": "decode only", "indices": "indices", "dropout_rate": "ragged"}
    own["token_scales"] = "per-token"
    own["float8's last bit"] = "indices"
    case = case_named(own.get(fault, "options"), COMBINED_CASES)
    assert not check.run(case, Misreading(FAULTS[fault][1])).passed


class LastKeyLostInDecode(jpa.backends.XLA):
    def _decode_kernel(self, call, old, pages, seqs, variant):
        seqs = seqs._replace(kv_len=seqs.kv_len - (seqs.kv_len > 512))
        return super()._decode_kernel(call, old, pages, seqs, variant)


class RowsLostInPrefill(jpa.backends.XLA):
    def _prefill_kernel(self, call, *operands):
        result = super()._prefill_kernel(call, *operands)
        return result._replace(out=result.out.at[64].set(result.out[0]))


class PrefixUnread(jpa.backends.Reference):
    def extend(self, call):
        unshared = jax.tree_util.Partial(lambda n, at: at.kv_pos >= n, call.prefix_len)
        return super().extend(dataclasses.replace(call, mask_mod=unshared))


class LostWrite(jpa.backends.Reference):
    def write(self, call):
        return super().write(dataclasses.replace(call, slots=call.slots.at[5].set(-1)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "name"),
    [
        (LastKeyLostInDecode(), "decode only"),
        (RowsLostInPrefill(batch_invariant=True), "batch_invariant"),
        (PrefixUnread(), "a shared prefix"),
        (LostWrite(), "prefill, decode"),
        (LostWrite(), "int8"),
    ],
    ids=lambda x: x if isinstance(x, str) else type(x).__name__,
)
def test_a_fault_in_a_kernel_is_found(backend, name):
    assert not check.run(case_named(name), backend).passed


@pytest.mark.slow
def test_a_fault_in_the_backward_pass_is_found(monkeypatch):
    def backward(*operands, right=tiled.backward):
        grads = right(*operands)
        return grads._replace(k=grads.k * 1.05)

    monkeypatch.setattr(tiled, "backward", backward)
    # With these blocks no other test has traced it, or will find the wrong trace.
    assert not check.run(case_named("ragged gradients"), jpa.backends.XLA(block_q=47)).passed


@pytest.mark.parametrize(
    ("dtype", "got", "right", "wrong"),
    [("int8", 127, 300, 126.4), ("float8_e4m3fn", 2, 2.12, 2.14), ("float8_e4m3fn", 0, 9e-4, 0.02)],
)
def test_an_8_bit_output_may_be_rounded_and_saturated_but_no_more(dtype, got, right, wrong):
    errors = [worst_error(np.array([got], jnp.dtype(dtype)), [x], 0.01) for x in (right, wrong)]
    assert errors[0] == 0 and errors[1] > 1
