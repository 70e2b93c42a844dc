"""What the two backward kernels share: their grid, their warpgroups' roles and their stores."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Int

from pallas_kernels.gpu.backward.config import KernelConfig
from pallas_kernels.gpu.backward.plan import Block, HeldTile
from pallas_kernels.gpu.backward.positions import Positions
from pallas_kernels.gpu.config import ROW_TILE, ROWS
from pallas_kernels.gpu.launch import specialise, update_in_place
from pallas_kernels.gpu.protocol import backward_rings
from pallas_kernels.gpu.protocol.backward_matmuls import BackwardMatmuls, matmuls_type
from pallas_kernels.gpu.protocol.backward_rings import BackwardMemory, BackwardRing, Streamed
from pallas_kernels.gpu.protocol.memory import unhoisted
from pallas_kernels.gpu.registers import RowLayout
from pallas_kernels.variant import Variant

T = TypeVar("T")
_PRODUCER_REGISTERS = 24
_PER_LANE = 8  # Values of 16 bits in the widest store.


class Operands(NamedTuple):
    """What both kernels read. Inside a kernel these are refs."""

    queries: tuple[Any, Any]  # Q and dO, as [T, Hq * dim].
    keys: tuple[Any, Any]  # K and V, as [S, Hkv * dim] or wider.
    statistics: Any  # [Hq, STATISTICS, T]
    variant: Variant


def aligned(first_row: jax.Array, count: int) -> Any:
    return pl.ds(pl.multiple_of(first_row, ROW_TILE), count)  # Rule 4.


def head_rows(refs: Sequence[Any], rows: Any, head: jax.Array, config: KernelConfig) -> list[Any]:
    """One head's part of a pair of arrays."""
    return [x.at[rows, pl.ds(head * dim, dim)] for x, dim in zip(refs, config.dims, strict=True)]


@dataclasses.dataclass(frozen=True)
class Warpgroup:
    """One of a thread block's warpgroups. The block has a tile of one of `heads` heads."""

    index: jax.Array
    tile: HeldTile
    reload_tile: Callable[[], HeldTile]
    head: jax.Array
    heads: int
    memory: BackwardMemory
    config: KernelConfig

    @property
    def first_row(self) -> jax.Array:
        return self.tile.base_row + self.index * ROWS

    @property
    def layout(self) -> RowLayout:
        return RowLayout.of_matmuls(self.config.interpret)

    def positions(self, block: Block) -> Positions:
        return Positions(self.tile.base_position + self.index * ROWS, block)

    def run(
        self,
        held: Sequence[Any],
        source: Callable[[jax.Array], Streamed],
        steps: jax.Array,
        consume: Callable[[BackwardRing, BackwardMatmuls], None],
    ) -> None:
        """Streams `steps` blocks from `source`. A consumer gets its rows, and calls `consume`."""
        config = self.config
        ring = backward_rings.ring_type(config)(source, steps, self.index, self.memory, config)

        def consumer() -> None:
            ring.open(head_rows(held, aligned(self.first_row, ROWS), self.head, config))
            consume(ring, matmuls_type(config)(self.memory, self.index, self.tile, config))

        if isinstance(ring, backward_rings.SharedBackwardRing):
            specialise(self.index < config.consumers, consumer, ring.produce, _PRODUCER_REGISTERS)
        else:
            consumer()

    def fold(
        self, add: Callable[[bool, jax.Array, T], T], sums: T, variant: Variant, repeats: int = 1
    ) -> T:
        """`sums = add(masked, step, sums)` for each step. A block has `repeats` steps."""
        masked, steps = self.tile.masked * repeats, self.tile.blocks * repeats
        sums = lax.fori_loop(0, masked, functools.partial(add, True), sums)
        if variant.mask_mod:  # Every block is masked then.
            return sums
        return lax.fori_loop(masked, steps, functools.partial(add, False), sums)

    def store(self, matmuls: BackwardMatmuls, which: int, gradient: jax.Array, out: Any) -> None:
        """The gradient of this consumer's rows of a held array, into `[rows * heads, dim]`."""
        layout = self.layout
        if self.config.arch.wgmma:  # With mma, its addresses would be spilled around the loops.
            layout = RowLayout.contiguous(gradient.shape[1], _PER_LANE, self.config.interpret)
            gradient = matmuls.relayout(which, gradient, layout)
        rows, is_own = self._rows(layout)
        places = jnp.where(is_own, rows * self.heads + self.head, -1)
        layout.scatter(out, places, gradient)

    def store_per_row(self, values: jax.Array, out: Any) -> None:
        """A value for each of this consumer's rows, into `[heads * rows]`."""
        rows, is_own = self._rows(self.layout)
        places = self.head * (out.shape[0] // self.heads) + rows
        self.layout.scatter(out, jnp.where(is_own, places, -1), values)

    def _rows(self, layout: RowLayout) -> tuple[jax.Array, jax.Array]:
        """The plan is read again, so that the loops need not keep its rows in registers."""
        tile = self.reload_tile()
        rows = layout.arange(tile.base_row + self.index * ROWS, ROWS)
        return rows, tile.owns(rows)


def launch(
    body: Callable[[Warpgroup, Operands, T], None],
    operands: Operands,
    out_types: T,
    plan: Int[Array, "tiles fields"],
    config: KernelConfig,
    *,
    heads: int,
    heads_per_pass: int,
    streams_queries: bool,
    name: str,
) -> T:
    """Calls `body(warpgroup, operands, outs)`, on refs, for each head of each real tile.

    Thread blocks start in the order of the tiles, for `heads_per_pass` heads and then for the next.
    """
    tiles = len(plan)

    def kernel(outs: T, inputs: Any, **scratch: Any) -> None:
        (plan, operands), warpgroup = inputs, lax.axis_index("warpgroup")
        item, part = _divmod(lax.axis_index("block"), heads_per_pass)
        pass_, index = _divmod(item, tiles)
        tile, head = HeldTile.load(plan, index), pass_ * heads_per_pass + part

        def reload_tile() -> HeldTile:
            return HeldTile.load(plan, unhoisted(index, tile.blocks))

        memory = BackwardMemory(**scratch)
        own = Warpgroup(warpgroup, tile, reload_tile, head, heads, memory, config)
        # Thread blocks of padding tiles exit at once.
        pl.when(tile.row_start < tile.row_stop)(lambda: body(own, operands, outs))

    return update_in_place(
        kernel,
        out_types,
        (plan, operands),
        scratch_types=backward_rings.scratch_types(config, streams_queries=streams_queries),
        grid=(tiles * heads,),
        grid_names=("block",),
        num_threads=config.consumers + config.has_producer,
        thread_name="warpgroup",
        interpret=config.interpret,
        kernel_name=name,
    )


def _divmod(x: jax.Array, by: int) -> tuple[jax.Array, jax.Array]:
    return lax.div(x, jnp.int32(by)), lax.rem(x, jnp.int32(by))
