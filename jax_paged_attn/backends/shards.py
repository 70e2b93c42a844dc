"""A call whose heads are split over a mesh, as each device sees it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import P, lax

from jax_paged_attn.backends.call import Call
from jax_paged_attn.cache import KVCache
from jax_paged_attn.cache.shards import abstract_shard, local_shard
from jax_paged_attn.sharding.axis import MeshAxis
from jax_paged_attn.sharding.varying import as_on_one_device

_PER_HEAD = "alibi_slopes", "sinks", "q_scale", "output_scale", "dropout_seeds", "head_ids"


def on_each_shard(
    function: Callable[..., Any], mesh_axis: MeshAxis | None, call: Call, *kv: jax.Array
) -> Any:
    """`function(call, *kv)` for each device's heads, with no collective. Use it under `jit`.

    `kv` and the results have their heads on axis 1.
    """
    if mesh_axis is None:
        return as_on_one_device(function, call, *kv)
    whole = [bool(x.shape[1] % mesh_axis.in_view) for x in kv]

    def local(call: Call, *kv: jax.Array) -> Any:
        own = (
            mesh_axis.own(x, 1) if is_whole else x for x, is_whole in zip(kv, whole, strict=True)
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
    """For work that is not split: each device does all of it. Use it under `jit`."""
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
        shape = (*x.shape[:dim], x.shape[dim] // mesh_axis.in_view, *x.shape[dim + 1 :])
        return jax.ShapeDtypeStruct(shape, x.dtype)

    arrays = {name: shard(getattr(call, name), dim) for name, dim in _head_dims(call).items()}
    return dataclasses.replace(call, cache=KVCache(abstract_shard(call.cache.storage)), **arrays)


def _head_dims(call: Call) -> dict[str, int]:
    """The fields that have an entry for each query head, and the axis that has them."""
    dims = {name: 0 for name in _PER_HEAD if getattr(call, name) is not None} | {"q": 1}
    return dims if call.bias is None or call.bias.shape[1] == 1 else dims | {"bias": 1}


def _local(call: Call, mesh_axis: MeshAxis) -> Call:
    call = dataclasses.replace(call, cache=call.cache and KVCache(local_shard(call.cache.storage)))
    if call.score_mod is call.mask_mod is None or call.head_ids is not None:
        return call
    heads = call.q.shape[1]
    first = lax.axis_index(mesh_axis.name) * heads
    return dataclasses.replace(call, head_ids=first + jnp.arange(heads, dtype=jnp.int32))
