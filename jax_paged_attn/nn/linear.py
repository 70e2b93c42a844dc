"""Linear layers in which float32 means float32, on accelerators too."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jax_paged_attn._split import Split
from jax_paged_attn.nn.parallel import SplitColumns, SplitRows
from jax_paged_attn.nn.placement import Part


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
    return "highest" if jnp.dtype(dtype) == jnp.float32 else None


def split_columns(
    linear: nnx.Linear, split: Split | None, parts: Sequence[Part]
) -> nnx.Linear | SplitColumns:
    """Call the result through `project`."""
    return linear if split is None else SplitColumns(linear, split, parts)


def split_rows(linear: nnx.Linear, split: Split | None) -> nnx.Linear | SplitRows:
    return linear if split is None else SplitRows(linear, split)


def project(
    linear: nnx.Linear | SplitColumns,
    x: jax.Array,
    parts: Sequence[Part],
    chosen: range | None = None,
) -> list[jax.Array]:
    """The columns of each of a fused projection's `parts`, or of the `chosen` ones alone."""
    if isinstance(linear, SplitColumns):
        return linear(x, chosen)
    edges = np.cumsum([0, *(units * width for units, width in parts)])
    if chosen is None:
        return jnp.split(linear(x), edges[1:-1], axis=-1)
    start, *cuts, stop = edges[chosen.start : chosen.stop + 1].tolist()
    y = some_columns(linear, x, slice(start, stop))
    return jnp.split(y, [cut - start for cut in cuts], axis=-1)


def some_columns(linear: nnx.Linear, x: jax.Array, columns: slice) -> jax.Array:
    """`linear(x)[:, columns]`, without the arithmetic of the other columns."""
    kernel = linear.kernel[...][:, columns].astype(linear.dtype)
    y = jnp.dot(x.astype(linear.dtype), kernel, precision=linear.precision)
    return y if linear.bias is None else y + linear.bias[...][columns].astype(linear.dtype)
