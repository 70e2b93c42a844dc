"""JAX's modes, which are the caller's to choose, and must not break the code that they call."""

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
