"""A filter's cutoff by radix select: three histograms, each of the next digit of the gaps' bits.

Floats that are not negative are ordered as their bits are, so this is exact. A GPU adds to a bin in
any order, and only sums of integers do not depend on that. So probabilities are in fixed point.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

_BINS = 2048
_SHIFTS = np.array([20, 10, 0], np.uint32)  # Each digit's lowest bit. The sign bit is always 0.
_INFINITY_BITS = np.uint32(0x7F800000)
_IN_NO_BIN = np.uint32(0xFFFFFFFF)

# A weight is one or two words, which are summed separately.
Sums = UInt32[Array, "bins words"]


@jax.vmap
def top_k_cutoff(gaps: Float[Array, " vocab"], k: Int[Array, ""]) -> Float[Array, ""]:
    """For each row, the least gap within which `k` tokens lie; infinite if there is none."""
    ones = jnp.ones((len(gaps), 1), jnp.uint32)
    return _search(gaps, ones, lambda within, _: within[:, 0] >= k.astype(jnp.uint32))


@jax.vmap
def top_p_cutoff(gaps: Float[Array, " vocab"], p: Float[Array, ""]) -> Float[Array, ""]:
    """For each row, the least gap within which the share `p` of the probability lies."""
    # The second word has as many bits as a whole vocabulary's sum leaves room for.
    bases = np.array([2**32, 2 ** (32 - len(gaps).bit_length())], np.float32)

    def mass(sums: Sums) -> jax.Array:
        return sums[:, 0].astype(jnp.float32) + sums[:, 1].astype(jnp.float32) / bases[1]

    words = _fixed_point(jnp.exp(-gaps), bases)
    return _search(gaps, words, lambda within, total: mass(within) >= p * mass(total))


def _fixed_point(weights: Float[Array, " vocab"], bases: np.ndarray) -> UInt32[Array, "vocab 2"]:
    """Each weight's whole part and fraction, once a power of two brings the sum to 31 bits."""
    scale = (1 << (lax.clz(weights.sum().astype(jnp.uint32)) - 1)).astype(jnp.float32)
    # One formula for both words fuses into the scatters. Stacking two would be a pass of its own.
    shifted = weights[:, None] * jnp.stack([scale / bases[0], scale])
    return ((shifted - jnp.floor(shifted)) * bases).astype(jnp.uint32)


class _Found(NamedTuple):
    cutoff: UInt32[Array, ""]  # Its leading digits, and then zeros.
    below: Sums  # The weight of the gaps that are less than that.
    total: Sums


def _search(
    gaps: Float[Array, " vocab"],
    weights: UInt32[Array, "vocab words"],
    is_enough: Callable[[Sums, Sums], Bool[Array, " bins"]],
) -> Float[Array, ""]:
    """The least gap for which `is_enough(the weight within it, the total weight)`."""
    # Masked tokens can be most of a vocabulary, and a GPU would add them to their bin one by one.
    bits = jnp.where(gaps < jnp.inf, lax.bitcast_convert_type(gaps, jnp.uint32), _IN_NO_BIN)
    empty = jnp.zeros((_BINS, weights.shape[1]), jnp.uint32)

    def next_digit(found: _Found, shift: jax.Array) -> tuple[_Found, None]:
        # A gap that is less than the cutoff wraps around, so it too is past the last bin.
        bins = jnp.minimum((bits - found.cutoff) >> shift, _BINS).astype(jnp.int32)
        sums = empty.at[bins].add(weights, mode="drop", wrap_negative_indices=False)
        within = found.below + sums.cumsum(axis=0, dtype=jnp.uint32)
        total = jnp.maximum(found.total, within[-1:])  # The first histogram holds every token.
        too_few = ~is_enough(within, total)
        cutoff = found.cutoff + (too_few.sum(dtype=jnp.uint32) << shift)
        below = jnp.where(too_few[:, None], within, found.below).max(axis=0, keepdims=True)
        return _Found(cutoff, below, total), None

    def all_digits(unroll: bool) -> jax.Array:
        start = _Found(jnp.uint32(0), empty[:1], empty[:1])
        return lax.scan(next_digit, start, jnp.asarray(_SHIFTS), unroll=unroll)[0].cutoff

    # A loop is quicker to compile, but XLA leaves it out of a CUDA graph.
    cutoff = lax.platform_dependent(
        cpu=functools.partial(all_digits, False), default=functools.partial(all_digits, True)
    )
    return lax.bitcast_convert_type(jnp.minimum(cutoff, _INFINITY_BITS), jnp.float32)
