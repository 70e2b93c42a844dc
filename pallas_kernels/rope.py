"""RoPE's arithmetic, which XLA and the GPU's write kernel both trace."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def rotate_pairs(a: jax.Array, b: jax.Array, cos: jax.Array, sin: jax.Array) -> list[jax.Array]:
    """Turns each point `(a, b)` by its angle, in float32."""
    a, b = a.astype(jnp.float32), b.astype(jnp.float32)
    return [a * cos - b * sin, b * cos + a * sin]


def unpair(x: jax.Array, *, interleaved: bool) -> list[jax.Array]:
    """A pair is two neighbours if `interleaved`, and otherwise a value from each half of a head."""
    return [x[..., ::2], x[..., 1::2]] if interleaved else jnp.split(x, 2, axis=-1)


def rotate(
    x: Float[Array, "T H D"], cos: jax.Array, sin: jax.Array, *, interleaved: bool = False
) -> Float[Array, "T H D"]:
    a, b = unpair(x.astype(jnp.float32), interleaved=interleaved)
    turned = jnp.stack(rotate_pairs(a, b, cos, sin), axis=-1 if interleaved else -2)
    return turned.reshape(x.shape).astype(x.dtype)
