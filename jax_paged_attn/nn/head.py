"""Logits from a model's output embedding, or from what a user has put in its place."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jax_paged_attn.nn.interception import shielded
from jax_paged_attn.nn.parallel import SplitEmbed


def vocabulary_logits(
    name: str, head: Any, hidden: Float[Array, "*B hidden"], precision: str | None, *, tied: bool
) -> Float[Array, "*B vocab"]:
    """In float32. `head` is a table or, unless it is `tied` to the input, a layer to call."""
    attend = getattr(head, "attend", None)
    function = getattr(attend, "__func__", None)
    is_stock = function in (nnx.Embed.attend, SplitEmbed.attend)
    if attend is not None and not is_stock:
        return attend(hidden).astype(jnp.float32)
    if not is_stock and not hasattr(head, "embedding"):
        if tied or any(isinstance(x, nnx.Embed | SplitEmbed) for _, x in nnx.iter_graph(head)):
            raise _needs_attend(name, head)
        return head(hidden).astype(jnp.float32)
    # An untied table is never called, so whatever its `__call__` adds would be lost.
    if not tied and type(head).__call__ not in (nnx.Embed.__call__, SplitEmbed.__call__):
        raise _needs_attend(name, head)
    table = getattr(attend, "__self__", head)
    if isinstance(table, SplitEmbed):
        return table.attend(hidden, precision)
    # `nnx.Embed.attend` would round the logits to the table's dtype.
    return shielded(jnp.einsum)(
        "...d,vd->...v",
        hidden,
        table.embedding[...],
        precision=precision,
        preferred_element_type=jnp.float32,
    )


def _needs_attend(name: str, head: Any) -> TypeError:
    return TypeError(
        f"{name} is a {type(head).__name__}, whose call looks up tokens and does not give logits; "
        "give it a method attend(hidden) that does, or set unembed to a layer such as an nnx.Linear"
    )
