"""Asynchronous copies between global and shared memory: cp.async, and TMA."""

import numpy as np

from tests.emulator.fault import require
from tests.emulator.instructions.barriers import mbarrier_at
from tests.emulator.instructions.table import instruction
from tests.emulator.instructions.transfers import SHARED
from tests.emulator.memory import swizzled
from tests.emulator.ordering import Queue

_PIECE = 16  # Bytes that TMA moves, and swizzles, together.


@instruction(f"cp.async.c[ag].{SHARED}.global")
def copy_async(group, target, source, size):
    block = group.block
    data = block.global_memory.load(group.addresses(source), int(size), group)
    access = block.ordering.by_queue(group.active(group.warp_of_lane), Queue.CP_ASYNC)
    block.shared.store(group.addresses(target), data, access)


def _queue(group, bulk):
    """PTX gives each lane a queue, and the emulator each warp. So all its lanes must take part.

    In a bulk queue the first lane is enough, since no other may start a TMA store.
    """
    if not bulk:
        group.require_whole_warps()
        return Queue.CP_ASYNC
    group.require_first_lanes()
    return Queue.TMA_STORE


@instruction("cp.async<bulk:.bulk>?.commit_group")
def commit(group, *, bulk):
    group.block.ordering.commit(group.warps, _queue(group, bulk))


@instruction("cp.async<bulk:.bulk>?.wait_group(.read)?")
def wait(group, unfinished, *, bulk):
    group.block.ordering.wait(group.warps, _queue(group, bulk), int(unfinished))


def _tensor_map(group, address):
    tensor = group.block.kernel.launch.tensor_maps.get(group.address(address))
    require(tensor is not None, "there is no TMA descriptor at this address")
    return tensor


@instruction("prefetch.tensormap")
def prefetch_descriptor(group, address):
    _tensor_map(group, address)


def _box(group, descriptor, in_shared):
    """The global and the shared address of each piece of the box that one lane copies."""
    require(len(group.active(group.warp_of_lane)) == 1, "several lanes start the same TMA copy")
    tensor, start = _tensor_map(group, descriptor), group.address(in_shared)
    corner = [group.uniform(name) for name in reversed(descriptor.coordinates)]
    corner[-1] *= tensor.element_bytes
    require(start % 128 == 0 and corner[-1] % _PIECE == 0, "misaligned TMA copy")
    addresses = np.array([tensor.base])
    steps = [1] * (len(corner) - 1) + [_PIECE]
    for axis in zip(corner, tensor.box, tensor.shape, tensor.strides, steps, strict=True):
        first, length, size, stride, step = axis
        # TMA itself would clip the box, but our kernels never mean it to.
        require(0 <= first <= size - length, f"out of bounds: a TMA box at {corner}")
        addresses = np.add.outer(addresses, np.arange(first, first + length, step) * stride).ravel()
    dense = start + _PIECE * np.arange(len(addresses))
    return addresses[None], swizzled(dense, tensor.swizzle)[None]


@instruction(
    "cp.async.bulk.tensor.[1-5]d.shared::(cta|cluster).global.mbarrier::complete_tx::bytes"
)
def tma_load(group, target, descriptor, barrier):
    block, barrier = group.block, mbarrier_at(group, barrier)
    in_global, in_shared = _box(group, descriptor, target)
    data = block.global_memory.load(in_global, _PIECE, group)
    block.shared.store(in_shared, data, barrier.tma_access(group.warps))
    barrier.add_bytes(-data.size)


@instruction("cp.async.bulk.tensor.[1-5]d.global.shared::cta.bulk_group")
def tma_store(group, descriptor, source):
    block, (in_global, in_shared) = group.block, _box(group, descriptor, source)
    access = block.ordering.by_queue(group.warps, _queue(group, bulk=True))
    block.global_memory.store(in_global, block.shared.load(in_shared, _PIECE, access), group)
