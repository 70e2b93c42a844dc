"""128 lanes that run a program together, and part only where a branch parts them."""

import numpy as np

from tests.emulator.fault import Fault, require
from tests.emulator.memory import SHARED_BASE
from tests.emulator.registers import LANES, Registers

LANE = np.arange(LANES)
_REGISTER_FILE = 65536
_EVERY_LANE = np.ones(LANES, bool)


class Warpgroup:
    """What an instruction sees. It acts on `lanes`: a mask, or None for all of them."""

    def __init__(self, block, index):
        self.block, self.index = block, index
        self.warp_of_lane = 4 * index + LANE // 32
        self._every_warp = self.warp_of_lane[::32]
        self.registers = Registers(block.kernel.register_bytes, self._preset())
        self.read = self.registers.read
        # The most that ptxas can start each thread with.
        self.register_limit = min(_REGISTER_FILE // block.kernel.launch.threads // 8 * 8, 255)
        self.lanes = self.instruction = None
        self._next, self._running = 0, None  # An index into the program, and the lanes there.
        self._parked = {}  # The other lanes, by where they will go on.

    def _preset(self):
        kernel, zero = self.block.kernel, np.zeros(LANES, np.uint32)
        values = {
            "%tid.x": LANES * self.index + LANE,
            "%tid.y": 0,
            "%tid.z": 0,
            "%laneid": LANE % 32,
        }
        values |= {f"%ctaid.{axis}": i for axis, i in zip("xyz", self.block.position, strict=True)}
        symbols = {f"{kernel.name}_param_{i}": x for i, x in enumerate(kernel.launch.parameters)}
        symbols["__dynamic_shmem__0"] = SHARED_BASE
        return {name: zero + np.uint32(x) for name, x in values.items()} | {
            name: np.full(LANES, x, np.uint64) for name, x in symbols.items()
        }

    def write(self, name, value):
        if name != "_":
            self.registers.write(name, value, self.lanes)

    def active(self, per_lane):
        return per_lane if self.lanes is None else per_lane[self.lanes]

    @property
    def warps(self):
        """Those with an active lane."""
        return self._every_warp if self.lanes is None else np.unique(self.warp_of_lane[self.lanes])

    def uniform(self, name, type="s32"):
        """An operand on which the active lanes must agree."""
        values = self.active(self.read(name, type))
        require((values == values[0]).all(), f"the lanes disagree on {name}")
        return int(values[0])

    def addresses(self, address):
        """For each active lane."""
        return self.active(self.read(address.base, "s64")) + address.offset

    def address(self, address):
        return self.uniform(address.base, "s64") + address.offset

    def require_every_lane(self):
        require(self.lanes is None, "only some of the warpgroup's lanes got here")

    def require_whole_warps(self):
        whole = self.lanes is None or self.lanes.sum() == 32 * len(self.warps)
        require(whole, "only some of a warp's lanes got here")

    def require_first_lanes(self):
        led = self.lanes is None or self.lanes[::32].sum() == len(self.warps)
        require(led, "a warp's first lane, which is the one that `elect` picks, did not get here")

    @property
    def grid_warps(self):
        """For each active lane, its warp's number in the whole grid."""
        return self.block.index * self.block.ordering.warps + self.active(self.warp_of_lane)

    def run(self):
        """Yields wherever another warpgroup may run: a function that says when this can go on."""
        steps = self.block.kernel.steps
        try:
            while self._next is not None:
                self.instruction, execute = steps[self._next]
                self._next += 1
                if self._choose_lanes(self.instruction.guard):
                    yield from execute(self, *self.instruction.operands) or ()
                if self._parked:
                    self._reconverge()
            self.block.ordering.check_exit(self._every_warp)
        except (Fault, NotImplementedError) as error:
            raise type(error)(f"{error} ({self})") from None

    def __str__(self):
        opcode, _, _, source = self.instruction
        return f"{opcode} from {source}, in warpgroup {self.index} of block {self.block.position}"

    def _choose_lanes(self, guard):
        """Returns whether there are any."""
        if guard is None:
            self.lanes = self._running
            return True
        lanes = self.read(guard, "pred")
        lanes = lanes if self._running is None else lanes & self._running
        self.lanes = None if lanes.all() else lanes
        return lanes.any()

    def branch(self, target):
        """The active lanes go to `target`, or end if that is None."""
        if self.lanes is None:
            self._next = target
            return
        self._park(target, self.lanes)
        self._running = self._running_mask() & ~self.lanes
        self._reconverge()

    def _running_mask(self):
        return _EVERY_LANE if self._running is None else self._running

    def _park(self, index, lanes):
        if index is not None and lanes.any():
            self._parked[index] = self._parked.get(index, False) | lanes

    def _reconverge(self):
        """The lanes that are furthest behind go first, and so catch up with the others."""
        self._park(self._next, self._running_mask())
        self._next = min(self._parked, default=None)
        lanes = self._parked.pop(self._next, _EVERY_LANE)
        self._running = None if lanes.all() else lanes
