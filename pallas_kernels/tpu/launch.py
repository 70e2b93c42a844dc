"""The `pallas_call` that decode and prefill share: one grid step per real tile."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.pages import Pages
from pallas_kernels.softmax import Attended
from pallas_kernels.tiles import Tile, Tiles
from pallas_kernels.tpu.config import Config
from pallas_kernels.tpu.fetch import PageStream, StreamScratch


class Blocked(NamedTuple):
    """An array, or its type, of which each tile sees `rows` rows."""

    array: Any
    rows: int


def launch(
    body: Callable[..., None],
    q: Blocked,
    out: Blocked,
    lse: Blocked,
    pages: Pages,
    tiles: Tiles,
    config: Config,
    *,
    block_of: Callable[[jax.Array, Tile], jax.Array],
    scratch: tuple[Any, ...],
    name: str,
) -> Attended:
    """Calls `body(tile, stream, q_ref, out_ref, lse_ref, *scratch)` for each tile in order.

    `block_of(index, tile)` picks the tile's block of Q and of the results. `lse_ref` is None
    unless the config asks for it.
    """
    results = [out, lse] if config.with_lse else [out]

    def kernel(packed: Any, table: Any, q_ref: Any, k: Any, v: Any, *refs: Any) -> None:
        out_ref, lse_ref = refs[0], refs[1] if config.with_lse else None
        ring, *rest = refs[len(results) :]
        stream = PageStream(dataclasses.replace(pages, k=k, v=v, table=table), Tiles(packed), ring)
        index = pl.program_id(0)
        pl.when(index == 0)(stream.open)
        body(stream.tiles[index], stream, q_ref, out_ref, lse_ref, *rest)

    def spec(blocked: Blocked) -> pl.BlockSpec:
        tail = blocked.array.shape[1:]
        return pl.BlockSpec(
            (blocked.rows, *tail),
            lambda i, packed, _: (block_of(i, Tiles(packed)[i]), *[0] * len(tail)),
        )

    in_hbm = pl.BlockSpec(memory_space=pl.ANY)
    outputs = pl.pallas_call(
        kernel,
        [result.array for result in results],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(jnp.maximum(tiles.count, 1),),  # The padding tile that this may run is empty.
            in_specs=[spec(q), in_hbm, in_hbm],
            out_specs=[spec(result) for result in results],
            scratch_shapes=[StreamScratch.types(pages, config.block_kv), *scratch],
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("arbitrary",),  # The stream carries over from tile to tile.
            vmem_limit_bytes=config.chip.vmem_budget,
            disable_bounds_checks=True,  # Page ids and tiles were clamped when they were made.
        ),
        interpret=_interpreter() if config.interpret else False,
        name=name,
    )(tiles.packed, pages.table, q.array, pages.k, pages.v)
    return Attended(outputs[0], outputs[1] if config.with_lse else None)


def _interpreter() -> Any:
    # By default all DMAs share one entry of the vector clock, which hides a slot refilled early.
    return pltpu.InterpretParams(detect_races=True, vector_clock_size=32)
