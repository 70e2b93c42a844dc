"""Rematerialising a layer: the backward pass computes its activations again."""

from typing import Any

import jax
from flax import nnx

from jax_paged_attn.nn.interception import is_being_adapted


def rematerialized(layer: Any, x: jax.Array, *args: Any, **options: Any) -> Any:
    """`layer(x, *args, **options)`, saving only its inputs for the backward pass.

    Unlike `nnx.remat` it does not write the parameters back, so a jitted function may close over
    the model.
    """
    if is_being_adapted(layer):  # The parameters that this call makes must reach the layer itself.
        return layer(x, *args, **options)
    graph, state = nnx.split(layer)

    @jax.checkpoint
    def call(state: nnx.State, x: jax.Array) -> tuple[Any, nnx.State]:
        copy = nnx.merge(graph, state, copy=True)
        return copy(x, *args, **options), nnx.state(copy, nnx.Not(nnx.Param))

    result, updates = call(state, x)
    nnx.update(layer, updates)  # Such as the count of an adapter's dropout.
    return result
