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
from jax.experimental import multihost_utils
from jax.sharding import Sharding


class Hosts:
    """The processes that have a device of a sharding. All must make the same calls."""

    def __init__(self, sharding: Sharding) -> None:
        self._mesh = None
        if isinstance(sharding, NamedSharding) and not sharding.is_fully_addressable:
            self._mesh = sharding.mesh

    def least(self, value: int) -> int:
        return min(self._all_gather(value))

    def first(self, value: int) -> int:
        return self._all_gather(value)[0]

    def check_same(self, what: str, describe: Callable[[], Any]) -> None:
        """Compares a `repr`. Every host raises if any differs, so none is left waiting."""
        if self._mesh is None:
            return
        digest = hashlib.blake2b(repr(describe()).encode(), digest_size=8).digest()
        if len(set(self._all_gather(int.from_bytes(digest)))) > 1:
            raise ValueError(
                f"{what} differ between processes, but every process must give the same"
            )

    def _all_gather(self, value: int) -> list[int]:
        """Every host's 64-bit `value`, once for each of its devices."""
        if self._mesh is None:
            return [value]
        # Given a host's own array, `multihost_utils` would wait for processes outside the mesh too.
        words = np.array([value], np.uint64).view(np.uint32)[None]
        by_device = NamedSharding(self._mesh, P(self._mesh.axis_names))
        mine = jax.make_array_from_callback((self._mesh.size, 2), by_device, lambda _: words)
        return (
            np.array(multihost_utils.process_allgather(mine, tiled=True))
            .view(np.uint64)
            .ravel()
            .tolist()
        )
