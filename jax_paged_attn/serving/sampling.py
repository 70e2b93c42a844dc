"""Choosing the next tokens, on the device. No row affects another."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jax_paged_attn.common import checks
from jax_paged_attn.serving.request import SamplingParams

_INFINITY_BITS = 0x7F800000
_FLOAT32 = np.finfo(np.float32)
_MAX_TEMPERATURE = float(_FLOAT32.max) / 64  # The noise is below 64, so their product is finite.


class SamplingTensors(NamedTuple):
    """Each row's sampling options."""

    seed: Any  # uint32 [rows, 2]; the others are [rows].
    top_k: Any
    temperature: Any
    top_p: Any
    min_p: Any

    @classmethod
    def of(cls, params: SamplingParams, seed: int = 0) -> "SamplingTensors":
        """One row, in NumPy."""
        return cls.of_arrays(np.array(divmod(seed, 2**32), np.uint32), **options_of(params))

    @classmethod
    def of_arrays(
        cls, seed: Any, *, top_k: Any, temperature: Any, top_p: Any, min_p: Any
    ) -> "SamplingTensors":
        """From NumPy's arrays or JAX's."""
        # A filter keeps ties, which bfloat16 logits are full of, but `top_k=1` means greedy.
        temperature = temperature.clip(max=np.float32(_MAX_TEMPERATURE)) * (top_k != 1)
        return cls(seed, top_k, temperature, top_p, min_p)


def options_of(params: SamplingParams) -> dict[str, Any]:
    """The fields that shape the distribution, as NumPy's scalars of 32 bits."""
    return {
        "top_k": np.int32(min(params.top_k or checks.INT32_MAX, checks.INT32_MAX)),
        "temperature": np.float32(min(float(params.temperature), _MAX_TEMPERATURE)),
        "top_p": np.float32(max(params.top_p, _FLOAT32.tiny)),
        "min_p": np.float32(params.min_p),
    }


class Draws(NamedTuple):
    """A sampled token for each row, and its log-probabilities."""

    tokens: Int[Array, " rows"]
    logprobs: Float[Array, " rows"]  # In the model's own distribution.
    sampling_logprobs: Float[Array, " rows"]  # In the one that was drawn from.


def sample(
    logits: Float[Array, "rows vocab"], sampling: SamplingTensors, counts: Int[Array, " rows"]
) -> Draws:
    """Draws each row's token number `counts` from the stream of its seed."""
    logits = logits.astype(jnp.float32)
    # Tokens are chosen by these: adding the normalizer can round two close logits into a tie.
    shifted = logits - logits.max(axis=-1, keepdims=True)

    def greedy() -> tuple[jax.Array, jax.Array]:
        return _argmax(shifted), jnp.zeros(len(logits), jnp.float32)

    def random() -> tuple[jax.Array, jax.Array]:
        temperature = sampling.temperature[:, None]
        gaps = abs(shifted) / jnp.where(temperature > 0, temperature, 1)
        kept = gaps <= _widest_gap(gaps, sampling)[:, None]
        # Scaling the noise, not the logits, makes temperature 0 greedy.
        noise = temperature * gumbel(sampling.seed, counts, logits.shape[1])
        tokens = _argmax(jnp.where(kept, shifted + noise, -jnp.inf))
        drawn = -_at(gaps, tokens) - jnp.log(jnp.where(kept, jnp.exp(-gaps), 0).sum(axis=-1))
        return tokens, jnp.where(sampling.temperature > 0, drawn, 0)

    tokens, sampling_logprobs = lax.cond(jnp.any(sampling.temperature > 0), random, greedy)
    logprobs = _at(shifted, tokens) - jnp.log(jnp.exp(shifted).sum(axis=-1))
    return Draws(tokens, logprobs, sampling_logprobs)


def _widest_gap(gaps: jax.Array, sampling: SamplingTensors) -> jax.Array:
    """How far below the top a tempered logit may lie and still pass the filters."""
    by_k = _cutoff(gaps, jnp.int32(1), sampling.top_k, sampling.top_k < gaps.shape[1], sampling)
    weights = jnp.where(gaps <= by_k[:, None], jnp.exp(-gaps), 0)
    by_p = _cutoff(
        gaps, weights, sampling.top_p * weights.sum(axis=-1), sampling.top_p < 1, sampling
    )
    return jnp.minimum(jnp.minimum(by_k, by_p), -jnp.log(sampling.min_p))


def _cutoff(
    gaps: jax.Array,
    weights: jax.Array,
    needed: jax.Array,
    in_use: jax.Array,
    sampling: SamplingTensors,
) -> jax.Array:
    """The least gap within which the weights add up to `needed`; infinite where not `in_use`.

    Floats that are not negative are ordered as their bits are. Bisecting the bits is exact, and
    far quicker than sorting a vocabulary.
    """
    bits = lax.bitcast_convert_type(gaps, jnp.int32)
    high = jnp.full(len(gaps), _INFINITY_BITS, jnp.int32)
    low = jnp.where(in_use & (sampling.temperature > 0), 0, high)

    def halve(bounds: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = bounds
        middle = low + (high - low) // 2
        enough = jnp.where(bits <= middle[:, None], weights, 0).sum(axis=-1) >= needed
        return jnp.where(enough, low, middle + 1), jnp.where(enough, middle, high)

    _, high = lax.while_loop(lambda bounds: jnp.any(bounds[0] < bounds[1]), halve, (low, high))
    return lax.bitcast_convert_type(high, jnp.float32)


def gumbel(seeds: jax.Array, counts: jax.Array, vocab: int) -> Float[Array, "rows vocab"]:
    """Noise that reaches 45. From a float32 uniform it stops at 16, and rarer tokens never win.

    Large noise comes from a uniform near 1, so this computes the distance from 1, where floats are
    dense. Its low 32 bits matter only if its high 32 are near 0, as at most one token's are, so a
    row shares them.
    """

    def row(seed: jax.Array, count: jax.Array) -> jax.Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), count)
        high = ~jax.random.bits(key, (vocab,), jnp.uint32)
        low = jax.random.bits(jax.random.fold_in(key, 0), (), jnp.uint32)
        from_one = (high.astype(jnp.float32) + (low.astype(jnp.float32) + 0.5) / 2.0**32) / 2.0**32
        return -jnp.log(-jnp.log1p(-jnp.minimum(from_one, 1 - _FLOAT32.epsneg)))

    return jax.vmap(row)(seeds, counts)


def _argmax(x: jax.Array) -> jax.Array:
    return lax.argmax(x, 1, jnp.int32)


def _at(x: jax.Array, columns: jax.Array) -> jax.Array:
    return jnp.take_along_axis(x, columns[:, None], axis=-1)[:, 0]
