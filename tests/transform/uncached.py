"""A tiny model to vary, and the comparison of any model's paged steps with its uncached pass."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jax_paged_attn as jpa

VOCAB, WIDTH, HEADS, DIM, LONGEST, PAGE = 23, 16, 2, 8, 16, 4
SEQUENCES = np.random.default_rng(0).integers(VOCAB, size=(2, LONGEST), dtype=np.int32)
POSITIONS = np.tile(np.arange(LONGEST, dtype=np.int32), (2, 1))
TABLE = [[5, 0, 3, 6], [2, 7, 1, 4]]
# The new tokens of each sequence in each step: chunks, decodes and a pause.
STEPS = [(7, 2), (1, 6), (0, 1), (5, 4), (3, 3)]
ROWS = 10
TOLERANCE = 2e-5

attention = functools.partial(jpa.dot_product_attention, implementation="reference")
causal = functools.partial(attention, is_causal=True)


def weights(seed=0, **shapes):
    rng = np.random.default_rng(seed)
    return {name: np.float32(rng.standard_normal(shape) / 2) for name, shape in shapes.items()}


def tiny_params(seed=0):
    return weights(seed, embed=(VOCAB, WIDTH), qkv=(WIDTH, 3 * WIDTH), head=(WIDTH, VOCAB))


def embedded(params, tokens, positions):
    waves = jnp.sin(positions[..., None] * jnp.linspace(0.1, 2, WIDTH))
    return jnp.asarray(params["embed"])[tokens] + waves


def attended(kernel, x, attend=causal):
    q, k, v = jnp.split((x @ kernel / 2).reshape(*x.shape[:2], 3 * HEADS, DIM), 3, axis=2)
    return x + attend(q, k, v).reshape(x.shape)


def tiny(params, tokens, positions, *, before=None, attend=None):
    """One layer. `before(x, tokens, positions)` comes first, and `attend` gets all six."""
    x = embedded(params, tokens, positions)
    x = x if before is None else before(x, tokens, positions)
    attend = causal if attend is None else functools.partial(attend, tokens, positions)
    return attended(params["qkv"], x, attend) @ params["head"]


def paged_logits(model, **cache_options):
    """The logits of `SEQUENCES`, from `make_step` over `STEPS`."""
    step, state = jpa.make_step(model), nnx.state(model)
    caches = model.init_caches(num_pages=8, page_size=PAGE, **cache_options)
    done, logits = np.zeros(2, int), [[], []]
    for q_lens in STEPS:
        new = [row[n : n + q] for row, n, q in zip(SEQUENCES, done, q_lens, strict=True)]
        done += q_lens
        batch = jpa.Batch.create(q_lens, done, TABLE, page_size=PAGE, max_tokens=ROWS)
        tokens = np.pad(np.concatenate(new), (0, ROWS - sum(q_lens)), constant_values=1)
        out, caches = step(state, tokens, caches, batch, np.arange(ROWS))
        parts = np.split(np.asarray(out), np.cumsum(q_lens))
        for rows, part in zip(logits, parts, strict=False):
            rows.extend(part)
    return np.array(logits)


def uncached_logits(forward, params):
    return np.asarray(jax.jit(lambda *ids: forward(params, *ids))(SEQUENCES, POSITIONS))


def assert_serves(forward, params, **options):
    """Returns the model."""
    model = jpa.paged(forward, params, **options)
    want = uncached_logits(forward, params)
    np.testing.assert_allclose(paged_logits(model), want, atol=TOLERANCE, rtol=TOLERANCE)
    return model


def assert_generated(outputs, prompts, forward, params):
    """Each output is `(token_ids, logprobs)`, and greedy under the uncached pass."""
    rows = [[*prompt, *new] for prompt, (new, _) in zip(prompts, outputs, strict=True)]
    tokens = np.int32([row + [0] * (LONGEST - len(row)) for row in rows])
    logits = jax.jit(lambda *ids: forward(params, *ids))(tokens, POSITIONS[[0] * len(rows)])
    for prompt, (new, logprobs), row in zip(prompts, outputs, np.float64(logits), strict=True):
        row = row[len(prompt) - 1 :][: len(new)]
        assert len(new) and list(new) == row.argmax(-1).tolist()
        want = row.max(-1) - np.logaddexp.reduce(row, axis=-1)
        np.testing.assert_allclose(logprobs, want, atol=5 * TOLERANCE)
