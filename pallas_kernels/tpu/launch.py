"""The `pallas_call` that decode and prefill share: a grid step for each block of rows in use.

Q is read and the output written where they lie, with the heads side by side.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float

from pallas_kernels.pages import LANES, Pages, by_head_in_blocks, pad_to_multiple
from pallas_kernels.softmax import Attended
from pallas_kernels.tiles import Tile, Tiles
from pallas_kernels.tpu.config import SUBLANES, Chip, TPUConfig
from pallas_kernels.tpu.fetch import PageStream, StreamScratch
from pallas_kernels.tpu.plan import GridPlan
from pallas_kernels.variant import Variant

IN_HBM = pl.BlockSpec(memory_space=pl.ANY)


class GridStep(NamedTuple):
    """What a kernel has in a grid step. The refs hold `block_q` rows."""

    q: Any
    old: Any  # An `Attended` of the results so far, if the kernel was given any.
    new: Any
    variant: Variant  # With `per_head` as [units, heads, LANES], and `per_row` as [rows, LANES].
    stream: PageStream
    tile_range: tuple[jax.Array, jax.Array]

    def for_each_tile(self, body: Callable[[Tile], None]) -> None:
        pl.loop(*self.tile_range)(lambda index: body(self.stream.tiles[index]))


def launch(
    body: Callable[..., None],
    q: Float[Array, "T Hq D"],
    old: Attended | None,
    pages: Pages,
    planned: tuple[Tiles, GridPlan],
    variant: Variant,
    config: TPUConfig,
    *,
    units: int,
    scratch: tuple[Any, ...],
    name: str,
    by_head: bool = False,
) -> Attended:
    """Calls `body(step, *scratch)` in each grid step. Row blocks with no step keep `old`'s rows.

    With `by_head`, Q and the output keep an axis for their heads.
    """
    (tokens, q_heads, _), v_dim = q.shape, pages.format.v_head_dim
    tiles, steps = planned

    def as_blocks(x: jax.Array) -> jax.Array:
        return pad_to_multiple(x if by_head else x.reshape(tokens, -1), config.block_q)

    flat = as_blocks(q)
    out_row = (q_heads, v_dim) if by_head else (q_heads * v_dim,)
    results = [jax.ShapeDtypeStruct((len(flat), *out_row), config.out_dtype)]
    if config.with_lse:
        results.append(jax.ShapeDtypeStruct((len(flat), q_heads), jnp.float32))
    if old is not None:
        old = jax.tree.map(as_blocks, old if config.with_lse else old._replace(lse=None))

    variant = _in_kernel_layout(variant, units, config)
    variant_specs = variant.map_arrays(
        per_head=lambda _: pl.BlockSpec(memory_space=pltpu.VMEM),
        per_row=lambda x: _rows_of(x, config),
        per_score=lambda _: IN_HBM,
    )

    def kernel(
        steps: GridPlan,
        tiles: Tiles,
        table: Any,
        pools: Any,
        variant: Variant,
        q: Any,
        old: Any,
        *refs: Any,
    ) -> None:
        new = Attended(refs[0], refs[1] if config.with_lse else None)
        ring, *rest = refs[len(results) :]
        core, nth = pl.program_id(0), pl.program_id(1)
        first, stop = steps.tiles_of_core(core)
        in_hbm = dataclasses.replace(pages, k=pools[0], v=pools[1], table=table)
        stream = PageStream(
            in_hbm, variant.per_score, tiles, stop, ring, unroll=not config.interpret
        )
        pl.when(nth == 0)(lambda: stream.open(first))
        index, is_real = steps.locate(core, nth)
        step = GridStep(
            q, old, new, variant.map_arrays(per_score=None), stream, steps.tiles_of_step(index)
        )
        pl.when(is_real)(lambda: body(step, *rest))

    rows_of = functools.partial(_rows_of, config=config)
    scalars, pools = (steps, tiles, pages.table), (pages.k, pages.v)
    before_old = len(jax.tree.leaves((scalars, pools, variant, flat)))
    out, *lse = pl.pallas_call(
        kernel,
        results,
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(scalars),
            grid=(steps.cores, steps.most_steps[0]),
            in_specs=[(IN_HBM, IN_HBM), variant_specs, rows_of(flat), jax.tree.map(rows_of, old)],
            out_specs=[rows_of(x) for x in results],
            scratch_shapes=[StreamScratch.types(pages, variant.per_score, config), *scratch],
        ),
        input_output_aliases={before_old + i: i for i in range(len(jax.tree.leaves(old)))},
        name=name,
        # The stream carries over from one of a core's steps to the next.
        **call_options(config.chip, ("parallel", "arbitrary"), interpret=config.interpret),
    )(*scalars, pools, variant, flat, old)
    return Attended(out[:tokens].reshape(tokens, q_heads, -1), lse[0][:tokens] if lse else None)


def _rows_of(x: Any, config: TPUConfig) -> pl.BlockSpec:
    """The `BlockSpec` that gives each grid step its block of rows."""
    return pl.BlockSpec(
        (config.block_q, *x.shape[1:]),
        lambda core, nth, steps, *_: (steps.block[steps.locate(core, nth)[0]], *[0] * (x.ndim - 1)),
    )


def _in_kernel_layout(variant: Variant, units: int, config: TPUConfig) -> Variant:
    def in_every_lane(x: jax.Array) -> jax.Array:
        return jnp.broadcast_to(x[..., None], (*x.shape, LANES))

    return variant.map_arrays(
        per_head=lambda x: in_every_lane(pad_to_multiple(x.reshape(units, -1), SUBLANES, 1)),
        per_row=lambda x: in_every_lane(pad_to_multiple(x, config.block_q)),
        per_score=lambda x: by_head_in_blocks(x, config.block_q, config.block_kv),
    )


def call_options(chip: Chip, semantics: tuple[Any, ...], *, interpret: bool) -> dict[str, Any]:
    """What every kernel passes to `pallas_call`."""
    compiler = pltpu.CompilerParams(
        dimension_semantics=semantics,
        vmem_limit_bytes=chip.vmem_budget,
        disable_bounds_checks=True,  # Page ids, slots and tiles were clamped when they were made.
    )
    # By default all DMAs share one entry of the vector clock, which hides a slot refilled early.
    checks = pltpu.InterpretParams(
        detect_races=True,
        vector_clock_size=32,
        num_cores_or_threads=chip.cores if "parallel" in semantics else 1,
    )
    return {"compiler_params": compiler, "interpret": interpret and checks}
