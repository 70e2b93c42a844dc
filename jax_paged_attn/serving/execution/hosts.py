"""Keeping the processes of several hosts in step.

Each runs the same scheduler on the same requests, so they need only agree on what they would
otherwise each find out for themselves.
"""

import hashlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import NamedSharding, P
from jax.sharding import Sharding

from jax_paged_attn.sharding.transfers import gathered


class Hosts:
    """Those with a device of `home`. All must make the same calls; with one host they are free."""

    def __init__(self, home: Sharding) -> None:
        self._mesh = None
        if isinstance(home, NamedSharding) and not home.is_fully_addressable:
            self._mesh = home.mesh

    def least(self, value: int) -> int:
        return min(self._everyones(value))

    def first(self, value: int) -> int:
        return self._everyones(value)[0]

    def check_same(self, what: str, describe: Callable[[], Any]) -> None:
        """Compares a `repr`. Every host raises if any differs, so none is left waiting."""
        if self._mesh is None:
            return
        digest = hashlib.blake2b(repr(describe()).encode(), digest_size=8).digest()
        if len(set(self._everyones(int.from_bytes(digest)))) > 1:
            raise ValueError(
                f"{what} differ between processes, but every process must give the same"
            )

    def _everyones(self, value: int) -> list[int]:
        """Of 64 bits, one for each device."""
        if self._mesh is None:
            return [value]
        words = np.array([value], np.uint64).view(np.uint32)[None]
        by_device = NamedSharding(self._mesh, P(self._mesh.axis_names))
        mine = jax.make_array_from_callback((self._mesh.size, 2), by_device, lambda _: words)
        return np.array(gathered(mine)).view(np.uint64).ravel().tolist()
