"""Prefill: a KV head's query heads, for `block_q` rows each, are the rows of one matmul.

Sequences that share a block of rows take it in turn, and each fills in its own rows.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float

from pallas_kernels.pages import Pages
from pallas_kernels.softmax import Attended
from pallas_kernels.tiles import Sequences, Tile
from pallas_kernels.tpu.attend import Queries, TileAttention
from pallas_kernels.tpu.config import TPUConfig, aligned_head_counts, prefill_units
from pallas_kernels.tpu.launch import GridStep, launch
from pallas_kernels.tpu.plan import plan
from pallas_kernels.tpu.state import PER_LANE, SoftmaxScratch
from pallas_kernels.tpu.units import Unit, loop_over_units
from pallas_kernels.variant import Variant


def prefill(
    q: Float[Array, "T Hq D"], pages: Pages, seqs: Sequences, variant: Variant, config: TPUConfig
) -> Attended:
    """Attends from the rows of `seqs`. Other rows of the result are undefined."""
    (tokens, q_heads, dim), form, block_q = q.shape, pages.format, config.block_q
    count = prefill_units(form, q_heads, block_q)
    group = q_heads // count

    def for_each_head(body: Callable[[Unit], None]) -> None:
        def iteration(units: list[Unit], _: None) -> None:
            for unit in units:
                body(unit)

        loop_over_units(count, aligned_head_counts(form)[0], iteration, None)

    def body(step: GridStep, softmax: SoftmaxScratch, stacked: Any) -> None:
        @step.for_each_tile
        def _(tile: Tile) -> None:
            @for_each_head
            def _(unit: Unit) -> None:
                # Other sequences' rows are zeroed. They could overflow the optimistic softmax,
                # and so change how this sequence's rows round.
                rows = _where_owned(tile, unit.load(step.q, group * dim), 0)
                stacked[unit.index] = jnp.concatenate(jnp.split(rows, group, axis=1))
                softmax.reset(unit.index)

            queries = Queries(stacked, 1, group, block_q)
            attention = TileAttention(tile, queries, step.stream, softmax, step.variant, config)
            buffer = attention.run()
            for_each_head(
                lambda unit: _write(attention.result(buffer, unit.index), tile, unit, step.new)
            )

    return launch(
        body,
        q,
        None,
        pages,
        plan(seqs, variant, config, tokens=tokens, tile_rows=block_q),
        variant,
        config,
        units=count,
        scratch=(
            SoftmaxScratch.types(2, count, group * block_q, form.v_head_dim),
            pltpu.VMEM((count, group * block_q, dim), q.dtype),
        ),
        name="paged_prefill",
    )


def _write(result: Any, tile: Tile, unit: Unit, refs: Any) -> None:
    """Fills in the tile's rows, for one KV head's query heads."""
    group = len(result.out) // refs.out.shape[0]
    new = jnp.concatenate(jnp.split(result.out, group), axis=1)
    out, offset = unit.columns(refs.out, new.shape[1])
    columns = slice(offset, offset + new.shape[1])
    out[:, columns] = _where_owned(tile, new, out[:, columns]).astype(out.dtype)
    if refs.lse is not None:
        merged = refs.lse[...]
        head = lax.broadcasted_iota(jnp.int32, merged.shape, 1) - unit.index * group
        for i, lse in enumerate(jnp.split(result.lse, group)):
            merged = jnp.where(head == i, PER_LANE.broadcast(lse, merged), merged)
        refs.lse[...] = _where_owned(tile, merged, refs.lse[...])


def _where_owned(tile: Tile, rows: jax.Array, others: jax.Array | int) -> jax.Array:
    """Selects in float32, since older chips cannot select between 16-bit values."""
    owned = tile.owns(tile.base_row + lax.broadcasted_iota(jnp.int32, rows.shape, 0))
    return jnp.where(owned, rows.astype(jnp.float32), jnp.float32(others)).astype(rows.dtype)
