"""`LatentCache`: pages of one latent and one rotated key for each token."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_paged_attn.cache import pools
from jax_paged_attn.cache.base import PagedCache
from jax_paged_attn.cache.storage import PageStorage
from jax_paged_attn.common import checks
from jax_paged_attn.common.limits import MAX_HEAD_DIM
from jax_paged_attn.common.modes import standard_modes
from jax_paged_attn.common.windows import ByWindow
from jax_paged_attn.sharding.axis import Mesh, MeshAxis
from pallas_kernels.pages import PageFormat

Scale = ArrayLike | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class LatentCache(PagedCache):
    """What latent attention (MLA) keeps of each token, once for all heads.

    Like a `KVCache` it is a pytree and a value. With `rope_dim=0` it holds the keys of a lightning
    indexer. Its storage has one KV head: V is the latent, and K only the rest of the key.
    """

    @classmethod
    def create(
        cls,
        *,
        num_pages: int | ByWindow[int],
        page_size: int,
        latent_dim: int,
        rope_dim: int,
        dtype: DTypeLike = jnp.bfloat16,
        k_scale: Scale = None,
        v_scale: Scale = None,
        num_layers: int | None = None,
        sliding_window: int | None = None,
        mesh: Mesh | None = None,
        head_axis: str = "model",
    ) -> "LatentCache":
        """A cache of zeros, with the options of `KVCache.create`.

        `v_scale` is the latent's, since that is the value too, and `k_scale` the rotated key's.
        Either alone serves for both. Each is a scalar, or `[num_layers, 1]`.

        With `mesh`, every device holds the whole cache, and `mla_attention` shards the query heads
        over `head_axis`.
        """
        form = PageFormat(
            checks.integer("page_size", page_size),
            1,
            checks.integer("rope_dim", rope_dim, 0, maximum=MAX_HEAD_DIM),
            checks.integer("latent_dim", latent_dim, maximum=MAX_HEAD_DIM),
            checks.stored_dtype("dtype", dtype),
            latent=True,
        )
        mesh_axis = MeshAxis.of(mesh, head_axis)
        storage = pools.zeros(form, num_pages, num_layers, mesh_axis, sliding_window)
        return cls._scaled(storage, k_scale, v_scale)

    @classmethod
    @standard_modes()
    def from_pages(
        cls,
        latent_pages: Any,
        rope_pages: Any,
        k_scale: Scale = None,
        v_scale: Scale = None,
        *,
        sliding_window: int | None = None,
        mesh: Mesh | None = None,
        head_axis: str = "model",
    ) -> "LatentCache":
        """A copy of stored values, as `[pages, page_size, latent_dim]` and `[..., rope_dim]`.

        A further leading axis gives a stacked cache.
        """
        axes = ("layers", "pages", "page_size")[getattr(latent_pages, "ndim", None) != 4 :]
        checks.stored_array("latent_pages", latent_pages, **dict.fromkeys(axes), latent_dim=None)
        sizes = dict(zip(axes, latent_pages.shape, strict=False))
        checks.stored_array("rope_pages", rope_pages, **sizes, rope_dim=None)
        if rope_pages.dtype != latent_pages.dtype:
            raise TypeError(
                f"rope_pages is {rope_pages.dtype}, but latent_pages is {latent_pages.dtype}"
            )
        if 0 in latent_pages.shape:
            raise ValueError(f"latent_pages {latent_pages.shape} is empty")
        storage = pools.from_pages(
            rope_pages[..., None, :],
            latent_pages[..., None, :],
            latent=True,
            mesh_axis=MeshAxis.of(mesh, head_axis),
            sliding_window=sliding_window,
        )
        return cls._scaled(storage, k_scale, v_scale)

    @classmethod
    def _scaled(cls, storage: PageStorage, k_scale: Scale, v_scale: Scale) -> "LatentCache":
        for name, scale in ("k_scale", k_scale), ("v_scale", v_scale):
            if checks.is_per_token(name, scale):
                raise ValueError(f'{name}="per_token" is for a KVCache, not a LatentCache')
        checks.scales("v_scale", v_scale, 1, storage.num_layers)  # So that an error names it.
        either = v_scale if k_scale is None else k_scale
        return cls(
            pools.with_initial_scales(storage, either, either if v_scale is None else v_scale)
        )

    def to_pages(self) -> tuple[jax.Array, jax.Array]:
        """The inverse of `from_pages`."""
        rope, latent = pools.to_pages(self.storage)
        return latent[..., 0, :], rope[..., 0, :]

    @property
    def latent_dim(self) -> int:
        return self.storage.format.v_head_dim

    @property
    def rope_dim(self) -> int:
        return self.storage.format.head_dim

    def __repr__(self) -> str:
        return self._describe("latent_dim", "rope_dim")
