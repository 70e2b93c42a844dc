"""Differences between jax versions, and the private jax names that the kernels need."""

import jax

GPU_MIN_JAX = (0, 11, 2)
HAS_GPU_KERNELS = jax.__version_info__ >= GPU_MIN_JAX
INTERPRETS_WGMMA_FROM_REGISTERS = jax.__version_info__ >= (0, 12)


def tpu_interpreter_found_race() -> bool:
    """Whether the last interpreted TPU kernel raced. Before jax 0.12 a race only sets this flag."""
    from jax._src.pallas.mosaic.interpret import interpret_pallas_call

    return interpret_pallas_call.races is not None and interpret_pallas_call.races.races_found


def gpu_interpreter_found_race() -> bool:
    """The same for the last interpreted GPU kernel."""
    from jax._src.pallas.mosaic_gpu.interpret import interpret_pallas_call

    return interpret_pallas_call.get_races().races_found


def tpu_memory(device_kind: str) -> tuple[int, int] | None:
    """One core's VMEM and SMEM in bytes. None for chips before v4, and for those that jax lacks."""
    from jax._src.pallas.mosaic import tpu_info

    version = tpu_info.chip_version_from_device_kind(device_kind)
    info = version and tpu_info.get_tpu_info_for_chip(version, 1)
    if not info or info.generation < 4:
        return None
    return info.vmem_capacity_bytes, info.smem_capacity_bytes
