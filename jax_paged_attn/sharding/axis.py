"""A mesh axis that work is sharded over, and how a function comes to run on each shard."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax import NamedSharding, P, lax
from jax.sharding import AbstractMesh

from jax_paged_attn.common import checks, compat
from jax_paged_attn.sharding.transfers import put

Mesh = jax.sharding.Mesh | AbstractMesh


@dataclasses.dataclass(frozen=True)
class MeshAxis:
    """One axis of a mesh, for tensor or data parallelism.

    Its methods mean the same under Auto and Explicit axes, and inside a `shard_map`.
    """

    mesh: Mesh
    name: str

    @classmethod
    def of(cls, mesh: Mesh | None, axis: str, name: str = "head_axis") -> "MeshAxis | None":
        """From a caller's arguments, checked; None for no mesh. Errors call the axis `name`."""
        if mesh is None:
            if axis is not None:
                checks.instance(name, axis, str)
            return None
        if not isinstance(mesh, Mesh):
            raise TypeError(f"mesh must be a jax.sharding.Mesh, got {type(mesh).__name__}")
        if axis not in mesh.axis_names:
            raise ValueError(
                f"{name} is {axis!r}, but the mesh has axes {dict(mesh.shape)}; name one of those"
            )
        return cls(mesh, axis)

    @property
    def size(self) -> int:
        return self.mesh.shape[self.name]

    @property
    def is_local(self) -> bool:
        """Whether this is inside a `shard_map` over the axis, where arrays are shards already."""
        return self.name in jax.sharding.get_abstract_mesh().manual_axes

    @property
    def visible_shards(self) -> int:
        """How many shards an array spans here: one inside a `shard_map`, and otherwise all."""
        return 1 if self.is_local else self.size

    def check(self, *, kv_heads: int | None = None, **counts: int) -> None:
        """Checks that `kv_heads` and each of `counts` can be sharded over the axis."""
        if not divides(self.size, kv_heads, counts.values()):
            raise indivisible(f"mesh axis {self.name!r}", self.size, kv_heads, counts)

    def per_device(self, count: int) -> int:
        """How many of `count` heads each device has. Too few for all are replicated."""
        return max(count // self.size, 1)

    def spec(self, dim: int | None) -> P:
        """The spec of an array that is sharded along `dim`, or with None replicated."""
        return P() if dim is None else P(*[None] * dim, self.name)

    def local_slice(self, whole: Any, dim: int, unit: int = 1) -> jax.Array:
        """This device's slice along `dim`, in heads of `unit` entries. For use inside `map`."""
        count = whole.shape[dim] // unit
        first = lax.axis_index(self.name) * count // self.size
        return lax.dynamic_slice_in_dim(whole, first * unit, self.per_device(count) * unit, dim)

    def map(
        self,
        function: Callable[..., Any],
        in_specs: Any,
        out_specs: Any,
        axes: Iterable[str] | None = None,
    ) -> Callable[..., Any]:
        """`jax.shard_map` over those of `axes` that are not manual yet. Use it under `jit`.

        They default to all, as a Mosaic kernel needs.
        """
        mesh = self._mesh_here()
        names = frozenset(mesh.axis_names if axes is None else axes) - set(mesh.manual_axes)
        if not names:
            return function
        left = tuple(axis for axis in mesh.explicit_axes if axis not in names)
        if left and not compat.SHARD_MAP_KEEPS_EXPLICIT_AXES:
            again = functools.partial(self.map, function, in_specs, out_specs, names)
            return functools.partial(_with_auto_axes, mesh, left, again, out_specs)
        if self.is_local:
            in_specs, out_specs = jax.tree.map(lambda _: P(), (in_specs, out_specs))
        mapped = jax.shard_map(
            function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, axis_names=names
        )
        if not names & set(mesh.explicit_axes):
            return mapped
        typed = functools.partial(_typed, mesh, names)
        return lambda *args: mapped(*jax.tree.map(typed, args, jax.tree.broadcast(in_specs, args)))

    def place(self, x: Any, dim: int | None = None) -> jax.Array:
        """Puts a whole array on the mesh, sharded along `dim`, or with None replicated.

        An array on the host goes there shard by shard.
        """
        if isinstance(self.mesh, AbstractMesh) or compat.is_tracing():
            return _placed(self, dim, x)
        return put(x, NamedSharding(self.mesh, self.spec(dim)))

    def _mesh_here(self) -> Mesh:
        """The mesh, or the context's form of it if that has changed the types of the axes."""
        context = jax.sharding.get_abstract_mesh()
        if context.empty or context == self.mesh.abstract_mesh:
            return self.mesh
        if context.shape_tuple != self.mesh.shape_tuple:
            raise ValueError(
                f"the mesh in context is {dict(context.shape)}, but mesh= was "
                f"{dict(self.mesh.shape)}; they must be the same"
            )
        return context


def cache_mesh(
    mesh_axis: MeshAxis | None, mesh: Mesh | None, head_axis: str | None
) -> dict[str, Any]:
    """The `mesh` and `head_axis` for a layer's new cache.

    `mesh_axis` is the layer's, and the other two are what its `init_cache` was given.
    """
    axis = (mesh_axis.name if mesh_axis else "model") if head_axis is None else head_axis
    MeshAxis.of(mesh, axis)
    if mesh_axis is None:
        return {"mesh": mesh, "head_axis": axis}
    if mesh not in (None, mesh_axis.mesh) or axis != mesh_axis.name:
        raise ValueError(
            f"the layer is split over {mesh_axis.name!r} of {mesh_axis.mesh}, so its cache must "
            "be too; leave out mesh and head_axis"
        )
    return {"mesh": mesh_axis.mesh, "head_axis": axis}


def divides(size: int, kv_heads: int | None, counts: Iterable[int]) -> bool:
    """Whether `size` devices can share these evenly. KV heads may be replicated to do so."""
    whole = kv_heads is None or not kv_heads % size or not size % kv_heads
    return whole and not any(count % size for count in counts)


def indivisible(name: str, size: int, kv_heads: int | None, counts: dict[str, int]) -> ValueError:
    """The error for where `divides` fails, with the nearest sizes that work."""
    most = max(*counts.values(), 1) if counts else size + (kv_heads or 0)
    working = [n for n in range(1, most + 1) if divides(n, kv_heads, counts.values())]
    nearest = [n for n in working if n < size][-1:] + [n for n in working if n > size][:1]
    given = counts if kv_heads is None else counts | {"num_kv_heads": kv_heads}
    return ValueError(
        f"{name} has {size} devices, which cannot split "
        f"{' and '.join(f'{key}={count}' for key, count in given.items())}; the nearest "
        f"{'sizes that work are' if nearest[1:] else 'size that works is'} "
        f"{' and '.join(map(str, nearest))}"
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _placed(mesh_axis: MeshAxis, dim: int | None, x: Any) -> jax.Array:
    if mesh_axis.is_local:
        return x if dim is None else mesh_axis.local_slice(x, dim)
    return mesh_axis.map(lambda x: x, mesh_axis.spec(dim), mesh_axis.spec(dim))(x)


def _with_auto_axes(
    mesh: Mesh, axes: tuple[str, ...], make: Callable[[], Any], out_specs: Any, *args: Any
) -> Any:
    """Calls `make()(*args)` with `axes` turned from Explicit to Auto, for older jax."""
    typed = jax.tree.map(
        lambda spec: P(*(axis if axis in mesh.explicit_axes else None for axis in spec)), out_specs
    )
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.sharding.auto_axes(lambda *x: make()(*x), axes=axes, out_sharding=typed)(*args)


def _typed(mesh: Mesh, manual: frozenset[str], x: Any, spec: P) -> jax.Array:
    """Reshards an argument to match its spec: `shard_map` moves nothing over an Explicit axis."""

    def names(entry: Any) -> tuple[str, ...]:
        return () if entry is None else entry if isinstance(entry, tuple) else (entry,)

    now = jax.typeof(x).sharding.spec
    entries = [
        tuple(a for a in names(spec[i] if i < len(spec) else None) if a in mesh.explicit_axes)
        + tuple(a for a in names(now[i] if i < len(now) else None) if a not in manual)
        for i in range(np.ndim(x))
    ]
    return jax.reshard(x, NamedSharding(mesh, P(*(entry or None for entry in entries))))
