"""`LatentCache`: pages of one latent and one rotated key for each token."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_paged_attn import _checks
from jax_paged_attn._limits import MAX_HEAD_DIM
from jax_paged_attn._modes import standard_modes
from jax_paged_attn._split import Mesh, Split
from jax_paged_attn._units import in_units
from jax_paged_attn.cache import KVCache
from pallas_kernels.pages import PageFormat

Scale = ArrayLike | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class LatentCache:
    """What latent attention (MLA) keeps of each token, once for all heads.

    Like a `KVCache` it is a pytree and a value, and its storage is private. With `rope_dim=0` it
    holds the keys of a lightning indexer.
    """

    # One KV head. Its V is the latent, and its K pool holds only the rest of the key.
    _pages: KVCache

    @classmethod
    def create(
        cls,
        *,
        num_pages: int,
        page_size: int,
        latent_dim: int,
        rope_dim: int,
        dtype: DTypeLike = jnp.bfloat16,
        k_scale: Scale = None,
        v_scale: Scale = None,
        num_layers: int | None = None,
        mesh: Mesh | None = None,
        head_axis: str = "model",
    ) -> "LatentCache":
        """A cache of zeros, with the options of `KVCache.create`.

        `v_scale` is the latent's, since that is the value too, and `k_scale` the rotated key's.
        Either alone serves for both. Each is a scalar, or `[num_layers, 1]`.

        With `mesh`, every device holds the whole cache, and `mla_attention` splits the query heads
        over `head_axis`.
        """
        form = PageFormat(
            _checks.integer("page_size", page_size),
            1,
            _checks.integer("rope_dim", rope_dim, 0, maximum=MAX_HEAD_DIM),
            _checks.integer("latent_dim", latent_dim, maximum=MAX_HEAD_DIM),
            _checks.stored_dtype("dtype", dtype),
            latent=True,
        )
        pages = KVCache._zeros(form, num_pages, num_layers, Split.of(mesh, head_axis))
        return cls._scaled(pages, k_scale, v_scale)

    @classmethod
    @standard_modes()
    def from_pages(
        cls,
        latent_pages: Any,
        rope_pages: Any,
        k_scale: Scale = None,
        v_scale: Scale = None,
        *,
        mesh: Mesh | None = None,
        head_axis: str = "model",
    ) -> "LatentCache":
        """A copy of stored values, as `[pages, page_size, latent_dim]` and `[..., rope_dim]`.

        A further leading axis gives a stacked cache.
        """
        axes = ("layers", "pages", "page_size")[getattr(latent_pages, "ndim", None) != 4 :]
        _checks.stored_array("latent_pages", latent_pages, **dict.fromkeys(axes), latent_dim=None)
        sizes = dict(zip(axes, latent_pages.shape, strict=False))
        _checks.stored_array("rope_pages", rope_pages, **sizes, rope_dim=None)
        if rope_pages.dtype != latent_pages.dtype:
            raise TypeError(
                f"rope_pages is {rope_pages.dtype}, but latent_pages is {latent_pages.dtype}"
            )
        if 0 in latent_pages.shape:
            raise ValueError(f"latent_pages {latent_pages.shape} is empty")
        pages = KVCache._copy_of(
            rope_pages[..., None, :],
            latent_pages[..., None, :],
            latent=True,
            split=Split.of(mesh, head_axis),
        )
        return cls._scaled(pages, k_scale, v_scale)

    @classmethod
    def _scaled(cls, pages: KVCache, k_scale: Scale, v_scale: Scale) -> "LatentCache":
        _checks.scales("v_scale", v_scale, 1, pages.num_layers)  # Under its own name.
        either = v_scale if k_scale is None else k_scale
        return cls(pages._first_scales(either, either if v_scale is None else v_scale))

    def with_scales(self, k_scale: Scale = None, v_scale: Scale = None) -> "LatentCache":
        """The same stored values under other scales. None keeps a scale as it is."""
        return LatentCache(self._pages.with_scales(k_scale, v_scale))

    def to_pages(self) -> tuple[jax.Array, jax.Array]:
        """The inverse of `from_pages`."""
        rope, latent = self._pages.to_pages("NHD")
        return latent[..., 0, :], rope[..., 0, :]

    @property
    def num_pages(self) -> int:
        """Per layer."""
        return self._pages.num_pages

    @property
    def page_size(self) -> int:
        return self._pages.page_size

    @property
    def latent_dim(self) -> int:
        return self._pages.v_head_dim

    @property
    def rope_dim(self) -> int:
        return self._pages.head_dim

    @property
    def dtype(self) -> jnp.dtype:
        return self._pages.dtype

    @property
    def num_layers(self) -> int | None:
        return self._pages.num_layers

    @property
    def k_scale(self) -> jax.Array | None:
        return self._pages.k_scale

    @property
    def v_scale(self) -> jax.Array | None:
        return self._pages.v_scale

    @property
    def nbytes(self) -> int:
        """Padding included: each of the two parts is padded to a multiple of 128."""
        return self._pages.nbytes

    @property
    def specs(self) -> "LatentCache":
        """A tree of `PartitionSpec`s, for the `in_specs` and `out_specs` of a `shard_map`."""
        return LatentCache(self._pages.specs)

    def __repr__(self) -> str:
        if not hasattr(getattr(self._pages, "_k", None), "shape"):  # A tree of shardings, say.
            return f"LatentCache({self._pages!r})"
        layers = "" if self.num_layers is None else f"num_layers={self.num_layers}, "
        return (
            f"LatentCache({layers}num_pages={self.num_pages}, page_size={self.page_size}, "
            f"latent_dim={self.latent_dim}, rope_dim={self.rope_dim}, dtype={self.dtype}, "
            f"{in_units(self.nbytes)})"
        )
