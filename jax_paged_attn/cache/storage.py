"""`PageStorage`: the arrays under a cache, and where each page and slot lies in them."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax
from jax.tree import static
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jax_paged_attn.common import compat
from jax_paged_attn.sharding.axis import MeshAxis
from pallas_kernels.formats import dynamic_scale, saturate
from pallas_kernels.pages import LANES, PageFormat, Pair, pad_to_multiple, scatter

Scales = ArrayLike | Sequence[float] | Literal["per_token"] | None
Arrays = tuple[Any, ...]  # Something for K, for V and, where there are any, for the token scales.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class PageStorage:
    """A pool for K and one for V. No method touches memory outside them, whatever its ids."""

    # Each is [layers * pages, page_size, width]. Layers are folded into the page axis, so that
    # choosing one offsets page ids and never slices the pool. On a mesh, the last axis holds one
    # such width for each device, but a latent pool is the same on all of them.
    k: jax.Array
    v: jax.Array
    format: PageFormat = static()  # Of one device's shard.
    num_layers: int | None = static(default=None)
    # A value is what is stored times its scale. Each is [Hkv], or [layers, Hkv] when stacked.
    k_scale: jax.Array | None = None
    v_scale: jax.Array | None = None
    # Or in their place, f32[layers * pages, 2, Hkv * page_size]. It is sharded as the pools are.
    token_scales: jax.Array | None = None
    mesh_axis: MeshAxis | None = static(default=None)
    head_copies: int = static(default=1)  # Devices that hold each KV head.
    sliding_window: int | None = static(default=None)
    # Whether its window has a pool of its own, in which another cache's page ids mean nothing.
    has_own_table: bool = static(default=False)

    @classmethod
    def without_pools(
        cls, form: PageFormat, num_layers: int | None, mesh_axis: MeshAxis | None
    ) -> Self:
        """The static part, to be completed by `with_pools`. `form` has all the heads."""
        none: Any = None
        if mesh_axis is None or form.latent:
            return cls(none, none, form, num_layers, mesh_axis=mesh_axis)
        mesh_axis.check(kv_heads=form.kv_heads)
        shard = dataclasses.replace(form, kv_heads=mesh_axis.per_device(form.kv_heads))
        copies = -(-mesh_axis.size // form.kv_heads)
        return cls(none, none, shard, num_layers, mesh_axis=mesh_axis, head_copies=copies)

    def with_pools(self, pools: Pair) -> Self:
        return dataclasses.replace(self, k=pools[0], v=pools[1])

    @property
    def pools(self) -> Pair:
        return self.k, self.v

    def with_arrays(self, arrays: Arrays) -> Self:
        names = "k", "v", "token_scales"
        return dataclasses.replace(self, **dict(zip(names, arrays, strict=False)))

    @property
    def arrays(self) -> Arrays:
        """All that has a part for each page."""
        return (*self.pools, self.token_scales) if self.format.has_token_scales else self.pools

    @property
    def num_pages(self) -> int:
        """The pages that each layer has."""
        return self.k.shape[-3] // (self.num_layers or 1)

    @property
    def num_shards(self) -> int:
        return 1 if self.mesh_axis is None or self.format.latent else self.mesh_axis.size

    @property
    def total_kv_heads(self) -> int:
        """The KV heads on all devices, with a replicated one counted once."""
        return self.format.kv_heads * self.num_shards // self.head_copies

    @property
    def nbytes(self) -> int:
        return sum(math.prod(x.shape) * x.dtype.itemsize for x in self.arrays)

    @property
    def specs(self) -> Self:
        """The same tree, with `PartitionSpec`s for leaves."""
        spec = P() if self.mesh_axis is None or self.format.latent else self.mesh_axis.spec(2)
        return jax.tree.map(lambda _: P(), self).with_arrays((spec,) * len(self.arrays))

    def pool_pages(self, pages: jax.Array, layer: ArrayLike | None) -> jax.Array:
        """Where a layer's pages lie in the pools, with bad ids clamped."""
        pages = jnp.clip(pages, 0, self.num_pages - 1)
        if self.num_layers is None or layer is None:
            return pages
        return pages + jnp.clip(layer, 0, self.num_layers - 1) * self.num_pages

    def pool_slots(self, slots: jax.Array, layer: ArrayLike | None) -> jax.Array:
        """Where a layer's slots lie in the pools, with -1 for bad ones."""
        slots_per_layer = self.num_pages * self.format.page_size
        valid = (slots >= 0) & (slots < slots_per_layer)
        if self.num_layers is not None and layer is not None:
            valid &= jnp.greater_equal(layer, 0) & jnp.less(layer, self.num_layers)
            slots += jnp.asarray(layer) * slots_per_layer
        return jnp.where(valid, slots, -1)

    def scales(self, layer: ArrayLike | None) -> tuple[Any, Any]:
        """One layer's K and V scales, each as `[Hkv]` or None."""
        scales = self.k_scale, self.v_scale
        if self.num_layers is None or layer is None:
            return scales
        index = jnp.clip(layer, 0, self.num_layers - 1)
        return jax.tree.map(lambda x: x[index], scales)

    def gather(self, pages: jax.Array, layer: ArrayLike | None) -> Pair:
        """The pages end to end, as `[keys, kv_heads, dim]`. Scaled values come as float32."""
        ids = self.pool_pages(pages, layer)
        rows = [pool[ids] for pool in self.pools]
        if self.token_scales is not None:
            rows.append(jnp.moveaxis(self.by_head(self.token_scales[ids]), -1, 1))
        return self.dequantize(tuple(lax.collapse(x, 0, 2) for x in rows), layer)

    def quantize(self, k: Any, v: Any, layer: ArrayLike | None) -> Arrays:
        """From `[T, kv_heads, dim]` to rows of the pools, and any token scales as `[T, 2, Hkv]`."""
        dtype, is_dynamic = self.format.dtype, self.format.has_token_scales
        scales = [dynamic_scale(x, dtype, -1) for x in (k, v)] if is_dynamic else self.scales(layer)
        rows = tuple(
            to_rows(x if scale is None else x.astype(jnp.float32) / scale[..., None], dtype)
            for x, scale in zip((k, v), scales, strict=True)
        )
        return (*rows, jnp.stack(scales, axis=1)) if is_dynamic else rows

    def dequantize(self, rows: Arrays, layer: ArrayLike | None) -> Pair:
        """The inverse of `quantize`, but for its rounding."""
        scales = rows[2].swapaxes(0, 1) if self.format.has_token_scales else self.scales(layer)
        k, v = (
            x if scale is None else x.astype(jnp.float32) * scale[..., None]
            for x, scale in zip(self.to_heads(*rows[:2]), scales, strict=True)
        )
        return k, v

    def take(self, slots: jax.Array) -> Arrays:
        """The rows in some valid `pool_slots`, as `quantize` gives them."""
        rows = tuple(pool[jnp.divmod(slots, self.format.page_size)] for pool in self.pools)
        if self.token_scales is None:
            return rows
        return *rows, self.token_scales[self._scale_index(slots)]

    def put(self, rows: Arrays, slots: jax.Array, write: Callable[..., Pair] = scatter) -> Arrays:
        """New `arrays`, with rows in some `pool_slots`. `write` does as `scatter` does."""
        pools = write(self.pools, rows[:2], slots)
        if self.token_scales is None:
            return pools
        places = self.token_scales.at[self._scale_index(slots)]
        return *pools, places.set(rows[2], mode="drop", wrap_negative_indices=False)

    def _scale_index(self, slots: jax.Array) -> tuple[Any, ...]:
        page, offset = jnp.divmod(slots[:, None, None], self.format.page_size)
        operand, head = np.indices((1, 2, self.format.kv_heads), np.int32)[1:]
        return page, operand, head * self.format.page_size + offset

    def by_head(self, token_scales: jax.Array) -> Float[Array, "pages 2 Hkv page_size"]:
        return token_scales.reshape(-1, 2, self.format.kv_heads, self.format.page_size)

    def to_heads(self, k: jax.Array, v: jax.Array) -> Pair:
        """From rows of the pools to `[..., kv_heads, dim]`, not yet scaled."""
        form = self.format
        return form.heads(k, form.head_dim), form.heads(v, form.v_head_dim)


def to_rows(x: Float[Array, "*B Hkv D"], dtype: jnp.dtype) -> jax.Array:
    """Values as a pool stores them: rounded, saturated, and with the heads side by side."""
    rows = saturate(x, dtype).reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1])
    if (stored := compat.storage_dtype(dtype)) != dtype:
        rows = lax.bitcast_convert_type(rows, stored)
    return pad_to_multiple(rows, LANES, -1)
