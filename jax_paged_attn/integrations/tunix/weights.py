"""The rollout's own copy of the actor, which shares its buffers wherever it can."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from tunix.rl import reshard

from jax_paged_attn.common import checks


def served_copy(actor: nnx.Module, mesh: jax.sharding.Mesh | None, dtype: Any) -> nnx.Module:
    """The actor on `mesh` and in `dtype`. Either may be None, to stay as it is."""
    graph, state = nnx.split(actor)
    if dtype is not None:
        state = jax.tree.map(lambda x: _rounded(x, dtype), state)
    if mesh is not None and not mesh.empty:
        memory = mesh.local_devices[0].default_memory().kind
        state = reshard.reshard_pytree(state, reshard.get_shardings_on_mesh(state, mesh, memory))
    return nnx.merge(graph, jax.tree.map(_alias, state))


def conformed(params: nnx.State, model: nnx.Module) -> nnx.State:
    """All or part of the actor's state, with the dtypes and the shardings that `model` has."""
    checks.instance("params", params, nnx.State)
    own = dict(jax.tree.leaves_with_path(nnx.state(model)))

    def counterpart(path: Any, new: jax.Array) -> jax.Array:
        name = jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")
        if (old := own.get(path)) is None:
            raise ValueError(f"params has {name}, which the rollout's model lacks")
        if new.shape != old.shape:
            raise ValueError(
                f"params has {name} as {list(new.shape)}, but the rollout's model has "
                f"{list(old.shape)}"
            )
        return old

    olds = jax.tree.map_with_path(counterpart, params)
    cast = jax.tree.map(lambda new, old: _rounded(new, old.dtype), params, olds)
    moved = reshard.reshard_pytree(cast, jax.tree.map(lambda old: old.sharding, olds))
    return jax.tree.map(_alias, moved)


def _alias(x: jax.Array) -> jax.Array:
    """Another object for the same buffers.

    A learner that finds the actor's very arrays in its rollout never syncs the weights.
    """
    shards = [shard.data for shard in x.addressable_shards]
    return jax.make_array_from_single_device_arrays(x.shape, x.sharding, shards, dtype=x.dtype)


def _rounded(x: jax.Array, dtype: Any) -> jax.Array:
    return x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x
