"""The pool's default size, and the free memory that it follows."""

import ctypes
import types

import psutil
import pytest

from jax_paged_attn.serving.config import memory, sizing

MIB, GIB = 2**20, 2**30


def default_limits(model, devices, **options):
    unset = "num_pages", "max_model_len", "sliding_window", "memory_fraction"
    sizes = {"page_size": 16, "max_num_seqs": 32, "max_num_batched_tokens": 64}
    options = dict.fromkeys(unset) | sizes | options
    return sizing.choose_limits(
        model, devices, model.init_caches, num_speculative_tokens=None, **options
    )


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
