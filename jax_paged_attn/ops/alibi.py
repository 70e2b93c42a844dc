"""ALiBi's slopes."""

import numpy as np

from jax_paged_attn.common import checks
from jax_paged_attn.common.limits import MAX_HEADS


def alibi_slopes(num_heads: int) -> np.ndarray:
    """The ALiBi paper's slopes, as a NumPy `f32[num_heads]`. Shard them with the heads.

    For a power of two they fall geometrically to `2 ** -8`. Further heads take every other slope
    of the next power.
    """
    whole = 1 << (checks.integer("num_heads", num_heads, maximum=MAX_HEADS).bit_length() - 1)
    steps = np.concatenate([np.arange(whole) + 1, np.arange(num_heads - whole) + 0.5])
    return (2 ** (-8 * steps / whole)).astype(np.float32)
