"""A traced model that is proved fit to serve, and all that serving it needs to know."""

import collections
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_paged_attn.common.windows import widest_first
from jax_paged_attn.sharding.axis import MeshAxis
from jax_paged_attn.transform import graph
from jax_paged_attn.transform.entries import Entries, Evaluator, Unknown
from jax_paged_attn.transform.graph import Attention, Block, Cond, Node, Scan, Value
from jax_paged_attn.transform.proof import prove
from jax_paged_attn.transform.refusal import Refusal
from jax_paged_attn.transform.windows import DEFAULT_MASK_LENGTH, windows_of


class CacheSpec(NamedTuple):
    num_heads: int
    num_kv_heads: int
    head_dim: int
    v_head_dim: int
    dtype: Any
    num_layers: int | None  # Under a scan, one cache holds all its iterations.
    mesh_axis: MeshAxis | None  # If the call names one.


class PagedCall(NamedTuple):
    cache: int  # Its place among the caches.
    windows: list[int | None]  # For each layer of that cache.


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Program:
    block: Block
    length: Any  # The symbol for the sequence's length.
    weights: list[Value]
    tokens: Value
    positions: Value
    hidden: Value  # All that the logits need of a token, once it is through the last attention.
    caches: list[CacheSpec]
    calls: dict[Node, PagedCall]
    projections: dict[Node, Value]  # Each `rows @ kernel` whose kernel is used in no other way.
    max_len: int | None

    @property
    def logits(self) -> Value:
        return self.block.outputs[0]

    @property
    def cache_windows(self) -> list[int | None]:
        """For each cache, the widest window of the layers that read it."""
        windows: list[list[int | None]] = [[] for _ in self.caches]
        for call in self.calls.values():
            windows[call.cache] += call.windows
        return [widest_first(each)[0] for each in windows]

    @property
    def sliding_window(self) -> int | None:
        """The widest, if every layer has one."""
        return widest_first(self.cache_windows)[0]


def analyse(jaxpr: Any, max_len: int | None) -> Program:
    """For a jaxpr from the weights, tokens and positions of one sequence to its logits."""
    *weights, tokens, positions = arguments = [Value(aval) for aval in jaxpr.in_avals]
    block, length = graph.block_of(jaxpr, arguments), tokens.shape[1]
    needed = graph.needed_for(block.outputs[0])
    nodes = list(graph.walk(graph.needed_nodes(block, needed), needed))
    prove(nodes, length)
    _check_logits(block.outputs[0], length)

    caches: list[CacheSpec] = []
    found = list(_assign_caches(block, needed, (), caches, []))
    if not found:
        raise Refusal("has no attention to page", "have it call dot_product_attention")
    evaluator = Evaluator(positions, dict.fromkeys(weights, "params") | {tokens: "the tokens"})
    max_len = _within_tables(nodes, evaluator, max_len)
    if max_len is None and any(call.mask.shape for call, _, _ in found):
        max_len = DEFAULT_MASK_LENGTH
    calls: dict[Node, PagedCall] = {}
    for call, scans, cache in found:
        _check_rows(call, length)
        call.site.check_mods(call.where)
        calls[call] = PagedCall(cache, windows_of(call, scans, evaluator, max_len or 0))
    return Program(
        block=block,
        length=length,
        weights=weights,
        tokens=tokens,
        positions=positions,
        hidden=_narrowest_cut(block, needed, length),
        caches=caches,
        calls=calls,
        projections=_projections(nodes, set(weights)),
        max_len=max_len,
    )


def _check_logits(logits: Value, length: Any) -> None:
    if len(logits.shape) != 3 or logits.shape[:2] != (1, length) or not _is_float(logits):
        raise Refusal(
            f"returns {logits.aval.str_short()} for tokens of shape [1,S]",
            "return floating-point logits as [batch, S, vocab], or hidden states and give head=",
        )


def _check_rows(call: Attention, length: Any) -> None:
    if (rows := call.inputs[0].shape[0]) != length:
        cause = f"attends over {rows} rows for S tokens"
        raise Refusal(cause, "give attention one row for each token", call.where)


def _is_float(x: Value) -> bool:
    return jnp.issubdtype(x.aval.dtype, jnp.floating)


def _assign_caches(
    block: Block,
    needed: set[Value],
    scans: tuple[Scan, ...],
    caches: list[CacheSpec],
    spare: list[int],
) -> Iterator[tuple[Attention, tuple[Scan, ...], int]]:
    """Each call, the scans around it, and its place in `caches`, which it extends.

    A layer takes the same branch of a `cond` at every step. So the branches share their caches:
    `spare` has those of the earlier branches that this one has not taken yet.
    """
    for node in graph.needed_nodes(block, needed):
        if isinstance(node, Attention):
            spec = _cache_spec(node, scans)
            if (cache := next((i for i in spare if caches[i] == spec), None)) is None:
                cache = len(caches)
                caches.append(spec)
            else:
                spare.remove(cache)
            yield node, scans, cache
        elif isinstance(node, Scan):
            yield from _assign_caches(node.body, needed, (*scans, node), caches, [])
        elif isinstance(node, Cond):
            first = len(caches)
            for branch in node.blocks:
                yield from _assign_caches(
                    branch, needed, scans, caches, [*range(first, len(caches))]
                )


def _cache_spec(call: Attention, scans: Sequence[Scan]) -> CacheSpec:
    q, k, v = call.inputs[:3]
    return CacheSpec(
        num_heads=q.shape[1],
        num_kv_heads=k.shape[1],
        head_dim=k.shape[2],
        v_head_dim=v.shape[2],
        dtype=k.aval.dtype,
        num_layers=math.prod(scan.length for scan in scans) if scans else None,
        mesh_axis=call.site.mesh_axis,
    )


def _within_tables(nodes: list[Node], evaluator: Evaluator, max_len: int | None) -> int | None:
    """The longest sequence to serve. JAX would read past a table of positions with no error."""
    ends = {node: end for node in nodes if (end := _first_past_table(node, evaluator))}
    if not ends:
        return max_len
    node = min(ends, key=ends.__getitem__)
    if max_len is not None and max_len > ends[node]:
        cause = f"has a table for {ends[node]} positions, but max_model_len is {max_len}"
        raise Refusal(cause, "lower that, or leave it out", node.where)
    return max_len or ends[node]


def _first_past_table(node: Node, evaluator: Evaluator) -> int | None:
    """For a lookup by position, the first position that the table lacks."""
    if node.name != "gather" or node.params["mode"] == lax.GatherScatterMode.CLIP:
        return None
    (table, indices), axes = node.inputs, node.params["dimension_numbers"].start_index_map
    if table.token_axes or not indices.token_axes or len(axes) != 1:
        return None
    rows = table.shape[axes[0]]
    positions, first = Entries(np.arange(rows + 1, dtype=np.int32), 1), Entries(np.asarray(0))
    index = [positions if i in indices.token_axes else first for i in range(len(indices.shape))]
    try:
        past = np.flatnonzero(evaluator.at(indices, index, {}).values >= rows)
    except Unknown:  # As for the tokens' own embeddings.
        return None
    return int(past[0]) if past.size else None


def _narrowest_cut(block: Block, needed: set[Value], length: Any) -> Value:
    """The narrowest array after the last attention that alone carries a token to the logits.

    What follows it is computed only for the rows that are sampled.
    """
    frontier, cuts = {block.outputs[0]}, [block.outputs[0]]
    for node in reversed(graph.needed_nodes(block, needed)):
        if any(isinstance(inner, Attention) for inner in graph.walk([node], needed)):
            break
        frontier.difference_update(node.outputs)
        frontier.update(x for x in node.inputs if x.token_axes and x in needed)
        if len(frontier) == 1:
            cuts += [x for x in frontier if length in x.shape and _is_float(x)]
    return min(reversed(cuts), key=lambda x: math.prod(n for n in x.shape if n != length))


def _projections(nodes: list[Node], weights: set[Value]) -> dict[Node, Value]:
    found = {node: node.inputs[1] for node in nodes if _is_projection(node, weights)}
    uses = collections.Counter(x for node in nodes if node not in found for x in node.inputs)
    return {node: kernel for node, kernel in found.items() if not uses[kernel]}


def _is_projection(node: Node, weights: set[Value]) -> bool:
    if node.name != "dot_general":
        return False
    x, kernel = node.inputs
    is_matrix = kernel in weights and len(kernel.shape) == 2 and kernel.aval.dtype == jnp.float32
    last_by_first = ((len(x.shape) - 1,), (0,)), ((), ())
    return is_matrix and node.params["dimension_numbers"] == last_by_first
