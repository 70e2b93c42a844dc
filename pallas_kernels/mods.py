"""A user's `score_mod` or `mask_mod`: as a pytree, and what it may do inside a kernel."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal, jaxprs_in_params
from jax.tree_util import Partial

from pallas_kernels.variant import At

# The primitives that a mod may use in a kernel: both Mosaic compilers lower them, on every chip.
PRIMITIVES = frozenset(
    {"add", "sub", "mul", "div", "rem", "neg", "abs", "sign", "max", "min", "integer_pow", "square"}
    | {"exp", "exp2", "log", "tanh", "logistic", "sqrt", "rsqrt"}
    | {"eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "not", "select_n"}
    | {"convert_element_type", "broadcast_in_dim", "jit", "custom_jvp_call"}
)
_IN_DERIVATIVES = frozenset({"add_any", "one_minus_square", "a power below 2"})
# These come and go with the mesh and the modes that a mod is traced under.
_BY_CONTEXT = "reshard", "pvary", "convert_element_type"
_DTYPES = "float32", "int32", "bool"
_SHAPE = 8, 128
_ON_BOOLEANS: dict[str, Callable[..., Any]] = {
    "not": lambda x: x ^ True,
    "max": operator.or_,
    "min": operator.and_,
}


def trace(mod: Callable[..., Any], *, takes_scores: bool, shape: tuple[int, ...] = _SHAPE) -> Any:
    """The jaxpr of `mod` on one block."""
    ints: Any = jax.ShapeDtypeStruct(shape, jnp.int32)
    scores = jax.ShapeDtypeStruct(shape, jnp.float32)
    return jax.make_jaxpr(mod)(*[scores] * takes_scores, At(ints, ints, ints, ints))


def with_arrays_as_leaves(mod: Callable[..., Any], *, takes_scores: bool) -> Partial:
    """The mod as a pytree, whose leaves are the arrays that it closes over.

    A backward pass is traced after those arrays' tracers have expired, so they must be passed to
    it. The result's first argument is a dict of those that can have gradients.
    """
    traced = trace(mod, takes_scores=takes_scores, shape=())
    arrays = dict(enumerate(traced.consts))
    floats = {i: x for i, x in arrays.items() if jnp.issubdtype(x.dtype, jnp.floating)}
    others = {i: x for i, x in arrays.items() if i not in floats}
    return Partial(functools.partial(_elementwise, traced.jaxpr), floats, others)


def _elementwise(jaxpr: Any, floats: dict[int, Any], others: dict[int, Any], *args: Any) -> Any:
    arrays = [x for _, x in sorted((floats | others).items())]
    one = jnp.vectorize(lambda *scalars: jax.core.eval_jaxpr(jaxpr, arrays, *scalars)[0])
    return one(*jax.tree.leaves(args))


def fingerprint(mod: Callable[..., Any], *, takes_scores: bool) -> tuple[Any, ...]:
    """What the mod computes just now: its primitives' names, and the numbers that they take.

    Python reads a closure's variables at each call, so a mod that was made in a loop may compute
    something else by the time that it is traced again.
    """
    traced = trace(lambda *args: mod(*args), takes_scores=takes_scores)  # Past `jit`'s cache.
    parts: list[Any] = [
        x.shape if isinstance(x, jax.core.Tracer) else _bytes(x) for x in traced.consts
    ]
    for equation in _equations(traced.jaxpr):
        parts += [_bytes(x.val) for x in equation.invars if isinstance(x, Literal)]
        if equation.primitive.name not in _BY_CONTEXT:
            parts += [equation.primitive.name, equation.params.get("y")]
    return tuple(parts)


def _bytes(x: Any) -> bytes:
    is_key = jax.dtypes.issubdtype(jax.typeof(x).dtype, jax.dtypes.prng_key)
    with jax.ensure_compile_time_eval():
        return np.asarray(jax.random.key_data(x) if is_key else x, np.float64).tobytes()


def why_not_in_a_kernel(mod: Callable[..., Any], *, takes_scores: bool) -> str | None:
    """Why the Pallas kernels cannot run this mod, or None if they can."""
    return _why_not(trace(mod, takes_scores=takes_scores), PRIMITIVES)


def why_no_derivative_in_a_kernel(score_mod: Callable[..., Any]) -> str | None:
    """The same for the derivative of a mod that they can run. A `custom_jvp` may hold anything."""

    def derivative(scores: jax.Array, at: At) -> jax.Array:
        return jax.jvp(lambda x: score_mod(x, at).astype(jnp.float32), (scores,), (scores,))[1]

    return _why_not(trace(derivative, takes_scores=True), PRIMITIVES | _IN_DERIVATIVES)


def _why_not(traced: Any, primitives: frozenset[str]) -> str | None:
    if traced.consts:
        return "closes over an array, and in a kernel it may close over Python numbers only"
    for equation in _equations(traced.jaxpr):
        if (name := _name(equation)) not in primitives | {"reshard"}:  # A no-op in a kernel.
            return f"uses {name}, which is not among the kernels' primitives"
        for value in (x.aval for x in (*equation.invars, *equation.outvars)):
            if value.shape not in ((), _SHAPE):
                return "is not elementwise"
            # Under x64 a Python number has 64 bits here, but a kernel is traced without it.
            if value.dtype.name not in _DTYPES and not (
                value.weak_type and value.dtype.kind in "if"
            ):
                return f"computes in {value.dtype}, and the kernels take {', '.join(_DTYPES)}"
    return None


def _name(equation: Any) -> str:
    """The primitive's name; or, for a form of it that Mosaic GPU lacks, a description."""
    name = equation.primitive.name
    if name == "rem" and equation.outvars[0].aval.dtype != jnp.int32:
        return "rem of floats"
    return "a power below 2" if name == "integer_pow" and equation.params["y"] < 2 else name


def _equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from _equations(inner)


def for_gpu(mod: Callable[..., Any]) -> Partial:
    """The same function, with calls inlined and what Mosaic GPU fails on rewritten."""

    def rewritten(*args: Any) -> Any:
        traced, shapes = jax.make_jaxpr(mod, return_shape=True)(*args)
        results = _evaluate(traced.jaxpr, jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return Partial(rewritten)


def _evaluate(jaxpr: Any, args: list[Any]) -> list[Any]:
    values = dict(zip(jaxpr.invars, args, strict=True))

    def read(variables: Any) -> list[Any]:
        return [x.val if isinstance(x, Literal) else values[x] for x in variables]

    for equation in jaxpr.eqns:
        primitive, inputs = equation.primitive, read(equation.invars)
        if primitive.name in ("jit", "custom_jvp_call"):
            outputs = _evaluate(next(jaxprs_in_params(equation.params)), inputs)
        elif (result := _in_other_primitives(primitive.name, inputs, equation.params)) is not None:
            outputs = [result]
        else:
            outputs = [primitive.bind(*inputs, **equation.params)]
        values.update(zip(equation.outvars, outputs, strict=True))
    return read(jaxpr.outvars)


def _in_other_primitives(name: str, inputs: list[Any], params: dict[str, Any]) -> Any:
    """A primitive's result, or None where Mosaic GPU lowers the primitive itself."""
    first = inputs[0]
    is_boolean = jnp.result_type(first) == jnp.bool_
    if is_boolean and name in _ON_BOOLEANS:
        return _ON_BOOLEANS[name](*inputs)
    if name == "convert_element_type" and params["new_dtype"] == jnp.bool_ and not is_boolean:
        return lax.ne(first, lax.full_like(first, 0, shape=()))
    if name == "add_any":
        return lax.add(*inputs)
    if name == "one_minus_square":
        return 1 - first * first
    if name == "integer_pow" and params["y"] < 2:
        power = functools.reduce(lax.mul, [first] * abs(params["y"]), jnp.ones_like(first))
        return power if params["y"] >= 0 else 1 / power
    if name in ("square", "integer_pow") and not jnp.ndim(first):
        return functools.reduce(lax.mul, [first] * params.get("y", 2))
    if name == "select_n" and not (is_boolean and len(inputs) == 3):
        result = inputs[1]
        for index, case in enumerate(inputs[2:], start=1):
            result = lax.select(lax.eq(first, jnp.int32(index)), case, result)
        return result
    return None
