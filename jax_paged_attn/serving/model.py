"""What serving asks of a model, and the forward pass that every serving loop runs."""

import os
from typing import Any, Protocol, runtime_checkable

import jax
import numpy as np
from flax import nnx

from jax_paged_attn.batch import Batch
from jax_paged_attn.common.encoder_spec import EncoderSpec
from jax_paged_attn.common.modes import standard_modes
from jax_paged_attn.serving.caches import init_caches
from jax_paged_attn.serving.encoder import encoder_spec, trial_keywords


@runtime_checkable
class Model(Protocol):
    """What `Engine`, `make_step` and `rollout` take: an `nnx.Module` with these three methods.

    It need not inherit from this. To take a `Prompt`'s embeddings, `__call__` also needs the
    keywords `embeds` and `embed_mask`.
    """

    def init_caches(self, *, num_pages: int, page_size: int) -> Any:
        """Any pytree of empty caches. If it has a `StateCache`, it takes `num_states` too."""

    def __call__(self, token_ids: jax.Array, caches: Any, batch: Batch, /) -> tuple[jax.Array, Any]:
        """A hidden state for each row of `batch`, and the caches with those rows written."""

    def logits(self, hidden: jax.Array, /) -> jax.Array:
        """`[rows, vocab]`, from some rows of the hidden states."""


class EncoderDecoderModel(Protocol):
    """What they take too: a `Model` that has an `encoder_spec`, and so these other methods."""

    @property
    def encoder_spec(self) -> EncoderSpec:
        """What its encoder takes. It may be a plain attribute."""

    def init_caches(self, *, num_pages: int, page_size: int) -> Any:
        """As a `Model`'s, for the decoder's own K and V."""

    def init_encoder_caches(self, *, num_pages: int, page_size: int) -> Any:
        """Any pytree of empty `KVCache`s, for the K and V that cross-attention reads."""

    def encode(self, inputs: jax.Array, caches: Any, batch: Batch, /) -> Any:
        """Those caches, with the K and V of the encoder's output written.

        `inputs` has a leading axis of requests, and is padded with zeros along its last. `batch`
        is from `Batch.from_padded`, with a column for each position of the output.
        """

    def __call__(
        self,
        token_ids: jax.Array,
        caches: Any,
        batch: Batch,
        /,
        *,
        encoder_caches: Any,
        encoder_batch: Batch,
    ) -> tuple[jax.Array, Any]:
        """As a `Model`'s. `encoder_batch` has the same queries, over the encoder's keys."""

    def logits(self, hidden: jax.Array, /) -> jax.Array:
        """As a `Model`'s."""


def forward(
    model: Any, token_ids: Any, caches: Any, batch: Batch, logit_rows: Any = None, **keywords: Any
) -> tuple[jax.Array, Any]:
    """The logits of `logit_rows`, by default each sequence's last, and the new caches."""
    hidden, caches = model(token_ids, caches, batch, **keywords)
    return model.logits(hidden[batch.last_tokens if logit_rows is None else logit_rows]), caches


def check_model(model: Any) -> None:
    if isinstance(model, str | os.PathLike):
        raise TypeError(f"model must be an nnx.Module, got {model!r}; LLM loads a checkpoint")
    if not isinstance(model, nnx.Module):
        kind = type(model).__name__
        is_linen = any(base.__module__ == "flax.linen.module" for base in type(model).__mro__)
        raise TypeError(
            f"model must be an nnx.Module, but {kind} is a Linen module, which holds no weights; "
            "give its apply to paged, or wrap it in an nnx.Module that keeps its parameters"
            if is_linen
            else f"model must be an nnx.Module, got {kind}"
        )
    of_encoder = () if encoder_spec(model) is None else ("init_encoder_caches", "encode")
    for method in "init_caches", "__call__", "logits", *of_encoder:
        if not callable(getattr(model, method, None)):
            raise TypeError(
                f"model must have a method {method}, and {type(model).__name__} has none"
            )


def abstract_forward(graph: Any, state: Any, page_size: int, **embeds: Any) -> tuple[Any, Any]:
    """The shapes of one token's hidden state and logits. It also shows if the backend refuses."""
    batch = Batch.create([1], [1], [[0]], page_size=page_size, mode="decode")
    return _one_token.eval_shape(graph, state, np.zeros(1, np.int32), batch, embeds)


@jax.jit  # As a pytree the graph is compared, not hashed, so its attributes need no hash.
@standard_modes()
def _one_token(graph: Any, state: Any, token_ids: jax.Array, batch: Batch, embeds: Any) -> Any:
    model = nnx.merge(graph, state)
    caches = init_caches(model, num_pages=1, page_size=batch.page_size)
    hidden, _ = model(token_ids, caches, batch, **embeds, **trial_keywords(model, batch))
    return hidden, model.logits(hidden)
