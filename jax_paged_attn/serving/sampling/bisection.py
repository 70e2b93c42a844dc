"""A filter's cutoff, found one bit at a time: 31 passes over the vocabulary, and no scatter.

Floats that are not negative are ordered as their bits are, so this is exact.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

_INFINITY_BITS = 0x7F800000


def top_k_cutoff(gaps: Float[Array, "rows vocab"], k: Int[Array, " rows"]) -> Float[Array, " rows"]:
    """The least gap within which `k` tokens lie; infinite if there is none."""
    return _search(gaps, jnp.int32(1), k)


def top_p_cutoff(
    gaps: Float[Array, "rows vocab"], p: Float[Array, " rows"]
) -> Float[Array, " rows"]:
    """The least gap within which the share `p` of the probability lies."""
    weights = jnp.exp(-gaps)
    return _search(gaps, weights, p * weights.sum(axis=-1))


def _search(gaps: jax.Array, weights: jax.Array, needed: jax.Array) -> jax.Array:
    bits = lax.bitcast_convert_type(gaps, jnp.int32)

    def halve(_: jax.Array, bounds: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = bounds
        middle = low + (high - low) // 2
        enough = jnp.where(bits <= middle[:, None], weights, 0).sum(axis=-1) >= needed
        return jnp.where(enough, low, middle + 1), jnp.where(enough, middle, high)

    bounds = jnp.zeros_like(needed, jnp.int32), jnp.full_like(needed, _INFINITY_BITS, jnp.int32)
    _, high = lax.fori_loop(0, _INFINITY_BITS.bit_length(), halve, bounds)
    return lax.bitcast_convert_type(high, jnp.float32)
