"""A model's caches, which may be any pytree."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jax_paged_attn.cache import KVCache, LatentCache, StateCache
from jax_paged_attn.common.windows import ByWindow, SlidingWindow, widest_first
from jax_paged_attn.ops.copies import copy_pages
from jax_paged_attn.sharding.transfers import gathered


def _is_paged(node: Any) -> bool:
    return isinstance(node, KVCache | LatentCache)


def _is_cache(node: Any) -> bool:
    return isinstance(node, KVCache | LatentCache | StateCache)


def cache_nodes(caches: Any) -> list[Any]:
    """Our caches, and any arrays of the model's own."""
    return jax.tree.leaves(caches, is_leaf=_is_cache)


def map_caches(function: Callable[..., Any], *trees: Any) -> Any:
    return jax.tree.map(function, *trees, is_leaf=_is_cache)


def kv_caches(caches: Any) -> list[KVCache]:
    """With each `LatentCache` as the `KVCache` of one head that it is stored as."""
    return [KVCache(node.storage) for node in cache_nodes(caches) if _is_paged(node)]


def state_caches(caches: Any) -> list[StateCache]:
    return [node for node in cache_nodes(caches) if isinstance(node, StateCache)]


def init_caches(model: Any, *, num_states: int = 1, **options: Any) -> Any:
    """`model.init_caches`, which gets `num_states` only if it has that parameter."""
    if "num_states" in inspect.signature(model.init_caches).parameters:
        options["num_states"] = num_states
    elif state_caches(caches := model.init_caches(**options)):
        raise TypeError(
            f"{type(model).__name__}.init_caches returns a StateCache, so it needs a parameter "
            "num_states, to pass on to StateCache.create"
        )
    else:
        return caches
    caches = model.init_caches(**options)
    for state in state_caches(caches):
        if state.num_states < num_states:
            raise ValueError(f"init_caches was given num_states={num_states}, but made a {state}")
    return caches


def init_pools(init: Callable[..., Any], num_pages: ByWindow[int]) -> Any:
    """The caches of `init(num_pages=n)`, each at its own window's size. The widest comes first.

    A model's `init_caches` takes one size, so it is called for each. With several, use this under
    `jit`, which makes only the caches that are kept.
    """
    trees = {size: init(num_pages=size) for size in dict.fromkeys(num_pages.values())}

    def own(widest: Any, *others: Any) -> Any:
        if isinstance(widest, StateCache):
            return dataclasses.replace(widest, _in_engine="unwritten")
        if not _is_paged(widest):
            return widest
        cache = (widest, *others)[list(trees).index(num_pages[widest.sliding_window])]
        has_own_table = cache.sliding_window != next(iter(num_pages))
        return type(cache)(dataclasses.replace(cache.storage, has_own_table=has_own_table))

    return map_caches(own, *trees.values())


class Footprint(NamedTuple):
    """The kinds of cache that a model has, and the bytes that each takes on a device."""

    page_bytes: dict[SlidingWindow, int]  # For each pool, widest window first.
    state_bytes: int | None  # None without a `StateCache`.
    encoder_page_bytes: int = 0

    @classmethod
    def of(cls, caches: Any, encoder_caches: Any = None) -> "Footprint":
        """From caches of one page and one state, which may be shapes.

        Only our paged caches are known to be sharded. A model's own arrays count as pages that have
        no window. There is always a pool, since its pages are what the prefix cache counts in.
        """
        sizes: dict[SlidingWindow, int] = {}
        for node in cache_nodes(caches):
            if _is_paged(node):
                window, size = node.sliding_window, node.nbytes // node.storage.num_shards
            elif not isinstance(node, StateCache):
                window, size = None, node.size * node.dtype.itemsize
            else:
                continue
            sizes[window] = sizes.get(window, 0) + size
        states = state_caches(caches)
        return cls(
            {window: sizes[window] for window in widest_first(sizes)} or {None: 0},
            sum(state.nbytes for state in states) if states else None,
            sum(x.nbytes // x.storage.num_shards for x in kv_caches(encoder_caches)),
        )


def check_states_written(old: Any, new: Any) -> None:
    """For a traced step. A state that is not written would be lost when its row changes."""
    before, after = (jax.tree.leaves(state_caches(caches)) for caches in (old, new))
    if any(x is y for x, y in zip(before, after, strict=False)):
        raise ValueError(
            "the model returns a StateCache as it got it; every step must write each, and return "
            "the cache that write gives"
        )


def mesh_of(caches: Any) -> Any:
    return next(
        (cache.storage.mesh_axis.mesh for cache in kv_caches(caches) if cache.storage.mesh_axis),
        None,
    )


def whole_logits(logits: jax.Array, caches: Any) -> jax.Array:
    """All-gathers the logits of a tensor-parallel model, whose vocabulary is sharded.

    If the caches are on no mesh, the logits keep whatever sharding the model gave them.
    """
    return logits if mesh_of(caches) is None else gathered(logits)


def can_copy(caches: Any) -> bool:
    """Whether the layout of every part is known. A model may keep pages in arrays of its own."""
    return all(map(_is_cache, cache_nodes(caches)))


def copy_everywhere(caches: Any, src: Any, dst: Any, parents: Any = None) -> Any:
    """`copy_pages` on every paged cache. With `parents`, the states are forked too."""

    def copied(cache: Any) -> Any:
        if _is_paged(cache):
            return cache if src is None else copy_pages(cache, src, dst)
        return cache if parents is None else cache.fork(parents)

    return map_caches(copied, caches)
