"""What a user's `score_mod` or `mask_mod` may do inside a kernel."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxprs_in_params

from pallas_kernels.variant import At

# Those that both Mosaic compilers lower, on every chip.
PRIMITIVES = frozenset(
    {"add", "sub", "mul", "div", "rem", "neg", "abs", "sign", "max", "min", "integer_pow", "square"}
    | {"exp", "exp2", "log", "tanh", "logistic", "sqrt", "rsqrt"}
    | {"eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "not", "select_n"}
    | {"convert_element_type", "broadcast_in_dim", "jit", "custom_jvp_call"}
)
_DTYPES = "float32", "int32", "bool"
_SHAPE = 8, 128


def trace(mod: Callable[..., Any], *, takes_scores: bool) -> Any:
    """The jaxpr of `mod` on one block."""
    ints, scores = (jax.ShapeDtypeStruct(_SHAPE, dtype) for dtype in (jnp.int32, jnp.float32))
    return jax.make_jaxpr(mod)(*[scores] * takes_scores, At(ints, ints, ints, ints))


def why_not_in_a_kernel(mod: Callable[..., Any], *, takes_scores: bool) -> str | None:
    traced = trace(mod, takes_scores=takes_scores)
    if traced.consts:
        return "closes over an array, and in a kernel it may close over Python numbers only"
    for equation in _equations(traced.jaxpr):
        if equation.primitive.name not in PRIMITIVES:
            return f"uses {equation.primitive.name}, which is not among the kernels' primitives"
        for value in (x.aval for x in (*equation.invars, *equation.outvars)):
            if value.shape not in ((), _SHAPE):
                return "is not elementwise"
            if value.dtype.name not in _DTYPES:
                return f"computes in {value.dtype}, and the kernels take {', '.join(_DTYPES)}"
    return None


def _equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from _equations(inner)
