"""Moving pages and states between the pool and host memory."""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_paged_attn.cache import StateCache
from jax_paged_attn.common.modes import standard_modes
from jax_paged_attn.ops.copies import put_pages, take_pages
from jax_paged_attn.serving.caches import cache_nodes, map_caches
from jax_paged_attn.serving.config.limits import Limits
from jax_paged_attn.serving.scheduling.host_tier import HostPage, Transfer

_MOST_IN_FLIGHT = 16  # Each takes a page of device memory outside the pool.

Pool = list[jax.Array]


class Offloader:
    """A page's arrays in all layers are stacked on the device, so it crosses in few transfers.

    Each device's shard goes to its own host's pinned memory.
    """

    def __init__(self, structure: Any, shardings: list[Any], limits: Limits) -> None:
        """`structure` is the pool's, whose first item is the model's caches."""
        self._kinds = range(len(limits.pools) + bool(limits.num_states))
        layout = structure, list(limits.pages_by_window)
        self._take = jax.jit(functools.partial(_take, *layout), static_argnums=0)
        self._put = jax.jit(
            functools.partial(_put, *layout),
            static_argnums=0,
            donate_argnums=1,
            out_shardings=shardings,
        )

    def run(self, pool: Pool, saves: Sequence[Transfer], loads: Sequence[Transfer]) -> Pool:
        """Waits for the device only where there are many."""
        for count, (kind, page, host_page) in enumerate(saves, 1):
            host_page.arrays = _moved(self._take(kind, pool, np.int32(page)), "pinned_host")
            if not count % _MOST_IN_FLIGHT:
                jax.block_until_ready(host_page.arrays)
        for count, (kind, page, host_page) in enumerate(loads, 1):
            pool = self._put(kind, pool, np.int32(page), _moved(host_page.arrays, "device"))
            if not count % _MOST_IN_FLIGHT:
                jax.block_until_ready(pool)
        return pool

    def warm_up(self, pool: Pool) -> Pool:
        """Takes a page of each kind there and back."""
        transfers = [Transfer(kind, 0, HostPage()) for kind in self._kinds]
        return self.run(pool, transfers, transfers)


def _moved(arrays: list[jax.Array], memory_kind: str) -> list[jax.Array]:
    return jax.device_put(arrays, [x.sharding.with_memory_kind(memory_kind) for x in arrays])


def _kind(windows: list[int | None], cache: Any) -> int:
    return len(windows) if isinstance(cache, StateCache) else windows.index(cache.sliding_window)


def _page(windows: list[int | None], kind: int, caches: Any, page: jax.Array) -> list[Any]:
    """For each cache of that kind, a pytree of its part of the page."""
    return [
        cache._take(page) if isinstance(cache, StateCache) else take_pages(cache, page[None])
        for cache in cache_nodes(caches)
        if _kind(windows, cache) == kind
    ]


def _alike(arrays: list[jax.Array]) -> list[list[int]]:
    """Their indices, in groups that can be stacked."""
    groups = collections.defaultdict(list)
    for index, x in enumerate(arrays):
        groups[jax.typeof(x)].append(index)
    return list(groups.values())


@standard_modes()
def _take(structure: Any, windows: Any, kind: int, pool: Pool, page: jax.Array) -> list[jax.Array]:
    arrays = jax.tree.leaves(_page(windows, kind, structure.unflatten(pool)[0], page))
    return [jnp.stack([arrays[index] for index in group]) for group in _alike(arrays)]


@standard_modes()
def _put(structure: Any, windows: Any, kind: int, pool: Pool, page: jax.Array, stacks: Any) -> Pool:
    caches, *others = structure.unflatten(pool)
    arrays, tree = jax.tree.flatten(_page(windows, kind, caches, page))
    for group, stack in zip(_alike(arrays), stacks, strict=True):
        for index, x in zip(group, jnp.unstack(stack), strict=True):
            arrays[index] = x
    parts = iter(jax.tree.unflatten(tree, arrays))

    def filled(cache: Any) -> Any:
        if _kind(windows, cache) != kind:
            return cache
        if isinstance(cache, StateCache):
            return cache._put(page, next(parts))
        return put_pages(cache, next(parts), page[None])

    return jax.tree.leaves((map_caches(filled, caches), others))
