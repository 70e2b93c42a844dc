"""Each chip's tolerances admit the errors of its functions, and not a lost key."""

import dataclasses

import numpy as np
import pytest

from jax_paged_attn.backends.target import Target
from jax_paged_attn.comparison import tolerances
from tests.support import oracle
from tests.support.scenario import Scenario, Shapes

# JAX's bounds for float32 exp2, log, tanh and reciprocal, in units in the last place. A GPU's tanh
# is the kernels' approximate one.
ULPS = {
    "cpu": (1.5, 1.5, 5, 0.5),  # Its exp: exp2 is worse only where weights are negligible.
    "gpu": (69, 1, 4096, 1),
    "v4": (141.5, 4030.5, 1365.5, 198),
    "v5e": (141.5, 4030.5, 1365.5, 198),
    "v5p": (133, 62, 92, 40),
    "v6e": (90, 2.5, 1.5, 1.5),
    "tpu7x": (90, 2.5, 1.5, 1.5),
}
SHAPES = Shapes(q_heads=2, kv_heads=1, dtype=np.float32, max_tokens=1)
each_chip = pytest.mark.parametrize("chip", tolerances.ACCURACY)


def attend_inexactly(scenario, chip, cap=None):
    """Decode in two merged halves, with each function off by its bound, to the same effect."""
    (q,), (k,), (v,) = scenario.q, scenario.k, scenario.v
    exp_ulps, log_ulps, tanh_ulps, reciprocal_ulps = ULPS[chip]

    def off(x, ulps):
        return x + ulps * np.spacing(np.float32(abs(x)))

    def log(x):
        mantissa, exponent = np.frexp(x)
        return off(np.log(2 * mantissa), log_ulps) + (exponent - 1) * np.log(2)

    def softmax(scores, values):
        top = scores.max(axis=-1, keepdims=True)
        weights = off(np.exp(scores - top), exp_ulps)
        total = weights.sum(axis=-1, keepdims=True)
        return (weights[..., None] * values).sum(axis=-2) * off(1 / total, reciprocal_ulps), (
            top + log(total)
        )

    scores = q[0] @ k[:, 0].T / 8
    scores = scores if cap is None else cap * off(np.tanh(scores / cap), tanh_ulps)
    outs, lses = zip(*map(softmax, np.split(scores, 2, axis=1), np.split(v[:, 0], 2)), strict=True)
    out, lse = softmax(np.concatenate(lses, axis=1), np.stack(outs, axis=1))
    return np.float32(out[None]), np.float32(lse.T)


@each_chip
@pytest.mark.parametrize("cap", [None, 2.5, 50])
def test_errors_of_the_tables_size_pass(chip, cap):
    for keys in 2, 30, 1000:
        scenario = Scenario.random(SHAPES, [(1, keys)])
        result = attend_inexactly(scenario, chip, cap)
        oracle.assert_matches(scenario, *result, chip=chip, logits_soft_cap=cap)


@pytest.mark.parametrize(("chip", "cap"), [("v5e", None), ("gpu", 2.5)])
def test_those_errors_would_fail_on_a_cpu(chip, cap):
    scenario = Scenario.random(SHAPES, [(1, 30)])
    with pytest.raises(AssertionError):
        result = attend_inexactly(scenario, chip, cap)
        oracle.assert_matches(scenario, *result, chip="cpu", logits_soft_cap=cap)


@each_chip
@pytest.mark.parametrize(("keys", "cap"), [(1000, None), (500, 2.5)])
def test_one_lost_key_of_average_weight_fails(chip, keys, cap):
    scenario = Scenario.random(SHAPES, [(1, keys)])
    # Every key is the same, so each has the same weight; and each score is large enough to cap.
    same = 5 * np.broadcast_to(scenario.q[0][:, :1], scenario.k[0].shape)
    scenario = dataclasses.replace(scenario, k=[same])
    out, lse, _ = map(np.float32, oracle.attend_all(scenario, logits_soft_cap=cap))
    oracle.assert_matches(scenario, out, lse, chip=chip, logits_soft_cap=cap)

    short = dataclasses.replace(scenario, k=[same[1:]], v=[scenario.v[0][1:]])
    short_out, short_lse, _ = map(np.float32, oracle.attend_all(short, logits_soft_cap=cap))
    for wrong in (out, short_lse), (short_out, lse):
        with pytest.raises(AssertionError):
            oracle.assert_matches(scenario, *wrong, chip=chip, logits_soft_cap=cap)
    if cap is None:
        assert abs(short_lse - lse).min() > tolerances.from_reference("bfloat16", chip).lse


def test_a_cpu_has_no_slack():
    assert tolerances.slack("cpu", capped_score=50) == (0, 0)
    exact = [tolerances.from_exact(x, "cpu") for x in ("bfloat16", "float16", "float32")]
    assert exact == [(2**-7, 5e-5), (2**-10, 5e-5), (1e-5, 5e-5)]
    assert tolerances.from_reference("bfloat16", "cpu") == (2**-7, 2e-4)


@pytest.mark.parametrize(
    ("platform", "kind", "chip"),
    [
        ("cpu", "cpu", "cpu"),
        ("gpu", "NVIDIA L4", "gpu"),
        ("tpu", "TPU v5 lite", "v5e"),
        ("tpu", "TPU v5", "v5p"),
        ("tpu", "TPU v6 lite", "v6e"),
        ("tpu", "TPU v3", "v4"),
    ],
)
def test_a_device_has_its_chips_accuracy(platform, kind, chip):
    assert tolerances.chip_of(Target(platform, kind)) == chip
