"""Each token's log-probability, from a chunk of the logits at a time."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int


def chunked_logprobs(
    logits_of: Callable[[jax.Array], jax.Array],
    hidden: Float[Array, "T hidden"],
    targets: Int[Array, " T"],
    chunk_size: int,
) -> Float[Array, " T"]:
    """`log_softmax(logits_of(hidden))` at `targets`, in chunks of at most `chunk_size` rows.

    The backward pass computes each chunk's logits again. A target outside the vocabulary gives NaN.
    """

    @jax.checkpoint
    def chunk(rows: tuple[jax.Array, jax.Array]) -> jax.Array:
        return _at_targets(logits_of(rows[0]), rows[1])

    count = max(-(-len(hidden) // chunk_size), 1)
    size = -(-len(hidden) // count)

    def in_chunks(x: jax.Array) -> jax.Array:
        padding = [(0, count * size - len(x))] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x, padding).reshape(count, size, *x.shape[1:])

    return lax.map(chunk, (in_chunks(hidden), in_chunks(targets))).reshape(-1)[: len(hidden)]


def _at_targets(logits: Float[Array, "T vocab"], targets: Int[Array, " T"]) -> Float[Array, " T"]:
    vocab = logits.shape[-1]
    # Unlike a gather, a masked sum leaves a sharded vocabulary sharded.
    is_target = jnp.arange(vocab) == targets[:, None]
    logprobs = jnp.where(is_target, logits, 0).sum(axis=-1) - jax.nn.logsumexp(logits, axis=-1)
    return jnp.where((targets >= 0) & (targets < vocab), logprobs, jnp.nan)
