"""Scales for 8-bit values."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jax_paged_attn.batch import Batch
from jax_paged_attn.common import checks
from jax_paged_attn.common.modes import standard_modes
from pallas_kernels.formats import EIGHT_BIT, largest


@standard_modes()
def calibrate_scale(
    x: Float[Array, "T H D"], dtype: DTypeLike, batch: Batch | None = None, per_head: bool = False
) -> jax.Array:
    """The scale at which the largest magnitude in `x` is the largest of the 8-bit `dtype`.

    NaN, infinities and the padding rows of `batch` are left out. With nothing else but zeros, the
    scale is 1. It is a float32 scalar, or with `per_head` has one entry for each head.
    """
    if (parsed := checks.stored_dtype("dtype", dtype)) not in EIGHT_BIT:
        raise TypeError(f"dtype must be {', '.join(map(str, EIGHT_BIT))}; got {parsed}")
    if batch is not None:
        checks.instance("batch", batch, Batch)
    tokens = None if batch is None else batch.max_tokens
    checks.float_array("x", x, tokens=tokens, heads=None, head_dim=None)
    size = abs(jnp.asarray(x, jnp.float32))
    counts = jnp.isfinite(size)
    if batch is not None:
        counts &= batch.token_mask[:, None, None]
    axes = (0, 2) if checks.flag("per_head", per_head) else None
    scale = size.max(axes, where=counts, initial=0) / largest(parsed)
    return jnp.where(scale >= jnp.finfo(jnp.float32).tiny, scale, 1)
