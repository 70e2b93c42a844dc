"""Logits from a model's output embedding, or from what a user has put in its place."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jax_paged_attn.nn.interception import shielded
from jax_paged_attn.nn.linear import matmul_precision
from jax_paged_attn.nn.parallel import VocabParallelEmbed


def vocabulary_logits(
    name: str, head: Any, hidden: Float[Array, "*B hidden"], dtype: DTypeLike, *, tied: bool
) -> Float[Array, "*B vocab"]:
    """The float32 logits of `hidden`. Errors call the head by `name`.

    `head` is an embedding table or, unless it is `tied` to the input embedding, a layer to call.
    A table is multiplied in `dtype`, the model's.
    """
    precision = matmul_precision(dtype)
    if not tied and type(head) is nnx.LoRA and _holds_table(head):
        # Its own call would look `hidden` up in the table.
        logits = vocabulary_logits(name, head.base_module, hidden, dtype, tied=False)
        return logits + _low_rank_logits(name, head, hidden, precision, logits.shape[-1])
    attend = getattr(head, "attend", None)
    function = getattr(attend, "__func__", None)
    is_stock = function in (nnx.Embed.attend, VocabParallelEmbed.attend)
    if attend is not None and not is_stock:
        return attend(hidden).astype(jnp.float32)
    if not is_stock and not hasattr(head, "embedding"):
        if tied or _holds_table(head):
            raise _needs_attend(name, head)
        return head(hidden).astype(jnp.float32)
    # An untied table is never called, so whatever its `__call__` adds would be lost.
    if not tied and type(head).__call__ not in (nnx.Embed.__call__, VocabParallelEmbed.__call__):
        raise _needs_attend(name, head)
    table = getattr(attend, "__self__", head)
    if isinstance(table, VocabParallelEmbed):
        return table.attend(hidden, precision, dtype)
    # `nnx.Embed.attend` would round the logits to the table's dtype.
    return shielded(jnp.einsum)(
        "...d,vd->...v",
        hidden,
        table.embedding[...].astype(dtype),
        precision=precision,
        preferred_element_type=jnp.float32,
    )


def _holds_table(head: Any) -> bool:
    return any(isinstance(node, nnx.Embed | VocabParallelEmbed) for _, node in nnx.iter_graph(head))


def _low_rank_logits(
    name: str, lora: nnx.LoRA, hidden: Array, precision: str | None, vocab: int
) -> Array:
    sizes = lora.in_features, lora.out_features
    if sizes != (hidden.shape[-1], vocab):
        raise ValueError(
            f"{name} is a LoRA from {sizes[0]} to {sizes[1]} features, but logits need one from "
            f"the hidden size, {hidden.shape[-1]}, to the vocabulary, {vocab}"
        )
    operands: Any = hidden, lora.lora_a[...], lora.lora_b[...]
    x, a, b = lora.promote_dtype(operands, dtype=lora.dtype)
    low = jnp.matmul(x, a, precision=precision)
    return jnp.matmul(low, b, precision=precision, preferred_element_type=jnp.float32)


def _needs_attend(name: str, head: Any) -> TypeError:
    return TypeError(
        f"{name} is a {type(head).__name__}, whose call looks up tokens and does not give logits; "
        "give it a method attend(hidden) that does, or set unembed to a layer such as an nnx.Linear"
    )
