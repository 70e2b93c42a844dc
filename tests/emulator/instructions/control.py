"""Branches, and exchanges among a warp's lanes."""

import numpy as np

from tests.emulator.fault import require
from tests.emulator.instructions.table import instruction
from tests.emulator.warpgroup import LANE


@instruction("bra<uniform:.uni>?")
def branch(group, target, *, uniform):
    if uniform and group.instruction.guard:
        group.require_whole_warps()
    group.branch(target)


@instruction("ret")
def finish(group):
    group.branch(None)


def _require_full_mask(group, mask):
    group.require_whole_warps()
    if mask != "-1":
        raise NotImplementedError(f"the emulator does not know the member mask {mask}")


@instruction("elect.sync")
def elect(group, results, mask):
    _require_full_mask(group, mask)
    leader, is_leader = results.split("|")
    group.write(leader, np.zeros(len(LANE), np.uint32))
    group.write(is_leader, LANE % 32 == 0)


@instruction("shfl.sync.<mode:bfly|idx>.b32")
def shuffle(group, result, value, lane, clamp, mask, *, mode):
    _require_full_mask(group, mask)
    if clamp != "31":
        raise NotImplementedError("the emulator shuffles among whole warps only")
    other = group.read(lane, "u32") % 32
    source = LANE ^ other if mode == "bfly" else LANE // 32 * 32 + other
    group.write(result, group.read(value, "b32")[source])


@instruction("setmaxnreg.<direction:inc|dec>.sync.aligned.u32")
def set_register_limit(group, count, *, direction):
    """A warpgroup can only take registers that others of its thread block have given up."""
    group.require_every_lane()
    block, more = group.block, int(count) - group.register_limit
    require(more >= 0 if direction == "inc" else more <= 0, "setmaxnreg goes the wrong way")
    yield lambda: block.spare_registers >= more
    block.spare_registers -= more
    group.register_limit += more
