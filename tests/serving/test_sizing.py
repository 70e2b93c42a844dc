"""The pool's default size, and the free memory that it follows."""

import ctypes
import types

import jax
import psutil
import pytest

from jax_paged_attn.common.windows import layer_windows
from jax_paged_attn.serving.caches import Footprint, init_caches
from jax_paged_attn.serving.config import memory, sizing
from tests.serving.hybrid import Hybrid

MIB, GIB = 2**20, 2**30


def default_limits(model, devices, **options):
    unset = "num_pages", "num_states", "max_model_len", "sliding_window", "memory_fraction"
    sizes = {"page_size": 16, "max_num_seqs": 32, "max_num_batched_tokens": 64}
    options = dict.fromkeys([*unset, "num_encoder_pages"]) | sizes | options
    options |= {"num_speculative_tokens": None, "enable_prefix_caching": True}
    with layer_windows(True):
        one_page = jax.eval_shape(lambda: init_caches(model, num_pages=1, page_size=16))
    return sizing.choose_limits(model, devices, Footprint.of(one_page), **options)


def device(platform="gpu", **stats):
    return types.SimpleNamespace(
        platform=platform, local_hardware_id=3, memory_stats=lambda: stats or None
    )


def with_free(mib):
    return device(bytes_limit=2**40, bytes_in_use=2**40 - int(mib * MIB))


@pytest.mark.parametrize(
    ("free_mib", "options", "pages", "max_len"),
    [
        (100, {}, 80 * 32, 16384),  # A page is 32 KiB.
        (100, {"memory_fraction": 0.5}, 50 * 32, 16384),
        (100, {"memory_fraction": 0.1}, 10 * 32, 5120),
        (10, {}, 8 * 32, 4096),
        (10, {"max_model_len": 2048}, 8 * 32, 2048),
        (10, {"max_model_len": 4800}, 300, 4800),  # More than its share, but it fits.
        (10, {"max_model_len": 10**6, "sliding_window": 100}, 8 * 32, 10**6),
        (10_000, {"max_num_seqs": 3}, 3 * 1024, 16384),
        (10_000, {"max_num_seqs": 3, "max_model_len": 2048}, 3 * 128, 2048),
        (0, {"num_pages": 7}, 7, 7 * 16),
    ],
)
def test_the_default_pool_follows_free_memory(model, free_mib, options, pages, max_len):
    limits = default_limits(model, [with_free(2 * free_mib), with_free(free_mib)], **options)
    assert (limits.num_pages, limits.max_len) == (pages, max_len)


def test_a_pool_that_cannot_fit_says_what_is_short(model):
    message = (
        "max_model_len=32000 needs 62.5 MiB of KV cache on each device, but 10.0 MiB is free: "
        "52.5 MiB short; lower max_model_len to 4096"
    )
    with pytest.raises(ValueError, match=message):
        default_limits(model, [with_free(10)], max_model_len=32000)
    with pytest.raises(ValueError, match=r"16 tokens needs 32 KiB .* 8 KiB is free: 24 KiB short"):
        default_limits(model, [with_free(1 / 128)])


@pytest.mark.parametrize(
    ("options", "pages", "states"),
    [
        # A page of either pool is 16 KiB, a window lies in 2 pages, and a step's tokens fill 4.
        ({}, {None: 512 - 84 - 1, 6: 2 * (32 + 8) + 4}, 104),
        ({"max_model_len": 1600}, {None: 497, 6: 2 * 5 + 4}, 3 * 5 + 8),
        ({"max_model_len": 1600, "num_pages": 200}, {None: 200, 6: 2 * 32 + 4}, 104),
        ({"num_pages": 10, "num_states": 2}, {None: 10, 6: 10}, 2),
        ({"num_pages": {6: 3, None: 50}}, {None: 50, 6: 3}, 104),
    ],
)
def test_one_budget_is_shared_out_by_need(options, pages, states):
    limits = default_limits(Hybrid(), [with_free(10)], **options)
    assert (limits.pages_by_window, limits.num_states) == (pages, states)


def test_states_leave_half_of_the_budget_to_pages():
    footprint = Footprint({None: 1024}, state_bytes=MIB)
    options = dict.fromkeys(sizing.OPTIONS) | {"page_size": 16, "enable_prefix_caching": True}
    options |= {"max_num_seqs": 32, "max_num_batched_tokens": 64}
    limits = sizing.choose_limits(None, [with_free(10)], footprint, **options)
    assert (limits.num_pages, limits.num_states) == (4096, 4)


def test_a_budget_too_small_for_one_request_says_what_each_kind_needs():
    each = (
        r"\(31.2 MiB for full attention, 96 KiB for sliding_window=6, 0 KiB for recurrent state\)"
    )
    with pytest.raises(ValueError, match=f"32000 needs 31.3 MiB .* {each}, but 10.0 MiB is free"):
        default_limits(Hybrid(), [with_free(10)], max_model_len=32000)
    each = "full attention needs 7 pages and has 9, sliding_window=6 needs 2 pages and has 1, rec"
    with pytest.raises(ValueError, match=each):
        default_limits(Hybrid(), [device()], max_model_len=100, num_pages={None: 9, 6: 1})


def test_a_device_that_reports_nothing_gets_a_fixed_pool(model):
    assert default_limits(model, [device()]).num_pages == 1024
    assert default_limits(model, [device()], max_model_len=32000).num_pages == 2000
    assert default_limits(model, [device(), with_free(10)]).num_pages == 256


def test_a_small_change_in_a_hosts_free_memory_leaves_the_pool_as_it_was(model, monkeypatch):
    def pages(free_mib):
        host = types.SimpleNamespace(available=free_mib * MIB)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: host)
        return default_limits(model, [device("cpu")]).num_pages

    assert [pages(free) for free in (11, 12, 100)] == [256, 256, 1024]
    assert [pages(free) for free in (1500, 1600, 3000)] == [2048, 2048, 4096]


class Driver:
    """The CUDA driver's functions that `free_on_card` calls. The one named `failing` fails."""

    def __init__(self, free, failing=None):
        self.free, self.failing, self.held = free, failing, []

    def __getattr__(self, name):
        def call(*args):
            if name == self.failing:
                return 1
            if name == "cuDeviceGet":
                assert args[1] == 3
            elif name in ("cuDevicePrimaryCtxRetain", "cuCtxPushCurrent_v2"):
                self.held.append(name)
            elif name == "cuMemGetInfo_v2":
                assert len(self.held) == 2
                args[0].contents.value = self.free
            else:
                undone = {
                    "cuCtxPopCurrent_v2": "cuCtxPushCurrent_v2",
                    "cuDevicePrimaryCtxRelease_v2": "cuDevicePrimaryCtxRetain",
                }
                assert self.held.pop() == undone[name]
            return 0

        return call


@pytest.mark.parametrize(
    ("limit", "taken", "on_card", "free"),
    [
        (80, 60, 19.1, 60 + 19 - 16),  # The pool may grow to the whole card.
        (80, 60, 2, 60 + 2 - 16),  # Another program has most of the rest.
        (60, 60, 19, 60 - 16),  # A fixed pool.
        (60, 16, 63, 60 - 16),  # No preallocation.
        (60, 16, 5, 5),
    ],
)
def test_other_programs_memory_on_a_gpu_is_not_free(limit, taken, on_card, free, monkeypatch):
    driver = Driver(int(on_card * GIB))
    monkeypatch.setattr(ctypes, "CDLL", lambda _: driver)
    gpu = device(bytes_limit=limit * GIB, pool_bytes=taken * GIB, bytes_in_use=16 * GIB)
    assert (memory.free_bytes(gpu), driver.held) == (free * GIB, [])


@pytest.mark.parametrize(
    "failing",
    ["load", "cuDeviceGet", "cuDevicePrimaryCtxRetain", "cuCtxPushCurrent_v2", "cuMemGetInfo_v2"],
)
def test_without_the_driver_the_limit_stands(failing, monkeypatch):
    driver = Driver(0, failing)

    def load(name):
        if failing == "load":
            raise OSError(name)
        return driver

    monkeypatch.setattr(ctypes, "CDLL", load)
    gpu = device(bytes_limit=60 * GIB, pool_bytes=20 * GIB, bytes_in_use=16 * GIB)
    assert (memory.free_bytes(gpu), driver.held) == (44 * GIB, [])
