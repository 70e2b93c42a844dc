"""Marking the parts of a step that recur, so that each is traced and lowered only once.

A piece is a `jit` inside the step. Calls with equal layers and shapes then share one jaxpr.
"""

import contextvars
import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from jax_paged_attn.nn.interception import is_active

Function = Callable[..., Any]
PIECE = "piece"  # The name of such a call in a jaxpr.

_jitted: contextvars.ContextVar[dict[Function, Function] | None] = contextvars.ContextVar(
    "pieces", default=None
)


def marking_pieces(step: Function) -> Function:
    """`step`, with its pieces marked. All its traces share them, and no other function's do."""
    jitted: dict[Function, Function] = {}

    @functools.wraps(step)
    def marked(*arguments: Any) -> Any:
        token = _jitted.set(jitted)
        try:
            return step(*arguments)
        finally:
            _jitted.reset(token)

    return marked


def as_piece(function: Function) -> Function:
    """For a function of pytrees that closes over no traced array. Outside such a step, itself."""
    if (jitted := _jitted.get()) is None:
        return function

    def piece(*arguments: Any) -> Any:
        return function(*arguments)

    return jitted.get(function) or jitted.setdefault(function, jax.jit(piece))


def layer_as_piece(layer: nnx.Module, /, *arguments: Any, **options: Any) -> Any:
    """`layer(*arguments, **options)`. An option that is a `bool` is static."""
    if _jitted.get() is None or is_active():  # qwix finds a weight by its module's identity.
        return layer(*arguments, **options)
    flags = _Flags((x, options.pop(x)) for x in list(options) if type(options[x]) is bool)
    result, updates = as_piece(_call)(*nnx.split(layer), flags, arguments, options)
    nnx.update(layer, updates)  # Such as the count of an adapter's dropout.
    return result


@jax.tree_util.register_static
class _Flags(frozenset[tuple[str, bool]]):
    """In a pytree it is compared, and not traced."""


def _call(graph: Any, state: Any, flags: _Flags, arguments: Any, options: Any) -> Any:
    layer = nnx.merge(graph, state, copy=True)
    return layer(*arguments, **dict(flags), **options), nnx.state(layer, nnx.Not(nnx.Param))
