"""Chosen entries of an array that is made of positions and constants, computed in NumPy.

Nothing as large as the array is formed, and the length of the sequence never enters. So an entry
is the same at every length that has it.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import export

from jax_paged_attn.common import checks
from jax_paged_attn.transform.graph import Cond, Node, Scan, Value
from jax_paged_attn.transform.proof import IDENTITIES

_COMPARISONS: dict[str, Callable[..., Any]] = {"eq": np.equal, "ne": np.not_equal}
_COMPARISONS |= {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **_COMPARISONS,
    **dict.fromkeys([*IDENTITIES, "convert_element_type"], lambda x: x),
    **{"add": np.add, "sub": np.subtract, "neg": np.negative, "mul": np.multiply, "rem": np.fmod},
    **{"max": np.maximum, "min": np.minimum, "abs": np.abs, "sign": np.sign},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    "div": np.divide,  # The cast back to integers rounds towards zero, as `lax.div` does.
    "select_n": lambda which, *cases: np.choose(which, cases),
}
_FAR_FROM_OVERFLOW = 2**29


class Entries(NamedTuple):
    values: np.ndarray
    # What each gains if every token's position rises by one; None if that is not known.
    slope: int | None = 0


class Unknown(Exception):
    """The array comes from something else, which the message names."""


_ZERO = Entries(np.zeros((), np.int32))
Index = Sequence[Entries]  # For each axis. They broadcast against each other.


class Evaluator:
    """`named` has what to call the arguments other than `positions`."""

    def __init__(self, positions: Value, named: Mapping[Value, str]) -> None:
        self._positions, self._named = positions, named
        self.loops_read: set[Scan] = set()  # Those whose iteration has mattered so far.

    def at(self, value: Value, index: Index, iterations: Mapping[Scan, int]) -> Entries:
        """`value[index]`, in the given iteration of each scan around it."""
        node = value.node
        index = index[len(index) - len(value.shape) :]
        index = [_ZERO if size == 1 else i for size, i in zip(value.shape, index, strict=True)]
        if value is self._positions:
            return index[1]
        if node is None:
            return self._of_constant(value, index)
        if isinstance(node, Scan):
            return self._in_scan(node, value, index, iterations)
        read = functools.partial(self.at, iterations=iterations)
        if isinstance(node, Cond):
            branch = node.blocks[int(read(node.inputs[0], []).values)]
            return read(branch.outputs[node.outputs.index(value)], index)
        if node.name == "iota":
            return _as_result(node, *index[node.params["dimension"]])
        if node.name in _ELEMENTWISE and len(node.outputs) == 1:
            return _elementwise(node, [read(x, index) for x in node.inputs])
        if node.name == "concatenate" and len(index) == 1 and not index[0].values.ndim:
            return read(*_within_parts(node, int(index[0].values)))
        moved = _operand_index(node, index, read)
        return read(node.inputs[0], moved)

    def _of_constant(self, value: Value, index: Index) -> Entries:
        if value.constant is None or not checks.is_concrete(value.constant):
            raise Unknown(self._named.get(value, "a traced array that the model closes over"))
        values = np.asarray(value.constant, value.aval.dtype)[tuple(i.values for i in index)]
        return Entries(values, 0 if all(i.slope == 0 for i in index) else None)

    def _in_scan(
        self, scan: Scan, value: Value, index: Index, iterations: Mapping[Scan, int]
    ) -> Entries:
        if scan not in iterations:
            raise Unknown("scan")
        self.loops_read.add(scan)
        now, step = iterations[scan], -1 if scan.params["reverse"] else 1
        if value in scan.slices:
            stacked = scan.stacked[scan.slices.index(value)]
            return self.at(stacked, [Entries(np.asarray(now, np.int32)), *index], iterations)
        place = scan.carry.index(value)
        if 0 <= now - step < scan.length:
            return self.at(scan.body.outputs[place], index, {**iterations, scan: now - step})
        return self.at(scan.initial[place], index, iterations)


def _elementwise(node: Node, operands: list[Entries]) -> Entries:
    with np.errstate(all="ignore"):
        values = _ELEMENTWISE[node.name](*(x.values for x in operands))
    if node.name == "select_n" and operands[0].values.ndim == 0:
        return operands[1 + int(operands[0].values)]
    return _as_result(node, values, _slope(node.name, operands))


def _slope(name: str, operands: list[Entries]) -> int | None:
    slopes: list[Any] = [x.slope for x in operands]
    if None in slopes:
        return None
    if name == "mul" and any(slopes) and (factors := [x for x in operands if not x.values.ndim]):
        return sum(slopes) * int(factors[0].values)
    if name in IDENTITIES or name in ("convert_element_type", "add"):
        return sum(slopes)
    if name in ("sub", "neg"):
        return sum(slopes[:-1]) - slopes[-1]
    return 0 if not any(slopes) or (name in _COMPARISONS and slopes[0] == slopes[1]) else None


def _as_result(node: Node, values: Any, slope: int | None) -> Entries:
    """In the node's dtype. Rounding or overflow would bend a slope."""
    dtype = node.outputs[0].aval.dtype
    if slope and (dtype not in (np.int32, np.int64) or abs(values).max() >= _FAR_FROM_OVERFLOW):
        slope = None
    return Entries(np.asarray(values).astype(dtype), slope)


def _within_parts(node: Node, place: int) -> tuple[Value, Index]:
    """One entry of concatenated vectors, as of a slice's starts: its part, and where in that."""
    for part in node.inputs:
        if part.token_axes:
            break
        if place < part.shape[0]:
            return part, [Entries(np.asarray(place))]
        place -= part.shape[0]
    raise Unknown(node.name)


def _operand_index(node: Node, index: Index, read: Callable[..., Entries]) -> Index:
    """For a node that only moves entries: where in its first operand those at `index` are."""
    params = node.params
    if node.name == "broadcast_in_dim":
        return [index[axis] for axis in params["broadcast_dimensions"]]
    if node.name == "transpose":
        return [index[axis] for axis in np.argsort(params["permutation"])]
    if node.name in ("reshape", "squeeze") and (moved := _without_unit_axes(node, index)):
        return moved
    if node.name == "slice" and not any(map(export.is_symbolic_dim, params["start_indices"])):
        if all(stride == 1 for stride in params["strides"] or ()):
            return _from(node, params["start_indices"], index)
    elif node.name == "dynamic_slice":
        return _from(node, [int(read(x, []).values) for x in node.inputs[1:]], index)
    elif node.name == "gather" and len(node.inputs[1].shape) == 1:  # Just one slice.
        dims, axes = params["dimension_numbers"], range(len(node.inputs[0].shape))
        starts, kept = [0 for _ in axes], iter(index)
        for i, axis in enumerate(dims.start_index_map):
            starts[axis] = int(read(node.inputs[1], [Entries(np.asarray(i))]).values)
        within = [_ZERO if axis in dims.collapsed_slice_dims else next(kept) for axis in axes]
        return _from(node, starts, within)
    raise Unknown("the sequence's length" if node.name == "dim_as_value" else node.name)


def _without_unit_axes(node: Node, index: Index) -> Index | None:
    """None unless the node only adds and drops axes of size one."""
    before, after = node.inputs[0].shape, node.outputs[0].shape
    is_permuted = node.name == "reshape" and node.params["dimensions"] is not None
    if is_permuted or [n for n in before if n != 1] != [n for n in after if n != 1]:
        return None
    kept = (i for i, size in zip(index, after, strict=True) if size != 1)
    return [_ZERO if size == 1 else next(kept) for size in before] or [_ZERO]


def _from(node: Node, starts: Sequence[int], index: Index) -> Index:
    """An index into a slice, as one into its operand."""
    sizes = node.params.get("slice_sizes", node.outputs[0].shape)
    for start, size, whole in zip(starts, sizes, node.inputs[0].shape, strict=True):
        is_static = not export.is_symbolic_dim(whole - size)
        if start and not (is_static and 0 < start <= whole - size):  # It might be clamped.
            raise Unknown(node.name)
    return [Entries(i.values + start, i.slope) for start, i in zip(starts, index, strict=True)]
