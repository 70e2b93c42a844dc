"""Where each sliding window has a pool of its own, a size or a table is a dict by window."""

import collections
import math
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import jax

from jax_paged_attn.common import checks
from jax_paged_attn.common.limits import MAX_KV_LEN

T = TypeVar("T")
SlidingWindow = int | None  # How many keys a query sees, its own included. None is all.
ByWindow = Mapping[SlidingWindow, T]

# Within `layer_windows(True)`, a layer's cache takes the layer's window. The serving loops that
# free pages behind windows set it. It is part of `jit`'s cache key, as a model may jit its caches.
layer_windows = jax.make_user_context(False)


def checked(name: str, window: Any) -> SlidingWindow:
    """One that no sequence can outgrow is none at all."""
    if window is None or checks.integer(name, window) > MAX_KV_LEN:
        return None
    return int(window)


def widest_first(windows: Iterable[SlidingWindow]) -> tuple[SlidingWindow, ...]:
    return tuple(sorted(set(windows), key=lambda window: window or math.inf, reverse=True))


def ordered(name: str, values: ByWindow[T]) -> collections.OrderedDict[SlidingWindow, T]:
    """Checked, and widest first. A plain dict with None among its keys would not be a pytree."""
    if not values:
        raise ValueError(f"{name} is an empty dict, but needs an entry for each sliding window")
    by_window = {checked(f"a window in {name}", key): value for key, value in values.items()}
    return collections.OrderedDict((key, by_window[key]) for key in widest_first(by_window))


def entry(name: str, values: Any, window: SlidingWindow) -> Any:
    """What is meant for a cache with that window: its entry of a dict, or else the value itself."""
    if not isinstance(values, Mapping):
        return values
    if window not in (by_window := ordered(name, values)):
        raise ValueError(
            f"{name} has entries for the windows {list(by_window)}, but none for a cache with "
            f"sliding_window={window}"
        )
    return by_window[window]
