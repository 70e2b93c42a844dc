"""A model of each kind, written as its library's users write one. None knows of a cache.

Each function returns `(forward, params)`, for a given attention function and seed.
"""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from tests.transform.uncached import (
    DIM,
    HEADS,
    LONGEST,
    POSITIONS,
    SEQUENCES,
    VOCAB,
    WIDTH,
    weights,
)


def rotated(x, positions):
    angles = positions[..., None, None] / 100 ** jnp.linspace(0, 1, x.shape[-1] // 2)
    turned = (x[..., ::2] + 1j * x[..., 1::2]) * jnp.exp(1j * angles)
    return jnp.stack([turned.real, turned.imag], axis=-1).reshape(x.shape)


def plain(attention, seed=0):
    """Llama's parts: RoPE, GQA and a gated MLP, scanned and rematerialised."""

    def norm(x):
        return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-6)

    def forward(params, tokens, positions):
        @jax.checkpoint
        def layer(x, w):
            q, k, v = (jnp.einsum("bsd,dhk->bshk", norm(x), w[name]) / 2 for name in "qkv")
            out = attention(rotated(q, positions), rotated(k, positions), v, is_causal=True)
            x += jnp.einsum("bshk,hkd->bsd", out, w["o"]) / 4
            return x + (jax.nn.silu(norm(x) @ w["gate"]) * norm(x)) / 4, None

        x, _ = jax.lax.scan(layer, jnp.take(params["embed"], tokens, axis=0), params["layers"])
        return norm(x) @ params["embed"].T

    heads = {"q": (2, WIDTH, 4, DIM), "k": (2, WIDTH, 2, DIM), "v": (2, WIDTH, 2, DIM)}
    layers = weights(seed, **heads, o=(2, 4, DIM, WIDTH), gate=(2, WIDTH, WIDTH))
    return forward, weights(seed, embed=(VOCAB, WIDTH)) | {"layers": layers}


class NNXModel(nnx.Module):
    def __init__(self, attention, rngs):
        self.tokens = nnx.Embed(VOCAB, WIDTH, rngs=rngs)
        self.positions = nnx.Embed(LONGEST, WIDTH, rngs=rngs)
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(
            HEADS, WIDTH, attention_fn=attention, decode=False, rngs=rngs
        )
        self.dropout = nnx.Dropout(0.5, deterministic=True, rngs=rngs)
        self.head = nnx.Linear(WIDTH, VOCAB, rngs=rngs)

    def __call__(self, tokens, positions):
        x = self.tokens(tokens) + self.positions(positions)
        x += self.dropout(self.attention(self.norm(x), mask=nnx.make_causal_mask(tokens)))
        return self.head(x)


def with_nnx(attention, seed=0):
    return NNXModel.__call__, NNXModel(attention, nnx.Rngs(seed))


def with_linen(attention, seed=0):
    """Two windows in each of three scanned, rematerialised blocks."""

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, masks):
            for mask in masks:
                layer = nn.MultiHeadDotProductAttention(HEADS, attention_fn=attention)
                x += layer(nn.LayerNorm()(x), mask=mask)
            return x + nn.Dense(WIDTH)(nn.gelu(nn.LayerNorm()(x))), None

    class Model(nn.Module):
        @nn.compact
        def __call__(self, tokens, positions):
            near = nn.make_attention_mask(positions, positions, lambda i, j: i - j < 5)
            causal = nn.make_causal_mask(tokens)
            blocks = nn.scan(
                nn.remat(Block),
                variable_axes={"params": 0},
                split_rngs={"params": True},
                in_axes=nn.broadcast,
                length=3,
            )
            x = nn.Embed(VOCAB, WIDTH)(tokens) + nn.Embed(LONGEST, WIDTH)(positions)
            x, _ = blocks()(x, (nn.combine_masks(causal, near), causal))
            return nn.Dense(VOCAB)(nn.LayerNorm()(x))

    shapes = jax.eval_shape(Model().init, jax.random.key(0), SEQUENCES, POSITIONS)
    leaves, structure = jax.tree.flatten(shapes)
    drawn = weights(seed, **{str(i): leaf.shape for i, leaf in enumerate(leaves)})
    return Model().apply, structure.unflatten(x / 2 for x in drawn.values())


def with_equinox(attention, seed=0):
    """Written for one sequence, with each layer mapped over the tokens."""
    eqx = pytest.importorskip("equinox", reason="it is in the `test` extra")
    return _equinox_forward, _equinox_model(eqx)(attention, jax.random.key(seed))


def _equinox_forward(model, tokens, positions):
    return jax.vmap(model)(tokens, positions)


@functools.cache
def _equinox_model(eqx):
    class Model(eqx.Module):
        embed: eqx.nn.Embedding
        norm: eqx.nn.LayerNorm
        qkv: eqx.nn.Linear
        dropout: eqx.nn.Dropout
        mlp: eqx.nn.MLP
        attention: object = eqx.field(static=True)

        def __init__(self, attention, key):
            keys = jax.random.split(key, 3)
            self.embed = eqx.nn.Embedding(VOCAB, WIDTH, key=keys[0])
            self.norm, self.dropout = eqx.nn.LayerNorm(WIDTH), eqx.nn.Dropout(inference=True)
            self.qkv = eqx.nn.Linear(WIDTH, 3 * WIDTH, key=keys[1])
            self.mlp, self.attention = eqx.nn.MLP(WIDTH, VOCAB, WIDTH, 1, key=keys[2]), attention

        @eqx.filter_jit
        def __call__(self, tokens, positions):
            x = jax.vmap(self.embed)(tokens)
            qkv = jax.vmap(self.qkv)(jax.vmap(self.norm)(x)).reshape(-1, 3, HEADS, DIM)
            q, k = (rotated(qkv[:, i], positions) for i in (0, 1))
            out = self.attention(q, k, qkv[:, 2], mask=jnp.tri(x.shape[0], dtype=bool))
            return jax.vmap(self.mlp)(x + self.dropout(out.reshape(x.shape)))

    return Model


# Each kind, and its library's own attention.
KINDS = {
    "plain": (plain, jax.nn.dot_product_attention),
    "nnx": (with_nnx, nnx.dot_product_attention),
    "linen": (with_linen, nn.dot_product_attention),
    "equinox": (with_equinox, jax.nn.dot_product_attention),
}
