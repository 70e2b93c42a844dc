"""The loop that every GPU kernel shares: one warpgroup's query rows against a tile's KV blocks."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.config import ROWS
from pallas_kernels.gpu.protocol.matmuls import MatmulOps, rows_from
from pallas_kernels.gpu.protocol.rings import Ring, iota
from pallas_kernels.softmax import LOWEST, Softmax
from pallas_kernels.variant import At, Variant


class QueryRows(NamedTuple):
    """A consumer's `ROWS` matmul rows: tokens of one head in prefill, and heads in decode."""

    q: Any  # A ref to the queries, in global memory.
    head_and_position: Callable[[jax.Array], tuple[jax.Array, jax.Array]]  # From a row's index.
    variant: Variant  # With `per_head` and `per_row` narrowed to these rows.
    per_score: Callable[[Any, Any], jax.Array] | None = None  # Loads a ref's block at some keys.


def load_per_row(ref: Any, first: jax.Array) -> jax.Array:
    """`ROWS` values, laid out as a row statistic."""
    return plgpu.load(
        ref.at[rows_from(first, ROWS)], layout=plgpu.Layout.WGMMA.reduce(1), optimized=False
    )


@dataclasses.dataclass(frozen=True)
class Consumer:
    """A warpgroup that computes `ROWS` rows, for one tile and one slice of the query heads.

    A head slice is one query head in prefill, and up to `ROWS` heads of one KV head in decode.
    """

    index: jax.Array  # Of the tile.
    head_slice: jax.Array
    ring: Ring
    matmuls: MatmulOps

    @property
    def first_row(self) -> Any:
        """Where this consumer's rows start, counted from the tile's `base_row`."""
        return 0 if self.ring.config.shares_rows else self.matmuls.consumer * ROWS

    def columns(self, head: Any = 0) -> Any:
        """The columns of a head's output that this consumer computes."""
        form, config = self.ring.pages.format, self.ring.config
        width = config.out_dim(form)
        index = head * config.consumers + self.matmuls.consumer if config.shares_rows else head
        return pl.ds(index * width, width)

    def store_lse(self, ref: Any, lse: jax.Array) -> None:
        @pl.when(not self.ring.config.shares_rows or self.matmuls.consumer == 0)
        def _() -> None:
            ref[self.index, self.head_slice, pl.ds(self.first_row, ROWS)] = lse

    def attend(self, rows: QueryRows) -> Softmax:
        """The online softmax of `rows` over all the tile's KV blocks."""
        ring, matmuls, tile = self.ring, self.matmuls, self.ring.tile
        form, block_kv = ring.pages.format, ring.config.block_kv
        q_for = matmuls.load_q(rows.q, meanwhile=ring.open)

        def attend_block(block: jax.Array, state: Softmax) -> Softmax:
            start = block * block_kv
            keys = pl.ds(pl.multiple_of(start, block_kv), block_kv)

            def at(like: jax.Array) -> At:
                row, key = iota((ROWS, block_kv), 0), iota((ROWS, block_kv), 1)
                return rows.variant.locate(
                    At(tile.seq, *rows.head_and_position(row), start + key), like
                )

            def add_values(acc: jax.Array, p: jax.Array) -> jax.Array:
                p = variant.drop(p, at(p)).astype(ring.config.dtype)
                ring.take_turn()
                return matmuls.add_pv(acc, p, v.at[:, self.columns()])

            k, v = ring.acquire(block)
            dots = matmuls.qk(
                q_for(block), [v, k] if form.latent else [k], meanwhile=ring.take_turn
            )
            variant = rows.variant.map_arrays(per_score=lambda ref: rows.per_score(ref, keys))  # type: ignore[misc]
            logits = variant.logits(dots, at(dots))

            def masked() -> jax.Array:
                return tile.mask(logits, at(logits), variant)

            if variant.mask_mod:  # Every block is masked then, and a branch would cost registers.
                visible = masked()
            else:
                visible = lax.cond(tile.needs_mask(start, block_kv), masked, lambda: logits)
            state = state.update(visible, add_values)
            ring.release(block)
            return state

        state = lax.fori_loop(
            *ring.blocks, attend_block, _initial_softmax(ring.config.out_dim(form))
        )
        ring.close()
        return state


def _initial_softmax(v_head_dim: int) -> Softmax:
    def full(shape: tuple[int, ...], value: float, layout: Any) -> jax.Array:
        return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)

    per_row = plgpu.Layout.WGMMA.reduce(1)
    acc = full((ROWS, v_head_dim), 0, plgpu.Layout.WGMMA)
    return Softmax(full((ROWS,), LOWEST, per_row), full((ROWS,), 0, per_row), acc)
