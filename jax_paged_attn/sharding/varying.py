"""Code that was written for one device, inside a `shard_map` with `check_vma=True`.

That check gives each value a type that says which mesh axes it varies over, and every loop carry
and kernel output must declare its own. Code with no collective has no use for them.
"""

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
        missing = tuple(sorted(axes - _axes(x)))
        return _retype.bind(lax.pcast(x, missing, to="varying") if missing else x, axes=frozenset())

    results = function(*jax.tree.map(forget, args))
    return jax.tree.map(lambda x: _retype.bind(x, axes=axes), results)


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
