"""What `KVCache` and `LatentCache` have in common."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp

from jax_paged_attn.cache import pools
from jax_paged_attn.cache.storage import PageStorage, Scales
from jax_paged_attn.common.units import in_units


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class PagedCache:
    """A pytree and a value. Operations return a new cache, in place if the old one is donated."""

    storage: PageStorage  # For this package's own use: its layout differs between jax versions.

    def with_scales(self, k_scale: Scales = None, v_scale: Scales = None) -> Self:
        """The same stored values under other scales. None keeps a scale as it is."""
        return type(self)(pools.with_scales(self.storage, k_scale, v_scale))

    @property
    def num_pages(self) -> int:
        """The pages that each layer has."""
        return self.storage.num_pages

    @property
    def page_size(self) -> int:
        return self.storage.format.page_size

    @property
    def dtype(self) -> jnp.dtype:
        return self.storage.format.dtype

    @property
    def num_layers(self) -> int | None:
        return self.storage.num_layers

    @property
    def sliding_window(self) -> int | None:
        """The most keys that a query may see, or None for all."""
        return self.storage.sliding_window

    @property
    def k_scale(self) -> jax.Array | None:
        """One for each KV head; or per token, `[pages, Hkv, page_size]`. Layers come first."""
        return self._scales[0]

    @property
    def v_scale(self) -> jax.Array | None:
        return self._scales[1]

    @property
    def _scales(self) -> tuple[Any, Any]:
        if self.storage.format.has_token_scales:
            return pools.token_scales(self.storage)
        return self.storage.k_scale, self.storage.v_scale

    @property
    def nbytes(self) -> int:
        """The pools' size on all devices of `head_axis`, with replicated KV heads and padding.

        Each token's row is padded to a multiple of 128 values. Per-token scales count too.
        """
        return self.storage.nbytes

    @property
    def specs(self) -> Self:
        """A tree of `PartitionSpec`s, for the `in_specs` and `out_specs` of a `shard_map`."""
        return type(self)(self.storage.specs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "storage" not in state:
            raise ValueError(
                "this cache was pickled in another layout; load it with the version that pickled "
                "it, and carry it over by to_pages and from_pages"
            )
        vars(self).update(state)

    def _describe(self, *head_sizes: str) -> str:
        name, storage = type(self).__name__, self.storage
        if not hasattr(getattr(storage, "k", None), "shape"):  # A tree of shardings, say.
            leaves: Any = getattr(storage, "pools", (storage,))
            return f"{name}({', '.join(map(repr, leaves))})"
        layers = () if self.num_layers is None else ("num_layers",)
        sizes = *layers, "num_pages", "page_size", *head_sizes, "dtype"
        sizes += () if self.sliding_window is None else ("sliding_window",)
        devices = f" over {storage.num_shards} devices" if storage.num_shards > 1 else ""
        listed = ", ".join(f"{size}={getattr(self, size)}" for size in sizes)
        listed += ", scales per token" * storage.format.has_token_scales
        return f"{name}({listed}, {in_units(self.nbytes)}{devices})"
