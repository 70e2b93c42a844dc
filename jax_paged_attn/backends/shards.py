"""A call whose heads are sharded over a mesh, as each device sees it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import P, lax
from jax.tree_util import Partial

from jax_paged_attn.backends.call import Call, arrays_with_axis
from jax_paged_attn.cache import KVCache
from jax_paged_attn.cache.shards import abstract_shard, local_shard
from jax_paged_attn.sharding.axis import MeshAxis
from jax_paged_attn.sharding.varying import as_on_one_device


def on_each_shard(
    function: Callable[..., Any], mesh_axis: MeshAxis | None, call: Call, *kv: jax.Array
) -> Any:
    """`function(call, *kv)` for each device's heads, with no collective. Use it under `jit`.

    `kv` and the results have their heads on axis 1.
    """
    if mesh_axis is None:
        return as_on_one_device(function, call, *kv)
    # With fewer KV heads than devices, each device gets them all and picks its own.
    whole = [bool(x.shape[1] % mesh_axis.visible_shards) for x in kv]

    def local(call: Call, *kv: jax.Array) -> Any:
        own = (
            mesh_axis.local_slice(x, 1) if is_whole else x
            for x, is_whole in zip(kv, whole, strict=True)
        )
        return as_on_one_device(function, _local(call, mesh_axis), *own)

    specs: Any = dataclasses.replace(
        jax.tree.map(lambda _: P(), call),
        cache=call.cache and call.cache.specs,
        **{name: mesh_axis.spec(dim) for name, dim in _head_dims(call).items()},
    )
    kv_specs = (mesh_axis.spec(None if is_whole else 1) for is_whole in whole)
    return mesh_axis.map(local, (specs, *kv_specs), mesh_axis.spec(1))(call, *kv)


def on_every_device(function: Callable[..., Any], *args: Any) -> Any:
    """For work that is not sharded: each device does all of it. Use it under `jit`."""
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(args))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    run = functools.partial(as_on_one_device, function)
    if mesh is None:
        return run(*args)
    return MeshAxis(mesh, mesh.explicit_axes[0]).map(run, P(), P())(*args)


def shard_shapes(call: Call) -> Call:
    """What a backend will be given, for asking whether it can serve it."""
    if (mesh_axis := call.cache.storage.mesh_axis) is None:
        return call

    def shard(x: Any, dim: int) -> Any:
        shape = (*x.shape[:dim], x.shape[dim] // mesh_axis.visible_shards, *x.shape[dim + 1 :])
        return jax.ShapeDtypeStruct(shape, x.dtype)

    arrays = {name: shard(getattr(call, name), dim) for name, dim in _head_dims(call).items()}
    return call.replace(cache=KVCache(abstract_shard(call.cache.storage)), **arrays)


def _head_dims(call: Call) -> dict[str, int]:
    """The fields that have an entry for each query head, and the axis that has them."""
    return {"q": 1} | arrays_with_axis(call, "heads")


def _local(call: Call, mesh_axis: MeshAxis) -> Call:
    """Inside the `shard_map`. Mods must see a head's number among all heads, not in its shard."""
    call = call.replace(cache=call.cache and KVCache(local_shard(call.cache.storage)))
    if call.score_mod is call.mask_mod is None or call.head_ids is not None:
        return call
    heads = call.q.shape[1]
    first = lax.axis_index(mesh_axis.name) * heads
    return call.replace(head_ids=first + jnp.arange(heads, dtype=jnp.int32))


def head_ids_in_mods(call: Call) -> Call:
    """Makes the mods look up `head_ids` themselves, so a backend can number its heads from 0."""
    if call.head_ids is None:
        return call
    score_mod, mask_mod = (
        mod and Partial(_renumbered, mod, call.head_ids) for mod in (call.score_mod, call.mask_mod)
    )
    return call.replace(score_mod=score_mod, mask_mod=mask_mod, head_ids=None)


def head_ids_out_of_mods(call: Call) -> Call:
    """Undoes `head_ids_in_mods`, for a kernel, in which a mod cannot index an array."""
    mods = {name: mod for name in ("score_mod", "mask_mod") if (mod := getattr(call, name))}
    if not mods or any(getattr(mod, "func", None) is not _renumbered for mod in mods.values()):
        return call
    originals, ids = zip(*(mod.args for mod in mods.values()), strict=True)
    return call.replace(**dict(zip(mods, originals, strict=True)), head_ids=ids[0])


def _renumbered(mod: Any, ids: jax.Array, *args: Any) -> jax.Array:
    *scores, at = args
    return mod(*scores, at._replace(head=ids[at.head]))
