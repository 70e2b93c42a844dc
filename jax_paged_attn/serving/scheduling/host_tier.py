"""The books of the prefix cache's second tier, in host memory."""

import collections
import dataclasses
from typing import Any, NamedTuple

from jax_paged_attn.serving.config.limits import HostLimits


@dataclasses.dataclass(eq=False, slots=True)
class HostPage:
    """A page of one pool, or a row of the states. The runner fills it."""

    arrays: Any = None


class Transfer(NamedTuple):
    kind: int  # The index of a pool. The states come after the last.
    page: int
    host_page: HostPage


class HostTier:
    """Takes what the pools evict, under the same keys, and drops the least recently used.

    A page that goes back to a pool stays here too, so its next eviction copies nothing.
    """

    def __init__(self, limits: HostLimits) -> None:
        self._limits, self.nbytes = limits, 0
        self._pages = collections.OrderedDict[tuple[int, bytes], HostPage]()  # Oldest first.
        self._saves: list[Transfer] = []
        self._loads: list[Transfer] = []

    def has(self, kind: int, key: bytes) -> bool:
        return (kind, key) in self._pages

    def save(self, kind: int, page: int, key: bytes) -> None:
        """For a page that the next step may overwrite."""
        if (kind, key) not in self._pages:
            self._pages[kind, key] = host_page = HostPage()
            self._saves.append(Transfer(kind, page, host_page))
            self.nbytes += self._limits.page_bytes[kind]
        self._pages.move_to_end((kind, key))

    def load(self, kind: int, page: int, key: bytes) -> None:
        self._loads.append(Transfer(kind, page, self._pages[kind, key]))
        self._pages.move_to_end((kind, key))

    def take_transfers(self) -> tuple[list[Transfer], list[Transfer]]:
        """The saves and the loads to make, in that order, before the next step.

        Pages are dropped only now, so none goes between a hit and its load.
        """
        while self.nbytes > self._limits.nbytes:
            (kind, _), _ = self._pages.popitem(last=False)
            self.nbytes -= self._limits.page_bytes[kind]
        transfers, self._saves, self._loads = (self._saves, self._loads), [], []
        return transfers

    def forget(self) -> None:
        self._pages.clear()
        self.nbytes = 0
