"""Small programs that follow a step on the device.

None holds the model's layers, so a request that needs them compiles no new step.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt8

from jax_paged_attn.common.modes import standard_modes
from jax_paged_attn.serving.execution import records
from jax_paged_attn.serving.execution.inputs import DRAW
from jax_paged_attn.serving.execution.weights import Weights
from jax_paged_attn.serving.sampling import SamplingTensors, sample
from jax_paged_attn.sharding.transfers import gathered

Logits = Float[Array, "rows vocab"]
TokenSets = UInt8[Array, "rows bytes"]  # A bit for each token, lowest first.

_LOWEST = -1e30


class Ranks(NamedTuple):
    """Where each row's target stands in the model's own distribution, and who leads there."""

    logprobs: Float[Array, " rows"]
    is_greedy: Bool[Array, " rows"]
    top_ids: Int[Array, "rows k"]
    top_logprobs: Float[Array, "rows k"]


class Programs:
    """Jitted, with results that are whole on each of the weights' devices."""

    def __init__(self, weights: Weights) -> None:
        jit = functools.partial(jax.jit, out_shardings=weights.replicated)
        self.weights = weights
        self.take, self.head = jit(_take), jit(functools.partial(_head, weights))
        self.rank = jit(_rank, static_argnames="k")
        self.add, self.penalize, self.redraw = jit(_add), jit(_penalize), jit(_redraw)


@standard_modes()
def _take(x: jax.Array, rows: jax.Array) -> jax.Array:
    return gathered(x[rows])


@standard_modes()
def _head(weights: Weights, arrays: list[jax.Array], hidden: jax.Array) -> Logits:
    return gathered(weights.model(arrays).logits(hidden))


@standard_modes()
def _rank(logits: Logits, targets: Int[Array, " rows"], k: int) -> Ranks:
    logits = logits.astype(jnp.float32)
    logprobs = jax.nn.log_softmax(logits)
    # By the logits, since subtracting the normalizer can round two of them into a tie.
    top_ids = lax.top_k(logits, k)[1] if k else jnp.zeros((len(logits), 0), jnp.int32)
    return Ranks(
        _at(logprobs, targets),
        lax.argmax(logits, 1, jnp.int32) == targets,
        top_ids,
        jnp.take_along_axis(logprobs, top_ids, axis=1),
    )


@standard_modes()
def _add(logits: Logits, rows: jax.Array, tokens: jax.Array, values: jax.Array) -> Logits:
    """An entry whose row is past the last is padding."""
    return logits.astype(jnp.float32).at[rows, tokens].add(values, mode="drop")


@standard_modes()
def _penalize(logits: Logits, seen: TokenSets, penalty: Float[Array, " rows"]) -> Logits:
    logits, penalty = logits.astype(jnp.float32), penalty[:, None]
    lowered = jnp.where(logits > 0, logits / penalty, logits * penalty)
    return jnp.where(_members(seen, logits), lowered, logits)


@standard_modes()
def _redraw(
    draws: jax.Array,
    indices: Int[Array, " rows"],
    own: Logits,
    changed: Logits,
    allowed: TokenSets,
    sampling: SamplingTensors,
    counts: Int[Array, " rows"],
) -> jax.Array:
    """A step's draws, with those at `indices` made again from the `changed` logits."""
    # So that an allowed token wins, even where the model gives them all -inf.
    changed = jnp.maximum(changed.astype(jnp.float32), _LOWEST)
    drawn = sample(jnp.where(_members(allowed, own), changed, -jnp.inf), sampling, counts)
    drawn = drawn._replace(logprobs=_at(jax.nn.log_softmax(own.astype(jnp.float32)), drawn.tokens))
    return draws.at[indices].set(records.pack(drawn._asdict(), DRAW), mode="drop")


def _members(sets: TokenSets, like: Logits) -> jax.Array:
    return jnp.unpackbits(sets, axis=1, count=like.shape[1], bitorder="little") > 0


def _at(x: jax.Array, columns: jax.Array) -> jax.Array:
    return jnp.take_along_axis(x, columns[:, None], axis=1)[:, 0]
