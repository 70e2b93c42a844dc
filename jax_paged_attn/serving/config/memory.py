"""How much memory a device can still give this process."""

import contextlib
import ctypes
from typing import Any

import psutil

# Other programs' use is never the same twice, and a new pool size misses the compilation cache.
_CARD_GRANULE = 256 << 20


def free_bytes(device: Any) -> int | None:
    """None if nothing says."""
    if device.platform == "cpu":
        return psutil.virtual_memory().available
    stats = device.memory_stats() or {}
    limit, in_use = stats.get("bytes_limit"), stats.get("bytes_in_use", 0)
    if not limit:
        return None
    # On a GPU the limit is only how far XLA's pool may grow: in jax 0.12.1, to the whole card.
    # What XLA has not taken yet may be another program's, which only the driver knows.
    taken = stats.get("pool_bytes")
    if device.platform == "gpu" and taken is not None and taken < limit:
        on_card = free_on_card(device)
        if on_card is not None:
            limit = min(limit, taken + on_card // _CARD_GRANULE * _CARD_GRANULE)
    return max(limit - in_use, 0)


def free_on_card(device: Any) -> int | None:
    """The bytes that no process holds, from the CUDA driver. None if it cannot be asked."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    card, context = ctypes.c_int(), ctypes.c_void_p()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    # Each function returns 0 on success. The primary context is the one that XLA already holds.
    with contextlib.ExitStack() as undo:
        if cuda.cuDeviceGet(ctypes.pointer(card), device.local_hardware_id):
            return None
        if cuda.cuDevicePrimaryCtxRetain(ctypes.pointer(context), card):
            return None
        undo.callback(cuda.cuDevicePrimaryCtxRelease_v2, card)
        if cuda.cuCtxPushCurrent_v2(context):
            return None
        undo.callback(cuda.cuCtxPopCurrent_v2, ctypes.pointer(ctypes.c_void_p()))
        if cuda.cuMemGetInfo_v2(ctypes.pointer(free), ctypes.pointer(total)):
            return None
    return free.value
