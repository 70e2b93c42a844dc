"""The kernel that merges the partial results of split tiles. Other rows cost it nothing."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Int

from pallas_kernels.gpu.config import GPUConfig
from pallas_kernels.gpu.launch import update_in_place
from pallas_kernels.gpu.plan import Partials
from pallas_kernels.gpu.registers import RowLayout
from pallas_kernels.gpu.rows import PackedRows, QuerySizes, Results
from pallas_kernels.pages import round_up
from pallas_kernels.softmax import LOWEST, PER_ROW, Softmax
from pallas_kernels.tiles import segment_of
from pallas_kernels.variant import LOG2_E, Variant

_BLOCKS_PER_MULTIPROCESSOR = 4
_LOADED_AT_ONCE = 64  # Floats of partial results in each thread, so that their latencies overlap.


class SplitRows(NamedTuple):
    """The packed rows that have partial results, in groups that one thread block takes together."""

    row: Int[Array, " rows"]  # -1 past the last.
    first: Int[Array, " rows"]  # Its first partial result, and how many follow on from that.
    parts: Int[Array, " rows"]
    most: Int[Array, " groups"]  # The largest `parts` in each group.
    groups: Int[Array, " 1"]


def merge(
    results: Results, partials: Partials, variant: Variant, sizes: QuerySizes, config: GPUConfig
) -> Results:
    """Sums in a fixed order, and then applies `Variant.finish`."""
    room, width = results.partial_out.shape
    layout = RowLayout.contiguous(width, 4, config.interpret)
    together = layout.fewest_rows
    most_rows = min(room // sizes.kv_heads // 2, sizes.tokens * sizes.group)
    listed = _list_rows(partials, round_up(max(most_rows, 1), together), together)
    thread_blocks = min(
        _BLOCKS_PER_MULTIPROCESSOR * config.multiprocessors, len(listed.most) * sizes.kv_heads
    )

    def kernel(results: Results, inputs: Any) -> None:
        partial, listed, variant = inputs

        @pl.loop(lax.axis_index("block"), listed.groups[0] * sizes.kv_heads, step=thread_blocks)
        def _(item: jax.Array) -> None:
            group, kv_head = (op(item, jnp.int32(sizes.kv_heads)) for op in (lax.div, lax.rem))
            index = group * together + layout.iota((together,))
            row, first, parts = (layout.gather(ref, index) for ref in listed[:3])
            rows = PackedRows(jnp.maximum(row, 0), row >= 0, kv_head, sizes, layout)
            softmax = _combine(partial, rows, first, parts, listed.most[group])
            out, lse = rows.options(variant).finish(softmax.output(), softmax.lse())
            rows.store(results.out, rows.in_q, out)
            if results.lse is not None:
                assert lse is not None
                rows.store(results.lse, rows.in_q, lse)

    heads = variant.per_head
    finishing = Variant(1.0, per_head=type(heads)(sink=heads.sink, out_factor=heads.out_factor))
    return update_in_place(
        kernel,
        results._replace(partial_out=None, partial_lse=None),
        (results._replace(out=None, lse=None), listed, finishing),
        grid=(thread_blocks,),
        grid_names=("block",),
        interpret=config.interpret,
        kernel_name="paged_merge",
    )


@jax.named_scope("plan_tiles")
def _list_rows(partials: Partials, capacity: int, together: int) -> SplitRows:
    ends = jnp.cumsum(partials.rows, dtype=jnp.int32)
    index = jnp.arange(capacity, dtype=jnp.int32)
    tile, real = segment_of(ends, index), index < ends[-1]
    nth = index - (ends - partials.rows)[tile]
    # The last group's spare rows repeat the very first row, whose results exist.
    tile, nth = jnp.where(real, tile, tile[0]), jnp.where(real, nth, 0)
    parts = jnp.where(real, partials.parts[tile], 1)
    return SplitRows(
        row=jnp.where(real, partials.row_start[tile] + nth, -1),
        first=partials.first[tile] + nth * parts,
        parts=parts,
        most=parts.reshape(-1, together).max(axis=1),
        groups=-(-ends[-1:] // together),
    )


def _combine(
    partial: Results, rows: PackedRows, first: jax.Array, parts: jax.Array, most: jax.Array
) -> Softmax:
    """An online softmax, with each split's LSE as a logit and its output as the value."""
    layout, shape = rows.layout, (len(first), partial.partial_out.shape[1])
    at_once = min(max(_LOADED_AT_ONCE * 128 // math.prod(shape), 2), 8)

    def load(nth: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A row with fewer splits reads its last again, with no weight."""
        place = (first + jnp.minimum(nth, parts - 1)) * rows.sizes.kv_heads + rows.kv_head
        lse, out = (layout.gather(ref, place) for ref in (partial.partial_lse, partial.partial_out))
        return jnp.where(nth < parts, lse * LOG2_E, -jnp.inf), out

    def add(trip: jax.Array, state: Softmax) -> Softmax:
        logits, outs = zip(*(load(trip * at_once + i) for i in range(at_once)), strict=True)
        top = state.max
        for logit in logits:
            top = jnp.maximum(top, logit)
        decay = jnp.exp2(state.max - top)
        total, acc = state.sum * decay, state.acc * PER_ROW.broadcast(decay, state.acc)
        for logit, out in zip(logits, outs, strict=True):
            weight = jnp.exp2(logit - top)
            # A split in which the row sees no key may hold NaN, from a key that other rows see.
            out = jnp.where(PER_ROW.broadcast(logit, out) == -jnp.inf, 0, out)
            total, acc = total + weight, acc + out * PER_ROW.broadcast(weight, out)
        return Softmax(top, total, acc)

    nothing = Softmax(
        layout.full(shape[:1], LOWEST), layout.full(shape[:1], 0), layout.full(shape, 0)
    )
    return lax.fori_loop(0, lax.div(most + (at_once - 1), jnp.int32(at_once)), add, nothing)
