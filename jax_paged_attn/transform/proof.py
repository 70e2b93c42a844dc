"""The proof that a model treats each token by itself, except in attention.

The model is traced with a symbol `S` for the sequence's length, so an array's shape shows its
token axis. The claim about each array is this. With no token axis, it is the same for every
sequence. With one, its row for a token comes from that token's id, position and attention results
alone, by the same function for every token. An axis of `c * S` has `c` entries in a row for each.

That holds for the arguments, and each rule here says when a primitive preserves it. Any rows may
then be packed into one sequence. A primitive with no rule is refused.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax import export

from jax_paged_attn.transform.graph import Cond, Node, Scan, Value
from jax_paged_attn.transform.refusal import Refusal

_ELEMENTWISE = """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp
    clz complex conj cos cosh digamma div eq eq_to erf erf_inv erfc exp exp2 expm1 floor fma ge gt
    imag integer_pow is_finite le le_to lgamma log log1p log2 logistic lt lt_to max min mul ne neg
    nextafter not one_minus_square or polynomial population_count pow real rem round rsqrt select_n
    shift_left shift_right_arithmetic shift_right_logical sign sin sinh sqrt square sub tan tanh xor
    bitcast_convert_type convert_element_type reduce_precision
"""
# These change an array's placement or its gradient, but not its value.
IDENTITIES = frozenset(
    {"copy", "device_put", "layout_constraint", "mesh_cast", "name", "reshard"}
    | {"sharding_constraint", "stop_gradient"}
)
# These can mix tokens only by giving a result with no token axis, or with two.
_SHOWN_BY_SHAPES = """
    broadcast_in_dim transpose squeeze stack unstack dot_general argmax argmin
    reduce reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_xor
"""
# These work along the axes that a parameter names, and on each entry of the others alone.
_ALONG = dict.fromkeys(["cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"], "axis")
_ALONG |= {"split": "axis", "top_k": "axis", "approx_top_k": "reduction_dimension"}
_ALONG |= {"concatenate": "dimension", "sort": "dimension", "rev": "dimensions"}

_OWN_ROWS = "take each token's position from the positions argument, as in table[positions]"
_MIXING = (
    "tokens may meet only in dot_product_attention: call it in place of any other attention, and "
    "write a model that mixes them otherwise as a Model"
)
_BY_LENGTH = "computes with the sequence's length, which grows as it is served", _OWN_ROWS


def prove(nodes: Iterable[Node], length: Any) -> None:
    """Raises a `Refusal` unless each of the nodes preserves the claim. `length` is the symbol."""
    faults = [(node, fault) for node in nodes if (fault := _fault(node, length))]
    if faults:
        # Code that mixes tokens often numbers them too, but mending that would not help.
        node, (cause, cure) = next((x for x in faults if x[1][1] == _MIXING), faults[0])
        raise Refusal(cause, cure, node.where)


def entries_per_token(size: Any, length: Any) -> int | None:
    """`c` for an axis of `c * length`, and otherwise None."""
    if size == length:
        return 1
    count = size // length
    return None if export.is_symbolic_dim(count) or count * length != size else int(count)


def _fault(node: Node, length: Any) -> tuple[str, str] | None:
    """A cause and its cure."""
    if isinstance(node, Scan) and export.is_symbolic_dim(node.length):
        return "scans over its tokens", _MIXING
    if isinstance(node, Scan | Cond):  # What is needed of their blocks is checked by itself.
        return None
    if not any(x.token_axes for x in node.inputs):
        return _fault_in_new_rows(node, length)
    if node.name not in _RULES:
        return (
            f"passes its tokens through {node.name}, which is not known to keep them apart",
            _OTHER_CURES.get(node.name, _MIXING),
        )
    if not all(_has_rows(x, length) for x in node.inputs if x.token_axes):
        return None  # The node that made that input is at fault.
    if not (all(_has_rows(x, length) for x in node.outputs) and _RULES[node.name](node)):
        return f"mixes or moves tokens outside attention, by {_described(node)}", _MIXING
    offsets = [node.params.get(name) for name in ("start_indices", "padding_config")]
    return _BY_LENGTH if _has_symbol(offsets) else None


def _fault_in_new_rows(node: Node, length: Any) -> tuple[str, str] | None:
    """For a node whose inputs have no token axis. If its result has one, all rows must be equal."""
    result = next((x for x in node.outputs if x.token_axes), None)
    if result is None:
        return _BY_LENGTH if _has_symbol(dict(node.params)) else None
    if node.name == "tile" and _repeats_one_row(node) and _has_rows(result, length):
        return None
    if node.name.startswith(("random_", "rng_")):
        return "draws random numbers for its tokens", "switch dropout off for serving"
    counts_along = node.params["dimension"] if node.name == "iota" else None
    if node.name not in ("broadcast_in_dim", "iota") or counts_along in result.token_axes:
        return f"numbers its own rows, by {_described(node)}", _OWN_ROWS
    if not _has_rows(result, length):
        return f"makes {result.aval.str_short()}, which is not one row for each token", _MIXING
    return None


def _repeats_one_row(tile: Node) -> bool:
    return all(tile.inputs[0].shape[axis] == 1 for axis in tile.outputs[0].token_axes)


def _has_symbol(params: Any) -> bool:
    return any(map(export.is_symbolic_dim, jax.tree.leaves(params)))


def _has_rows(x: Value, length: Any) -> bool:
    return len(x.token_axes) == 1 and bool(entries_per_token(x.shape[x.token_axes[0]], length))


def _described(node: Node) -> str:
    operands = " and ".join(x.aval.str_short() for x in node.inputs if x.shape)
    return f"{node.name}{operands and f' of {operands}'} to {node.outputs[0].aval.str_short()}"


# The rules. Some input has a token axis, and every result has exactly one.


def _along_other_axes(node: Node) -> bool:
    along = node.params[_ALONG[node.name]]
    axes = along if isinstance(along, tuple) else (along,)
    return not any(axis in x.token_axes for x in node.inputs for axis in axes)


def _keeps_whole_axis(node: Node) -> bool:
    """For slices and tiles: one as long as its operand can only start at the first token."""
    operand, result = node.inputs[0], node.outputs[0]
    return _token_sizes(operand) == _token_sizes(result)


def _token_sizes(x: Value) -> dict[int, Any]:
    return {axis: x.shape[axis] for axis in x.token_axes}


def _reshape(node: Node) -> bool:
    before, after = (math.prod(x.shape[: x.token_axes[0]]) for x in (*node.inputs, *node.outputs))
    return before == after and node.params["dimensions"] is None


def _pad(node: Node) -> bool:
    padding = node.params["padding_config"]
    return _keeps_whole_axis(node) and padding[node.outputs[0].token_axes[0]] == (0, 0, 0)


def _dynamic_update_slice(node: Node) -> bool:
    return _token_sizes(node.inputs[0]) == _token_sizes(node.inputs[1])


def _gather(node: Node) -> bool:
    operand, dims = node.inputs[0], node.params["dimension_numbers"]
    if not operand.token_axes:  # A table, with an index for each token.
        return not any(map(export.is_symbolic_dim, node.params["slice_sizes"]))
    (axis,) = operand.token_axes
    is_whole = node.params["slice_sizes"][axis] == operand.shape[axis]
    return axis in dims.operand_batching_dims or (is_whole and axis not in dims.start_index_map)


def _scatter(node: Node) -> bool:
    (operand, _, updates), dims = node.inputs, node.params["dimension_numbers"]
    (axis,) = operand.token_axes
    if axis in dims.operand_batching_dims:
        return True
    dropped = *dims.inserted_window_dims, *dims.operand_batching_dims
    windows = [i for i in range(len(operand.shape)) if i not in dropped]
    if axis not in windows or axis in dims.scatter_dims_to_operand_dims:
        return False
    return updates.shape[dims.update_window_dims[windows.index(axis)]] == operand.shape[axis]


def _convolution(node: Node) -> bool:
    (x, kernel), batch_axis = node.inputs, node.params["dimension_numbers"].lhs_spec[0]
    is_grouped = node.params["batch_group_count"] > 1
    return x.token_axes == (batch_axis,) and not kernel.token_axes and not is_grouped


def _attention(node: Node) -> bool:
    rows, options = node.inputs[:3], node.inputs[3:]
    return all(x.token_axes == (0,) for x in rows) and not any(x.token_axes for x in options)


_RULES: dict[str, Callable[[Node], bool]] = {
    **dict.fromkeys([*(_ELEMENTWISE + _SHOWN_BY_SHAPES).split(), *IDENTITIES], lambda _: True),
    **dict.fromkeys(_ALONG, _along_other_axes),
    **dict.fromkeys(["slice", "dynamic_slice", "tile"], _keeps_whole_axis),
    **dict.fromkeys(["scatter", "scatter-add", "scatter-sub", "scatter-mul"], _scatter),
    **dict.fromkeys(["scatter-max", "scatter-min"], _scatter),
    "reshape": _reshape,
    "pad": _pad,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
    "conv_general_dilated": _convolution,
    "dot_product_attention": _attention,
}
_OTHER_CURES = {
    "while": "loop over the layers with scan, or with fori_loop between Python numbers",
    "shard_map": "shard the weights over Auto or Explicit axes, and give mesh= for attention",
    "ragged_dot_general": "when serving, weight each expert's result by a one-hot gate",
}
