"""Rotary position embedding."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jax_paged_attn import _checks


def rope_frequencies(rotary_dim: int, base: float) -> np.ndarray:
    """Radians per position, for each rotated pair."""
    return base ** -(np.arange(0, rotary_dim, 2) / rotary_dim)


def apply_rope(
    x: Float[Array, "T H D"],
    positions: ArrayLike | Sequence[int],
    base: float = 10000.0,
    interleaved: bool = False,
    rotary_dim: int | None = None,
    *,
    frequencies: ArrayLike | Sequence[float] | None = None,
) -> Float[Array, "T H D"]:
    """Rotates pairs of each head's features by the token's position, in float32.

    Args:
        x: Queries or keys.
        positions: One per token, usually `batch.positions`.
        base: Pair `i` turns by `base ** (-2 * i / rotary_dim)` radians per position.
        interleaved: Pair neighbours `(2i, 2i + 1)`, as GPT-J does, and not the two halves
            `(i, i + rotary_dim / 2)`, as Llama does.
        rotary_dim: How many leading features rotate; all by default.
        frequencies: Radians per position for each pair, in place of `base`: for scaled RoPE.
    """
    positions = _checks.int_array("positions", positions, 1)
    _checks.float_array("x", x, tokens=len(positions), heads=None, head_dim=None)
    dim = x.shape[-1] if rotary_dim is None else _checks.integer("rotary_dim", rotary_dim)
    if dim % 2 or dim > x.shape[-1]:
        raise ValueError(f"rotary_dim must be even and at most head_dim {x.shape[-1]}, got {dim}")
    if frequencies is None:
        frequencies = rope_frequencies(dim, _checks.positive_number("base", base))
    speeds = jnp.asarray(frequencies, jnp.float32)
    _checks.float_array("frequencies", speeds, pairs=dim // 2)

    angles = jnp.asarray(positions, jnp.float32)[:, None, None] * speeds
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    x = jnp.asarray(x)
    turning = x[..., :dim].astype(jnp.float32)
    a, b = (
        (turning[..., ::2], turning[..., 1::2]) if interleaved else jnp.split(turning, 2, axis=-1)
    )
    turned = jnp.stack([a * cos - b * sin, b * cos + a * sin], axis=-1 if interleaved else -2)
    return jnp.concatenate([turned.reshape(turning.shape).astype(x.dtype), x[..., dim:]], axis=-1)
