"""Choosing the next tokens, on the device. No row affects another."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jax_paged_attn import _checks
from jax_paged_attn.serving.request import SamplingParams

_INFINITY_BITS = 0x7F800000
_FLOAT32 = np.finfo(np.float32)


class Knobs(NamedTuple):
    """Each row's sampling options."""

    seed: jax.Array  # uint32 [rows, 2]
    top_k: jax.Array
    temperature: jax.Array
    top_p: jax.Array
    min_p: jax.Array

    @staticmethod
    def pack(params: SamplingParams, seed: int = 0) -> np.ndarray:
        """One row as int32 words, so that all rows reach the device in one array."""
        top_k = min(params.top_k or _checks.INT32_MAX, _checks.INT32_MAX)
        temperature = min(
            float(params.temperature), float(_FLOAT32.max) / 64
        )  # Noise stays finite.
        integers = np.array([*divmod(seed, 2**32), top_k], np.uint32)
        floats = np.array([temperature, params.top_p, params.min_p], np.float32)
        return np.concatenate([integers.view(np.int32), floats.view(np.int32)])

    @classmethod
    def unpack(cls, words: Int[Array, "rows 6"]) -> "Knobs":
        seed = lax.bitcast_convert_type(words[:, :2], jnp.uint32)
        return cls(seed, words[:, 2], *lax.bitcast_convert_type(words[:, 3:], jnp.float32).T)


class Draws(NamedTuple):
    tokens: Int[Array, " rows"]
    logprobs: Float[Array, " rows"]  # In the model's own distribution.
    sampling_logprobs: Float[Array, " rows"]  # In the one that was drawn from.


def sample(logits: Float[Array, "rows vocab"], knobs: Knobs, counts: Int[Array, " rows"]) -> Draws:
    """Draws each row's token number `counts` from the stream of its seed."""
    logprobs = jax.nn.log_softmax(logits.astype(jnp.float32))

    def greedy() -> tuple[jax.Array, jax.Array]:
        return _argmax(logprobs), jnp.zeros(len(logits), jnp.float32)

    def random() -> tuple[jax.Array, jax.Array]:
        temperature = knobs.temperature[:, None]
        below_top = abs(logprobs.max(axis=-1, keepdims=True) - logprobs)
        gaps = below_top / jnp.where(temperature > 0, temperature, 1)
        kept = gaps <= _widest_gap(gaps, knobs)[:, None]
        # Scaling the noise, not the logits, makes temperature 0 greedy.
        noise = temperature * _gumbel(knobs.seed, counts, logits.shape[1])
        tokens = _argmax(jnp.where(kept, logprobs + noise, -jnp.inf))
        drawn = -_at(gaps, tokens) - jnp.log(jnp.where(kept, jnp.exp(-gaps), 0).sum(axis=-1))
        return tokens, jnp.where(knobs.temperature > 0, drawn, 0)

    tokens, sampling_logprobs = lax.cond(jnp.any(knobs.temperature > 0), random, greedy)
    return Draws(tokens, _at(logprobs, tokens), sampling_logprobs)


def _widest_gap(gaps: jax.Array, knobs: Knobs) -> jax.Array:
    """How far below the top a tempered logit may lie and still pass the filters."""
    by_k = _cutoff(gaps, jnp.int32(1), knobs.top_k, knobs.top_k < gaps.shape[1], knobs)
    weights = jnp.where(gaps <= by_k[:, None], jnp.exp(-gaps), 0)
    by_p = _cutoff(gaps, weights, knobs.top_p * weights.sum(axis=-1), knobs.top_p < 1, knobs)
    return jnp.minimum(jnp.minimum(by_k, by_p), -jnp.log(knobs.min_p))


def _cutoff(
    gaps: jax.Array, weights: jax.Array, needed: jax.Array, in_use: jax.Array, knobs: Knobs
) -> jax.Array:
    """The least gap within which the weights add up to `needed`; infinite where not `in_use`.

    Floats that are not negative are ordered as their bits are. Bisecting the bits is exact, and
    far quicker than sorting a vocabulary.
    """
    bits = lax.bitcast_convert_type(gaps, jnp.int32)
    high = jnp.full(len(gaps), _INFINITY_BITS, jnp.int32)
    low = jnp.where(in_use & (knobs.temperature > 0), 0, high)

    def halve(bounds: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = bounds
        middle = low + (high - low) // 2
        enough = jnp.where(bits <= middle[:, None], weights, 0).sum(axis=-1) >= needed
        return jnp.where(enough, low, middle + 1), jnp.where(enough, middle, high)

    _, high = lax.while_loop(lambda bounds: jnp.any(bounds[0] < bounds[1]), halve, (low, high))
    return lax.bitcast_convert_type(high, jnp.float32)


def _gumbel(seeds: jax.Array, counts: jax.Array, vocab: int) -> jax.Array:
    def row(seed: jax.Array, count: jax.Array) -> jax.Array:
        key = jax.random.wrap_key_data(seed, impl="threefry2x32")
        return jax.random.gumbel(jax.random.fold_in(key, count), (vocab,), jnp.float32)

    return jax.vmap(row)(seeds, counts)


def _argmax(x: jax.Array) -> jax.Array:
    return lax.argmax(x, 1, jnp.int32)


def _at(x: jax.Array, columns: jax.Array) -> jax.Array:
    return jnp.take_along_axis(x, columns[:, None], axis=-1)[:, 0]
