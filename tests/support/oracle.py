"""Attention in float64 NumPy, from the definition. It shares no arithmetic with the package."""

import collections
import functools

import numpy as np

from jax_paged_attn.comparison import tolerances

At = collections.namedtuple("At", "seq head q_pos kv_pos")

# For the chip that the tests run on. An output's is relative to the weighted mean of |V|.
OUT_TOLERANCE = {x: tolerances.from_exact(x).out for x in ("bfloat16", "float16", "float32")}
LSE_TOLERANCE = tolerances.from_exact("float32").lse
SLACK = tolerances.slack()  # For a test with a bound of its own to add. It is 0 on a CPU.


def attend(q, k, v, scale=None, is_causal=True, *, seq=0, rows=None, kept=None, **options):
    """One sequence: the output, the LSE, and the weighted mean of |V|.

    `rows` are its rows of `mask` and `bias`. `kept` is a factor on the weights, for dropout.
    """
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    head = np.arange(q.shape[1])[:, None]
    at = At(seq, head, np.arange(len(k) - len(q), len(k))[:, None, None], np.arange(len(k)))
    scores = np.einsum("qhd,khd->qhk", q, k) * (scale or q.shape[-1] ** -0.5)
    on = {name: x for name, x in options.items() if x is not None}
    scores = np.where(visible(at, is_causal, rows, on), changed(scores, at, rows, on), -np.inf)
    lse = np.logaddexp.reduce(scores, axis=-1, initial=-np.inf)
    lse = np.logaddexp(lse, np.float64(on.get("sinks", -np.inf)))
    weights = np.exp(scores - np.where(np.isfinite(lse), lse, 0)[..., None])
    weights *= (1 if kept is None else kept) / _by_head(on.get("output_scale", 1))
    return np.einsum("qhk,khd->qhd", weights, v), lse, np.einsum("qhk,khd->qhd", weights, abs(v))


def _by_head(x):
    return np.reshape(np.float64(x), (-1, 1))


def changed(scores, at, rows, on):
    scores = scores * _by_head(on.get("q_scale", 1))
    if cap := on.get("logits_soft_cap"):
        scores = cap * np.tanh(scores / cap)
    distance = abs(at.q_pos - at.kv_pos) ** (0.5 if on.get("sqrt_alibi") else 1)
    scores = scores - _by_head(on.get("alibi_slopes", 0)) * distance
    if "bias" in on:
        scores = scores + np.float64(on["bias"][rows, :, : len(at.kv_pos)])
    return on["score_mod"](scores, at) if "score_mod" in on else scores


def visible(at, is_causal, rows, on):
    behind = at.q_pos - at.kv_pos
    left, right = on.get("local_window_size", (None, None))
    rules = [
        behind >= 0 if is_causal else True,
        abs(behind) < on.get("sliding_window", np.inf),
        behind <= (np.inf if left is None else left),
        -behind <= (np.inf if right is None else right),
        on["mask"][rows, None, : len(at.kv_pos)] if "mask" in on else True,
        on["mask_mod"](at) if "mask_mod" in on else True,
    ]
    return functools.reduce(np.logical_and, rules)


def attend_all(scenario, **options):
    """The same for a whole batch, packed and padded."""
    starts = np.cumsum([0, *map(len, scenario.q)])
    parts = [
        attend(*x, seq=seq, rows=slice(*starts[seq : seq + 2]), **options)
        for seq, x in enumerate(zip(scenario.q, scenario.k, scenario.v, strict=True))
    ]
    return [
        scenario.rows(part, padding)
        for part, padding in zip(zip(*parts, strict=True), (0, -np.inf, 0), strict=True)
    ]


def _largest_capped_score(scenario, scale=None, logits_soft_cap=None, q_scale=None, **_):
    """What the relative error of a chip's `tanh` is multiplied by."""
    if logits_soft_cap is None:
        return 0
    largest = 0
    for q, k in zip(scenario.q, scenario.k, strict=True):
        dots = np.einsum("qhd,khd->qhk", q, np.repeat(k, q.shape[1] // k.shape[1], axis=1))
        largest = max(largest, abs(dots[np.isfinite(dots)]).max(initial=0))
    factor = (scale or scenario.q[0].shape[-1] ** -0.5) * np.max(1 if q_scale is None else q_scale)
    return min(logits_soft_cap, largest * factor)


def assert_matches(scenario, out, lse, out_dtype=None, *, chip=None, **options):
    """`chip` is a key of `tolerances.ACCURACY`, for a result from another than the one in use."""
    want, want_lse, size = attend_all(scenario, **options)
    assert out.shape == want.shape and out.dtype == (out_dtype or scenario.shapes.dtype)
    # The tests' `score_mod` adds a `tanh` of its own.
    capped = _largest_capped_score(scenario, **options) + (options.get("score_mod") is not None)
    tolerance = tolerances.from_exact(scenario.shapes.dtype, chip, capped)
    excess = abs(np.asarray(out, np.float64) - want) - tolerance.out * size
    # Below float16's normal numbers, even the nearest value may be half their fixed step away.
    excess -= 2.0**-25 * (out.dtype == np.float16) * (size > 0)
    wrong = np.argwhere(~(excess <= 0))
    assert not len(wrong), f"{len(wrong)} outputs are wrong, first at {wrong[0]}"
    if lse is not None:
        assert lse.dtype == np.float32
        np.testing.assert_allclose(lse, want_lse, atol=tolerance.lse, rtol=2e-6, equal_nan=False)
