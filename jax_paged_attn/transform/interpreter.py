"""Runs a `Program` on a step's packed rows, as if they were one sequence."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import export, lax

from jax_paged_attn.batch import Batch
from jax_paged_attn.cache import KVCache
from jax_paged_attn.ops.attention import paged_attention
from jax_paged_attn.ops.kv import write_kv
from jax_paged_attn.transform import graph
from jax_paged_attn.transform.graph import Attention, Block, Cond, Node, Scan, Value
from jax_paged_attn.transform.program import Program
from jax_paged_attn.transform.proof import entries_per_token

Arrays = dict[Value, Any]
Caches = list[KVCache]


class Interpreter:
    """Computes `result` from `given`, and nothing that it does not need.

    `dot_general`, if there is one, multiplies the rows by the kernels of `program.projections`.
    """

    def __init__(
        self,
        program: Program,
        rows: int,
        batch: Batch | None = None,
        dot_general: Callable[..., jax.Array] | None = None,
    ) -> None:
        self._program, self._rows, self._batch = program, rows, batch
        self._dot_general, self._needed = dot_general, set[Value]()

    def run(self, result: Value, given: Arrays, caches: Caches) -> tuple[jax.Array, Caches]:
        self._needed = graph.needed_for(result, given)
        arrays, caches = self._block(self._program.block, given, caches, None)
        return arrays[result], caches

    def _block(
        self, block: Block, given: Arrays, caches: Caches, layer: Any
    ) -> tuple[Arrays, Caches]:
        """`layer` counts the iterations of the scans around the block."""
        arrays = dict(given)
        for node in graph.needed_nodes(block, self._needed):
            if isinstance(node, Attention):
                results, caches = self._attention(node, arrays, caches, layer)
            elif isinstance(node, Scan):
                results, caches = self._scan(node, arrays, caches, layer)
            elif isinstance(node, Cond):
                results, caches = self._cond(node, arrays, caches, layer)
            else:
                results = self._primitive(node, _read(arrays, node.inputs))
            pairs = zip(node.outputs, results, strict=True)
            arrays |= {value: array for value, array in pairs if value in self._needed}
        return arrays, caches

    def _primitive(self, node: Node, inputs: list[Any]) -> Sequence[Any]:
        primitive, params = node.equation.primitive, node.params
        if self._dot_general and node in self._program.projections:
            x, kernel = inputs
            options = {name: params[name] for name in ("precision", "preferred_element_type")}
            rows, axes = x.reshape(-1, len(kernel)), (((1,), (0,)), ((), ()))
            return [self._dot_general(rows, kernel, axes, **options).reshape(*x.shape[:-1], -1)]
        if any(x.token_axes for x in node.outputs):
            params = {name: self._with_rows(param) for name, param in params.items()}
        with node.equation.ctx.manager:
            results = primitive.bind(*inputs, **primitive.get_bind_params(params))
        return results if primitive.multiple_results else [results]

    def _with_rows(self, param: Any) -> Any:
        """A primitive's parameter, with the number of rows for the symbol in any shape."""
        if type(param) is tuple:
            return tuple(map(self._with_rows, param))
        if not export.is_symbolic_dim(param):
            return param
        count = entries_per_token(param, self._program.length)
        assert count is not None
        return count * self._rows

    def _attention(
        self, node: Attention, arrays: Arrays, caches: Caches, layer: Any
    ) -> tuple[Sequence[Any], Caches]:
        (q, k, v, *option_arrays), batch = _read(arrays, node.inputs), self._batch
        assert batch is not None
        q, k, v = map(_plainly_whole, (q, k, v))
        place, windows = self._program.calls[node]
        backend, wants_lse = node.site.implementation, node.outputs[1] in self._needed
        cache = write_kv(caches[place], k, v, batch, layer, backend)
        node.site.check_mods(node.where)
        options = node.site.options(option_arrays)
        options.update(layer=layer, implementation=backend)

        def attend(window: int | None) -> list[Any]:
            result: Any = paged_attention(
                q, cache, batch, sliding_window=window, return_lse=wants_lse, **options
            )
            return list(map(_typed_as, node.outputs, result if wants_lse else (result, None)))

        # A kernel's window is static, so layers that differ in theirs take different branches.
        distinct = list(dict.fromkeys(windows))
        if len(distinct) == 1:
            results = attend(*distinct)
        else:
            choice = jnp.asarray([distinct.index(window) for window in windows], jnp.int32)[layer]
            results = lax.switch(choice, [functools.partial(attend, w) for w in distinct])
        return results, [*caches[:place], cache, *caches[place + 1 :]]

    def _scan(
        self, node: Scan, arrays: Arrays, caches: Caches, layer: Any
    ) -> tuple[Sequence[Any], Caches]:
        carried = len(node.carry)
        # What each of the body's results becomes.
        targets = [*node.carry, *node.outputs[carried:]]

        def body(state: Any, scanned: Any) -> Any:
            (carry, caches), (i, slices) = state, scanned
            own = dict(zip([*node.carry, *node.slices], [*carry, *slices], strict=True))
            index = i if layer is None else layer * node.length + i
            inner, caches = self._block(node.body, arrays | own, caches, index)
            results = self._read_for(targets, inner, node.body.outputs)
            return (results[:carried], caches), results[carried:]

        (carry, caches), stacked = lax.scan(
            body,
            (self._read_for(node.carry, arrays, node.initial), caches),
            (
                np.arange(node.length, dtype=np.int32),
                self._read_for(node.slices, arrays, node.stacked),
            ),
            reverse=node.params["reverse"],
            unroll=node.params["unroll"],
        )
        return [*carry, *stacked], caches

    def _cond(
        self, node: Cond, arrays: Arrays, caches: Caches, layer: Any
    ) -> tuple[Sequence[Any], Caches]:
        def branch(block: Block, caches: Caches) -> tuple[list[Any], Caches]:
            inner, caches = self._block(block, arrays, caches, layer)
            return self._read_for(node.outputs, inner, block.outputs), caches

        (choice,) = _read(arrays, node.inputs[:1])
        return lax.switch(choice, [functools.partial(branch, x) for x in node.blocks], caches)

    def _read_for(self, targets: list[Value], arrays: Arrays, sources: list[Value]) -> list[Any]:
        """Each source's array, or None if its target is not needed."""
        return [
            _read(arrays, [source])[0] if target in self._needed else None
            for target, source in zip(targets, sources, strict=True)
        ]


def _read(arrays: Arrays, values: Iterable[Value]) -> list[Any]:
    return [arrays[x] if x.constant is None else x.constant for x in values]


def _plainly_whole(x: jax.Array) -> jax.Array:
    """An Explicit axis of one device splits nothing, but would not match an unsharded cache."""
    sharding = jax.typeof(x).sharding
    is_whole = any(sharding.spec) and sharding.is_fully_replicated
    return jax.reshard(x, sharding.update(spec=jax.P())) if is_whole else x


def _typed_as(value: Value, array: jax.Array | None) -> jax.Array | None:
    """Sharded over Explicit axes as the rest of the program expects."""
    sharding = value.aval.sharding
    is_typed = array is not None and sharding.mesh.explicit_axes
    return jax.reshard(array, sharding) if is_typed else array
