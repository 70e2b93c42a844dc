"""Differences between jax versions, and the private jax names that the kernels need."""

import os
from typing import Any

import jax

GPU_MIN_JAX = (0, 11, 2)
HAS_GPU_KERNELS = jax.__version_info__ >= GPU_MIN_JAX
INTERPRETS_WGMMA_FROM_REGISTERS = jax.__version_info__ >= (0, 12)
# For `inline_ptx` of a barrier. From jax 0.12 on, it must say that the warps run it together.
BARRIER_PTX: dict[str, Any] = {"has_side_effects": True}
BARRIER_PTX |= {"convergent": True} if jax.__version_info__ >= (0, 12) else {}


def store_unoptimized(ref: Any, value: jax.Array) -> None:
    """A GPU store that may have bank conflicts, or be less than fully coalesced.

    From jax 0.12 on, a plain assignment does not lower then: layout inference searches on and on.
    """
    if jax.__version_info__ < (0, 12):
        ref[...] = value
    else:
        from jax.experimental.pallas import mosaic_gpu as plgpu

        plgpu.store(ref, value, optimized=False)


def read_only_ref_type() -> Any:
    """For an argument of `inline_mgpu`. From jax 0.12 on, a kernel's inputs must be declared so."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    return plgpu.RefType() if jax.__version_info__ < (0, 12) else plgpu.RefType(write=False)


def describe_tpu(device_kind: str) -> tuple[int, int, int, bool] | None:
    """The fields of a `tpu.config.Chip`, with as many cores as one device can have.

    None for chips before v4, and for those that jax lacks.
    """
    from jax._src.pallas.mosaic import tpu_info

    version = tpu_info.chip_version_from_device_kind(device_kind)
    info = version and tpu_info.get_tpu_info_for_chip(version, 1)
    if not version or not info or info.generation < 4:
        return None
    cores = 2 if version.supports_megacore else 1
    return info.vmem_capacity_bytes, info.smem_capacity_bytes, cores, info.generation > 4


def can_interpret_warpgroups(count: int) -> bool:
    """Whether XLA's CPU thread pool is large enough to interpret `count` warpgroups together.

    A warpgroup that waits on a barrier blocks one of the pool's threads, and so does the launch.
    With none left to do the arithmetic, the interpreter deadlocks. `PJRT_NPROC`, read when jax
    starts, sets the pool's size.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = os.environ.get("PJRT_NPROC") or os.environ.get("NPROC") or cores or 1
    return int(threads) >= count + 2
