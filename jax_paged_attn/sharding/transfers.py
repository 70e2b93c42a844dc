"""Moving whole arrays onto a mesh and off it, on one host or several."""

from typing import Any

import jax
import numpy as np
from jax import NamedSharding, P, lax
from jax.sharding import Sharding


def put(x: Any, sharding: Sharding) -> jax.Array:
    """As `jax.device_put`, but without first comparing the array across all hosts."""
    on_host = not isinstance(x, jax.Array) or (
        x.is_fully_addressable and not jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
    )
    if sharding.is_fully_addressable or not on_host:
        return jax.device_put(x, sharding)
    whole = np.asarray(x)
    return jax.make_array_from_callback(whole.shape, sharding, lambda index: whole[index])


def gathered(x: jax.Array) -> jax.Array:
    """The array, replicated on each device of its mesh, if it has one."""
    if not isinstance(x, jax.core.Tracer):
        return x if x.is_fully_replicated else _gathered(x)
    mesh = jax.typeof(x).sharding.mesh
    if mesh.explicit_axes:
        x = jax.reshard(x, NamedSharding(mesh, P()))
    has_auto_shards = any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)
    return lax.with_sharding_constraint(x, NamedSharding(mesh, P())) if has_auto_shards else x


_gathered = jax.jit(gathered)


def to_host(x: Any) -> np.ndarray:
    """The whole array in NumPy. If other hosts hold shards of it, they must call this too."""
    return np.asarray(x if getattr(x, "is_fully_addressable", True) else gathered(x))
