"""Random options, and the caches that go with them."""

import dataclasses

import jax.numpy as jnp
import numpy as np

import jax_paged_attn as jpa
from tests.support.scenario import Scenario

EIGHT_BIT = ["float8_e4m3fn", "float8_e5m2", "int8"]


def numpy_for(x):
    """The oracle runs a mod in float64."""
    return np if isinstance(x, np.ndarray) else jnp


def score_mod(scores, at):
    xp = numpy_for(scores)
    return scores * (1 + at.head / 8) + xp.tanh((at.q_pos - at.kv_pos) / 16) - at.seq / 2


def mask_mod(at):
    return ~((at.kv_pos + at.q_pos // 3 + at.head + at.seq) % 5 == 0)


def draw(name, rng, shapes):
    """One option's keywords."""
    heads, size = shapes.q_heads, (shapes.max_tokens, shapes.max_kv_len)

    def uniform(low, high, shape=heads):
        return rng.uniform(low, high, shape).astype(np.float32)

    def side():
        return [None, 0, 3, 40, 150][rng.integers(5)]

    return {
        "non-causal": lambda: {"is_causal": False},
        "sliding": lambda: {"sliding_window": int(rng.choice([1, 17, 150, 300]))},
        "local": lambda: {"local_window_size": (side(), side())},
        "cap": lambda: {"logits_soft_cap": 2.5},
        "alibi": lambda: {"alibi_slopes": uniform(0, 0.1)},
        "sqrt alibi": lambda: {"alibi_slopes": uniform(0, 0.5), "sqrt_alibi": True},
        "sinks": lambda: {"sinks": uniform(-1, 5)},
        "mask": lambda: {"mask": rng.random(size) < 0.7},
        "bias": lambda: {"bias": uniform(-2, 2, (size[0], heads, size[1]))},
        "shared bias": lambda: {"bias": uniform(-2, 2, (size[0], 1, size[1]))},
        "score_mod": lambda: {"score_mod": score_mod},
        "mask_mod": lambda: {"mask_mod": mask_mod},
        "q_scale": lambda: {"q_scale": uniform(0.5, 1.5)},
        "output_scale": lambda: {"output_scale": uniform(0.5, 2), "out_dtype": jnp.float32},
    }[name]()


def draw_all(names, rng, shapes):
    return {key: x for name in names for key, x in draw(name, rng, shapes).items()}


def random_names(rng):
    """At most one from each group."""
    groups = [["sliding", "local"], ["alibi", "sqrt alibi"], ["bias", "shared bias"]]
    alone = [
        "non-causal",
        "cap",
        "sinks",
        "mask",
        "score_mod",
        "mask_mod",
        "q_scale",
        "output_scale",
    ]
    groups += [[name] for name in alone]
    return [rng.choice(group) for group in groups if rng.random() < 0.3 + 0.2 * (len(group) > 1)]


def with_prefix(scenario, length):
    """Gives every sequence the first one's leading keys."""
    k, v = (
        [np.concatenate([x[0][:length], own[length:]]) if len(own) else own for own in x]
        for x in (scenario.k, scenario.v)
    )
    return dataclasses.replace(scenario, k=k, v=v)


def share_pages(batch, length):
    """The shared keys must fill their pages, or else the sequences must agree on the rest."""
    table, pages = np.array(batch.page_table), -(-length // batch.page_size)
    table[:, :pages] = table[0, :pages]
    return batch.with_page_table(table)


def behind_window(scenario, options):
    """NaN in every key that no query of the step can see, by the window."""
    left = options.get("local_window_size", [None])[0]
    left = options["sliding_window"] - 1 if "sliding_window" in options else left
    if left is None:
        return scenario

    def poisoned(x, q):
        return np.where(np.indices(x.shape)[0] < len(x) - len(q) - left, np.nan, x)

    k, v = (list(map(poisoned, x, scenario.q)) for x in (scenario.k, scenario.v))
    return dataclasses.replace(scenario, k=k, v=v)


def quantized(scenario, dtype, rng):
    """A scenario of values that `dtype` can store, the one that they stand for, and the scales."""
    spread = 30 if dtype == "int8" else 1
    scales = (rng.uniform(0.5, 1.5, (2, scenario.shapes.kv_heads)) / spread).astype(np.float32)
    k, v = (
        [np.clip(x * spread, -127, 127).astype(jnp.dtype(dtype)).astype(float) for x in arrays]
        for arrays in (scenario.k, scenario.v)
    )
    meant = ([x * scale[:, None] for x in xs] for xs, scale in zip((k, v), scales, strict=True))
    return (
        Scenario(scenario.shapes, scenario.q, k, v),
        Scenario(scenario.shapes, scenario.q, *meant),
        scales,
    )


def narrowed(cache, dtype, scales):
    pages = (jnp.nan_to_num(x, nan=99) if dtype == "int8" else x for x in cache.to_pages())
    return jpa.KVCache.from_pages(*(x.astype(dtype) for x in pages), "HND", *scales)


def with_token_scales(scenario, dtype, chosen, prefix=None):
    """The scenario that is meant, and `(q, cache, batch)` with NaN in the unused scales."""
    rng = np.random.default_rng(0)
    top = 127 if dtype == "int8" else float(jnp.finfo(dtype).max)

    def stored(x):
        return (x / abs(x).max(axis=-1, keepdims=True) * top).astype(jnp.dtype(dtype)).astype(float)

    def scale(x):  # As wide as a head, so that it can be laid out in pages as K and V are.
        return np.float32(2 ** rng.uniform(0, 3, (*x.shape[:2], 1)) / top) * np.ones_like(x)

    exact = dataclasses.replace(scenario.shapes, dtype=np.float32)
    values, scales = (
        Scenario(exact, scenario.q, list(map(f, scenario.k)), list(map(f, scenario.v)))
        for f in (stored, scale)
    )
    if prefix:
        values, scales = with_prefix(values, prefix), with_prefix(scales, prefix)
    k, v = (list(map(np.multiply, *pair)) for pair in ((values.k, scales.k), (values.v, scales.v)))
    q, cache, batch = values.paged()
    paged_scales = (scales if prefix else behind_window(scales, chosen)).paged()[1].to_pages()
    cache = narrowed(cache, dtype, [x[..., 0] for x in paged_scales])
    meant = dataclasses.replace(scenario, k=k, v=v)
    return meant, q.astype(meant.shapes.dtype), cache, share_pages(batch, prefix or 0)
