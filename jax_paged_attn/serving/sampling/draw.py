"""From logits to tokens: the temperature, the filters and the draw.

A token's gap is how far its logit lies below the largest, over the temperature. Each filter keeps
the tokens whose gaps are within a cutoff.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jax_paged_attn.backends.target import Target, find_target
from jax_paged_attn.serving.sampling import bisection, histogram
from jax_paged_attn.serving.sampling.noise import gumbel
from jax_paged_attn.serving.sampling.tensors import SamplingTensors

_SMALL_VOCAB = 4096

Drawn = tuple[jax.Array, jax.Array]  # The tokens, and their `sampling_logprobs`.
Draw = Callable[[jax.Array, SamplingTensors, jax.Array], Drawn]


class Draws(NamedTuple):
    """A sampled token for each row, and its log-probabilities."""

    tokens: Int[Array, " rows"]
    logprobs: Float[Array, " rows"]  # In the model's own distribution.
    sampling_logprobs: Float[Array, " rows"]  # In the one that was drawn from.


class Route(NamedTuple):
    """One of several ways to the same tokens."""

    search: ModuleType  # For the cutoffs: `histogram` or `bisection`.
    row_by_row: bool = False  # Then a row pays only for what it asks for, and stays in the cache.


def route_for(target: Target, vocab: int) -> Route:
    """Histograms scatter, which a TPU is slow at, and pay only with more tokens than bins."""
    if target.platform == "gpu":
        return Route(histogram)
    if target.platform == "cpu" and vocab > _SMALL_VOCAB:
        return Route(histogram, row_by_row=not target.partitioned)
    return Route(bisection)


def draws_row_by_row(logits: Float[Array, "rows vocab"]) -> bool:
    return route_for(find_target(logits), logits.shape[1]).row_by_row


def sample_greedily(logits: Float[Array, "rows vocab"]) -> Draws:
    """What `sample` gives at temperature 0."""
    shifted = _shifted(logits)
    return _with_logprobs(shifted, *_greedy(shifted))


def sample(
    logits: Float[Array, "rows vocab"],
    sampling: SamplingTensors,
    counts: Int[Array, " rows"],
    route: Route | None = None,
) -> Draws:
    """Draws each row's token number `counts` from the stream of its seed."""
    route = route or route_for(find_target(logits), logits.shape[1])
    return _on_auto_axes(functools.partial(_sample, route), logits, sampling, counts)


def _sample(route: Route, logits: jax.Array, sampling: SamplingTensors, counts: jax.Array) -> Draws:
    shifted = _shifted(logits)
    draw: Draw = functools.partial(_random, route.search)
    if route.row_by_row and len(logits) > 1:
        draw = functools.partial(_row_by_row, draw)
    return _with_logprobs(shifted, *_unless_greedy(draw, shifted, sampling, counts))


def _shifted(logits: jax.Array) -> jax.Array:
    """Tokens are chosen by these: adding the normalizer can round two close logits into a tie."""
    logits = logits.astype(jnp.float32)
    return logits - logits.max(axis=-1, keepdims=True)


def _with_logprobs(shifted: jax.Array, tokens: jax.Array, sampling_logprobs: jax.Array) -> Draws:
    logprobs = _at(shifted, tokens) - jnp.log(jnp.exp(shifted).sum(axis=-1))
    return Draws(tokens, logprobs, sampling_logprobs)


def _on_auto_axes(function: Callable[..., Draws], logits: jax.Array, *others: Any) -> Draws:
    """Leaves Explicit axes to the compiler. The result's rows are sharded as those of `logits`."""
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves((logits, others)))
    if (mesh := next((mesh for mesh in meshes if mesh.explicit_axes), None)) is None:
        return function(logits, *others)
    rows = jax.P(jax.typeof(logits).sharding.spec[0])
    on_auto_axes = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=rows)
    with jax.sharding.use_abstract_mesh(mesh):
        return on_auto_axes(logits, *others)


def _unless_greedy(
    draw: Draw, shifted: jax.Array, sampling: SamplingTensors, counts: jax.Array
) -> Drawn:
    return lax.cond(
        jnp.any(sampling.temperature > 0),
        lambda: draw(shifted, sampling, counts),
        lambda: _greedy(shifted),
    )


def _greedy(shifted: jax.Array) -> Drawn:
    return _argmax(shifted), jnp.zeros(len(shifted), jnp.float32)


def _row_by_row(draw: Draw, *arguments: Any) -> Drawn:
    batches_of_one = jax.tree.map(lambda x: x[:, None], arguments)
    tokens, logprobs = lax.map(lambda row: _unless_greedy(draw, *row), batches_of_one)
    return tokens[:, 0], logprobs[:, 0]


def _random(
    search: ModuleType, shifted: jax.Array, sampling: SamplingTensors, counts: jax.Array
) -> Drawn:
    temperature = sampling.temperature[:, None]
    gaps = abs(shifted) / jnp.where(temperature > 0, temperature, 1)
    kept = gaps <= _widest_gap(search, *lax.stop_gradient((gaps, sampling)))[:, None]
    # Scaling the noise, not the logits, makes temperature 0 greedy.
    noise = temperature * gumbel(sampling.seed, counts, shifted.shape[1])
    tokens = _argmax(jnp.where(kept, shifted + noise, -jnp.inf))
    drawn = -_at(gaps, tokens) - jnp.log(jnp.where(kept, jnp.exp(-gaps), 0).sum(axis=-1))
    return tokens, jnp.where(sampling.temperature > 0, drawn, 0)


def _widest_gap(search: ModuleType, gaps: jax.Array, sampling: SamplingTensors) -> jax.Array:
    """The cutoff of the three filters, each applied to what the one before has left."""

    def narrowed(
        cutoff: jax.Array, find: Callable[..., jax.Array], option: Any, in_use: jax.Array
    ) -> jax.Array:
        in_use &= sampling.temperature > 0

        def apply() -> jax.Array:
            left = jnp.where(in_use[:, None] & (gaps <= cutoff[:, None]), gaps, jnp.inf)
            return jnp.where(in_use, jnp.minimum(cutoff, find(left, option)), cutoff)

        return lax.cond(jnp.any(in_use), apply, lambda: cutoff)

    top_k, top_p = sampling.top_k, sampling.top_p
    cutoff = jnp.full(len(gaps), jnp.inf, jnp.float32)
    cutoff = narrowed(cutoff, search.top_k_cutoff, top_k, top_k < gaps.shape[1])
    cutoff = narrowed(cutoff, search.top_p_cutoff, top_p, top_p < 1)
    return jnp.minimum(cutoff, -jnp.log(sampling.min_p))


def _argmax(x: jax.Array) -> jax.Array:
    return lax.argmax(x, 1, jnp.int32)


def _at(x: jax.Array, columns: jax.Array) -> jax.Array:
    return jnp.take_along_axis(x, columns[:, None], axis=-1)[:, 0]
