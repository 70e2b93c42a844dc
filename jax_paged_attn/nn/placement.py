"""Where a parameter lies on a mesh, and how that differs from its shape without one."""

import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import NamedSharding, P, lax
from jax.typing import DTypeLike

from jax_paged_attn.common import compat
from jax_paged_attn.sharding.axis import MeshAxis


class Part(NamedTuple):
    """One of the outputs of a fused projection, such as Q, K or V. Shards hold whole units."""

    units: int  # Heads, or an MLP's features.
    width: int  # Of a unit: a head's size, or 1.


@dataclasses.dataclass(frozen=True)
class Placement:
    """How a parameter is laid out on a mesh: sharded along `dim`, or replicated if that is None.

    "Plain" here means the parameter as it is without a mesh.

    With `parts`, its last axis is a fused projection's, such as QKV. Each device then holds its own
    share of every part, side by side, and a new leading axis lists the devices. This is the
    "arranged" layout, and its extra axis always tells it from the plain one.
    """

    mesh_axis: MeshAxis
    plain_shape: tuple[int, ...]
    dim: int | None = None
    parts: tuple[Part, ...] = ()

    @property
    def widths(self) -> list[int]:
        """The number of columns of each part that one device holds."""
        return [self.mesh_axis.per_device(part.units) * part.width for part in self.parts]

    @property
    def shape(self) -> tuple[int, ...]:
        if not self.parts:
            return self.plain_shape
        return self.mesh_axis.size, *self.plain_shape[:-1], sum(self.widths)

    @property
    def spec(self) -> P:
        return self.mesh_axis.spec(0 if self.parts else self.dim)

    def place(self, plain: Any) -> jax.Array:
        if not self.parts:
            return self.mesh_axis.place(plain, self.dim)
        if isinstance(plain, np.ndarray) and not compat.is_tracing():
            return self.load(plain, plain.dtype)
        return _arranged(self, self.mesh_axis.place(plain))

    def load(self, plain: Any, dtype: DTypeLike) -> jax.Array:
        """Puts `plain` on the mesh, reading only the slices that this host's devices hold.

        `plain` need only support indexing by a tuple of slices.
        """

        def read(index: Any) -> np.ndarray:
            if not self.parts:
                return np.asarray(plain[index], dtype)
            runs = (plain[(*index[1:-1], run)] for run in self._columns(index[0].start or 0))
            return np.concatenate([np.asarray(run, dtype) for run in runs], axis=-1)[None]

        sharding = NamedSharding(self.mesh_axis.mesh, self.spec)
        return jax.make_array_from_callback(self.shape, sharding, read)

    def arranged(self, plain: np.ndarray) -> np.ndarray:
        """From the plain layout to the arranged one, on the host.

        Extra leading axes, such as that of stacked layers, are kept.
        """
        if plain.shape[-1] != self.plain_shape[-1]:
            raise ValueError(
                f"a fused parameter needs {self.plain_shape[-1]} columns, got {list(plain.shape)}"
            )
        shards = [plain[..., self._indices(i)] for i in range(self.mesh_axis.size)]
        return np.stack(shards, axis=-len(self.shape))

    def plain(self, whole: np.ndarray) -> np.ndarray:
        """The inverse of `arranged`."""
        if not self.parts:
            return whole
        shards = np.moveaxis(whole, -len(self.shape), 0)
        plain = np.empty((*shards.shape[1:-1], self.plain_shape[-1]), whole.dtype)
        for index, shard in enumerate(shards):
            plain[..., self._indices(index)] = shard
        return plain

    def joined(self, arranged: jax.Array) -> jax.Array:
        """As `plain`, but computed on the devices. It also takes the projection's output."""
        return _joined(self, arranged)

    def _indices(self, shard: int) -> np.ndarray:
        return np.concatenate([np.arange(part.start, part.stop) for part in self._columns(shard)])

    def _columns(self, shard: int) -> list[slice]:
        """The plain columns that one device holds, as a slice for each part."""
        starts = itertools.accumulate((units * width for units, width in self.parts), initial=0)
        firsts = (
            start + shard * units // self.mesh_axis.size * width
            for start, (units, width) in zip(starts, self.parts, strict=False)
        )
        return [slice(first, first + n) for first, n in zip(firsts, self.widths, strict=True)]


def own_runs(mesh_axis: MeshAxis, parts: tuple[Part, ...], plain: jax.Array) -> list[jax.Array]:
    """Inside `MeshAxis.map`: this device's share of each part of the last axis."""
    runs = jnp.split(plain, np.cumsum([units * width for units, width in parts])[:-1], axis=-1)
    return [
        mesh_axis.local_slice(x, x.ndim - 1, part.width)
        for x, part in zip(runs, parts, strict=True)
    ]


@functools.partial(jax.jit, static_argnums=0)
def _arranged(placement: Placement, plain: jax.Array) -> jax.Array:
    mesh_axis = placement.mesh_axis

    def own(plain: jax.Array) -> jax.Array:
        return jnp.concatenate(own_runs(mesh_axis, placement.parts, plain), axis=-1)[None]

    return mesh_axis.map(own, P(), mesh_axis.spec(0))(plain)


@functools.partial(jax.jit, static_argnums=0)
def _joined(placement: Placement, arranged: jax.Array) -> jax.Array:
    mesh_axis = placement.mesh_axis

    def without_copies(shards: jax.Array, part: Part) -> jax.Array:
        distinct = jnp.moveaxis(shards[:: max(mesh_axis.size // part.units, 1)], 0, -2)
        return distinct.reshape(*distinct.shape[:-2], part.units * part.width)

    def join(own: jax.Array) -> jax.Array:
        shards = lax.all_gather(own, mesh_axis.name, tiled=True, to="invarying")
        runs = jnp.split(shards, np.cumsum(placement.widths)[:-1], axis=-1)
        return jnp.concatenate(list(map(without_copies, runs, placement.parts)), axis=-1)

    return mesh_axis.map(join, mesh_axis.spec(0), P())(arranged)
