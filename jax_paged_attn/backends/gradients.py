"""Attaching a backward pass to a forward one, by `jax.custom_vjp`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jax_paged_attn.backends.call import Call
from jax_paged_attn.backends.mod_watch import CURE, ModWatch
from jax_paged_attn.cache import KVCache
from jax_paged_attn.common import checks
from jax_paged_attn.common.modes import standard_modes
from jax_paged_attn.options import FIELDS
from pallas_kernels.pages import Pair

Result = tuple[Float[Array, "T Hq Dv"], Float[Array, "T Hq"] | None]
Gradients = dict[str, Any]  # With the keys of `differentiable_arrays`.
Forward = Callable[[Call], Result]
Backward = Callable[[Call, Pair, Pair], Gradients]


class MissingGradientError(NotImplementedError):
    """A backward pass left out one of `differentiable_arrays`."""


def differentiable_arrays(call: Call) -> dict[str, Any]:
    """The arrays that a backward pass owes a gradient, by name."""
    arrays: dict[str, Any] = {"q": call.q, "k": call.cache.storage.k, "v": call.cache.storage.v}
    for name, option in FIELDS.items():
        if option.axes is not None and float_leaves(getattr(call, name)):
            arrays[name] = getattr(call, name)
    if closed_over := float_leaves(call.score_mod):
        arrays["score_mod"] = closed_over
    return arrays


def with_arrays(call: Call, arrays: dict[str, Any]) -> Call:
    """The inverse of `differentiable_arrays`."""
    fields = dict(arrays)
    fields["cache"] = KVCache(call.cache.storage.with_pools((fields.pop("k"), fields.pop("v"))))
    fields["score_mod"] = with_float_leaves(call.score_mod, fields.get("score_mod", []))
    return call.replace(**fields)


def as_pool(gradient: jax.Array, pool: jax.Array) -> jax.Array:
    """A gradient for K or V, with a row for each slot, in the shape of its pool."""
    rows = gradient.reshape(*pool.shape[:2], -1)
    return jnp.pad(rows, ((0, 0), (0, 0), (0, pool.shape[2] - rows.shape[2])))


def float_leaves(tree: Any) -> list[Any]:
    return [x for x in jax.tree.leaves(tree) if _is_float(x)]


def with_float_leaves(tree: Any, leaves: list[Any]) -> Any:
    remaining = iter(leaves)
    return jax.tree.map(lambda x: next(remaining) if _is_float(x) else x, tree)


def _is_float(x: Any) -> bool:
    return jnp.issubdtype(jax.typeof(x).dtype, jnp.floating)


def check_backward_arguments(call: Call, result: Any, cotangents: Any) -> None:
    checks.instance("call", call, Call)
    rows = {"tokens": call.q.shape[0], "heads": call.q.shape[1]}
    for name, pair in ("result", result), ("cotangents", cotangents):
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"{name} must be a pair (out, lse), got {type(pair).__name__}")
        checks.float_array(f"{name}[0]", pair[0], **rows, v_head_dim=call.cache.v_head_dim)
        checks.float_array(f"{name}[1]", pair[1], **rows)


def with_backward(forward: Forward, backward: Backward, call: Call) -> Result:
    """`forward(call)`, with the gradients that `backward` gives."""
    call = call.replace(needs_backward=False)
    watch = ModWatch({name: getattr(call, name) for name, x in FIELDS.items() if x.is_function})

    def checked_backward(*args: Any) -> Gradients:
        if name := watch.changed():
            raise ValueError(
                f"{name} reads a variable that has changed since the call, so its gradient would "
                f"be that of another function; {CURE}"
            )
        return backward(*args)

    return _attend(forward, checked_backward, differentiable_arrays(call), call)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(forward: Forward, backward: Backward, arrays: dict[str, Any], call: Call) -> Result:
    """`call` holds `arrays` too. They are a separate argument only to receive the gradients."""
    out, lse = forward(call)
    return out, lse if call.return_lse else None


@standard_modes()
def _forward(forward: Forward, backward: Backward, arrays: Any, call: Call) -> tuple[Result, Any]:
    out, lse = forward(call.replace(return_lse=True))
    return (out, lse if call.return_lse else None), (call, out, lse)


@standard_modes()
def _backward(forward: Forward, backward: Backward, saved: Any, cotangents: Result) -> Any:
    (call, out, lse), (d_out, d_lse) = saved, cotangents
    d_lse = jnp.zeros_like(lse) if d_lse is None else d_lse
    gradients, arrays = backward(call, (out, lse), (d_out, d_lse)), differentiable_arrays(call)
    # Leaving one out would make it zero, with nothing to show for it.
    if missing := [name for name in arrays if gradients.get(name) is None]:
        raise MissingGradientError(f"the backend's backward gives no gradient for {missing[0]}")
    owed = {name: gradients[name] for name in arrays}
    return jax.tree.map(lambda x, gradient: gradient.astype(x.dtype), arrays, owed), None


_attend.defvjp(_forward, _backward)
