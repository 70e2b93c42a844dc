"""The shard of a `PageStorage` that each device holds, and how a function runs on every shard."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from jax_paged_attn.cache.storage import Arrays, PageStorage
from jax_paged_attn.sharding.transfers import gathered
from pallas_kernels.pages import Pair


def check_is_shard(storage: PageStorage) -> None:
    """Inside a `shard_map` over the heads, the pools must have come in as shards."""
    axis = storage.mesh_axis
    if axis and axis.is_local and storage.v.shape[-1] != storage.format.v_width:
        raise ValueError(
            f"this shard_map has the whole cache on each device of {axis.name!r}; "
            "pass the cache as an argument, with cache.specs in in_specs and out_specs"
        )


def local_shard(storage: PageStorage) -> PageStorage:
    """This device's shard, as a storage with no mesh. For use inside `MeshAxis.map`."""
    scales = storage.k_scale, storage.v_scale
    if (axis := storage.mesh_axis) and storage.num_shards > 1:
        scales = jax.tree.map(lambda x: axis.local_slice(x, x.ndim - 1), scales)
    return PageStorage(
        *storage.pools, storage.format, storage.num_layers, *scales, storage.token_scales
    )


def abstract_shard(storage: PageStorage) -> PageStorage:
    """What `local_shard` would give, with shapes for arrays. It needs no `shard_map`."""

    def with_width(x: Any, last: int) -> Any:
        return None if x is None else jax.ShapeDtypeStruct((*x.shape[:-1], last), x.dtype)

    form = storage.format
    scales = with_width(storage.k_scale, form.kv_heads), with_width(storage.v_scale, form.kv_heads)
    k, v = with_width(storage.k, form.k_width), with_width(storage.v, form.v_width)
    token_scales = with_width(storage.token_scales, form.kv_heads * form.page_size)
    return PageStorage(k, v, form, storage.num_layers, *scales, token_scales)


def map_shards(
    function: Callable[..., Arrays],
    storage: PageStorage,
    *args: Any,
    in_dim: int | None,
    out_dim: int,
) -> Any:
    """Runs `function(shard, *args)` on each device, with no collective. Use it under `jit`.

    With `in_dim`, the first argument is a tuple of arrays with heads, or shards of a pool, on that
    axis, and each device gets its own. The results have their heads on `out_dim`, where a
    replicated KV head appears once for each device that holds it.
    """
    if (axis := storage.mesh_axis) is None:
        return function(storage, *args)
    if storage.format.latent:  # A latent pool is replicated.
        in_dim = None
    # Fewer heads than devices cannot be sharded, so each device gets all, and slices out its own.
    slice_dim = (
        in_dim if in_dim is not None and args[0][0].shape[in_dim] < axis.visible_shards else None
    )

    def local(storage: PageStorage, *args: Any) -> Arrays:
        if slice_dim is not None:
            args = tuple(axis.local_slice(x, slice_dim) for x in args[0]), *args[1:]
        return function(local_shard(storage), *args)

    dims = [in_dim if i == 0 and slice_dim is None else None for i in range(len(args))]
    out_spec = axis.spec(None if storage.format.latent else out_dim)
    return axis.map(local, (storage.specs, *map(axis.spec, dims)), out_spec)(storage, *args)


def map_heads(function: Callable[..., Pair], storage: PageStorage, *args: Any, dim: int) -> Pair:
    """As `map_shards`, but each KV head appears once. Replicated heads cost an all-gather."""
    if storage.mesh_axis is None:
        return function(storage, *args)
    check_is_shard(storage)
    return _map_heads(function, dim, storage, *args)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _map_heads(function: Callable[..., Pair], dim: int, storage: PageStorage, *args: Any) -> Pair:
    results = map_shards(function, storage, *args, in_dim=None, out_dim=dim)
    if storage.head_copies == 1 or (storage.mesh_axis and storage.mesh_axis.is_local):
        return results
    k, v = (lax.slice_in_dim(gathered(x), 0, None, storage.head_copies, dim) for x in results)
    return k, v
