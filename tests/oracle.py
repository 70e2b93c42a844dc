"""Attention in float64 NumPy, from the definition. It shares no code with the package."""

import collections
import functools

import numpy as np

At = collections.namedtuple("At", "seq head q_pos kv_pos")

# Rounding the weights and the output to the dtype costs at most its epsilon, relative to the
# weighted mean of |V|. The LSE is float32 whatever the dtype: one key in 1,000 moves it by 1e-3.
OUT_TOLERANCE = {"bfloat16": 2**-7, "float16": 2**-10, "float32": 1e-5}
LSE_TOLERANCE = 5e-5


def attend(q, k, v, scale=None, is_causal=True, *, seq=0, rows=None, kept=None, **options):
    """One sequence: the output, the LSE, and the weighted mean of |V|.

    `rows` are its rows of `mask` and `bias`. `kept` is a factor on the weights, for dropout.
    """
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    head = np.arange(q.shape[1])[:, None]
    at = At(seq, head, np.arange(len(k) - len(q), len(k))[:, None, None], np.arange(len(k)))
    scores = np.einsum("qhd,khd->qhk", q, k) * (scale or q.shape[-1] ** -0.5)
    on = {name: x for name, x in options.items() if x is not None}
    scores = np.where(_visible(at, is_causal, rows, on), _changed(scores, at, rows, on), -np.inf)
    lse = np.logaddexp.reduce(scores, axis=-1, initial=-np.inf)
    lse = np.logaddexp(lse, np.float64(on.get("sinks", -np.inf)))
    weights = np.exp(scores - np.where(np.isfinite(lse), lse, 0)[..., None])
    weights *= (1 if kept is None else kept) / _by_head(on.get("output_scale", 1))
    return np.einsum("qhk,khd->qhd", weights, v), lse, np.einsum("qhk,khd->qhd", weights, abs(v))


def _by_head(x):
    return np.reshape(np.float64(x), (-1, 1))


def _changed(scores, at, rows, on):
    scores = scores * _by_head(on.get("q_scale", 1))
    if cap := on.get("logits_soft_cap"):
        scores = cap * np.tanh(scores / cap)
    distance = abs(at.q_pos - at.kv_pos) ** (0.5 if on.get("sqrt_alibi") else 1)
    scores = scores - _by_head(on.get("alibi_slopes", 0)) * distance
    if "bias" in on:
        scores = scores + np.float64(on["bias"][rows, :, : len(at.kv_pos)])
    return on["score_mod"](scores, at) if "score_mod" in on else scores


def _visible(at, is_causal, rows, on):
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


def assert_matches(scenario, out, lse, out_dtype=None, **options):
    want, want_lse, size = attend_all(scenario, **options)
    assert out.shape == want.shape and out.dtype == (out_dtype or scenario.shapes.dtype)
    excess = (
        abs(np.asarray(out, np.float64) - want)
        - OUT_TOLERANCE[np.dtype(scenario.shapes.dtype).name] * size
    )
    wrong = np.argwhere(~(excess <= 0))
    assert not len(wrong), f"{len(wrong)} outputs are wrong, first at {wrong[0]}"
    if lse is not None:
        assert lse.dtype == np.float32
        np.testing.assert_allclose(lse, want_lse, atol=LSE_TOLERANCE, rtol=2e-6, equal_nan=False)
