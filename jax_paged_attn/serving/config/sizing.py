"""An engine's default sizes, from its model and its device."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax

from jax_paged_attn.backends.target import find_target
from jax_paged_attn.common import checks
from jax_paged_attn.common.limits import MAX_KV_LEN, MAX_SEQS, MAX_TABLE_ENTRIES, MAX_TOKENS
from jax_paged_attn.common.units import in_units
from jax_paged_attn.models import Decoder
from jax_paged_attn.serving.caches import bytes_on_each_device
from jax_paged_attn.serving.config.limits import MAX_DRAFTS, MAX_PAGES, Limits
from jax_paged_attn.serving.config.memory import free_bytes
from jax_paged_attn.transform.model import PagedModel

_DEFAULT_TOKENS = 16384  # In a pool or a request, where nothing else gives a size.
_UNKNOWN = 2**63  # Free bytes, where no device says. It is never the least over hosts.
_PAGE_SIZES = {"tpu": 128, "gpu": 64}
ACCELERATOR_SHARE = 0.8  # The rest is for a step's temporaries.
_HOST_SHARE = 0.05  # Other programs need the host's memory too.
OPTIONS = (
    "num_pages",
    "page_size",
    "max_num_seqs",
    "max_num_batched_tokens",
    "max_model_len",
    "sliding_window",
    "memory_fraction",
    "num_speculative_tokens",
)


def requested_limits(
    model: Any,
    *,
    num_pages: int | None,
    page_size: int | None,
    max_num_seqs: int,
    max_num_batched_tokens: int,
    max_model_len: int | None,
    sliding_window: int | None,
    memory_fraction: float | None,
    num_speculative_tokens: int | None,
) -> Limits:
    """Checks `Engine`'s sizes. Without `num_pages`, that is 0 and `max_len` is provisional."""
    asked = None
    if max_model_len is not None:
        asked = checks.integer("max_model_len", max_model_len, 2, maximum=MAX_KV_LEN)
        if (trained := trained_length(model)) and asked > trained:
            raise ValueError(f"max_model_len is {asked}, but the model has {trained} positions")
    if (
        memory_fraction is not None
        and checks.positive_number("memory_fraction", memory_fraction) > 1
    ):
        raise ValueError(f"memory_fraction must be at most 1, got {memory_fraction}")
    size = page_size_of(page_size)
    pages = 0 if num_pages is None else checks.integer("num_pages", num_pages, maximum=MAX_PAGES)
    tokens = checks.integer("max_num_batched_tokens", max_num_batched_tokens, maximum=MAX_TOKENS)
    limits = Limits(
        num_pages=pages,
        page_size=size,
        max_seqs=checks.integer("max_num_seqs", max_num_seqs, maximum=MAX_SEQS),
        max_tokens=tokens,
        max_len=pages * size or _DEFAULT_TOKENS,  # For a model that names no limit.
        window=window_of(model, sliding_window),
        max_drafts=_optional("num_speculative_tokens", num_speculative_tokens, MAX_DRAFTS) or 0,
    )
    if asked:
        _check_table(limits, asked)
    return _with_max_len(model, limits, asked) if pages else limits


def choose_limits(
    model: Any,
    devices: Iterable[Any],
    init_caches: Callable[..., Any],
    *,
    least: Callable[[int], int] = int,
    **options: Any,
) -> Limits:
    """Fills in the defaults of `requested_limits`' options.

    `devices` are this host's, and `least` takes the least of a number over all hosts.
    """
    limits, devices = requested_limits(model, **options), list(devices)
    # Every host takes part, even one that was given a number. So all raise, or none does.
    free = least(_UNKNOWN if limits.num_pages else _least_free(devices))
    if limits.num_pages:
        return limits
    page = jax.eval_shape(lambda: init_caches(num_pages=1, page_size=limits.page_size))
    sharing = sum(device.platform == "cpu" for device in devices)  # The host's one memory.
    memory = _Memory(free, max(bytes_on_each_device(page), 1) * (sharing or 1), sharing > 0)
    asked = options["max_model_len"] and int(options["max_model_len"])
    pages = _default_num_pages(model, limits, memory, options["memory_fraction"], asked)
    return _with_max_len(model, dataclasses.replace(limits, num_pages=min(pages, MAX_PAGES)), asked)


def _with_max_len(model: Any, limits: Limits, asked: int | None) -> Limits:
    max_len = min(_longest_request(model, limits, asked), MAX_KV_LEN)
    _check_table(limits, max_len)
    return dataclasses.replace(limits, max_len=max_len)


def _check_table(limits: Limits, max_len: int) -> None:
    if (entries := limits.max_seqs * limits.pages_for(max_len)) > MAX_TABLE_ENTRIES:
        raise ValueError(
            f"max_num_seqs={limits.max_seqs} and max_model_len={max_len} need a page table of "
            f"{entries} entries, but it may have at most {MAX_TABLE_ENTRIES}; lower either, or "
            "use larger pages"
        )


def _optional(name: str, value: int | None, maximum: int | None = None) -> int | None:
    if isinstance(value, int) and value < 1:
        raise ValueError(f"{name} must be at least 1, or None to do without; got {value}")
    return None if value is None else checks.integer(name, value, maximum=maximum)


def default_page_size() -> int:
    return _PAGE_SIZES.get(find_target().platform, 16)


def page_size_of(asked: int | None) -> int:
    return default_page_size() if asked is None else checks.integer("page_size", asked)


def trained_length(model: Any) -> int | None:
    return getattr(getattr(model, "config", None), "max_position_embeddings", None)


def window_of(model: Any, asked: int | None) -> int | None:
    """How far back the model's widest layer looks, by the caller's word or the model's own."""
    asked = _optional("sliding_window", asked)
    if not isinstance(model, Decoder | PagedModel):
        return asked
    own = model.sliding_window
    if asked and not own:
        raise ValueError(f"sliding_window is {asked}, but the model has layers without a window")
    if asked and own and asked < own:
        raise ValueError(f"sliding_window is {asked}, but the model looks back over {own} tokens")
    return asked or own


def _least_free(devices: list[Any]) -> int:
    return min(_UNKNOWN if free is None else free for free in map(free_bytes, devices))


class _Memory(NamedTuple):
    """Of the fullest device."""

    free: int
    page_bytes: int
    is_host: bool

    def pages_in(self, share: float) -> int:
        pages = int(self.free * share / self.page_bytes)
        # A host's free memory is never the same twice, and a new size misses the compilation cache.
        return 1 << pages.bit_length() >> 1 if self.is_host else pages


def _default_num_pages(
    model: Any, limits: Limits, memory: _Memory, fraction: float | None, max_len: int | None
) -> int:
    """What fits, within what requests can use and what one of `max_len` tokens needs."""
    needed = limits.pages_to_reach(max_len or 2)  # The shortest request has two tokens.
    ample = limits.pages_for(_DEFAULT_TOKENS)
    if memory.free == _UNKNOWN:
        fitting = ample
    elif needed * memory.page_bytes > memory.free:
        raise _shortage(limits, memory, needed, max_len)
    elif fraction is None and memory.is_host:  # The host's small share may be too little to use.
        fitting = max(memory.pages_in(_HOST_SHARE), min(ample, memory.pages_in(ACCELERATOR_SHARE)))
    else:
        fitting = memory.pages_in(fraction or ACCELERATOR_SHARE)
    usable = limits.max_seqs * limits.pages_for(max_len or trained_length(model) or _DEFAULT_TOKENS)
    if max_len is None:
        usable = max(usable, ample)  # The prefix cache can use the rest.
    return max(min(fitting, usable), needed)


def _shortage(limits: Limits, memory: _Memory, needed: int, max_len: int | None) -> ValueError:
    size = needed * memory.page_bytes
    what = (
        f"max_model_len={max_len}" if max_len else f"a pool of {needed * limits.page_size} tokens"
    )
    tokens = memory.pages_in(ACCELERATOR_SHARE) * limits.page_size
    remedy = f"lower max_model_len to {tokens}" if max_len and tokens > 1 else "free some memory"
    return ValueError(
        f"{what} needs {in_units(size)} of KV cache on "
        f"{'the host' if memory.is_host else 'each device'}, but {in_units(memory.free)} is free: "
        f"{in_units(size - memory.free)} short; {remedy}, use an 8-bit cache through "
        "cache_options, or split the model over more devices"
    )


def _longest_request(model: Any, limits: Limits, asked: int | None) -> int:
    """`max_model_len`. Under a window that the pool can hold, the pool sets no limit."""
    trained, pool = trained_length(model), limits.num_pages * limits.page_size
    wanted = asked or trained or limits.max_len
    if limits.pages_to_reach(wanted) <= limits.num_pages:
        return wanted
    if asked:
        raise ValueError(f"max_model_len is {asked}, but num_pages * page_size is only {pool}")
    return pool
