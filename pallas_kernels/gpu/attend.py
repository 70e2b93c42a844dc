"""The kernel that decode and prefill share.

A lone consumer warpgroup fetches its own KV blocks, and leaves room for a second thread block on
the multiprocessor. Two consumers share their blocks, and a third warpgroup fetches for them.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.config import ROW_TILE, ROWS, Config
from pallas_kernels.gpu.protocol import PageRing, RingScratch, RowScratch, iota, tensor_cores
from pallas_kernels.pages import Pages
from pallas_kernels.softmax import LOWEST, Attended, Softmax
from pallas_kernels.tiles import Tile, Tiles
from pallas_kernels.variant import At, Variant

# Three warpgroups start with 168 registers a thread. The producer hands most of its own over.
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 40, 232


class Rows(NamedTuple):
    """One consumer's share of a tile: `ROWS` rows of one head's columns of Q and the output."""

    column: jax.Array  # In heads.
    q_row: jax.Array
    out_row: jax.Array
    count: jax.Array  # How many rows, from the first, need to be stored.
    describe: Callable[[jax.Array], tuple[jax.Array, jax.Array]]  # A row's head and position.


def launch(
    q: jax.Array,
    pages: Pages,
    tiles: Tiles,
    variant: Variant,
    config: Config,
    *,
    parts_per_kv_head: int,
    rows_of: Callable[[jax.Array, Tile, jax.Array, jax.Array], Rows],
    q_rows: int,
    out_rows: int,
    name: str,
) -> Attended:
    """Runs a thread block for each tile and each part of the query heads.

    `q` is `[rows, heads * head_dim]`, and the output `[out_rows, heads * v_head_dim]`. A consumer
    copies `q_rows` rows of Q from where `rows_of(tile index, tile, part, consumer)` says. The LSE
    comes back as `[tiles, parts, block_q]`.
    """
    form = pages.format
    grid = tiles.capacity, form.kv_heads * parts_per_kv_head

    def kernel(
        q_ref: Any, k: Any, v: Any, table: Any, packed: Any, out: Any, *lse: Any,
        ring_scratch: RingScratch, own: RowScratch,
    ) -> None:  # fmt: skip
        index, part, role = (lax.axis_index(axis) for axis in ("tile", "part", "warpgroup"))

        def consume(ring: PageRing) -> None:
            rows = rows_of(index, ring.tile, part, role)
            window = pl.ds(pl.multiple_of(rows.q_row, ROW_TILE), q_rows)
            queries = own.load_q(role, q_ref.at[window, _columns(rows, form.head_dim)])
            state = _attend(queries, rows, ring, role, variant)
            target = out.at[:, _columns(rows, form.v_head_dim)]
            own.store_out(role, state.output(), target, rows.out_row, rows.count)
            for ref in lse:
                ref[index, part, pl.ds(role * ROWS, ROWS)] = state.lse()

        @pl.when(index < Tiles(packed).count)  # Thread blocks of padding tiles exit at once.
        def _() -> None:
            kv_head = lax.div(part, jnp.int32(parts_per_kv_head))
            in_gmem = dataclasses.replace(pages, k=k, v=v, table=table)
            ring = PageRing(in_gmem, Tiles(packed)[index], kv_head, ring_scratch, config)
            _take_roles(role, ring, consume)

    out_width = q.shape[1] // form.head_dim * form.v_head_dim
    out_types = [jax.ShapeDtypeStruct((out_rows, out_width), q.dtype)]
    if config.with_lse:
        out_types.append(jax.ShapeDtypeStruct((*grid, config.block_q), jnp.float32))
    out, *lse = plgpu.kernel(
        kernel,
        out_type=out_types,
        scratch_types={
            "ring_scratch": RingScratch.types(form, config),
            "own": RowScratch.types(form, config),
        },
        grid=grid,
        grid_names=("tile", "part"),
        num_threads=config.consumers + config.has_producer,
        thread_name="warpgroup",
        compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if config.interpret else None,
        kernel_name=name,
    )(q, pages.k, pages.v, pages.table, tiles.packed)
    return Attended(out, lse[0] if lse else None)


def _take_roles(role: jax.Array, ring: PageRing, consume: Callable[[PageRing], None]) -> None:
    first, stop = ring.blocks
    if not ring.config.has_producer:
        pl.loop(first, jnp.minimum(first + ring.config.stages, stop))(ring.fill)
        consume(ring)
        return

    def consumer() -> None:
        plgpu.set_max_registers(_CONSUMER_REGISTERS, action="increase")
        consume(ring)

    def producer() -> None:
        plgpu.set_max_registers(_PRODUCER_REGISTERS, action="decrease")
        pl.loop(first, stop)(ring.fill)

    lax.cond(role < ring.config.consumers, consumer, producer)


def _columns(rows: Rows, dim: int) -> Any:
    return pl.ds(rows.column * dim, dim)


def _attend(q: Any, rows: Rows, ring: PageRing, consumer: jax.Array, variant: Variant) -> Softmax:
    tile, block_kv, cores = ring.tile, ring.config.block_kv, tensor_cores(ring.config)

    def attend_block(block: jax.Array, state: Softmax) -> Softmax:
        start = block * block_kv

        def at() -> At:
            row, key = iota((ROWS, block_kv), 0), iota((ROWS, block_kv), 1)
            return At(tile.seq, *rows.describe(row), start + key)

        logits = variant.logits(cores.qk(q, ring.keys(block)), at())
        logits = lax.cond(
            tile.needs_mask(start, block_kv),
            lambda: variant.mask(logits, at(), tile.kv_len),
            lambda: logits,
        )
        # V is awaited before the softmax, while few registers are live for its cleaning.
        v = ring.values(block, consumer)
        state = state.update(logits, lambda acc, p: cores.add_pv(acc, p, v))
        ring.release(block)
        return state

    def full(shape: tuple[int, ...], value: float, layout: Any) -> jax.Array:
        return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)

    per_row = plgpu.Layout.WGMMA.reduce(1)
    acc = full((ROWS, ring.pages.format.v_head_dim), 0, plgpu.Layout.WGMMA)
    start = Softmax(full((ROWS,), LOWEST, per_row), full((ROWS,), 0, per_row), acc)
    return lax.fori_loop(*ring.blocks, attend_block, start)
