"""Which attention weights dropout keeps.

The choice is a hash of where a weight sits. So every backend and every tiling makes the same one,
and the backward pass makes it again with nothing stored.
"""

import jax
import numpy as np
from jax import lax

_BITS = 24


def keeps(
    seed: jax.Array, seq: jax.Array, q_pos: jax.Array, kv_pos: jax.Array, rate: float
) -> jax.Array:
    """Whether each weight is kept. Elementwise on int32; each head has its own `seed`."""
    row = _mix(_mix(seed + seq * _signed(0x9E3779B9)) ^ q_pos)
    return _shift(_mix(row + kv_pos * _signed(0x9E3779B9)), 32 - _BITS) >= round(rate * 2**_BITS)


def _mix(x: jax.Array) -> jax.Array:
    """A bijection in which every bit moves every other, with MurmurHash3's constants."""
    x = (x ^ _shift(x, 16)) * _signed(0x85EBCA6B)
    x = (x ^ _shift(x, 13)) * _signed(0xC2B2AE35)
    return x ^ _shift(x, 16)


def _shift(x: jax.Array, by: int) -> jax.Array:
    return lax.shift_right_arithmetic(x, np.int32(by)) & ((1 << (32 - by)) - 1)


def _signed(bits: int) -> int:
    return bits - 2**32
