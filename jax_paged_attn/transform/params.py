"""A user's tree of weights, as the state of an NNX module and back."""

import dataclasses
from typing import Any

import jax
import numpy as np
from flax import nnx

_NNX = nnx.Pytree, nnx.Variable
_ARRAYS = jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct


class Leaf(nnx.Param):
    """An array that the tree had by itself, outside any NNX object."""


@dataclasses.dataclass(frozen=True)
class Layout:
    """All of a tree but its arrays and its NNX objects."""

    structure: Any
    names: tuple[str, ...]  # Each leaf's dotted path.
    static: tuple[tuple[str, Any], ...]  # The other leaves, such as an Equinox module's functions.

    def rebuild(self, held: Any) -> Any:
        """The tree that `take_apart` was given."""
        leaves = dict(self.static) | (held if isinstance(held, dict) else {"": held})
        nodes = (leaves[name] for name in self.names)
        return self.structure.unflatten(x.get_value() if isinstance(x, Leaf) else x for x in nodes)


def take_apart(tree: Any) -> tuple[Layout, Any]:
    """The layout, and the rest for a module to hold: by dotted path, or alone if it is the root.

    NNX objects are held as they are, so that an update in place reaches whoever serves them.
    """
    pairs, structure = jax.tree.flatten_with_path(tree, is_leaf=lambda x: isinstance(x, _NNX))
    leaves = {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in pairs}
    if len(leaves) < len(pairs):
        raise ValueError("params has two leaves with the same dotted path; rename one")
    static = {name: x for name, x in leaves.items() if not isinstance(x, _NNX + _ARRAYS)}
    held = {
        name: x if isinstance(x, _NNX) else Leaf(x)
        for name, x in leaves.items()
        if name not in static
    }
    return Layout(structure, tuple(leaves), tuple(static.items())), held.get("", held)
