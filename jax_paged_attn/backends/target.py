"""The device that a call is being traced for, which may be an absent one."""

import dataclasses
from typing import Any

import jax
from jax.extend.backend import get_default_device

from jax_paged_attn.cache import KVCache


@dataclasses.dataclass(frozen=True)
class Target:
    """What a backend needs to know of the device, to choose its kernels and their blocks."""

    platform: str  # "cpu", "gpu" or "tpu".
    device_kind: str
    compute_capability: str | None = None  # Of a GPU, where it is known.
    multiprocessors: int | None = None  # Likewise.
    partitioned: bool = False  # Whether XLA would have to partition the call over several devices.
    cores: int = 1  # Of a TPU: those that the one device has.
    devices: int = 1  # Of the mesh, which all run the call.


def find_target(*operands: Any) -> Target:
    """The context mesh's device, else the operands', else the default device."""
    leaves = jax.tree.leaves(operands)
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in leaves)]
    mesh = next((mesh for mesh in meshes if mesh.abstract_device is not None), None)
    real = [device for x in leaves if _is_committed(x) for device in x.devices()]
    real.append(get_default_device())
    device = real[0] if mesh is None else mesh.abstract_device
    # An abstract GPU has no compute capability, so it borrows that of a real one of its kind.
    twin = next((d for d in real if d.device_kind == device.device_kind), None)
    return Target(
        device.platform,
        device.device_kind,
        getattr(twin, "compute_capability", None),
        getattr(twin, "core_count", None),
        mesh is not None and any(n > 1 for a, n in mesh.shape.items() if a not in mesh.manual_axes),
        getattr(device, "num_cores", None) or 1,
        1 if mesh is None else mesh.size,
    )


def target_of(cache: KVCache, *operands: Any) -> Target:
    """For an operation on a cache. If the cache has a mesh, each device runs its own shard."""
    target = find_target(*operands, cache)
    if cache.storage.mesh_axis is None:
        return target
    return dataclasses.replace(target, partitioned=False, devices=cache.storage.mesh_axis.mesh.size)


def _is_committed(x: Any) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and x.committed
