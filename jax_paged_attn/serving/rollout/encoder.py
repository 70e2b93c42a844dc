"""A rollout's encoder inputs, and the pages that hold their K and V while rows need them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, Shaped

from jax_paged_attn.batch import Batch
from jax_paged_attn.common import checks
from jax_paged_attn.serving.encoder import (
    encode,
    encoder_keywords,
    encoder_spec,
    init_encoder_caches,
)
from jax_paged_attn.serving.rollout.plan import Plan


class EncoderInputs(NamedTuple):
    arrays: Shaped[Array, "prompts ... longest"]
    lengths: Int[Array, " prompts"]


def checked_inputs(model: Any, prompts: int, arrays: Any, lengths: Any) -> EncoderInputs | None:
    """None for a model that is only a decoder."""
    if (spec := encoder_spec(model)) is None:
        if arrays is not None or lengths is not None:
            name = "encoder_lengths" if arrays is None else "encoder_inputs"
            raise ValueError(f"{name} is given, but the model has no encoder_spec")
        return None
    if arrays is None:
        raise ValueError("the model has an encoder, so rollout needs encoder_inputs")
    arrays = spec._array("encoder_inputs", arrays, batched=True)
    longest = arrays.shape[-1]
    lengths = np.full(len(arrays), longest) if lengths is None else lengths
    lengths = checks.int_array("encoder_lengths", lengths, 1)
    for name, x in ("encoder_inputs", arrays), ("encoder_lengths", lengths):
        if len(x) != prompts:
            raise ValueError(f"{name} has {len(x)} entries for {prompts} prompts")
    for i, length in enumerate(lengths if checks.is_concrete(lengths) else ()):
        if not spec.min_length <= length <= longest:
            raise ValueError(
                f"encoder_lengths[{i}] is {length}, but must be from {spec.min_length} to {longest}"
            )
        if checks.is_concrete(arrays):
            spec._check_values(f"encoder_inputs[{i}]", arrays[i, ..., :length])
    return EncoderInputs(arrays, lengths)


class Encoded(NamedTuple):
    """The pool is cut into equal spans of pages. A prompt has one until its last row ends."""

    caches: Any
    done: Int[Array, ""]  # How many prompts have been encoded. They go in order.
    span_of: Int[Array, " prompts"]

    @classmethod
    def empty(cls, model: Any, inputs: EncoderInputs, plan: Plan) -> "Encoded":
        pages = _spans(plan) * _span_pages(model, inputs, plan)
        caches = init_encoder_caches(model, num_pages=pages, page_size=plan.page_size)
        return cls(caches, jnp.int32(0), jnp.zeros(plan.prompts, jnp.int32))

    def with_next(
        self, model: Any, inputs: EncoderInputs, plan: Plan, is_needed: Bool[Array, " prompts"]
    ) -> "Encoded":
        """Encodes one more prompt, into a span that is not that of one that `is_needed`."""
        holds = is_needed & (jnp.arange(plan.prompts) < self.done)
        taken = jnp.where(holds, self.span_of, _spans(plan))
        is_taken = jnp.zeros(_spans(plan), bool).at[taken].set(True, mode="drop")
        span = is_taken.argmin().astype(jnp.int32)
        x, length = (field[self.done] for field in inputs)
        caches = encode(model, self.caches, x, length, _pages(model, inputs, plan, span))
        return Encoded(caches, self.done + 1, self.span_of.at[self.done].set(span))

    def keywords(
        self, model: Any, inputs: EncoderInputs, plan: Plan, batch: Batch, prompts: jax.Array
    ) -> dict[str, Any]:
        """For the decoder's call, where the batch's sequences continue those prompts."""
        lengths = jnp.clip(inputs.lengths[prompts], 0, inputs.arrays.shape[-1])
        table = _pages(model, inputs, plan, self.span_of[prompts, None])
        return encoder_keywords(self.caches, batch, model.encoder_spec._positions(lengths), table)


def _spans(plan: Plan) -> int:
    """One for each prompt in the queue, and for that of each slot's row."""
    return min(plan.prompts, plan.queue + plan.slots)


def _span_pages(model: Any, inputs: EncoderInputs, plan: Plan) -> int:
    return -(-model.encoder_spec._positions(inputs.arrays.shape[-1]) // plan.page_size)


def _pages(model: Any, inputs: EncoderInputs, plan: Plan, span: jax.Array) -> jax.Array:
    count = _span_pages(model, inputs, plan)
    return span * count + jnp.arange(count, dtype=jnp.int32)
