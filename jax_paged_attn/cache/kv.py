"""`KVCache`: an immutable pool of pages."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_paged_attn.cache import pools
from jax_paged_attn.cache.base import PagedCache
from jax_paged_attn.cache.storage import Scales
from jax_paged_attn.common import checks
from jax_paged_attn.common.limits import MAX_HEAD_DIM, MAX_HEADS
from jax_paged_attn.common.modes import standard_modes
from jax_paged_attn.common.windows import ByWindow
from jax_paged_attn.sharding.axis import Mesh, MeshAxis
from pallas_kernels.pages import PageFormat

Layout = Literal["HND", "NHD"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class KVCache(PagedCache):
    """Keys and values in pages, for one layer or, with `num_layers`, for all.

    It is a pytree and a value: operations return a new cache, in place when the old one is donated
    to `jit`. Make one with `create` or `from_pages`.
    """

    @classmethod
    def create(
        cls,
        *,
        num_pages: int | ByWindow[int],
        page_size: int,
        num_kv_heads: int,
        head_dim: int,
        v_head_dim: int | None = None,
        dtype: DTypeLike = jnp.bfloat16,
        k_scale: Scales = None,
        v_scale: Scales = None,
        num_layers: int | None = None,
        sliding_window: int | None = None,
        mesh: Mesh | None = None,
        head_axis: str = "model",
    ) -> "KVCache":
        """A cache of zeros. With `num_layers`, each layer has `num_pages` pages.

        `dtype` may also be float8_e4m3fn, float8_e5m2 or int8. Writes divide by the scales, which
        are scalars or one per KV head (or `[num_layers, Hkv]`). They default to 1 for float8, and
        int8 needs them. With `"per_token"` for both, each write finds a scale for each of its
        tokens and heads, so nothing is calibrated and nothing saturates.

        `sliding_window` says that no query sees more keys, so older pages can be freed; one that
        looks further back is refused. If `num_pages` is a dict by window, the cache takes its own
        entry.

        With `mesh`, the KV heads are sharded over its `head_axis`, and operations on the cache run
        on each device's own heads. With more devices than KV heads, each head is on several.
        """
        stored = checks.stored_dtype("dtype", dtype)
        form = PageFormat(
            checks.integer("page_size", page_size),
            checks.integer("num_kv_heads", num_kv_heads, maximum=MAX_HEADS),
            checks.integer("head_dim", head_dim, maximum=MAX_HEAD_DIM),
            checks.integer(
                "v_head_dim", head_dim if v_head_dim is None else v_head_dim, maximum=MAX_HEAD_DIM
            ),
            stored,
            has_token_scales=pools.asks_for_token_scales(stored, k_scale, v_scale),
        )
        mesh_axis = MeshAxis.of(mesh, head_axis)
        storage = pools.zeros(form, num_pages, num_layers, mesh_axis, sliding_window)
        return cls(pools.with_initial_scales(storage, k_scale, v_scale))

    @classmethod
    @standard_modes()
    def from_pages(
        cls,
        k_pages: Any,
        v_pages: Any,
        layout: Layout = "HND",
        k_scale: Scales = None,
        v_scale: Scales = None,
        *,
        sliding_window: int | None = None,
        mesh: Mesh | None = None,
        head_axis: str = "model",
    ) -> "KVCache":
        """A copy of pages in another engine's layout. They hold stored values, not yet scaled.

        `"HND"` is `[pages, kv_heads, page_size, dim]` and `"NHD"` is
        `[pages, page_size, kv_heads, dim]`. A further leading axis gives a stacked cache.
        Scales for each token are `[pages, kv_heads, page_size]` in either layout.
        `sliding_window`, `mesh` and `head_axis` are as in `create`.
        """
        checks.one_of("layout", layout, ("HND", "NHD"))
        stacked = getattr(k_pages, "ndim", None) == 5
        middle = ("kv_heads", "page_size") if layout == "HND" else ("page_size", "kv_heads")
        axes = (*(["layers"] if stacked else []), "pages", *middle)
        checks.stored_array("k_pages", k_pages, **dict.fromkeys(axes), head_dim=None)
        sizes = dict(zip(axes, k_pages.shape, strict=False))
        checks.stored_array("v_pages", v_pages, **sizes, v_head_dim=None)
        if k_pages.dtype != v_pages.dtype:
            raise TypeError(f"v_pages is {v_pages.dtype}, but k_pages is {k_pages.dtype}")
        if 0 in (*k_pages.shape, *v_pages.shape):
            raise ValueError(f"k_pages {k_pages.shape} or v_pages {v_pages.shape} is empty")
        if layout == "HND":
            k_pages, v_pages = k_pages.swapaxes(-2, -3), v_pages.swapaxes(-2, -3)
        storage = pools.from_pages(
            k_pages,
            v_pages,
            token_scales=_given_token_scales(k_pages, k_scale, v_scale),
            mesh_axis=MeshAxis.of(mesh, head_axis),
            sliding_window=sliding_window,
        )
        return cls(pools.with_initial_scales(storage, k_scale, v_scale))

    def to_pages(self, layout: Layout = "HND") -> tuple[jax.Array, jax.Array]:
        """The inverse of `from_pages`. Pages stay sharded, unless KV heads are replicated."""
        checks.one_of("layout", layout, ("HND", "NHD"))
        k, v = pools.to_pages(self.storage)
        return (k.swapaxes(-2, -3), v.swapaxes(-2, -3)) if layout == "HND" else (k, v)

    @property
    def num_kv_heads(self) -> int:
        """All the KV heads; but inside a `shard_map` over the heads, only this device's."""
        storage = self.storage
        is_shard = storage.mesh_axis is None or storage.mesh_axis.is_local
        return storage.format.kv_heads if is_shard else storage.total_kv_heads

    @property
    def head_dim(self) -> int:
        return self.storage.format.head_dim

    @property
    def v_head_dim(self) -> int:
        return self.storage.format.v_head_dim

    def __repr__(self) -> str:
        return self._describe("num_kv_heads", "head_dim", "v_head_dim")


def _given_token_scales(pages: Any, k_scale: Any, v_scale: Any) -> tuple[Any, Any] | None:
    """The scales, checked, if they have an entry for each token of `pages`, which are in NHD."""
    if all(getattr(scale, "ndim", 0) < 3 for scale in (k_scale, v_scale)):
        return None
    *leading, page_size, kv_heads, _ = pages.shape
    axes = dict(zip(("layers", "pages")[-len(leading) :], leading, strict=True))
    for name, scale in ("k_scale", k_scale), ("v_scale", v_scale):
        checks.float_array(name, scale, **axes, kv_heads=kv_heads, page_size=page_size)
    if pages.dtype.itemsize > 1:
        raise ValueError(f"scales for each token are for 8-bit pages, but these are {pages.dtype}")
    return k_scale.astype(jnp.float32), v_scale.astype(jnp.float32)
