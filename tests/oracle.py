"""Attention in float64 NumPy, from the definition. It shares no code with the package."""

import numpy as np

# Rounding the weights and the output to the dtype costs at most its epsilon, relative to the
# weighted mean of |V|. The LSE is float32 whatever the dtype: one key in 1,000 moves it by 1e-3.
OUT_TOLERANCE = {"bfloat16": 2**-7, "float16": 2**-10, "float32": 1e-5}
LSE_TOLERANCE = 5e-5


def attend(q, k, v, scale=None, is_causal=True, adjust=None):
    """One sequence: the output, the LSE, and the weighted mean of |V|."""
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = np.einsum("qhd,khd->qhk", q, k) * (scale or q.shape[-1] ** -0.5)
    q_pos, kv_pos = np.arange(len(k) - len(q), len(k))[:, None, None], np.arange(len(k))
    if adjust:
        scores = adjust(scores, np.arange(q.shape[1])[:, None], q_pos, kv_pos)
    if is_causal:
        scores = np.where(kv_pos <= q_pos, scores, -np.inf)
    lse = np.logaddexp.reduce(scores, axis=-1, initial=-np.inf)
    weights = np.exp(scores - np.where(np.isfinite(lse), lse, 0)[..., None])
    return np.einsum("qhk,khd->qhd", weights, v), lse, np.einsum("qhk,khd->qhd", weights, abs(v))


def assert_matches(scenario, out, lse, **options):
    parts = [attend(*x, **options) for x in zip(scenario.q, scenario.k, scenario.v, strict=True)]
    want, want_lse, size = (
        scenario.rows(part, padding)
        for part, padding in zip(zip(*parts, strict=True), (0, -np.inf, 0), strict=True)
    )
    assert out.shape == want.shape and out.dtype == scenario.shapes.dtype
    excess = abs(np.asarray(out, np.float64) - want) - OUT_TOLERANCE[out.dtype.name] * size
    wrong = np.argwhere(~(excess <= 0))
    assert not len(wrong), f"{len(wrong)} outputs are wrong, first at {wrong[0]}"
    if lse is not None:
        assert lse.dtype == np.float32
        np.testing.assert_allclose(lse, want_lse, atol=LSE_TOLERANCE, rtol=2e-6, equal_nan=False)
