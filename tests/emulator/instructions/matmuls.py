"""The tensor cores: mma for each warp, and wgmma for a warpgroup.

Both keep a matrix in registers as tiles of 8 x 8. A tile is row-major over a warp's lanes, two
values to a lane, and a warp's tiles are listed down each column of tiles in turn.
"""

import functools

import numpy as np

from tests.emulator.instructions.table import instruction
from tests.emulator.memory import swizzled
from tests.emulator.ordering import Queue
from tests.emulator.registers import DTYPES, LANES

_DEPTH = 16  # Of one instruction's product.
_SWIZZLES = 16, 128, 64, 32  # By a descriptor's top two bits.


def _from_registers(group, names, type, rows):
    """Each warp's matrix of 16-bit values, as float32 `[4, rows, columns]`."""
    tiles = np.array([group.read(name, f"{type}x2") for name in names]).astype(np.float32)
    by_tile = tiles.reshape(-1, rows // 8, 4, 8, 8)  # Tile column, tile row, warp, row, column.
    return by_tile.transpose(2, 1, 3, 0, 4).reshape(4, rows, -1)


def _to_registers(matrices):
    """From float32 `[4, 16, columns]`. A lane's two values of a tile take a register each."""
    parts = matrices.reshape(4, 2, 8, -1, 4, 2)  # Warp, tile row, row, tile column, lane, value.
    return parts.transpose(3, 1, 5, 0, 2, 4).reshape(-1, LANES)


@instruction("mma.sync.aligned.m16n8k16.row.col.f32.<type:f16|bf16>.(?P=type).f32")
def mma(group, results, a, b, addends, *, type):
    group.require_every_lane()
    left, right = _from_registers(group, a, type, 16), _from_registers(group, b, type, 8)
    terms = _to_registers(left @ right.swapaxes(1, 2))
    sums = [term + group.read(name, "f32") for term, name in zip(terms, addends, strict=True)]
    for name, value in zip(results, sums, strict=True):
        group.write(name, value)


@functools.cache
def _piece_addresses(descriptor, rows, transposed):
    """Of each run of 8 values in a `[rows, 16]` operand, or with `transposed` a `[16, rows]`."""
    start, leading, stride = (((descriptor >> bit) & 0x3FFF) << 4 for bit in (0, 16, 32))
    swizzle = _SWIZZLES[descriptor >> 62]
    if swizzle == 16 or (descriptor >> 49) & 7:
        raise NotImplementedError("the emulator takes only swizzled operands with no base offset")
    lines, width = (_DEPTH, rows) if transposed else (rows, _DEPTH)
    line, byte = np.arange(lines)[:, None], np.arange(0, 2 * width, 16)
    across = byte // swizzle * leading + byte % swizzle
    return swizzled(start + line // 8 * stride + line % 8 * swizzle + across, swizzle)


def _from_shared(group, descriptor, type, rows, transposed, access, *, each_warp_reads_all):
    """As float32 `[1, rows, 16]`, or else as each warp's quarter of the rows."""
    pieces = _piece_addresses(group.uniform(descriptor, "u64"), rows, transposed)
    if each_warp_reads_all:
        by_warp = np.broadcast_to(pieces.ravel(), (4, pieces.size))
    else:
        by_warp = np.stack(np.split(pieces, 4, axis=int(transposed))).reshape(4, -1)
    data = group.block.shared.load(by_warp, 16, access).view(DTYPES[type])
    data = data[:1] if each_warp_reads_all else data
    if transposed:
        return data.reshape(len(data), _DEPTH, -1).swapaxes(1, 2).astype(np.float32)
    return data.reshape(len(data), -1, _DEPTH).astype(np.float32)


@instruction(r"wgmma.mma_async.sync.aligned.m64n<columns:\d+>k16.f32.<type:f16|bf16>.(?P=type)")
def wgmma(group, accumulators, a, b, accumulates, a_sign, b_sign, *transposes, columns, type):
    group.require_every_lane()
    if not group.uniform(accumulates, "pred") or (a_sign, b_sign) != ("1", "1"):
        raise NotImplementedError("the emulator takes only a wgmma that adds to its accumulator")
    access = group.block.ordering.by_queue(group.warps, Queue.WGMMA)
    shared = functools.partial(_from_shared, group, type=type, access=access)
    in_registers, transposed = isinstance(a, tuple), [x == "1" for x in transposes]
    if in_registers:
        left = _from_registers(group, a, type, 16)
    else:
        left = shared(a, rows=64, transposed=transposed[0], each_warp_reads_all=False)
    right = shared(b, rows=int(columns), transposed=transposed[-1], each_warp_reads_all=True)
    product = _to_registers(left @ right.swapaxes(1, 2))
    group.registers.lend_to_wgmma(accumulators, product, a if in_registers else (), access.times[0])


@instruction("wgmma.fence.sync.aligned")
def fence(group):
    group.require_every_lane()
    group.registers.fence_wgmma()


@instruction("wgmma.commit_group.sync.aligned")
def commit(group):
    group.require_every_lane()
    group.block.ordering.commit(group.warps, Queue.WGMMA)


@instruction("wgmma.wait_group.sync.aligned")
def wait(group, unfinished):
    group.require_every_lane()
    group.registers.take_back(group.block.ordering.wait(group.warps, Queue.WGMMA, int(unfinished)))
