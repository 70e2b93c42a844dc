"""Tensor-parallel projections and embeddings, as in Megatron-LM and vLLM.

Each is made from the plain Flax layer, whose values and names it takes. Each device's arithmetic is
spelled out in a `shard_map`, so the collectives are the same on Auto and Explicit mesh axes.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import P, lax
from jax.typing import DTypeLike

from jax_paged_attn.common.modes import standard_modes
from jax_paged_attn.nn import interception
from jax_paged_attn.nn.placement import Part, Placement, own_runs
from jax_paged_attn.sharding.axis import MeshAxis
from jax_paged_attn.sharding.transfers import gathered

KeyPath = tuple[Any, ...]
_LINEAR_HOOKS = "dot_general", "promote_dtype", "preferred_element_type"


class _Placed(nnx.Module):
    """A module that records where each of its parameters lies on the mesh."""

    placements: tuple[tuple[str, Placement], ...] = ()

    def _place(self, mesh_axis: MeshAxis, name: str, plain: Any, **where: Any) -> Any:
        if plain is None:
            return None
        placement = Placement(mesh_axis, plain.shape, **where)
        self.placements = (*self.placements, (name, placement))
        return nnx.Param(placement.place(plain[...]))

    def _weight(self, name: str) -> jax.Array:
        """The parameter's value.

        Inside a `shard_map` an unsharded one is refused, since each device would add all of it.
        """
        placement, value = dict(self.placements)[name], getattr(self, name)[...]
        mesh_axis = placement.mesh_axis
        if mesh_axis.visible_shards < mesh_axis.size and value.shape == placement.shape:
            raise ValueError(
                f"this shard_map has all of a layer's {name} on each device of {mesh_axis.name!r}; "
                "pass its state as an argument, with in_specs from the arrays' shardings"
            )
        return value


class _ParallelLinear(_Placed):
    """Acts as an `nnx.Linear` with unsharded input and output, so that an adapter can wrap it.

    Its `shards` method is the same without the all-gathers, for a layer that holds it directly.
    """

    kernel: Any
    bias: Any
    dtype: Any
    precision: Any
    # Flax's `set_attributes` silently skips a name that a module lacks. These are declared so that
    # it sets them, and `has_shards` can then raise.
    dot_general = promote_dtype = preferred_element_type = None
    _has_plain_layout = False

    @property
    def _placement(self) -> Placement:
        return dict(self.placements)["kernel"]

    @property
    def in_features(self) -> int:
        return self._placement.plain_shape[0]

    @property
    def out_features(self) -> int:
        return self._placement.plain_shape[1]

    def has_shards(self) -> bool:
        """Whether `shards` may be used in place of a call. Under a qwix rule it may not."""
        for name in _LINEAR_HOOKS:
            if getattr(self, name) is not None:
                raise ValueError(
                    f"{name} is set on a projection that is split over a mesh, whose devices each "
                    "multiply their own shard; wrap it in a module, or replace it by an nnx.Linear"
                )
        return not self._has_plain_layout and not interception.has_rule("dot_general")

    def _as_one_matmul(self, x: jax.Array) -> jax.Array:
        """The call under qwix, which finds a weight only if it is itself a matmul's operand."""
        if self._placement.mesh_axis.is_local:
            raise ValueError(
                "qwix cannot adapt a split projection inside a shard_map; call the layer outside "
                "it, or wrap the projection in an nnx.LoRA"
            )
        if not self._has_plain_layout:
            self._take_plain_layout()
        if self.kernel.shape != self._placement.plain_shape:
            raise ValueError(
                f"under qwix this kernel must be {list(self._placement.plain_shape)}, as without a "
                f"mesh, but it is {list(self.kernel.shape)}; load gather_state's form of it"
            )
        x, kernel = gathered(jnp.asarray(x, self.dtype)), self.kernel[...].astype(self.dtype)
        axes = ((x.ndim - 1,), (0,)), ((), ())
        y = gathered(lax.dot_general(x, kernel, axes, precision=self.precision))
        return y if self.bias is None else y + self.bias[...].astype(self.dtype)

    def _take_plain_layout(self) -> None:
        """Gives the weights the shapes that they have without a mesh; the kernel stays sharded.

        This happens once, in the call in which qwix adds its parameters. Its parameters then suit
        any mesh or none.
        """
        placed = []
        for name, old in self.placements:
            divides = name == "kernel" and not self.out_features % old.mesh_axis.size
            new = Placement(old.mesh_axis, old.plain_shape, dim=1 if divides else None)
            if (weight := getattr(self, name)) is not None:
                value = weight[...]
                plain = value if value.shape == old.plain_shape else old.joined(value)
                weight.set_value(new.place(plain))
            placed.append((name, new))
        self.placements, self._has_plain_layout = tuple(placed), True


class ColumnParallelLinear(_ParallelLinear):
    """An `nnx.Linear` whose outputs are `parts`, each sharded over the devices."""

    def __init__(self, linear: nnx.Linear, mesh_axis: MeshAxis, parts: Sequence[Part]) -> None:
        self.dtype, self.precision = linear.dtype, linear.precision
        self.kernel = self._place(mesh_axis, "kernel", linear.kernel, parts=tuple(parts))
        self.bias = self._place(mesh_axis, "bias", linear.bias, parts=tuple(parts))

    @standard_modes()
    def __call__(self, x: jax.Array) -> jax.Array:
        if not self.has_shards():
            return self._as_one_matmul(x)
        return self._placement.joined(_side_by_side(self._placement.mesh_axis, self.shards(x)))

    def shards(self, x: jax.Array, parts: range | None = None) -> list[jax.Array]:
        """Each part's `[tokens, columns]`, with no collective.

        A KV head that several devices hold comes once for each.
        """
        placement, weights = self._placement, [self._weight("kernel")]
        if self.bias is not None:
            weights.append(self._weight("bias") if self.placements[1:] else self.bias[...])
        for i, value in enumerate(weights):
            # `nnx.update` may have brought the state of a model without a mesh.
            if value.shape == placement.plain_shape[i:]:
                weights[i] = dataclasses.replace(placement, plain_shape=value.shape).place(value)
        parts = range(len(placement.parts)) if parts is None else parts
        return _columns(placement, parts, self.dtype, self.precision, x, weights)


class RowParallelLinear(_ParallelLinear):
    """An `nnx.Linear` whose inputs are sharded over the devices. It ends in one all-reduce."""

    def __init__(self, linear: nnx.Linear, mesh_axis: MeshAxis) -> None:
        self.mesh_axis, self.dtype, self.precision = mesh_axis, linear.dtype, linear.precision
        self.kernel = self._place(mesh_axis, "kernel", linear.kernel, dim=0)
        self.bias = self._place(mesh_axis, "bias", linear.bias)

    @standard_modes()
    def __call__(self, x: jax.Array) -> jax.Array:
        if not self.has_shards():
            return self._as_one_matmul(x)
        is_whole = self.mesh_axis.is_local and x.shape[1] == self.in_features
        return self.shards(self.mesh_axis.local_slice(x, 1) if is_whole else x)

    def shards(self, x: jax.Array) -> jax.Array:
        y = _rows(self.mesh_axis, self.precision, x.astype(self.dtype), self._weight("kernel"))
        return y if self.bias is None else y + self.bias[...].astype(self.dtype)


class HeadParallelModule(_Placed):
    """A base for a layer with parameters of its own whose first axis is the heads."""

    def _by_head(self, mesh_axis: MeshAxis | None, name: str, plain: nnx.Param) -> nnx.Param:
        """`plain` with its heads sharded, for the caller to assign to the attribute `name`."""
        return plain if mesh_axis is None else self._place(mesh_axis, name, plain, dim=0)


class VocabParallelEmbed(_Placed):
    """An `nnx.Embed` whose vocabulary is sharded over the devices."""

    def __init__(self, embed: nnx.Embed, mesh_axis: MeshAxis) -> None:
        self.mesh_axis = mesh_axis
        self.embedding = self._place(mesh_axis, "embedding", embed.embedding, dim=0)

    def __call__(self, ids: jax.Array) -> jax.Array:
        return _look_up(self.mesh_axis, ids, self._weight("embedding"))

    def attend(
        self, hidden: jax.Array, precision: str | None = "highest", dtype: DTypeLike | None = None
    ) -> jax.Array:
        """Logits in float32. They stay sharded, but inside a `shard_map` each device gets all.

        With `dtype`, the table is first rounded to it.
        """
        table = jnp.asarray(self._weight("embedding"), dtype)
        return interception.shielded(_logits)(self.mesh_axis, precision, hidden, table)


def replicate_the_rest(module: nnx.Module, mesh_axis: MeshAxis) -> None:
    """Puts the module's parameters that are not sharded on every device."""
    placed = placements(module)
    for path, node in nnx.iter_graph(module):
        if isinstance(node, nnx.Param) and path not in placed:
            node.set_value(mesh_axis.place(node[...]))


def placements(model: nnx.Module) -> dict[KeyPath, Placement]:
    """The `Placement` of each parameter of this file's modules, by its path in `nnx.state`."""
    return {
        (*path, name): placement
        for path, node in nnx.iter_graph(model)
        if isinstance(node, _Placed)
        for name, placement in node.placements
    }


@functools.partial(jax.jit, static_argnums=(0, 1))
def to_shards(mesh_axis: MeshAxis, parts: tuple[Part, ...], whole: jax.Array) -> list[jax.Array]:
    """The output of any fused projection, in the form that `ColumnParallelLinear.shards` gives."""
    return mesh_axis.map(functools.partial(own_runs, mesh_axis, parts), P(), mesh_axis.spec(1))(
        whole
    )


@functools.partial(jax.jit, static_argnums=0)
def to_whole(mesh_axis: MeshAxis, x: jax.Array) -> jax.Array:
    """All-gathers the sharded columns of `x`, so that each device has `[tokens, columns]`."""

    def gather(x: jax.Array) -> jax.Array:
        return lax.all_gather(x, mesh_axis.name, axis=1, tiled=True, to="invarying")

    return mesh_axis.map(gather, mesh_axis.spec(1), P())(x)


@functools.partial(jax.jit, static_argnums=0)
def _side_by_side(mesh_axis: MeshAxis, parts: list[jax.Array]) -> jax.Array:
    """Joins the parts as `[devices, tokens, columns]`, which is the fused kernel's layout."""
    return mesh_axis.map(
        lambda x: jnp.concatenate(x, axis=1)[None], mesh_axis.spec(1), mesh_axis.spec(0)
    )(parts)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _columns(
    placement: Placement, parts: range, dtype: Any, precision: Any, x: jax.Array, weights: Any
) -> list[jax.Array]:
    mesh_axis, edges = placement.mesh_axis, np.cumsum([0, *placement.widths])
    start, stop = edges[parts.start], edges[parts.stop]

    def project(x: jax.Array, weights: Any) -> list[jax.Array]:
        kernel, *bias = (_tied(placement, w[0])[..., start:stop].astype(dtype) for w in weights)
        y = sum(bias, jnp.dot(x.astype(dtype), kernel, precision=precision))
        return jnp.split(y, edges[parts.start + 1 : parts.stop] - start, axis=-1)

    return mesh_axis.map(project, (P(), mesh_axis.spec(0)), mesh_axis.spec(1))(x, weights)


def _tied(placement: Placement, weights: jax.Array) -> jax.Array:
    """Returns `weights`, but gives each replica of a KV head the sum of all their gradients.

    Training then keeps the replicas equal.
    """
    has_copies = any(part.units < placement.mesh_axis.size for part in placement.parts)
    return _with_summed_copies(placement, weights) if has_copies else weights


@standard_modes()
def _sum_copies(placement: Placement, _: None, gradient: jax.Array) -> tuple[jax.Array]:
    mesh_axis = placement.mesh_axis

    def summed(x: jax.Array, units: int) -> jax.Array:
        unit = lax.axis_index(mesh_axis.name) * units // mesh_axis.size
        return lax.psum(jnp.zeros((units, *x.shape), x.dtype).at[unit].set(x), mesh_axis.name)[unit]

    runs = jnp.split(gradient, np.cumsum(placement.widths)[:-1], axis=-1)
    pairs = zip(runs, placement.parts, strict=True)
    runs = [summed(x, units) if units < mesh_axis.size else x for x, (units, _) in pairs]
    return (jnp.concatenate(runs, axis=-1),)


_with_summed_copies = jax.custom_vjp(lambda _, weights: weights, nondiff_argnums=(0,))
_with_summed_copies.defvjp(lambda _, weights: (weights, None), _sum_copies)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _rows(mesh_axis: MeshAxis, precision: Any, x: jax.Array, kernel: jax.Array) -> jax.Array:
    def project(x: jax.Array, kernel: jax.Array) -> jax.Array:
        return lax.psum(jnp.dot(x, kernel.astype(x.dtype), precision=precision), mesh_axis.name)

    return mesh_axis.map(project, (mesh_axis.spec(1), mesh_axis.spec(0)), P())(x, kernel)


@functools.partial(jax.jit, static_argnums=0)
def _look_up(mesh_axis: MeshAxis, ids: jax.Array, table: jax.Array) -> jax.Array:
    def look_up(ids: jax.Array, table: jax.Array) -> jax.Array:
        rows = ids - lax.axis_index(mesh_axis.name) * len(table)
        own = table.at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return lax.psum(own, mesh_axis.name)

    return mesh_axis.map(look_up, (P(), mesh_axis.spec(0)), P())(ids, table)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _logits(mesh_axis: MeshAxis, precision: Any, hidden: jax.Array, table: jax.Array) -> jax.Array:
    project = functools.partial(
        jnp.einsum, "...d,vd->...v", precision=precision, preferred_element_type=jnp.float32
    )
    last = hidden.ndim - 1
    logits = mesh_axis.map(project, (P(), mesh_axis.spec(0)), mesh_axis.spec(last))(hidden, table)
    if mesh_axis.visible_shards == mesh_axis.size:
        return logits
    return lax.all_gather(logits, mesh_axis.name, axis=last, tiled=True, to="invarying")
