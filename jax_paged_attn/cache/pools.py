"""Making a `PageStorage`, on one device or a mesh, and taking its pages out again."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_paged_attn.cache.shards import map_heads, map_shards
from jax_paged_attn.cache.storage import Arrays, PageStorage, Scales, to_rows
from jax_paged_attn.common import checks, compat, windows
from jax_paged_attn.common.limits import MAX_LAYERS, check_fits
from jax_paged_attn.common.modes import standard_modes
from jax_paged_attn.common.windows import ByWindow
from jax_paged_attn.sharding.axis import Mesh, MeshAxis
from pallas_kernels.pages import PageFormat, Pair


def zeros(
    form: PageFormat,
    num_pages: int | ByWindow[int],
    num_layers: int | None,
    mesh_axis: MeshAxis | None,
    sliding_window: int | None = None,
) -> PageStorage:
    """A storage of zeros. `form` has all the heads, on a mesh too."""
    window, has_own_table = windows.checked("sliding_window", sliding_window), False
    if isinstance(num_pages, Mapping):
        has_own_table = window != next(iter(windows.ordered("num_pages", num_pages)))
        num_pages = windows.entry("num_pages", num_pages, window)
    if num_layers is not None:
        num_layers = checks.integer("num_layers", num_layers, maximum=MAX_LAYERS)
    pages = checks.integer("num_pages", num_pages) * (num_layers or 1)
    _check_slots(pages, form)
    storage = PageStorage.without_pools(form, num_layers, mesh_axis)
    storage = dataclasses.replace(storage, sliding_window=window, has_own_table=has_own_table)
    if mesh_axis is None or _is_one_host(mesh_axis.mesh):
        row = (storage.format.k_width + storage.format.v_width) * form.dtype.itemsize
        row += 8 * storage.format.kv_heads * form.has_token_scales
        nbytes = pages * form.page_size * row * (mesh_axis.size if mesh_axis else 1)
        check_fits(f"a cache of num_pages={num_pages}", nbytes)
    return storage.with_arrays((_zero_pools if mesh_axis is None else _zero_shards)(storage, pages))


def from_pages(
    k_pages: Any,
    v_pages: Any,
    *,
    latent: bool = False,
    token_scales: Pair | None = None,
    mesh_axis: MeshAxis | None = None,
    sliding_window: int | None = None,
) -> PageStorage:
    """A storage with a copy of the pages, which are already checked, in NHD, with all the heads.

    `token_scales` are as that function gives them.
    """
    *leading, page_size, kv_heads, head_dim = k_pages.shape
    dtype = jax.dtypes.canonicalize_dtype(k_pages.dtype)
    form = PageFormat(page_size, kv_heads, head_dim, v_pages.shape[-1], dtype, latent)
    form = dataclasses.replace(form, has_token_scales=token_scales is not None)
    _check_slots(math.prod(leading), form)
    storage = PageStorage.without_pools(form, leading[0] if len(leading) == 2 else None, mesh_axis)
    window = windows.checked("sliding_window", sliding_window)
    storage = dataclasses.replace(storage, sliding_window=window)
    parts = [x.reshape(math.prod(leading), *x.shape[-3:]) for x in (k_pages, v_pages)]
    parts += [x.reshape(-1, 1, kv_heads, page_size) for x in token_scales or ()]
    if mesh_axis is None:
        return storage.with_arrays(_pools_of(storage, tuple(map(jnp.array, parts))))
    # Inside a `shard_map` this picks the device's own heads, or its copy of one.
    dim = 2 if not latent and (mesh_axis.is_local or storage.head_copies == 1) else None
    return storage.with_arrays(_shards_of(storage, tuple(mesh_axis.place(x, dim) for x in parts)))


@standard_modes()
def to_pages(storage: PageStorage) -> Pair:
    """The inverse of `from_pages`."""
    return _by_layer(storage, map_heads(_stored_heads, storage, dim=2))


@standard_modes()
def token_scales(storage: PageStorage) -> Pair:
    """K's and V's, each as `[pages, Hkv, page_size]` after any axis of layers."""
    return _by_layer(storage, map_heads(_scales_by_head, storage, dim=1))


def _by_layer(storage: PageStorage, pair: Pair) -> Pair:
    if storage.num_layers is None:
        return pair
    k, v = (x.reshape(storage.num_layers, storage.num_pages, *x.shape[1:]) for x in pair)
    return k, v


def asks_for_token_scales(dtype: jnp.dtype, k_scale: Scales, v_scale: Scales) -> bool:
    for_k, for_v = checks.is_per_token("k_scale", k_scale), checks.is_per_token("v_scale", v_scale)
    if for_k != for_v:
        raise ValueError('k_scale and v_scale must both be "per_token", or neither')
    if for_k and dtype.itemsize > 1:
        raise ValueError(f'k_scale="per_token" is for an 8-bit dtype, but dtype is {dtype}')
    return for_k


@standard_modes()
def with_scales(storage: PageStorage, k_scale: Scales, v_scale: Scales) -> PageStorage:
    """The storage with new scales, checked. None keeps a scale as it is."""

    def checked(name: str, scale: Scales) -> Any:
        if scale is None:
            return getattr(storage, name)
        if storage.format.has_token_scales:
            raise ValueError(f"{name} cannot be set, since this cache's writes set each token's")
        if checks.is_per_token(name, scale):
            raise ValueError(f'{name}="per_token" is only for KVCache.create')
        x = checks.scales(name, scale, storage.total_kv_heads, storage.num_layers)
        # A copy, since donating the cache donates its scales.
        return jnp.array(x) if storage.mesh_axis is None else storage.mesh_axis.place(x.copy())

    return dataclasses.replace(
        storage, k_scale=checked("k_scale", k_scale), v_scale=checked("v_scale", v_scale)
    )


def with_initial_scales(storage: PageStorage, k_scale: Scales, v_scale: Scales) -> PageStorage:
    """Sets a new cache's scales. None means 1 for float8, and no scale for a wider dtype."""
    dtype = storage.format.dtype
    if storage.format.has_token_scales:
        return storage
    if dtype == jnp.int8 and (k_scale is None or v_scale is None):
        raise TypeError(
            "dtype int8 needs k_scale and v_scale; calibrate_scale finds them, or for "
            'KVCache.create both may be "per_token"'
        )
    default = 1.0 if dtype.itemsize == 1 else None
    return with_scales(storage, *(default if x is None else x for x in (k_scale, v_scale)))


def _is_one_host(mesh: Mesh) -> bool:
    return isinstance(mesh, jax.sharding.Mesh) and all(
        device.platform == "cpu" and device.process_index == jax.process_index()
        for device in mesh.devices.flat
    )


def _zero_pools(shard: PageStorage, pages: int) -> Arrays:
    form, stored = shard.format, compat.storage_dtype(shard.format.dtype)
    k, v = (jnp.zeros((pages, form.page_size, w), stored) for w in (form.k_width, form.v_width))
    if not form.has_token_scales:
        return k, v
    return k, v, jnp.zeros((pages, 2, form.kv_heads * form.page_size), jnp.float32)


@functools.partial(jax.jit, static_argnums=1)
def _zero_shards(storage: PageStorage, pages: int) -> Arrays:
    def local(shard: PageStorage) -> Arrays:
        pools, axis = _zero_pools(shard, pages), storage.mesh_axis
        assert axis is not None
        return pools if shard.format.latent else lax.pcast(pools, axis.name, to="varying")

    return map_shards(local, storage, in_dim=None, out_dim=2)


def _pools_of(shard: PageStorage, parts: Arrays) -> Arrays:
    """From K and V as `[pages, page_size, Hkv, dim]`, and any scales as `[pages, 1, Hkv, page]`."""
    pools = tuple(to_rows(x, shard.format.dtype) for x in parts[:2])
    if not shard.format.has_token_scales:
        return pools
    return *pools, lax.collapse(jnp.concatenate(parts[2:], axis=1), 2)


_shards_of = jax.jit(functools.partial(map_shards, _pools_of, in_dim=2, out_dim=2))


def _stored_heads(shard: PageStorage) -> Pair:
    return shard.to_heads(*shard.pools)


def _scales_by_head(shard: PageStorage) -> Pair:
    assert shard.token_scales is not None
    both = shard.by_head(shard.token_scales)
    return both[:, 0], both[:, 1]


def _check_slots(pages: int, form: PageFormat) -> None:
    page_size = form.page_size
    if form.has_token_scales and (count := 2 * pages * page_size * form.kv_heads) >= 2**31:
        raise ValueError(f"num_pages takes {count} per-token scales, but a cache holds below 2**31")
    if pages * page_size >= checks.INT32_MAX:
        raise ValueError(
            f"num_pages * page_size is {pages * page_size} over all layers, "
            f"but a cache holds fewer than {checks.INT32_MAX} tokens"
        )
