"""Loads and stores, between registers and memory."""

import numpy as np

from tests.emulator.fault import require
from tests.emulator.instructions.arithmetic import BITS, INTEGER
from tests.emulator.instructions.table import instruction
from tests.emulator.memory import SHARED_WINDOW
from tests.emulator.registers import BYTES, DTYPES, LANES

SHARED = "shared(?:::cta)?"
_SCALAR_OR_VECTOR = f"(.v[24])?.<type:{BITS}|{INTEGER}|f32>"


@instruction("ld.param(::entry)?.[bu]64")
def load_parameter(group, result, address):
    require(address.offset == 0, "out of bounds: past a parameter")
    group.write(result, group.read(address.base, "b64"))


@instruction(f"cvta<to:.to>?.<space:global|param|{SHARED}>.u64")
def convert_address(group, result, address, *, to, space):
    """Only shared memory has other addresses in the generic space."""
    shift = SHARED_WINDOW if space.startswith("shared") else 0
    group.write(result, group.read(address, "s64") + (-shift if to else shift))


def _resolve(group, address, space):
    """The active lanes' addresses, and an `Access` if they are in shared memory."""
    addresses = group.addresses(address)
    if space is None and addresses[0] >= SHARED_WINDOW:
        addresses, space = addresses - SHARED_WINDOW, "shared"
    if space in (None, "global"):
        return addresses, None
    return addresses, group.block.ordering.by_warps(group.active(group.warp_of_lane))


def _names(registers):
    return registers if isinstance(registers, tuple) else (registers,)


@instruction(f"ld(.<space:global|{SHARED}>)?(.nc)?{_SCALAR_OR_VECTOR}")
def load(group, results, address, *, space, type):
    block, names = group.block, _names(results)
    (addresses, access), size = _resolve(group, address, space), len(names) * BYTES[type]
    data = np.zeros((LANES, size), np.uint8)
    data[group.active(np.arange(LANES))] = (
        block.shared.load(addresses, size, access)
        if access
        else block.global_memory.load(addresses, size, group)
    )
    for name, values in zip(names, data.view(DTYPES[type]).T, strict=True):
        group.write(name, values.copy())


@instruction(f"st(.<space:global|{SHARED}>)?{_SCALAR_OR_VECTOR}")
def store(group, address, sources, *, space, type):
    block, (addresses, access) = group.block, _resolve(group, address, space)
    values = np.stack([group.read(name, type) for name in _names(sources)], axis=1)
    data = group.active(values).view(np.uint8)
    if access:
        block.shared.store(addresses, data, access)
    else:
        block.global_memory.store(addresses, data, group)


# These two move 8 x 8 matrices of 16 bits. Eight lanes give the addresses of a matrix's rows, and
# a register holds the matrix in row-major order, two values a lane.

_MATRICES = f"sync.aligned.m8n8.x[124]<transposed:.trans>?.{SHARED}.b16"


def _row_addresses(group, address, count):
    group.require_every_lane()
    rows = group.addresses(address).reshape(4, 32)[:, : 8 * count]
    return rows, group.block.ordering.by_warps(group.warps)


@instruction(f"ldmatrix.{_MATRICES}")
def load_matrices(group, results, address, *, transposed):
    rows, access = _row_addresses(group, address, len(results))
    matrices = group.block.shared.load(rows, 16, access).view(np.uint16).reshape(4, -1, 8, 8)
    matrices = matrices.swapaxes(2, 3) if transposed else matrices
    for name, matrix in zip(results, matrices.swapaxes(0, 1), strict=True):
        group.write(name, matrix.ravel())


@instruction(f"stmatrix.{_MATRICES}")
def store_matrices(group, address, sources, *, transposed):
    rows, access = _row_addresses(group, address, len(sources))
    matrices = np.stack([group.read(name, "b16x2").reshape(4, 8, 8) for name in sources], axis=1)
    matrices = np.ascontiguousarray(matrices.swapaxes(2, 3) if transposed else matrices)
    group.block.shared.store(rows, matrices.view(np.uint8).reshape(4, -1, 16), access)
