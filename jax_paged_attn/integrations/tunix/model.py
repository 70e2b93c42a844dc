"""One of Tunix's own models, as a model to serve.

They all attend through one function, which has no hook. So importing this module wraps it: while
`paged` traces, it is `dot_product_attention`, and at any other time or on any other thread it is
Tunix's own.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from tunix.models import reference_attention

from jax_paged_attn.transform import sites
from jax_paged_attn.transform.attention import dot_product_attention
from jax_paged_attn.transform.model import paged

_tunix_attention = reference_attention.reference_attention


class Policy(nnx.Module):
    """A Tunix model with its logits divided by a temperature, as its trainer divides them."""

    def __init__(self, model: Any) -> None:
        self.model, self.temperature = model, nnx.Variable(jnp.ones((), jnp.float32))

    def __call__(self, tokens: jax.Array, positions: jax.Array) -> jax.Array:
        causal = jnp.tril(jnp.ones((*tokens.shape, tokens.shape[1]), bool))
        model = _without_flash_attention(self.model)
        logits, _ = model(tokens, positions=positions, cache=None, attention_mask=causal)
        return logits / self.temperature[...]

    def paged(self, max_model_len: int) -> Any:
        """A model for an engine, which follows this one's updates."""
        return paged(Policy.__call__, self, max_model_len=max_model_len, head_axis="tp")


def _without_flash_attention(model: Any) -> Any:
    """A copy that attends through `reference_attention`, and not through a training kernel."""
    model = nnx.clone(model)
    module: Any
    for _, module in nnx.iter_modules(model):
        if getattr(module, "use_flash_attention", False):
            module.use_flash_attention = False
        if getattr(getattr(module, "config", None), "use_flash_attention", False):
            module.config = dataclasses.replace(module.config, use_flash_attention=False)
    return model


def _paged_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    *,
    attn_mask: jax.Array | None = None,
    segment_ids: None = None,  # A model passes on what it was given, and `Policy` gives none.
    mask_value: Any = None,  # Here a hidden key has no weight at all, and the softmax is float32.
    softmax_dtype: Any = None,
    **options: Any,
) -> jax.Array:
    if segment_ids is not None:
        raise NotImplementedError("segment_ids cannot be paged: a served sequence is one segment")
    if attn_mask is not None and attn_mask.ndim == 3:
        attn_mask = attn_mask[:, None]
    return dot_product_attention(query, key, value, mask=attn_mask, dtype=value.dtype, **options)


@functools.wraps(_tunix_attention)
def _attention(*operands: Any, **options: Any) -> jax.Array:
    return (_paged_attention if sites.is_marking() else _tunix_attention)(*operands, **options)


reference_attention.reference_attention = _attention
