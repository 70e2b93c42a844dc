"""The noise whose sum with the logits is largest at a sampled token."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

_BELOW_ONE = 1 - np.finfo(np.float32).epsneg


def gumbel(seeds: jax.Array, counts: jax.Array, vocab: int) -> Float[Array, "rows vocab"]:
    """Noise that reaches 45. From a float32 uniform it stops at 16, and rarer tokens never win.

    Large noise comes from a uniform near 1, so this computes the distance from 1, where floats are
    dense. Its low 32 bits matter only if its high 32 are near 0, as at most one token's are, so a
    row shares them.
    """

    def row(seed: jax.Array, count: jax.Array) -> jax.Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), count)
        high = ~jax.random.bits(key, (vocab,), jnp.uint32)
        low = jax.random.bits(jax.random.fold_in(key, 0), (), jnp.uint32)
        from_one = (high.astype(jnp.float32) + (low.astype(jnp.float32) + 0.5) / 2.0**32) / 2.0**32
        return -jnp.log(-jnp.log1p(-jnp.minimum(from_one, _BELOW_ONE)))

    # Fused into an argmax, the logarithms would run on a CPU without its vector instructions.
    noise = jax.vmap(row)(seeds, counts)
    return lax.platform_dependent(noise, cpu=lax.optimization_barrier, default=lambda x: x)
