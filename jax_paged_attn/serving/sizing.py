"""An engine's default sizes, from its model and its device."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import psutil

from jax_paged_attn import _checks
from jax_paged_attn.backends.target import find_target
from jax_paged_attn.models import Decoder
from jax_paged_attn.serving.caches import bytes_on_each_device
from jax_paged_attn.serving.limits import Limits

_FEWEST_POOL_TOKENS = 16384
_PAGE_SIZES = {"tpu": 128, "gpu": 64}
ACCELERATOR_SHARE = 0.8  # The rest is for a step's temporaries.
_HOST_SHARE = 0.05  # Other programs need the host's memory too.


def choose_limits(
    model: Any,
    devices: Iterable[Any],
    init_caches: Callable[..., Any],
    *,
    num_pages: int | None,
    page_size: int | None,
    max_num_seqs: int,
    max_num_batched_tokens: int,
    max_model_len: int | None,
    sliding_window: int | None,
    memory_fraction: float | None,
    num_speculative_tokens: int | None,
    least: Callable[[int], int] = int,
) -> Limits:
    """Checks `Engine`'s options, and fills in their defaults.

    `devices` are this host's, and `least` takes the least of a number over all hosts.
    """
    size = page_size_of(page_size)
    seqs = _checks.integer("max_num_seqs", max_num_seqs)
    asked = None if max_model_len is None else _checks.integer("max_model_len", max_model_len, 2)
    if (
        memory_fraction is not None
        and _checks.positive_number("memory_fraction", memory_fraction) > 1
    ):
        raise ValueError(f"memory_fraction must be at most 1, got {memory_fraction}")
    if num_pages is None:
        pages = _default_num_pages(
            model,
            devices,
            init_caches,
            memory_fraction,
            page_size=size,
            max_seqs=seqs,
            max_len=asked,
        )
    else:
        pages = _checks.integer("num_pages", num_pages)
    agreed = least(pages)  # On every host, even one that was given a number.
    pages = agreed if num_pages is None else pages
    limits = Limits(
        num_pages=pages,
        page_size=size,
        max_seqs=seqs,
        max_tokens=_checks.integer("max_num_batched_tokens", max_num_batched_tokens),
        # For a model that names no limit. It sets the width of every step's page table.
        max_len=_FEWEST_POOL_TOKENS if num_pages is None else pages * size,
        window=window_of(model, sliding_window),
        max_drafts=_optional("num_speculative_tokens", num_speculative_tokens) or 0,
    )
    return dataclasses.replace(limits, max_len=_longest_request(model, limits, asked))


def _optional(name: str, value: int | None) -> int | None:
    if value in (0, -1):
        raise ValueError(f"{name} must be at least 1, or None to do without; got {value}")
    return None if value is None else _checks.integer(name, value)


def default_page_size() -> int:
    return _PAGE_SIZES.get(find_target().platform, 16)


def page_size_of(asked: int | None) -> int:
    return default_page_size() if asked is None else _checks.integer("page_size", asked)


def trained_length(model: Any) -> int | None:
    return getattr(getattr(model, "config", None), "max_position_embeddings", None)


def window_of(model: Any, asked: int | None) -> int | None:
    """How far back the model's widest layer looks, by the caller's word or a `Decoder`'s own."""
    asked = _optional("sliding_window", asked)
    if not isinstance(model, Decoder):
        return asked
    own = model.sliding_window
    if asked and not own:
        raise ValueError(f"sliding_window is {asked}, but the model has layers without a window")
    if asked and own and asked < own:
        raise ValueError(f"sliding_window is {asked}, but the model looks back over {own} tokens")
    return asked or own


def _pages_that_fit(device: Any, page_bytes: int, fraction: float | None) -> int:
    if device.platform != "cpu":
        memory = device.memory_stats() or {}
        free = memory.get("bytes_limit", 0) - memory.get("bytes_in_use", 0)
        return int(free * (fraction or ACCELERATOR_SHARE) / page_bytes)
    pages = int(psutil.virtual_memory().available * (fraction or _HOST_SHARE) / page_bytes)
    # A host's free memory is never the same twice, and a new size misses the compilation cache.
    return 1 << pages.bit_length() >> 1


def _default_num_pages(
    model: Any,
    devices: Iterable[Any],
    init_caches: Callable[..., Any],
    fraction: float | None,
    *,
    page_size: int,
    max_seqs: int,
    max_len: int | None,
) -> int:
    """What fits on the fullest device, within what requests can use and what a long one needs."""
    page = jax.eval_shape(lambda: init_caches(num_pages=1, page_size=page_size))
    devices = list(devices)
    sharing = sum(device.platform == "cpu" for device in devices) or 1  # The host's one memory.
    page_bytes = bytes_on_each_device(page) * sharing
    longest = max_len or trained_length(model) or _FEWEST_POOL_TOKENS
    usable = max_seqs * math.ceil(longest / page_size)
    fewest = math.ceil(max(max_len or 0, _FEWEST_POOL_TOKENS) / page_size)
    fitting = min(_pages_that_fit(device, max(page_bytes, 1), fraction) for device in devices)
    return max(min(fitting, usable), fewest)


def _longest_request(model: Any, limits: Limits, asked: int | None) -> int:
    """`max_model_len`. Under a window that the pool can hold, the pool sets no limit."""
    trained, pool = trained_length(model), limits.num_pages * limits.page_size
    if asked and trained and asked > trained:
        raise ValueError(f"max_model_len is {asked}, but the model has {trained} positions")
    wanted = asked or trained or limits.max_len
    if limits.pages_to_reach(wanted) <= limits.num_pages:
        return wanted
    if asked:
        raise ValueError(f"max_model_len is {asked}, but num_pages * page_size is only {pool}")
    return pool
