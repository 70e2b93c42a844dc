"""The 8-bit number formats: how values are rounded into them, and widened out of them."""

import jax
import jax.numpy as jnp
from jax import lax

EIGHT_BIT = tuple(jnp.dtype(x) for x in (jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.int8))


def largest(dtype: jnp.dtype) -> float:
    return float(jnp.iinfo(dtype).max if dtype == jnp.int8 else jnp.finfo(dtype).max)


def saturate(x: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """Rounds to the nearest value of `dtype`. A plain cast would overflow, or truncate."""
    if x.dtype == dtype or dtype == jnp.float32:
        return x.astype(dtype)
    x = jnp.clip(x.astype(jnp.float32), -largest(dtype), largest(dtype))
    return (jnp.round(x) if dtype == jnp.int8 else x).astype(dtype)


def dynamic_scale(x: jax.Array, dtype: jnp.dtype, axis: int | tuple[int, ...]) -> jax.Array:
    """The scale at which the largest magnitude along `axis` is the largest of `dtype`.

    It is not finite where `x` is not, so that an overflow still shows after rounding to int8.
    """
    size = abs(x.astype(jnp.float32))
    scale = jnp.maximum(size.max(axis) / largest(dtype), jnp.finfo(jnp.float32).tiny)
    return jnp.where(jnp.isfinite(size).all(axis), scale, jnp.nan)


def widen(stored: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """From a pool's bits to float32 by integer arithmetic, for chips that cannot convert."""
    bits = stored.astype(jnp.int32)
    if dtype == jnp.int8:  # Added to 1.5 * 2**23, whose last place is 1.
        return lax.bitcast_convert_type(bits + 0x4B400000, jnp.float32) - 1.5 * 2**23
    info = jnp.finfo(dtype)
    size, bias = bits & 0x7F, 1 - info.minexp
    moved = (size << (23 - info.nmant)) + ((127 - bias) << 23)
    special = 0x7F if dtype == jnp.float8_e4m3fn else 0x7C  # NaN, and for e5m2 infinity too.
    moved = jnp.where(size >= special, moved | 0x7F800000, moved)
    subnormal = size.astype(jnp.float32) * float(info.smallest_subnormal)
    value = jnp.where(
        size < 1 << info.nmant, subnormal, lax.bitcast_convert_type(moved, jnp.float32)
    )
    return jnp.where(bits > 0x7F, -value, value)
