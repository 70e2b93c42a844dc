"""The layers' projections: making them, and calling whatever a user has put in their place."""

import inspect
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

from jax_paged_attn.nn.parallel import ColumnParallelLinear, RowParallelLinear, to_shards, to_whole
from jax_paged_attn.nn.placement import Part
from jax_paged_attn.sharding.axis import MeshAxis

_ARGUMENTS = inspect.signature(nnx.Linear.__init__).parameters
_ATTRIBUTES = {*_ARGUMENTS, "kernel", "bias"}


def projection(
    inputs: int, outputs: int, bias: bool, dtype: DTypeLike, param_dtype: DTypeLike, rngs: nnx.Rngs
) -> nnx.Linear:
    return nnx.Linear(
        inputs,
        outputs,
        use_bias=bias,
        dtype=dtype,
        param_dtype=param_dtype,
        precision=matmul_precision(dtype),
        rngs=rngs,
    )


def matmul_precision(dtype: DTypeLike) -> str | None:
    """The highest for float32, whose operands an accelerator's default would round."""
    return "highest" if jnp.dtype(dtype) == jnp.float32 else None


def column_parallel(
    linear: nnx.Linear, mesh_axis: MeshAxis | None, parts: Sequence[Part]
) -> nnx.Linear | ColumnParallelLinear:
    """On a mesh, `linear` with its outputs sharded. Call the result through `project`."""
    return linear if mesh_axis is None else ColumnParallelLinear(linear, mesh_axis, parts)


def row_parallel(linear: nnx.Linear, mesh_axis: MeshAxis | None) -> nnx.Linear | RowParallelLinear:
    """On a mesh, `linear` with its inputs sharded. Call the result through `project_out`."""
    return linear if mesh_axis is None else RowParallelLinear(linear, mesh_axis)


def is_plain(linear: Any) -> bool:
    """Whether a call is known to be `x @ kernel + bias`, and so may be computed in another way.

    A wrapper, a subclass or a hook may compute anything. An interceptor, such as qwix, shows in the
    attributes that it adds.
    """
    return (
        type(linear) is nnx.Linear
        and has_stock_matmul(linear)
        and linear.preferred_element_type is None
        and isinstance(linear.kernel, nnx.Variable)
        and all(name in _ATTRIBUTES or name.startswith("_pytree__") for name in vars(linear))
    )


def has_stock_matmul(linear: nnx.Linear) -> bool:
    default = _ARGUMENTS["promote_dtype"].default
    return linear.dot_general is lax.dot_general and linear.promote_dtype is default


def project(
    name: str,
    linear: Any,
    x: jax.Array,
    parts: Sequence[Part],
    mesh_axis: MeshAxis | None,
    chosen: range | None = None,
) -> list[jax.Array]:
    """The columns of each of a fused projection's `parts`, or of the `chosen` ones alone.

    `linear` may be anything that a user has put in the projection's place.
    """
    if type(linear) is ColumnParallelLinear and linear.has_shards():
        return linear.shards(x, chosen)
    edges = np.cumsum([0, *(units * width for units, width in parts)]).tolist()
    if chosen and not mesh_axis and is_plain(linear) and linear.kernel.shape[-1] == edges[-1]:
        start, *cuts, stop = edges[chosen.start : chosen.stop + 1]
        y = _some_columns(linear, x, slice(start, stop))
        return jnp.split(y, [cut - start for cut in cuts], axis=-1)
    y = apply(name, linear, x, edges[-1])
    runs = (
        jnp.split(y, edges[1:-1], axis=-1)
        if mesh_axis is None
        else to_shards(mesh_axis, (*parts,), y)
    )
    return runs if chosen is None else runs[chosen.start : chosen.stop]


def project_out(linear: Any, x: jax.Array, mesh_axis: MeshAxis | None) -> jax.Array:
    """`linear(x)`, where the columns of `x` are sharded."""
    if type(linear) is RowParallelLinear and linear.has_shards():
        return linear.shards(x)
    return linear(x if mesh_axis is None else to_whole(mesh_axis, x))


def apply(name: str, linear: Any, x: jax.Array, columns: int) -> jax.Array:
    """`linear(x)`, with its width checked: a wrong one could pass for another number of heads."""
    y = linear(x)
    if getattr(y, "shape", None) != (len(x), columns):
        got = list(y.shape) if hasattr(y, "shape") else f"a {type(y).__name__}"
        raise ValueError(
            f"{name} must give an array of [tokens={len(x)}, {columns}], but this "
            f"{type(linear).__name__} gave {got}"
        )
    return y


def _some_columns(linear: nnx.Linear, x: jax.Array, columns: slice) -> jax.Array:
    """`linear(x)[:, columns]`, without the arithmetic of the other columns."""
    bias = None if linear.bias is None else linear.bias[...][columns]
    operands: Any = x, linear.kernel[...][:, columns], bias
    x, kernel, bias = linear.promote_dtype(operands, dtype=linear.dtype)
    y = jnp.dot(x, kernel, precision=linear.precision)
    return y if bias is None else y + bias
