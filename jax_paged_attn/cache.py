"""`KVCache`: an immutable pool of pages."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import P, lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float

from jax_paged_attn import _checks, _compat
from jax_paged_attn._limits import MAX_HEAD_DIM, MAX_HEADS, MAX_LAYERS, check_fits
from jax_paged_attn._modes import standard_modes
from jax_paged_attn._parts import by_head, on_each_part
from jax_paged_attn._split import Mesh, Split
from jax_paged_attn._units import in_units
from pallas_kernels.formats import saturate
from pallas_kernels.pages import LANES, PageFormat, Pair, pad_to_multiple

Layout = Literal["HND", "NHD"]
Scales = ArrayLike | Sequence[float] | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class KVCache:
    """Keys and values in pages, for one layer or, with `num_layers`, for all.

    It is a pytree and a value: operations return a new cache, in place when the old one is donated
    to `jit`. Make one with `create` or `from_pages`; the storage is private.
    """

    # Each is [layers * pages, page_size, width]. Layers are folded into the page axis, so that
    # choosing one offsets page ids and never slices the pool. On a mesh, the last axis holds one
    # such width for each device, but a latent pool is the same on all of them.
    _k: jax.Array
    _v: jax.Array
    _format: PageFormat = dataclasses.field(metadata={"static": True})  # Of one device's part.
    num_layers: int | None = dataclasses.field(metadata={"static": True})
    # A value is what is stored times its scale. Each is [Hkv], or [layers, Hkv] when stacked.
    k_scale: jax.Array | None = None
    v_scale: jax.Array | None = None
    _split: Split | None = jax.tree.static(default=None)
    _copies: int = jax.tree.static(default=1)  # Of each KV head, where devices outnumber them.

    @classmethod
    def create(
        cls,
        *,
        num_pages: int,
        page_size: int,
        num_kv_heads: int,
        head_dim: int,
        v_head_dim: int | None = None,
        dtype: DTypeLike = jnp.bfloat16,
        k_scale: Scales = None,
        v_scale: Scales = None,
        num_layers: int | None = None,
        mesh: Mesh | None = None,
        head_axis: str = "model",
    ) -> "KVCache":
        """A cache of zeros. With `num_layers`, each layer has `num_pages` pages.

        `dtype` may also be float8_e4m3fn, float8_e5m2 or int8. Writes divide by the scales, which
        are scalars or one per KV head (or `[num_layers, Hkv]`). They default to 1 for float8, and
        int8 needs them.

        With `mesh`, the KV heads are split over its `head_axis`, and operations on the cache run
        on each device's own heads. With more devices than KV heads, each head is on several.
        """
        form = PageFormat(
            _checks.integer("page_size", page_size),
            _checks.integer("num_kv_heads", num_kv_heads, maximum=MAX_HEADS),
            _checks.integer("head_dim", head_dim, maximum=MAX_HEAD_DIM),
            _checks.integer(
                "v_head_dim", head_dim if v_head_dim is None else v_head_dim, maximum=MAX_HEAD_DIM
            ),
            _checks.stored_dtype("dtype", dtype),
        )
        split = Split.of(mesh, head_axis)
        return cls._zeros(form, num_pages, num_layers, split)._first_scales(k_scale, v_scale)

    @classmethod
    def _zeros(
        cls, form: PageFormat, num_pages: int, num_layers: int | None, split: Split | None = None
    ) -> "KVCache":
        layers = num_layers
        if layers is not None:
            layers = _checks.integer("num_layers", layers, maximum=MAX_LAYERS)
        pages = _checks.integer("num_pages", num_pages) * (layers or 1)
        _check_slots(pages, form.page_size)
        cache = cls._without_pools(form, layers, split)
        if split is None or _is_one_host(split.mesh):
            row = (cache._format.k_width + cache._format.v_width) * form.dtype.itemsize
            nbytes = pages * form.page_size * row * (split.size if split else 1)
            check_fits(f"a cache of num_pages={num_pages}", nbytes)
        return cache._with_pools((_zero_pools if split is None else _zero_parts)(cache, pages))

    @classmethod
    def _without_pools(cls, form: PageFormat, layers: int | None, split: Split | None) -> "KVCache":
        """`form` has all the heads."""
        none: Any = None
        if split is None or form.latent:
            return cls(none, none, form, layers, _split=split)
        split.check(kv_heads=form.kv_heads)
        shard = dataclasses.replace(form, kv_heads=split.share(form.kv_heads))
        return cls(none, none, shard, layers, None, None, split, -(-split.size // form.kv_heads))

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
        mesh: Mesh | None = None,
        head_axis: str = "model",
    ) -> "KVCache":
        """A copy of pages in another engine's layout. They hold stored values, not yet scaled.

        `"HND"` is `[pages, kv_heads, page_size, dim]` and `"NHD"` is
        `[pages, page_size, kv_heads, dim]`. A further leading axis gives a stacked cache.
        `mesh` and `head_axis` are as in `create`.
        """
        _checks.one_of("layout", layout, ("HND", "NHD"))
        stacked = getattr(k_pages, "ndim", None) == 5
        middle = ("kv_heads", "page_size") if layout == "HND" else ("page_size", "kv_heads")
        axes = (*(["layers"] if stacked else []), "pages", *middle)
        _checks.stored_array("k_pages", k_pages, **dict.fromkeys(axes), head_dim=None)
        sizes = dict(zip(axes, k_pages.shape, strict=False))
        _checks.stored_array("v_pages", v_pages, **sizes, v_head_dim=None)
        if k_pages.dtype != v_pages.dtype:
            raise TypeError(f"v_pages is {v_pages.dtype}, but k_pages is {k_pages.dtype}")
        if 0 in (*k_pages.shape, *v_pages.shape):
            raise ValueError(f"k_pages {k_pages.shape} or v_pages {v_pages.shape} is empty")
        if layout == "HND":
            k_pages, v_pages = k_pages.swapaxes(-2, -3), v_pages.swapaxes(-2, -3)
        split = Split.of(mesh, head_axis)
        return cls._copy_of(k_pages, v_pages, split=split)._first_scales(k_scale, v_scale)

    @classmethod
    def _copy_of(
        cls, k_pages: Any, v_pages: Any, latent: bool = False, split: Split | None = None
    ) -> "KVCache":
        """From checked pages in the layout NHD, with all the heads."""
        *leading, page_size, kv_heads, head_dim = k_pages.shape
        _check_slots(math.prod(leading), page_size)
        dtype = jax.dtypes.canonicalize_dtype(k_pages.dtype)
        form = PageFormat(page_size, kv_heads, head_dim, v_pages.shape[-1], dtype, latent)
        cache = cls._without_pools(form, leading[0] if len(leading) == 2 else None, split)
        k, v = (x.reshape(math.prod(leading), *x.shape[-3:]) for x in (k_pages, v_pages))
        if split is None:
            return cache._with_pools(_pools_of(cache, (jnp.array(k), jnp.array(v))))
        # Inside a `shard_map` this picks the device's own heads, or its copy of one.
        dim = 2 if not latent and (split.is_local or cache._copies == 1) else None
        return cache._with_pools(_parts_of(cache, (split.place(k, dim), split.place(v, dim))))

    @standard_modes()
    def with_scales(self, k_scale: Scales = None, v_scale: Scales = None) -> "KVCache":
        """The same stored values under other scales. None keeps a scale as it is."""

        def checked(name: str, scale: Scales) -> jax.Array:
            x = _checks.scales(name, scale, self._all_kv_heads, self.num_layers)
            # A copy, since donating the cache donates its scales.
            if self._split is None:
                return jnp.array(x)
            return self._split.place(x.copy())

        changed = {
            name: checked(name, scale)
            for name, scale in (("k_scale", k_scale), ("v_scale", v_scale))
            if scale is not None
        }
        return dataclasses.replace(self, **changed)  # type: ignore[arg-type]

    def _first_scales(self, k_scale: Scales, v_scale: Scales) -> "KVCache":
        if self.dtype == jnp.int8 and (k_scale is None or v_scale is None):
            raise TypeError("dtype int8 needs k_scale and v_scale; calibrate_scale finds them")
        default = 1.0 if self.dtype.itemsize == 1 else None
        return self.with_scales(*(default if x is None else x for x in (k_scale, v_scale)))

    @standard_modes()
    def to_pages(self, layout: Layout = "HND") -> tuple[jax.Array, jax.Array]:
        """The inverse of `from_pages`. On a mesh the pages stay split, unless heads have copies."""
        _checks.one_of("layout", layout, ("HND", "NHD"))
        k, v = by_head(_stored_heads, self, dim=2)
        if self.num_layers is not None:
            k, v = (x.reshape(self.num_layers, self.num_pages, *x.shape[1:]) for x in (k, v))
        return (k.swapaxes(-2, -3), v.swapaxes(-2, -3)) if layout == "HND" else (k, v)

    @property
    def num_pages(self) -> int:
        """Per layer."""
        return self._k.shape[-3] // (self.num_layers or 1)

    @property
    def page_size(self) -> int:
        return self._format.page_size

    @property
    def num_kv_heads(self) -> int:
        """Inside a `shard_map` over the heads, those of this device."""
        is_shard = self._split is None or self._split.is_local
        return self._format.kv_heads if is_shard else self._all_kv_heads

    @property
    def head_dim(self) -> int:
        return self._format.head_dim

    @property
    def v_head_dim(self) -> int:
        return self._format.v_head_dim

    @property
    def dtype(self) -> jnp.dtype:
        return self._format.dtype

    @property
    def nbytes(self) -> int:
        """Of K and V together, over all of `head_axis`, with padding and copies of heads."""
        return sum(math.prod(x.shape) for x in (self._k, self._v)) * self.dtype.itemsize

    @property
    def specs(self) -> "KVCache":
        """A tree of `PartitionSpec`s, for the `in_specs` and `out_specs` of a `shard_map`."""
        return jax.tree.map(lambda _: P(), self)._with_pools((self._pool_spec,) * 2)

    def __repr__(self) -> str:
        if not hasattr(self._k, "shape"):  # A tree of shardings, say.
            return f"KVCache({self._k!r}, {self._v!r})"
        layers = "" if self.num_layers is None else f"num_layers={self.num_layers}, "
        split = f" over {self._split.size} devices" if self._split else ""
        return (
            f"KVCache({layers}num_pages={self.num_pages}, page_size={self.page_size}, "
            f"num_kv_heads={self.num_kv_heads}, head_dim={self.head_dim}, "
            f"v_head_dim={self.v_head_dim}, dtype={self.dtype}, "
            f"{in_units(self.nbytes)}{split})"
        )

    # The rest is for this package's operations. It never touches memory outside the pool.

    @property
    def _shards(self) -> int:
        """How many parts the pools have."""
        return 1 if self._split is None or self._format.latent else self._split.size

    @property
    def _all_kv_heads(self) -> int:
        return self._format.kv_heads * self._shards // self._copies

    @property
    def _pool_spec(self) -> P:
        return P() if self._split is None or self._format.latent else self._split.spec(2)

    def _with_pools(self, pools: Pair) -> "KVCache":
        return dataclasses.replace(self, _k=pools[0], _v=pools[1])

    def _read_ids(self, pages: jax.Array, layer: ArrayLike | None) -> jax.Array:
        """Where a layer's pages lie in the pool, with bad ids clamped."""
        pages = jnp.clip(pages, 0, self.num_pages - 1)
        if self.num_layers is None or layer is None:
            return pages
        return pages + jnp.clip(layer, 0, self.num_layers - 1) * self.num_pages

    def _scales(self, layer: ArrayLike | None) -> tuple[Any, Any]:
        """One layer's, each as `[Hkv]` or None."""
        scales = self.k_scale, self.v_scale
        if self.num_layers is None or layer is None:
            return scales
        index = jnp.clip(layer, 0, self.num_layers - 1)
        return jax.tree.map(lambda x: x[index], scales)

    def _gather(self, pages: jax.Array, layer: ArrayLike | None) -> tuple[jax.Array, jax.Array]:
        """The pages end to end, as `[keys, kv_heads, dim]`. Scaled values come as float32."""
        ids = self._read_ids(pages, layer)
        k, v = (lax.collapse(x[ids], 0, 2) for x in (self._k, self._v))
        return self._as_read(k, v, layer)

    def _as_read(self, k: Any, v: Any, layer: ArrayLike | None) -> tuple[jax.Array, jax.Array]:
        stored = self._to_heads(k, v)
        k, v = (
            x if scale is None else x.astype(jnp.float32) * scale[:, None]
            for x, scale in zip(stored, self._scales(layer), strict=True)
        )
        return k, v

    def _pool_slots(self, slots: jax.Array, layer: ArrayLike | None) -> jax.Array:
        """Where a layer's slots lie in the pool, with -1 for bad ones."""
        valid = (slots >= 0) & (slots < self.num_pages * self.page_size)
        if self.num_layers is not None and layer is not None:
            valid &= jnp.greater_equal(layer, 0) & jnp.less(layer, self.num_layers)
            slots += jnp.asarray(layer) * (self.num_pages * self.page_size)
        return jnp.where(valid, slots, -1)

    def _as_stored(self, k: Any, v: Any, layer: ArrayLike | None) -> tuple[jax.Array, jax.Array]:
        k, v = (
            _to_rows(x if scale is None else x.astype(jnp.float32) / scale[:, None], self.dtype)
            for x, scale in zip((k, v), self._scales(layer), strict=True)
        )
        return k, v

    def _to_heads(self, k: jax.Array, v: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self._format.heads(k, self.head_dim), self._format.heads(v, self.v_head_dim)


def _is_one_host(mesh: Mesh) -> bool:
    return isinstance(mesh, jax.sharding.Mesh) and all(
        device.platform == "cpu" and device.process_index == jax.process_index()
        for device in mesh.devices.flat
    )


def _zero_pools(part: KVCache, pages: int) -> Pair:
    form, stored = part._format, _compat.storage_dtype(part.dtype)
    k, v = (jnp.zeros((pages, form.page_size, w), stored) for w in (form.k_width, form.v_width))
    return k, v


@functools.partial(jax.jit, static_argnums=1)
def _zero_parts(cache: KVCache, pages: int) -> Pair:
    def zeros(part: KVCache) -> Pair:
        pools = _zero_pools(part, pages)
        assert cache._split is not None
        return pools if part._format.latent else lax.pcast(pools, cache._split.axis, to="varying")

    return on_each_part(zeros, cache, in_dim=None, out_dim=2)


def _pools_of(part: KVCache, pages: Pair) -> Pair:
    """From `[pages, page_size, Hkv, dim]`."""
    return _to_rows(pages[0], part.dtype), _to_rows(pages[1], part.dtype)


_parts_of = jax.jit(functools.partial(on_each_part, _pools_of, in_dim=2, out_dim=2))


def _stored_heads(part: KVCache) -> Pair:
    return part._to_heads(part._k, part._v)


def _to_rows(x: Float[Array, "*B Hkv D"], dtype: jnp.dtype) -> jax.Array:
    """Values as a pool stores them: rounded, saturated, and with the heads side by side."""
    rows = saturate(x, dtype).reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1])
    if (stored := _compat.storage_dtype(dtype)) != dtype:
        rows = lax.bitcast_convert_type(rows, stored)
    return pad_to_multiple(rows, LANES, -1)


def _check_slots(pages: int, page_size: int) -> None:
    if pages * page_size >= _checks.INT32_MAX:
        raise ValueError(
            f"num_pages * page_size is {pages * page_size} over all layers, "
            f"but a cache holds fewer than {_checks.INT32_MAX} tokens"
        )
