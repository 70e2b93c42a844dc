"""What editors, mypy and `help` see of the options, and the hints for other libraries' names."""

import inspect
import os
import re
import subprocess
import sys

import jax
import numpy as np
import pytest
from flax import nnx

import jax_paged_attn as jpa
from tests import ROOT

pytestmark = pytest.mark.every_jax

X, ROWS = np.ones((2, 2, 8), np.float32), np.ones((2, 8), np.float32)
POOL = {"num_pages": 1, "page_size": 4}
LATENT = {"num_heads": 2, "latent_dim": 8, "rope_dim": 8, "nope_dim": 8}


def batch():
    return jpa.Batch.create([2], [2], [[0]], page_size=4)


def paged():
    return jpa.KVCache.create(**POOL, num_kv_heads=2, head_dim=8), batch()


def latents():
    return jpa.LatentCache.create(**POOL, latent_dim=8, rope_dim=8), batch()


def layer(**options):
    return jpa.nn.PagedAttention(8, num_heads=2, rngs=nnx.Rngs(0), **options)


def latent_layer(**options):
    return jpa.nn.LatentAttention(8, **LATENT, rngs=nnx.Rngs(0), **options)


def linen_call(**options):
    return jpa.linen.PagedAttention(8, 2).init(jax.random.key(0), ROWS, None, batch(), **options)


CALLS = {
    "paged_attention": lambda **x: jpa.paged_attention(X, *paged(), **x),
    "shared_prefix_attention": lambda **x: jpa.shared_prefix_attention(X, *paged(), 0, **x),
    "mla_attention": lambda **x: jpa.mla_attention(X, X, *latents(), **x),
    "ragged_attention": lambda **x: jpa.ragged_attention(X, X, X, batch(), **x),
    "attention_weights": lambda **x: jpa.attention_weights(X, *paged(), **x),
    "explain": lambda **x: jpa.backends.explain(X, *paged(), **x),
    "PagedAttention": layer,
    "PagedAttention()": lambda **x: layer()(ROWS, None, batch(), **x),
    "LatentAttention()": lambda **x: latent_layer()(ROWS, None, batch(), **x),
    "linen.PagedAttention": lambda **x: jpa.linen.PagedAttention(8, 2, **x),
    "linen.PagedAttention()": linen_call,
}
SPELLINGS = {
    "softmax_scale": "scale",
    "sm_scale": "scale",
    "causal": "is_causal",
    "window_size": "local_window_size",
    "softcap": "logits_soft_cap",
    "slidng_window": "sliding_window",
}


@pytest.mark.parametrize("name", CALLS)
def test_another_spelling_is_answered_with_ours(name):
    for theirs, ours in SPELLINGS.items():
        with pytest.raises(TypeError, match=f"{theirs}.*; did you mean {ours}\\?"):
            jax.eval_shape(lambda theirs=theirs: CALLS[name](**{theirs: 1}))


def test_a_hint_does_not_offer_a_keyword_that_would_be_refused():
    with pytest.raises(TypeError, match="did you mean scale"):
        latent_layer(softmax_scale=1)
    with pytest.raises(TypeError, match="calls it is_causal, but does not take it here"):
        latent_layer(causal=True)
    with pytest.raises(TypeError, match="did you mean is_causal"):
        jpa.lightning_index(X, X[..., 0], *latents(), top_k=1, causal=True)


@pytest.mark.parametrize(
    "function",
    [
        *(jpa.paged_attention, jpa.shared_prefix_attention, jpa.mla_attention),
        *(jpa.ragged_attention, jpa.attention_weights, jpa.backends.explain),
        *(jpa.nn.PagedAttention.__init__, jpa.nn.PagedAttention.__call__),
        *(jpa.nn.PagedAttention.attend, jpa.nn.LatentAttention.__call__),
        *(jpa.linen.PagedAttention.__call__, jpa.linen.PagedAttention.attend),
    ],
    ids=lambda function: function.__qualname__,
)
def test_the_signature_shows_the_options(function):
    parameters = inspect.signature(function).parameters
    assert parameters["is_causal"].default is True and "options" not in parameters
    assert parameters["logits_soft_cap"].annotation == float | None


def test_help_describes_the_options():
    assert "logits_soft_cap: Scores become" in jpa.paged_attention.__doc__


# mypy must report the lines that end in an error's code, and no other.
TYPED = """
from typing import assert_type
import jax
from flax import nnx
import jax_paged_attn as jpa

def mod(scores: jax.Array, at: jpa.At) -> jax.Array:
    return scores + at.kv_pos

def use(x: jax.Array, kv: jpa.KVCache, latents: jpa.LatentCache, batch: jpa.Batch) -> None:
    Pair = tuple[jax.Array, jax.Array]
    assert_type(jpa.paged_attention(x, kv, batch, sliding_window=3, score_mod=mod), jax.Array)
    assert_type(jpa.paged_attention(x, kv, batch, return_lse=True, layer=0), Pair)
    assert_type(jpa.shared_prefix_attention(x, kv, batch, 4, sinks=[0.0]), jax.Array)
    assert_type(jpa.mla_attention(x, x, latents, batch, scale=1, return_lse=True), Pair)
    assert_type(jpa.ragged_attention(x, x, x, batch, dropout_rate=0.1), jax.Array)
    layer = jpa.nn.PagedAttention(8, num_heads=2, sliding_window=3, rngs=nnx.Rngs(0))
    assert_type(layer(x, kv, batch, mask=x)[0], jax.Array)
    print(layer.local_window_size)
    jpa.paged_attention(x, kv, batch, slidng_window=3)  # call-overload
    jpa.paged_attention(x, kv, batch, sliding_window="3")  # call-overload
    jpa.shared_prefix_attention(x, kv, batch, 4, slidng_window=3)  # call-overload
    jpa.mla_attention(x, x, latents, batch, scale=1, slidng_window=3)  # call-overload
    jpa.mla_attention(x, x, latents, batch)  # call-overload
    jpa.ragged_attention(x, x, x, batch, q_scale=2)  # call-overload
    jpa.attention_weights(x, kv, batch, slidng_window=3)  # call-arg
    jpa.backends.explain(x, kv, batch, slidng_window=3)  # call-arg
    jpa.nn.PagedAttention(8, num_heads=2, slidng_window=3, rngs=nnx.Rngs(0))  # call-arg
    layer(x, kv, batch, slidng_window=3)  # call-arg
    jpa.linen.PagedAttention(8, 2)(x, kv, batch, slidng_window=3)  # call-arg
"""


@pytest.mark.slow
@pytest.mark.every_jax
def test_mypy_follows_return_lse_and_rejects_a_misspelt_option(tmp_path):
    pytest.importorskip("mypy")
    (program := tmp_path / "program.py").write_text(TYPED)
    # From the root it shares the cache of `make lint`, and so takes seconds and not a minute.
    run = subprocess.run(
        [sys.executable, "-m", "mypy", program],
        cwd=ROOT,
        env=os.environ | {"MYPYPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    found = re.findall(r"program\.py:(\d+): error: .*\[([\w-]+)\]$", run.stdout, re.M)
    lines = enumerate(TYPED.splitlines(), start=1)
    wanted = [(str(i), line.partition("  # ")[2]) for i, line in lines if "  # " in line]
    assert set(found) == set(wanted), run.stdout + run.stderr
