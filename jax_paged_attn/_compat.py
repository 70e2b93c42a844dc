"""Differences between jax versions."""

import jax
import jax.numpy as jnp


def storage_dtype(dtype: jnp.dtype) -> jnp.dtype:
    """How a pool holds `dtype`. Before jax 0.11, XLA:CPU copies a bfloat16 pool to write it."""
    if dtype == jnp.bfloat16 and jax.__version_info__ < (0, 11):
        return jnp.dtype(jnp.uint16)
    return dtype
