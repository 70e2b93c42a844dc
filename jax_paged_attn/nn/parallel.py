"""Projections and embeddings split over a mesh axis.

Each is made from the plain Flax layer, whose values and names it takes. Each device's arithmetic is
spelled out in a `shard_map`, so the collectives are the same whatever the axis's type.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import P, lax

from jax_paged_attn._split import Split
from jax_paged_attn.nn.placement import Part, Placement

Path = tuple[Any, ...]


class _Placed(nnx.Module):
    placements: tuple[tuple[str, Placement], ...] = ()

    def _place(self, split: Split, name: str, plain: Any, **where: Any) -> Any:
        if plain is None:
            return None
        placement = Placement(split, plain.shape, **where)
        self.placements = (*self.placements, (name, placement))
        return nnx.Param(placement.place(plain[...]))

    def _weight(self, name: str) -> jax.Array:
        """A split parameter. Inside a `shard_map`, a whole one would count once for each device."""
        placement, value = dict(self.placements)[name], getattr(self, name)[...]
        split = placement.split
        if split.in_view < split.size and value.shape == placement.shape:
            raise ValueError(
                f"this shard_map has all of a layer's {name} on each device of {split.axis!r}; "
                "pass its state as an argument, with in_specs from the arrays' shardings"
            )
        return value


class SplitColumns(_Placed):
    """An `nnx.Linear` whose outputs are `parts`, each split over the devices. No collective."""

    def __init__(self, linear: nnx.Linear, split: Split, parts: Sequence[Part]) -> None:
        self.dtype, self.precision = linear.dtype, linear.precision
        self.kernel = self._place(split, "kernel", linear.kernel, parts=tuple(parts))
        self.bias = self._place(split, "bias", linear.bias, parts=tuple(parts))

    def __call__(self, x: jax.Array, parts: range | None = None) -> list[jax.Array]:
        """Each part's `[tokens, columns]`. A unit that several devices hold comes once for each."""
        weights = []
        for name, placement in self.placements:
            value = self._weight(name)
            # `nnx.update` may have brought the state of a model without a mesh.
            weights.append(
                placement.place(value) if value.shape == placement.plain_shape else value
            )
        parts = range(len(placement.parts)) if parts is None else parts
        return _columns(placement, parts, self.dtype, self.precision, x, weights)


class SplitRows(_Placed):
    """An `nnx.Linear` whose inputs are split over the devices. It ends in one all-reduce."""

    def __init__(self, linear: nnx.Linear, split: Split) -> None:
        self.split, self.dtype, self.precision = split, linear.dtype, linear.precision
        self.kernel = self._place(split, "kernel", linear.kernel, dim=0)
        self.bias = self._place(split, "bias", linear.bias)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = _rows(self.split, self.precision, x.astype(self.dtype), self._weight("kernel"))
        return y if self.bias is None else y + self.bias[...].astype(self.dtype)


class SplitHeads(_Placed):
    """For a layer with parameters of its own whose first axis is the heads."""

    def by_head(self, split: Split | None, name: str, plain: nnx.Param) -> nnx.Param:
        """What to assign to the attribute `name`."""
        return plain if split is None else self._place(split, name, plain, dim=0)


class SplitEmbed(_Placed):
    """An `nnx.Embed` whose vocabulary is split over the devices."""

    def __init__(self, embed: nnx.Embed, split: Split) -> None:
        self.split = split
        self.embedding = self._place(split, "embedding", embed.embedding, dim=0)

    def __call__(self, ids: jax.Array) -> jax.Array:
        return _look_up(self.split, ids, self._weight("embedding"))

    def logits(self, hidden: jax.Array, precision: str | None) -> jax.Array:
        """In float32. They stay split, but inside a `shard_map` each device gets them all."""
        return _logits(self.split, precision, hidden, self._weight("embedding"))


def replicate_the_rest(module: nnx.Module, split: Split) -> None:
    """Puts those of its parameters that are not split on every device."""
    placed = placements(module)
    for path, node in nnx.iter_graph(module):
        if isinstance(node, nnx.Param) and path not in placed:
            node.set_value(split.place(node[...]))


def placements(model: nnx.Module) -> dict[Path, Placement]:
    """By the paths of `nnx.state(model)`, for the parameters of the layers above."""
    return {
        (*path, name): placement
        for path, node in nnx.iter_graph(model)
        if isinstance(node, _Placed)
        for name, placement in node.placements
    }


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _columns(
    placement: Placement, parts: range, dtype: Any, precision: Any, x: jax.Array, weights: Any
) -> list[jax.Array]:
    split, edges = placement.split, np.cumsum([0, *placement.widths])
    start, stop = edges[parts.start], edges[parts.stop]

    def project(x: jax.Array, weights: Any) -> list[jax.Array]:
        kernel, *bias = (_tied(placement, w[0])[..., start:stop].astype(dtype) for w in weights)
        y = sum(bias, jnp.dot(x.astype(dtype), kernel, precision=precision))
        return jnp.split(y, edges[parts.start + 1 : parts.stop] - start, axis=-1)

    return split.map(project, (P(), split.spec(0)), split.spec(1))(x, weights)


def _tied(placement: Placement, weights: jax.Array) -> jax.Array:
    """The copies of a KV head each get the gradient of all, so that training keeps them equal."""
    has_copies = any(part.units < placement.split.size for part in placement.parts)
    return _with_summed_copies(placement, weights) if has_copies else weights


def _sum_copies(placement: Placement, _: None, gradient: jax.Array) -> tuple[jax.Array]:
    split = placement.split

    def summed(x: jax.Array, units: int) -> jax.Array:
        unit = lax.axis_index(split.axis) * units // split.size
        return lax.psum(jnp.zeros((units, *x.shape), x.dtype).at[unit].set(x), split.axis)[unit]

    runs = jnp.split(gradient, np.cumsum(placement.widths)[:-1], axis=-1)
    pairs = zip(runs, placement.parts, strict=True)
    runs = [summed(x, units) if units < split.size else x for x, (units, _) in pairs]
    return (jnp.concatenate(runs, axis=-1),)


_with_summed_copies = jax.custom_vjp(lambda _, weights: weights, nondiff_argnums=(0,))
_with_summed_copies.defvjp(lambda _, weights: (weights, None), _sum_copies)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _rows(split: Split, precision: Any, x: jax.Array, kernel: jax.Array) -> jax.Array:
    def project(x: jax.Array, kernel: jax.Array) -> jax.Array:
        return lax.psum(jnp.dot(x, kernel.astype(x.dtype), precision=precision), split.axis)

    return split.map(project, (split.spec(1), split.spec(0)), P())(x, kernel)


@functools.partial(jax.jit, static_argnums=0)
def _look_up(split: Split, ids: jax.Array, table: jax.Array) -> jax.Array:
    def look_up(ids: jax.Array, table: jax.Array) -> jax.Array:
        rows = ids - lax.axis_index(split.axis) * len(table)
        own = table.at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return lax.psum(own, split.axis)

    return split.map(look_up, (P(), split.spec(0)), P())(ids, table)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _logits(split: Split, precision: Any, hidden: jax.Array, table: jax.Array) -> jax.Array:
    project = functools.partial(
        jnp.einsum, "...d,vd->...v", precision=precision, preferred_element_type=jnp.float32
    )
    last = hidden.ndim - 1
    logits = split.map(project, (P(), split.spec(0)), split.spec(last))(hidden, table)
    if split.in_view == split.size:
        return logits
    return lax.all_gather(logits, split.axis, axis=last, tiled=True, to="invarying")
