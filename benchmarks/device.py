"""What this process's device can run."""

import jax
import jax.numpy as jnp


def is_before_ampere() -> bool:
    """A GPU before Ampere, such as a T4, has no bfloat16 matmul, cuDNN attention or Triton."""
    device = jax.devices()[0]
    is_nvidia = device.platform == "gpu" and "." in device.compute_capability  # AMD's is "gfx90a".
    return is_nvidia and float(device.compute_capability) < 8


def matmul_dtype() -> jnp.dtype:
    """The 16-bit type that every contender and the ceilings are timed in."""
    return jnp.dtype(jnp.float16 if is_before_ampere() else jnp.bfloat16)
