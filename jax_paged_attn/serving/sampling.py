"""Choosing the next tokens, on the device."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

from jax_paged_attn.serving.request import Request


def sample(logits: jax.Array, requests: Sequence[Request]) -> tuple[list[int], list[float]]:
    """A token and its log-probability from row `i` of `logits`, for request `i`."""
    temperatures = np.zeros(len(logits), np.float32)
    streams = np.zeros((len(logits), 3), np.uint32)
    for row, request in enumerate(requests):
        temperatures[row] = request.temperature
        streams[row] = *divmod(request.seed, 2**32), len(request.logprobs)
    tokens, logprobs = jax.device_get(_sample(logits, temperatures, streams))
    return tokens[: len(requests)].tolist(), logprobs[: len(requests)].tolist()


@jax.jit
def _sample(
    logits: Float[Array, "rows vocab"],
    temperatures: Float[Array, " rows"],
    streams: UInt32[Array, "rows 3"],  # A seed's two halves, and how many tokens it has drawn.
) -> tuple[Int[Array, " rows"], Float[Array, " rows"]]:
    logprobs = jax.nn.log_softmax(logits.astype(jnp.float32))

    def gumbel(stream: jax.Array) -> jax.Array:
        key = jax.random.wrap_key_data(stream[:2], impl="threefry2x32")
        return jax.random.gumbel(jax.random.fold_in(key, stream[2]), logits.shape[1:], jnp.float32)

    # Scaling the noise, not the logits, makes temperature 0 greedy with no division.
    perturbed = lax.cond(
        jnp.any(temperatures > 0),
        lambda: logprobs + temperatures[:, None] * jax.vmap(gumbel)(streams),
        lambda: logprobs,
    )
    tokens = jnp.argmax(perturbed, axis=-1)
    return tokens, jnp.take_along_axis(logprobs, tokens[:, None], axis=-1)[:, 0]
