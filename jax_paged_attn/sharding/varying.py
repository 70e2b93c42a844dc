"""Code that was written for one device, inside a `shard_map` with `check_vma=True`.

That check gives each value a type that says which mesh axes it varies over, and every loop carry
and kernel output must declare its own. Code with no collective has no use for them.
"""

import operator
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def as_on_one_device(function: Callable[..., Any], *args: Any) -> Any:
    """Calls `function` as if nothing varied. Use it under `jit`.

    Each result varies over every axis that any argument does. There must be no collective on those.
    """
    if not (axes := varying_axes(args)):
        return function(*args)

    def forget(x: Any) -> jax.Array:
        # The real cast comes first, so that a replicated argument's gradient is summed.
        return _retype.bind(_varying_over(x, axes), axes=frozenset())

    results = function(*jax.tree.map(forget, args))
    return jax.tree.map(lambda x: _retype.bind(x, axes=axes), results)


def while_loop(
    condition: Callable[[Any], Any], body: Callable[[Any], Any], carry: Any, *, may_vary: bool
) -> Any:
    """`lax.while_loop`, with the carry cast to vary over the axes that `body` makes it vary over.

    The body may have collectives. Finding those axes takes more traces of it, which are skipped
    unless the caller says that something that it reads `may_vary`.
    """
    if not may_vary:
        return lax.while_loop(condition, body, carry)
    while True:
        widened = _varying_as(carry, jax.eval_shape(body, carry))
        if all(map(operator.is_, jax.tree.leaves(widened), jax.tree.leaves(carry))):
            return lax.while_loop(condition, lambda x: _varying_as(body(x), x), carry)
        carry = widened


def _varying_as(tree: Any, other: Any) -> Any:
    return jax.tree.map(lambda x, like: _varying_over(x, _axes(like)), tree, other)


def _varying_over(x: Any, axes: frozenset[str]) -> jax.Array:
    missing = tuple(sorted(axes - _axes(x)))
    return lax.pcast(x, missing, to="varying") if missing else x


def varying_axes(tree: Any) -> frozenset[str]:
    return frozenset().union(*map(_axes, jax.tree.leaves(tree)))


def _axes(x: Any) -> frozenset[str]:
    return jax.typeof(x).manual_axis_type.varying


# The identity, in both passes. `lax.pcast` goes one way only, and its transpose is a collective.
_retype = Primitive("retype_varying")
_retype.def_abstract_eval(
    lambda x, axes: x.update(manual_axis_type=x.manual_axis_type.update(varying=axes))
)
mlir.register_lowering(_retype, lambda _, x, axes: [x])
ad.deflinear2(_retype, lambda dy, x, axes: [_retype.bind(dy, axes=x.aval.manual_axis_type.varying)])
batching.defvectorized(_retype)
