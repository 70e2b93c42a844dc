"""A kernel's thread blocks, one after another."""

import random
import re

import numpy as np

from tests.emulator import ptx
from tests.emulator.fault import Fault
from tests.emulator.instructions import decode
from tests.emulator.memory import GlobalMemory, SharedMemory
from tests.emulator.ordering import Ordering
from tests.emulator.registers import LANES
from tests.emulator.warpgroup import Warpgroup


class Kernel:
    def __init__(self, ptx_text, launch, aliases=()):
        """Raises `NotImplementedError` for an unknown instruction, even one that would not run."""
        self.name, self.launch = re.search(r"\.entry (\w+)", ptx_text)[1], launch
        self.aliases = aliases  # As `GlobalMemory` takes them.
        instructions, self.register_bytes = ptx.parse(ptx_text)
        self.steps = [(x, decode(x.opcode)) for x in instructions]

    def run(self, inputs, out_types, seed=0):
        """The outputs, as arrays of `out_types`. `seed` sets the order of the warpgroups' turns."""
        memory = GlobalMemory(inputs, [x.size * x.dtype.itemsize for x in out_types], self.aliases)
        rng = random.Random(seed)
        with np.errstate(all="ignore"):
            for index, position in enumerate(np.ndindex(self.launch.grid)):
                ThreadBlock(self, memory, index, position).run(rng)
        pairs = zip(memory.outputs, out_types, strict=True)
        return [data.view(x.dtype).reshape(x.shape) for data, x in pairs]


class ThreadBlock:
    def __init__(self, kernel, global_memory, index, position):
        self.kernel, self.global_memory = kernel, global_memory
        self.index, self.position = index, position
        self.ordering = Ordering(kernel.launch.threads // 32)
        self.shared = SharedMemory(kernel.launch.shared_bytes, self.ordering)
        self.spare_registers = 0  # For each thread of one warpgroup.
        self.mbarriers = {}  # By address.
        self.named_barriers = {}  # By number, while some threads wait there.

    def run(self, rng):
        groups = [Warpgroup(self, i) for i in range(self.kernel.launch.threads // LANES)]
        runs = {group: group.run() for group in groups}
        is_ready = dict.fromkeys(groups, lambda: True)
        while is_ready:
            if not (ready := [group for group, can_go_on in is_ready.items() if can_go_on()]):
                raise Fault(f"deadlock: {'; '.join(map(str, is_ready))}")
            group = rng.choice(ready)
            is_ready[group] = next(runs[group], None)
            if is_ready[group] is None:
                del is_ready[group]
        for barrier in self.mbarriers.values():
            barrier.check_exit()
