"""Faster projections for a CPU, with no change to the model or to its state.

A CPU matmul repacks its right operand on every call. In a decode step that costs about as much as
the arithmetic, so the engine keeps a copy of each kernel as `[out, in]` and puts it on the left.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import psutil
from flax import nnx
from jax import lax

from jax_paged_attn.nn.linear import is_plain
from jax_paged_attn.transform.model import PagedModel

_FEW_ROWS = 32
_MOST_MEMORY = 0.25  # Of what is free, for the copies.


def _linears(model: Any) -> list[Any]:
    """Only the plain ones: an interceptor would not know a transposed copy for the kernel.

    A model from `paged` stands for all its projections, whichever library made them.
    """
    nodes = [node for _, node in nnx.iter_graph(model)]
    return [node for node in nodes if isinstance(node, PagedModel)] or [*filter(is_plain, nodes)]


def _kernels(linear: Any) -> list[Any]:
    return linear.kernels() if isinstance(linear, PagedModel) else [linear.kernel.get_raw_value()]


def kernels_to_transpose(model: Any, arrays: Sequence[Any], devices: set[Any]) -> set[int]:
    """Their indices in `arrays`, the model's leaves. Empty unless it pays, and they all fit."""
    if [device.platform for device in devices] != ["cpu"]:
        return set()
    kernels = {id(kernel) for linear in _linears(model) for kernel in _kernels(linear)}
    chosen = {i for i, x in enumerate(arrays) if id(x) in kernels}
    suitable = all(arrays[i].ndim == 2 and arrays[i].dtype == jnp.float32 for i in chosen)
    fits = sum(arrays[i].nbytes for i in chosen) <= _MOST_MEMORY * psutil.virtual_memory().available
    return chosen if suitable and fits else set()


def put_kernels_first(model: Any) -> None:
    """For a model, under `jit`, whose kernels are transpositions of those copies."""
    for linear in _linears(model):
        linear.dot_general = _kernel_first


def _kernel_first(x: jax.Array, kernel: jax.Array, axes: Any, **options: Any) -> jax.Array:
    if x.ndim != 2 or not 1 < len(x) <= _FEW_ROWS:
        return lax.dot_general(x, kernel, axes, **options)
    # Without the barriers XLA would swap the operands back.
    product = lax.dot_general(kernel.T, lax.optimization_barrier(x.T), axes, **options)
    return lax.optimization_barrier(product).T
