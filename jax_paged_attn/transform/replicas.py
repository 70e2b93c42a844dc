"""Data parallelism for `dot_product_attention`. Packing a whole batch's rows would gather them."""

from collections.abc import Callable
from typing import Any

import jax
from jax import P, lax

from jax_paged_attn.options import KEYWORDS
from jax_paged_attn.sharding.axis import Mesh, MeshAxis
from pallas_kernels import mods


def replicas_of(q: jax.Array, mesh: Mesh | None, data_axis: str) -> MeshAxis | None:
    """The axis to split the sequences over: an Explicit one that they lie along, or that named."""
    sharding = jax.typeof(q).sharding
    if isinstance(typed := sharding.spec[0], str):
        return MeshAxis(mesh or sharding.mesh, typed)
    if mesh is None or data_axis not in mesh.axis_names:
        return None
    axis = MeshAxis(mesh, data_axis)
    return None if axis.is_local or len(q) % axis.size else axis


def on_replicas(
    attend: Callable[[Any, dict[str, Any]], Any], axis: MeshAxis, x: Any, options: dict[str, Any]
) -> Any:
    """`attend(x, options)` on each replica's sequences. Every array in `x` has a batch axis."""
    arrays = {name: value for name, value in options.items() if isinstance(value, jax.core.Tracer)}

    def on_one(x: Any, arrays: dict[str, jax.Array]) -> Any:
        own: dict[str, Any] = options | arrays
        index = lax.axis_index(axis.name)
        if own["dropout_rate"] and own["dropout_rng"] is not None:
            own["dropout_rng"] = jax.random.fold_in(own["dropout_rng"], index)
        for name, option in KEYWORDS.items():
            if option.is_function and callable(own.get(name)):
                own[name] = _counting_from(index * len(x.q), own[name], name == "score_mod")
        return attend(x, own)

    return jax.jit(axis.map(on_one, (axis.spec(0), P()), axis.spec(0), [axis.name]))(x, arrays)


def _counting_from(first: jax.Array, mod: Callable[..., Any], takes_scores: bool) -> Any:
    """The mod, with `at.seq` a place in the whole batch."""
    jaxpr = mods.trace(mod, takes_scores=takes_scores).jaxpr
    seq = jaxpr.invars[takes_scores]
    read = [*jaxpr.outvars, *(x for equation in jaxpr.eqns for x in equation.invars)]
    if not any(
        x is seq for x in read
    ):  # Then it need not close over an array, which no kernel can.
        return mod
    return lambda *args: mod(*args[:-1], args[-1]._replace(seq=args[-1].seq + first))
