"""A rollout's `logits_processor`: checking it, and drawing through it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int

from jax_paged_attn.common import checks, compat
from jax_paged_attn.serving.sampling import Draws, SamplingTensors, sample

# From one row's logits, its new tokens, how many of those there are, and its index.
LogitsProcessor = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], jax.Array]


def checked_processor(processor: Any, vocab: int, max_tokens: int) -> Partial:
    """As a pytree, whose leaves include the traced arrays that it closes over."""
    if not callable(processor):
        raise TypeError(f"logits_processor must be a function, got {processor!r:.80}")
    try:
        inspect.signature(processor).bind(*range(4))
    except TypeError as error:
        raise TypeError(
            f"logits_processor is called as f(logits, tokens, length, row): {error}"
        ) from None
    pytree = processor if isinstance(processor, Partial) else Partial(processor)
    logits, scalar = jax.ShapeDtypeStruct((vocab,), jnp.float32), jnp.int32(0)
    tokens = jax.ShapeDtypeStruct((max_tokens,), jnp.int32)
    with compat.without_vma_checks():  # It will run as on one device.
        trace = jax.make_jaxpr(lambda f, *args: f(*args), return_shape=True)
        traced, result = trace(pytree, logits, tokens, scalar, scalar)
    checks.float_array("the result of logits_processor", result, vocab=vocab)
    if checks.is_concrete(traced.consts):
        return pytree  # The same function then finds the same executable.
    leaves = jax.tree.leaves(pytree)
    return Partial(functools.partial(_evaluate, traced.jaxpr), traced.consts, *leaves)


def _evaluate(jaxpr: Any, consts: list[Any], *args: jax.Array) -> jax.Array:
    return jax.core.eval_jaxpr(jaxpr, consts, *args)[0]


def sample_processed(
    processor: Partial | None,
    logits: Float[Array, "seqs vocab"],
    sampling: SamplingTensors,
    tokens: Int[Array, "seqs max_tokens"],
    lengths: Int[Array, " seqs"],
    rows: Int[Array, " seqs"],
) -> Draws:
    """Each sequence's next token. `logprobs` come from the logits as the model gave them."""
    if processor is None:
        return sample(logits, sampling, lengths)
    logits = logits.astype(jnp.float32)
    draws = sample(jax.vmap(processor)(logits, tokens, lengths, rows), sampling, lengths)
    own = jnp.take_along_axis(jax.nn.log_softmax(logits), draws.tokens[:, None], axis=1)[:, 0]
    # NaN marks a row for which the processor left no token.
    return draws._replace(logprobs=jnp.where(jnp.isnan(draws.logprobs), jnp.nan, own))
