"""Moving whole arrays onto a mesh and off it, on one host or several."""

from typing import Any

import jax
import numpy as np
from jax import NamedSharding, P, lax
from jax.sharding import Sharding


def put(x: Any, sharding: Sharding) -> jax.Array:
    """`jax.device_put`, which would first compare a host's whole array with every other host's."""
    on_host = not isinstance(x, jax.Array) or (
        x.is_fully_addressable and not jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
    )
    if sharding.is_fully_addressable or not on_host:
        return jax.device_put(x, sharding)
    whole = np.asarray(x)
    return jax.make_array_from_callback(whole.shape, sharding, lambda index: whole[index])


def gathered(x: jax.Array) -> jax.Array:
    """Whole on each device of its mesh, if it has one."""
    if not isinstance(x, jax.core.Tracer):
        return x if x.is_fully_replicated else _gathered(x)
    mesh = jax.typeof(x).sharding.mesh
    if mesh.explicit_axes:
        x = jax.reshard(x, NamedSharding(mesh, P()))
    mesh_axis = any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)
    return lax.with_sharding_constraint(x, NamedSharding(mesh, P())) if mesh_axis else x


_gathered = jax.jit(gathered)


def to_host(x: Any) -> np.ndarray:
    """All of it, even where other hosts hold parts. They must then call this too."""
    return np.asarray(x if getattr(x, "is_fully_addressable", True) else gathered(x))
