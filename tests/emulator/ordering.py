"""What has happened before what in one thread block, by vector clocks.

An *agent* touches shared memory, and has a time of its own:

- a warp, whose time advances whenever it signals others;
- each of a warp's three queues of asynchronous work, whose time is the number of a commit group;
- an mbarrier, which stands for the TMA loads that complete on it, and whose time is its phase.

A warp *knows* a time for each agent, up to which that agent's accesses have happened before
whatever the warp does next. Waits and barriers pass that knowledge on.

TMA and wgmma go through the async proxy, and are ordered after ordinary accesses only by a proxy
fence. So a warp knows two times for each agent, one for each proxy.
"""

import enum
from typing import NamedTuple

import numpy as np

from tests.emulator.fault import require

GENERIC, ASYNC = 0, 1
_MOST_MBARRIERS = 64


class Queue(enum.IntEnum):
    CP_ASYNC = 1
    WGMMA = 2
    TMA_STORE = 3


class Access(NamedTuple):
    """Who touches memory. The arrays have an entry for each row of addresses."""

    warps: np.ndarray  # Those that issued it.
    proxy: int
    agents: np.ndarray
    times: np.ndarray


class Ordering:
    def __init__(self, warps):
        self.warps = warps
        self.readers = (
            1 + len(Queue)
        ) * warps  # The agents before the mbarriers, which only write.
        self.known = np.zeros((warps, 2, self.readers + _MOST_MBARRIERS), np.int32)
        self._mbarriers = iter(range(self.readers, self.known.shape[2]))
        self._committed = np.zeros(self.readers, np.int32)  # For each queue: its closed groups,
        self._last_used = np.zeros(self.readers, np.int32)  # and the last one that holds work.
        self._tick(np.arange(warps))

    def new_mbarrier(self):
        return next(self._mbarriers)

    def name(self, agent):
        queue, warp = divmod(int(agent), self.warps)
        if agent >= self.readers:
            return "a TMA load or an mbarrier"
        return f"warp {warp}" + (f"'s {Queue(queue).name.lower()}" if queue else "")

    def now(self, warps):
        return self.known[warps, GENERIC, warps]

    def by_warps(self, warps):
        """An ordinary load or store."""
        return Access(warps, GENERIC, warps, self.now(warps))

    def by_queue(self, warps, queue):
        """Work that joins the open commit group."""
        agents = queue * self.warps + warps
        self._last_used[agents] = times = self._committed[agents] + 1
        return Access(warps, GENERIC if queue == Queue.CP_ASYNC else ASYNC, agents, times)

    def commit(self, warps, queue):
        self._committed[queue * self.warps + warps] += 1

    def wait(self, warps, queue, unfinished):
        """Returns the number of the last group that is then complete."""
        agents = queue * self.warps + warps
        complete = np.maximum(self._committed[agents] - unfinished, self.known[warps, 0, agents])
        self.known[warps, GENERIC, agents] = complete
        if queue != Queue.CP_ASYNC:
            self.known[warps, ASYNC, agents] = complete
        return complete.min()

    def release(self, warps):
        """What the warps know together, for others to `acquire`."""
        known = self.known[warps].max(axis=0)
        self._tick(warps)
        return known

    def acquire(self, warps, known):
        self.known[warps] = np.maximum(self.known[warps], known)

    def fence_proxy(self, warps):
        self.known[warps, ASYNC] = self.known[warps, GENERIC]
        self._tick(warps)

    def check_exit(self, warps):
        for queue in Queue:
            agents = queue * self.warps + warps
            awaited = self.known[warps, GENERIC, agents] >= self._last_used[agents]
            require(awaited.all(), f"the kernel ends with a {queue.name.lower()} in flight")

    def _tick(self, warps):
        self.known[warps, GENERIC, warps] += 1
