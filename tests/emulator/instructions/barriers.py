"""Named barriers, mbarriers and the proxy fence."""

import dataclasses

import numpy as np

from tests.emulator.fault import require
from tests.emulator.instructions.table import instruction
from tests.emulator.instructions.transfers import SHARED
from tests.emulator.ordering import ASYNC, GENERIC, Access
from tests.emulator.registers import LANES

_NEVER = 2**31 - 1
_MOST_PENDING = 2**20 - 1  # Of an mbarrier's arrivals, and of its bytes.


@dataclasses.dataclass
class _Meeting:
    expected: int  # Threads.
    arrived: int = 0
    known: np.ndarray | int = 0


@instruction("(bar|barrier).sync")
def meet(group, number, threads=None):
    group.require_every_lane()
    block, number = group.block, group.uniform(number)
    require(0 <= number < 16, f"there is no barrier {number}")
    expected = group.uniform(threads) if threads else block.kernel.launch.threads
    meeting = block.named_barriers.setdefault(number, _Meeting(expected))
    require(meeting.expected == expected, f"warpgroups disagree on the size of barrier {number}")
    meeting.known = np.maximum(meeting.known, block.ordering.release(group.warps))
    meeting.arrived += LANES
    if meeting.arrived == expected:
        del block.named_barriers[number]
    yield lambda: meeting.arrived == expected
    block.ordering.acquire(group.warps, meeting.known)


@instruction(f"fence.proxy.async(.{SHARED})?")
def fence_proxy(group):
    group.require_whole_warps()
    group.block.ordering.fence_proxy(group.warps)


class Mbarrier:
    """A phase completes when all its arrivals have come, and all the bytes that they announced.

    A waiter tells phases apart by parity alone. So a warpgroup that waits on a barrier at all must
    be done waiting for each phase before the next can complete.
    """

    def __init__(self, ordering, arrivals, warp):
        self.ordering, self.agent = ordering, ordering.new_mbarrier()
        self.arrivals = self.missing_arrivals = arrivals
        self.missing_bytes = self.completed = 0
        self.made_by, self.made_at, self.is_fenced = warp, ordering.now(warp), False
        self._gathered = np.zeros_like(ordering.known[0])  # What the arrivals so far knew.
        self._released = None  # The same, at the last completion.
        self._waits = {}  # For each warpgroup: the phases awaited, its warps, and their times then.

    def arrive(self, warps, count, announced_bytes):
        self._gathered = np.maximum(self._gathered, self.ordering.release(warps))
        self.missing_arrivals -= count
        require(self.missing_arrivals >= 0, "an mbarrier gets too many arrivals in one phase")
        self.add_bytes(announced_bytes)

    def tma_access(self, warps):
        require(self.is_fenced, "no fence.mbarrier_init stands between an mbarrier's init and TMA")
        return Access(warps, ASYNC, np.array([self.agent]), np.array([self.completed + 1]))

    def add_bytes(self, count):
        self.missing_bytes += count
        require(abs(self.missing_bytes) <= _MOST_PENDING, "an mbarrier awaits too many bytes")
        if self.missing_arrivals or self.missing_bytes:
            return
        for phases, warps, times in self._waits.values():
            awaited = phases == self.completed and (self._gathered[GENERIC, warps] >= times).all()
            require(awaited, "race: an mbarrier may complete again before a waiter has seen it")
        self.completed, self.missing_arrivals = self.completed + 1, self.arrivals
        self._gathered[:, self.agent] = self.completed
        self._released = self._gathered.copy()

    def wait(self, group, parity):
        yield lambda: self.completed % 2 != parity
        phases = self._waits.get(group.index, (0,))[0] + 1
        require(
            phases == self.completed, f"wait {phases} saw phase {self.completed} of an mbarrier"
        )
        self._waits[group.index] = phases, group.warps, self.ordering.now(group.warps)
        self.ordering.acquire(group.warps, self._released)

    def check_exit(self):
        at_rest = (self.missing_arrivals, self.missing_bytes) == (self.arrivals, 0)
        require(at_rest, "the kernel ends in the middle of an mbarrier's phase")
        awaited = min((phases for phases, _, _ in self._waits.values()), default=0)
        require(awaited == self.completed, "the kernel ends with an mbarrier's phase unawaited")


def mbarrier_at(group, address):
    barrier = group.block.mbarriers.get(group.address(address))
    known = barrier and group.block.ordering.known[group.warps, GENERIC, barrier.made_by]
    require(
        barrier and (known >= barrier.made_at).all(),
        "race: an mbarrier's use is not ordered after its init",
    )
    return barrier


@instruction(f"mbarrier.init.{SHARED}.b64")
def initialise(group, address, arrivals):
    block, (warp,), at = group.block, group.warps, group.address(address)
    require(0 < group.uniform(arrivals) <= _MOST_PENDING, "an mbarrier's count is out of range")
    barrier = block.mbarriers[at] = Mbarrier(block.ordering, group.uniform(arrivals), warp)
    # As a write that never ends, so that any other use of these bytes is a race.
    claim = Access(group.warps, GENERIC, np.array([barrier.agent]), np.array([_NEVER]))
    block.shared.store(np.array([at]), np.zeros((1, 8), np.uint8), claim)


@instruction("fence.mbarrier_init.release.cluster")
def fence_initialisation(group):
    for barrier in group.block.mbarriers.values():
        barrier.is_fenced |= barrier.made_by in group.warps


@instruction(f"mbarrier.arrive<expects_bytes:.expect_tx>?(.release.cta)?.{SHARED}.b64")
def arrive(group, state, address, amount="1", *, expects_bytes):
    """Each active lane arrives `amount` times, or else once, announcing `amount` bytes."""
    amounts = group.active(group.read(amount, "u32"))
    total = int(amounts.sum())
    count, announced = (len(amounts), total) if expects_bytes else (total, 0)
    mbarrier_at(group, address).arrive(group.warps, count, announced)
    yield lambda: True


@instruction(f"mbarrier.try_wait.parity(.acquire.cta)?.{SHARED}.b64")
def wait(group, done, address, parity, time_limit=None):
    """It never gives up, so that a wait which cannot end shows as a deadlock."""
    group.require_every_lane()
    yield from mbarrier_at(group, address).wait(group, group.uniform(parity))
    group.write(done, np.ones(LANES, bool))
