"""The gradients of attention in float64 NumPy, each with the size of the terms that it sums.

Rounding errors scale with that size, while one wrong key is a share of it that a test can see.
"""

import numpy as np

from tests.support import oracle

_STEP = 1e-5


def of_sequence(q, k, v, d_out, d_lse, scale=None, is_causal=True, *, seq=0, rows=None, **on):
    """By name, `[gradient, size]` stacked.

    `kept` is an option, as in `oracle.attend`. So is `rounded(scores, at)`, which changes the
    scores but not their derivative.
    """
    kept, (kv_heads, group) = on.pop("kept", 1), (k.shape[1], q.shape[1] // k.shape[1])
    k, v = (np.repeat(x, group, axis=1) for x in (k, v))
    head = np.arange(q.shape[1])[:, None]
    at = oracle.At(seq, head, np.arange(len(k) - len(q), len(k))[:, None, None], np.arange(len(k)))
    scale = scale or q.shape[-1] ** -0.5
    dots, visible = np.einsum("qhd,khd->qhk", q, k), oracle.visible(at, is_causal, rows, on)

    def scores(step=0, **changed):
        return oracle.changed((dots + step) * scale, at, rows, on | changed)

    terms = np.where(visible, on.get("rounded", lambda x, _: x)(scores(), at), -np.inf)
    sinks = np.broadcast_to(np.float64(on.get("sinks", -np.inf)), q.shape[:2])[..., None]
    terms = np.concatenate([terms, sinks], axis=-1)
    weights = np.exp(terms - terms.max(axis=-1, keepdims=True, initial=-1e300))
    p, p_sink = np.split(weights / np.maximum(weights.sum(axis=-1, keepdims=True), 1), [-1], -1)

    def sized(x):
        return np.stack([x, abs(x)])

    products = np.einsum("qhk,khd->qhd", p * kept, v) * d_out
    delta = (sized(products).sum(axis=-1) + sized(-d_lse))[..., None]
    minus_delta = delta * np.reshape([-1, 1], (2, 1, 1, 1))
    d_scores = p * (sized(kept * np.einsum("qhd,khd->qhk", d_out, v)) + minus_delta)

    def through(above, below):
        return d_scores * sized(np.where(visible, (above - below) / (2 * _STEP), 0))

    def for_keys(weights, x):
        by_head = np.einsum("sqhk,sqhd->skhd", weights, sized(x))
        return by_head.reshape(2, len(k), kv_heads, group, x.shape[-1]).sum(axis=3)

    d_dots = through(scores(_STEP), scores(-_STEP))
    gradients = {
        "q": np.einsum("sqhk,skhd->sqhd", d_dots, sized(k)),
        "k": for_keys(d_dots, q),
        "v": for_keys(sized(p * kept), d_out),
        "sinks": (p_sink * minus_delta).sum(axis=(1, 3)),
    }
    if "alibi_slopes" in on:
        moved = (scores(alibi_slopes=np.float64(on["alibi_slopes"]) + x) for x in (_STEP, -_STEP))
        gradients["alibi_slopes"] = through(*moved).sum(axis=(1, 3))
    return gradients


def of_batch(scenario, d_out, d_lse, kept=None, **options):
    """Packed, with no padding. `kept` has an array for each sequence."""
    starts, parts = np.cumsum([0, *map(len, scenario.q)]), []
    for seq, arrays in enumerate(zip(scenario.q, scenario.k, scenario.v, strict=True)):
        rows, dropout = slice(*starts[seq : seq + 2]), {"kept": kept[seq]} if kept else {}
        cotangents = (np.float64(x[rows]) for x in (d_out, d_lse))
        parts.append(of_sequence(*arrays, *cotangents, seq=seq, rows=rows, **dropout, **options))
    return {
        name: np.concatenate(each, axis=1) if name in "qkv" else sum(each)
        for name, *each in ([name, *(part[name] for part in parts)] for name in parts[0])
    }


def assert_close(gradients, wanted, dtype):
    """For inputs of `dtype`. The rows beyond those `wanted` must be 0."""
    # The output, the scores' gradients and the result are each rounded to it.
    tolerance = 1.5 * oracle.OUT_TOLERANCE[np.dtype(dtype).name]
    for name, got in gradients.items():
        (want, size), got = wanted[name], np.float64(got)
        assert not got[len(want) :].any(), f"the padding of {name} has a gradient"
        # Below float16's normal numbers, each rounding may be half their fixed step off.
        floor = 2.0**-21 * (gradients[name].dtype == np.float16) * (size > 0)
        error = abs(got[: len(want)] - want) - floor
        wrong = np.argwhere(~(error <= tolerance * size))
        assert not len(wrong), f"{len(wrong)} gradients of {name} are wrong, first at {wrong[0]}"
