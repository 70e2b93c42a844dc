"""An engine's default sizes, from its model and its device."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import psutil

from jax_paged_attn.backends.target import find_target
from jax_paged_attn.common import checks, windows
from jax_paged_attn.common.limits import (
    MAX_KV_LEN,
    MAX_SEQS,
    MAX_STATES,
    MAX_TABLE_ENTRIES,
    MAX_TOKENS,
    check_table,
)
from jax_paged_attn.common.units import in_units
from jax_paged_attn.common.windows import ByWindow
from jax_paged_attn.models import Decoder
from jax_paged_attn.serving.caches import Footprint
from jax_paged_attn.serving.config.budget import SPARE_SEQS, Budget
from jax_paged_attn.serving.config.limits import MAX_DRAFTS, MAX_PAGES, HostLimits, Limits, Pool
from jax_paged_attn.serving.config.memory import free_bytes
from jax_paged_attn.serving.encoder import encoder_spec
from jax_paged_attn.transform.model import PagedModel

_DEFAULT_TOKENS = 16384  # In a pool or a request, where nothing else gives a size.
_UNKNOWN = 2**63  # Free bytes, where no device says. It is never the least over hosts.
_PAGE_SIZES = {"tpu": 128, "gpu": 64}
ACCELERATOR_SHARE = 0.8  # The rest is for a step's temporaries.
_HOST_SHARE = 0.05  # Other programs need the host's memory too.
OPTIONS = (
    "num_pages",
    "num_states",
    "num_encoder_pages",
    "page_size",
    "max_num_seqs",
    "max_num_batched_tokens",
    "max_model_len",
    "sliding_window",
    "memory_fraction",
    "num_speculative_tokens",
    "enable_prefix_caching",
    "host_cache_bytes",
)


def requested_budget(
    model: Any,
    footprint: Footprint,
    *,
    num_pages: int | ByWindow[int] | None,
    num_states: int | None,
    num_encoder_pages: int | None,
    page_size: int | None,
    max_num_seqs: int,
    max_num_batched_tokens: int,
    max_model_len: int | None,
    sliding_window: int | None,
    memory_fraction: float | None,
    num_speculative_tokens: int | None,
    enable_prefix_caching: bool,
    host_cache_bytes: int | None = None,
) -> Budget:
    """Checks `Engine`'s sizes. Without `num_pages`, pools are empty and `max_len` provisional."""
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
    size, promise = page_size_of(page_size), window_of(model, sliding_window)
    given = _given_pages(num_pages, list(footprint.page_bytes))
    pools = (
        Pool(window=window, span=window or promise, num_pages=0, page_size=size)
        for window in footprint.page_bytes
    )
    tokens = checks.integer("max_num_batched_tokens", max_num_batched_tokens, maximum=MAX_TOKENS)
    limits = Limits(
        pools=tuple(pools),
        host=_host_limits(host_cache_bytes, footprint, enable_prefix_caching),
        page_size=size,
        max_seqs=checks.integer("max_num_seqs", max_num_seqs, maximum=MAX_SEQS),
        max_tokens=tokens,
        max_len=given[0] * size if given else _DEFAULT_TOKENS,  # For a model that names no limit.
        max_drafts=_optional("num_speculative_tokens", num_speculative_tokens, MAX_DRAFTS) or 0,
        encoder=encoder_spec(model),
    )
    if asked:
        _check_table(limits, asked)
    # Only when memory decides, and for a length that the caller named, may some slots go unserved.
    fewest = limits.max_seqs + SPARE_SEQS if not asked else limits.max_seqs if given else 1
    budget = Budget(
        limits=limits,
        footprint=footprint,
        typical_len=asked,
        fewest_seqs=fewest,
        prefix_caching=enable_prefix_caching,
        num_states=_checked_states(num_states, footprint, limits),
        num_encoder_pages=_checked_encoder_pages(num_encoder_pages, limits),
    )
    if not given:
        return budget
    limits = budget.sized(given[0])
    chosen = (
        dataclasses.replace(x, num_pages=n) for x, n in zip(limits.pools, given, strict=False)
    )
    limits = dataclasses.replace(limits, pools=(*chosen, *limits.pools[len(given) :]))
    return dataclasses.replace(budget, limits=_with_max_len(model, limits, asked))


def choose_limits(
    model: Any,
    devices: Iterable[Any],
    footprint: Footprint,
    *,
    least: Callable[[int], int] = int,
    **options: Any,
) -> Limits:
    """Fills in the defaults of `requested_budget`'s options.

    `devices` are this host's, and `least` takes the least of a number over all hosts.
    """
    budget, devices = requested_budget(model, footprint, **options), list(devices)
    # Every host takes part, even one that was given a number. So all raise, or none does.
    free = least(_UNKNOWN if budget.limits.num_pages else _least_free(devices))
    if budget.limits.num_pages:
        return budget.limits
    sharing = sum(device.platform == "cpu" for device in devices)  # The host's one memory.
    memory = _Memory(free, sharing or 1, sharing > 0)
    limits = _default_sizes(model, budget, memory, options["memory_fraction"])
    return _with_max_len(model, limits, budget.typical_len)


def _given_pages(num_pages: Any, declared: list[int | None]) -> list[int]:
    """The sizes that the caller chose: of no pool, of the widest, or of each."""
    sizes = [] if num_pages is None else [num_pages]
    if isinstance(num_pages, Mapping):
        if list(by_window := windows.ordered("num_pages", num_pages)) != declared:
            raise ValueError(
                f"num_pages has entries for the windows {list(by_window)}, but the model's caches "
                f"have {declared}"
            )
        sizes = list(by_window.values())
    return [checks.integer("num_pages", size, maximum=MAX_PAGES) for size in sizes]


def _checked_states(num_states: int | None, footprint: Footprint, limits: Limits) -> int | None:
    if footprint.state_bytes is not None and limits.max_drafts:
        raise ValueError(
            "num_speculative_tokens is not for a model with a StateCache, since a state cannot be "
            "taken back to before a wrong draft"
        )
    if num_states is None:
        return None
    num_states = checks.integer("num_states", num_states, maximum=MAX_STATES)
    if footprint.state_bytes is None:
        raise ValueError("num_states is given, but model.init_caches returns no StateCache")
    return num_states


def _checked_encoder_pages(given: int | None, limits: Limits) -> int | None:
    check_table(limits.max_seqs, limits.encoder_width)
    if given is None:
        return None
    given = checks.integer("num_encoder_pages", given, maximum=MAX_PAGES)
    if limits.encoder is None:
        raise ValueError("num_encoder_pages is given, but the model has no encoder_spec")
    if given < limits.encoder_width:
        raise ValueError(
            f"num_encoder_pages is {given}, but the encoder's longest output needs "
            f"{limits.encoder_width} pages of {limits.page_size}"
        )
    return given


def _host_limits(asked: Any, footprint: Footprint, prefix_caching: bool) -> HostLimits | None:
    if asked is None:
        return None
    nbytes = checks.integer("host_cache_bytes", asked, maximum=psutil.virtual_memory().total)
    if not prefix_caching:
        raise ValueError("host_cache_bytes extends the prefix cache, which is not enabled")
    each = *footprint.page_bytes.values(), footprint.state_bytes or 0
    if nbytes < sum(each):
        raise ValueError(
            f"host_cache_bytes is {nbytes}, but a prefix of one page takes {sum(each)} bytes"
        )
    return HostLimits(nbytes=nbytes, page_bytes=each)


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
    copies: int  # The devices that share it.
    is_host: bool

    def bytes_in(self, share: float) -> float:
        return self.free * share / self.copies

    def rounded(self, count: int) -> int:
        """A host's free memory is never the same twice, and a new size has to be compiled."""
        return 1 << count.bit_length() >> 1 if self.is_host else count


def _default_sizes(model: Any, budget: Budget, memory: _Memory, fraction: float | None) -> Limits:
    """What fits, within what requests can use and what one of `max_model_len` tokens needs."""
    limits, max_len = budget.limits, budget.typical_len
    needed = limits.pools[0].pages_to_reach(max_len or 2)  # The shortest request has two tokens.
    ample = limits.pages_for(_DEFAULT_TOKENS)
    usable = limits.max_seqs * limits.pages_for(max_len or trained_length(model) or _DEFAULT_TOKENS)
    if max_len is None:
        usable = max(usable, ample)  # The prefix cache can use the rest.
    if memory.free == _UNKNOWN:
        return budget.sized(min(max(min(ample, usable), needed), MAX_PAGES))

    frugal = dataclasses.replace(budget, most_states=1, most_encoder_inputs=1)
    if (spare := memory.bytes_in(1) - frugal.total(needed)) < 0:
        raise _shortage(frugal, memory, needed)
    share = fraction or (_HOST_SHARE if memory.is_host else ACCELERATOR_SHARE)
    # States and the encoder's K and V share half of the budget, or all that pages have no use for.
    one_each = {
        "most_states": budget.footprint.state_bytes,
        "most_encoder_inputs": budget.footprint.encoder_page_bytes * limits.encoder_width,
    }
    others, whole = {name: size for name, size in one_each.items() if size}, memory.bytes_in(share)
    for name, size in others.items():
        part = max(whole / 2, whole - frugal.total(usable)) / len(others)
        most: Any = {name: memory.rounded(int(min(part, spare / len(others) + size) / size))}
        budget = dataclasses.replace(budget, **most)

    def pages_in(share: float) -> int:
        return memory.rounded(budget.pages_in(memory.bytes_in(share)))

    fitting = pages_in(share)
    if fraction is None and memory.is_host:  # The host's small share may be too little to use.
        fitting = max(fitting, min(ample, pages_in(ACCELERATOR_SHARE)))
    return budget.sized(min(max(min(fitting, usable), needed), MAX_PAGES))


def _shortage(budget: Budget, memory: _Memory, needed: int) -> ValueError:
    size, page_size = budget.total(needed) * memory.copies, budget.limits.page_size
    max_len = budget.typical_len
    what = f"max_model_len={max_len}" if max_len else f"a pool of {needed * page_size} tokens"
    tokens = memory.rounded(budget.pages_in(memory.bytes_in(ACCELERATOR_SHARE))) * page_size
    remedy = f"lower max_model_len to {tokens}" if max_len and tokens > 1 else "free some memory"
    return ValueError(
        f"{what} needs {in_units(size)} of KV cache on "
        f"{'the host' if memory.is_host else 'each device'}"
        f"{budget.itemized(budget.sized(needed), memory.copies)}, but {in_units(memory.free)} is "
        f"free: {in_units(size - memory.free)} short; {remedy}, use an 8-bit cache through "
        "cache_options, or split the model over more devices"
    )


def _longest_request(model: Any, limits: Limits, asked: int | None) -> int:
    """`max_model_len`. Under a window that its pool can hold, the pool sets no limit."""
    wanted = asked or trained_length(model) or limits.max_len
    short = [pool for pool in limits.pools if pool.pages_to_reach(wanted) > pool.num_pages]
    if not short:
        return wanted
    tokens = min(pool.num_pages for pool in short) * limits.page_size
    if not asked:
        return tokens
    needs = [
        f"{pool.name} needs {pool.pages_to_reach(asked)} pages and has {pool.num_pages}"
        for pool in limits.pools
    ]
    needs += ["recurrent state needs 1 state"] * bool(limits.num_states)
    raise ValueError(
        f"max_model_len is {asked}, but num_pages * page_size is only {tokens}"
        + (f": for one request, {', '.join(needs)}" if len(needs) > 1 else "")
    )
