"""The part of a `KVCache` that each device holds, and how a function runs on every part."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
from jax import lax

from jax_paged_attn._split import gathered
from pallas_kernels.pages import Pair

if TYPE_CHECKING:
    from jax_paged_attn.cache import KVCache


def check_view(cache: "KVCache") -> None:
    """Inside a `shard_map` over the heads, the pools must have come in as parts."""
    if (split := cache._split) and split.is_local and cache._v.shape[-1] != cache._format.v_width:
        raise ValueError(
            f"this shard_map has the whole cache on each device of {split.axis!r}; "
            "pass the cache as an argument, with cache.specs in in_specs and out_specs"
        )


def own_part(cache: "KVCache") -> "KVCache":
    """Inside `Split.map`: this device's, as a cache with no mesh."""
    scales = cache.k_scale, cache.v_scale
    if (split := cache._split) and cache._shards > 1:
        scales = jax.tree.map(lambda x: split.own(x, x.ndim - 1), scales)
    return dataclasses.replace(cache, k_scale=scales[0], v_scale=scales[1], _split=None, _copies=1)


def part_shapes(cache: "KVCache") -> "KVCache":
    """The shapes of `own_part`, from anywhere."""

    def cut(x: Any, last: int) -> Any:
        return None if x is None else jax.ShapeDtypeStruct((*x.shape[:-1], last), x.dtype)

    form = cache._format
    scales = cut(cache.k_scale, form.kv_heads), cut(cache.v_scale, form.kv_heads)
    k, v = cut(cache._k, form.k_width), cut(cache._v, form.v_width)
    return type(cache)(k, v, form, cache.num_layers, *scales)


def on_each_part(
    function: Callable[..., Pair], cache: "KVCache", *args: Any, in_dim: int | None, out_dim: int
) -> Pair:
    """`function(part, *args)` on each device, with no collective. Use it under `jit`.

    With `in_dim`, the first argument is a pair of arrays that have heads, or parts of a pool, on
    that axis, and each device gets its own. In the results, whose heads are on `out_dim`, a head
    comes once for each device that holds it.
    """
    if (split := cache._split) is None:
        return function(cache, *args)
    if cache._format.latent:  # Every device has it all.
        in_dim = None
    # Fewer heads than devices cannot be a sharding, so each device picks its own from them all.
    picks = in_dim if in_dim is not None and args[0][0].shape[in_dim] < split.in_view else None

    def local(cache: "KVCache", *args: Any) -> Pair:
        if picks is not None:
            args = tuple(split.own(x, picks) for x in args[0]), *args[1:]
        return function(own_part(cache), *args)

    dims = [in_dim if i == 0 and picks is None else None for i in range(len(args))]
    out_spec = split.spec(None if cache._format.latent else out_dim)
    return split.map(local, (cache.specs, *map(split.spec, dims)), out_spec)(cache, *args)


def by_head(function: Callable[..., Pair], cache: "KVCache", *args: Any, dim: int) -> Pair:
    """As `on_each_part`, but with each head once. That takes a gather where heads have copies."""
    if cache._split is None:
        return function(cache, *args)
    check_view(cache)
    return _by_head(function, dim, cache, *args)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _by_head(function: Callable[..., Pair], dim: int, cache: "KVCache", *args: Any) -> Pair:
    results = on_each_part(function, cache, *args, in_dim=None, out_dim=dim)
    if cache._copies == 1 or (cache._split and cache._split.is_local):
        return results
    k, v = (lax.slice_in_dim(gathered(x), 0, None, cache._copies, dim) for x in results)
    return k, v
