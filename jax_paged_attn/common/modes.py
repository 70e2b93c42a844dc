"""Shields our code from JAX's global modes, such as strict promotion and 64-bit values."""

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def standard_modes() -> Iterator[None]:
    """Standard rank and dtype promotion: `with standard_modes():`, or `@standard_modes()`.

    The strict modes are there to check the caller's own arithmetic. A `custom_vjp`'s backward
    pass is traced after the call has returned, so it needs this too.
    """
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@contextlib.contextmanager
def kernel_modes() -> Iterator[None]:
    """For tracing a Pallas kernel, which is always compiled and has no 64-bit values."""
    with standard_modes(), jax.enable_x64(False), jax.disable_jit(False):
        yield
