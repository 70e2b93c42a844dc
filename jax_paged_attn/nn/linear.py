"""Linear layers in which float32 means float32, on accelerators too."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike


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


def some_columns(linear: nnx.Linear, x: jax.Array, columns: slice) -> jax.Array:
    """`linear(x)[:, columns]`, without the arithmetic of the other columns."""
    kernel = linear.kernel[...][:, columns].astype(linear.dtype)
    y = jnp.dot(x.astype(linear.dtype), kernel, precision=linear.precision)
    return y if linear.bias is None else y + linear.bias[...][columns].astype(linear.dtype)
