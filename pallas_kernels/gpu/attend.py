"""The loop that every GPU kernel shares: a consumer's rows against a tile's KV blocks."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.config import ROWS
from pallas_kernels.gpu.protocol.cores import MatmulOps, rows_from
from pallas_kernels.gpu.protocol.rings import Ring, iota
from pallas_kernels.softmax import LOWEST, Softmax
from pallas_kernels.variant import At, Variant


class QueryRows(NamedTuple):
    """What a consumer's rows are."""

    q: Any  # A ref to them.
    describe: Callable[[jax.Array], tuple[jax.Array, jax.Array]]  # A row's head and position.
    variant: Variant  # With `per_head` and `per_row` cut to these rows.
    per_score: Callable[[Any, Any], jax.Array] | None = None  # Loads a ref's block at some keys.


def load_per_row(ref: Any, first: jax.Array) -> jax.Array:
    """`ROWS` values, laid out as a row statistic."""
    return plgpu.load(
        ref.at[rows_from(first, ROWS)], layout=plgpu.Layout.WGMMA.reduce(1), optimized=False
    )


@dataclasses.dataclass(frozen=True)
class Consumer:
    """A warpgroup that computes `ROWS` rows for one tile and one part of the query heads."""

    index: jax.Array  # Of the tile.
    part: jax.Array
    ring: Ring
    cores: MatmulOps

    @property
    def first_row(self) -> Any:
        """Of its rows, in the tile's window."""
        return 0 if self.ring.config.shares_rows else self.cores.consumer * ROWS

    def columns(self, head: Any = 0) -> Any:
        """Those of a head's output that it computes."""
        form, config = self.ring.pages.format, self.ring.config
        width = config.out_dim(form)
        index = head * config.consumers + self.cores.consumer if config.shares_rows else head
        return pl.ds(index * width, width)

    def store_lse(self, ref: Any, lse: jax.Array) -> None:
        @pl.when(not self.ring.config.shares_rows or self.cores.consumer == 0)
        def _() -> None:
            ref[self.index, self.part, pl.ds(self.first_row, ROWS)] = lse

    def attend(self, rows: QueryRows) -> Softmax:
        ring, cores, tile = self.ring, self.cores, self.ring.tile
        form, block_kv = ring.pages.format, ring.config.block_kv
        q_for = cores.load_q(rows.q, meanwhile=ring.open)

        def attend_block(block: jax.Array, state: Softmax) -> Softmax:
            start = block * block_kv
            keys = pl.ds(pl.multiple_of(start, block_kv), block_kv)

            def at(like: jax.Array) -> At:
                row, key = iota((ROWS, block_kv), 0), iota((ROWS, block_kv), 1)
                return rows.variant.locate(At(tile.seq, *rows.describe(row), start + key), like)

            def add_values(acc: jax.Array, p: jax.Array) -> jax.Array:
                p = variant.drop(p, at(p)).astype(ring.config.dtype)
                ring.take_turn()
                return cores.add_pv(acc, p, v.at[:, self.columns()])

            k, v = ring.acquire(block)
            dots = cores.qk(q_for(block), [v, k] if form.latent else [k], meanwhile=ring.take_turn)
            variant = rows.variant.cut(per_score=lambda ref: rows.per_score(ref, keys))  # type: ignore[misc]
            logits = variant.logits(dots, at(dots))

            def masked() -> jax.Array:
                return tile.mask(logits, at(logits), variant)

            if variant.mask_mod:  # No block is clear then, and a branch would cost registers.
                visible = masked()
            else:
                visible = lax.cond(tile.needs_mask(start, block_kv), masked, lambda: logits)
            state = state.update(visible, add_values)
            ring.release(block)
            return state

        state = lax.fori_loop(*ring.blocks, attend_block, _nothing_seen(ring.config.out_dim(form)))
        ring.close()
        return state


def _nothing_seen(v_head_dim: int) -> Softmax:
    def full(shape: tuple[int, ...], value: float, layout: Any) -> jax.Array:
        return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)

    per_row = plgpu.Layout.WGMMA.reduce(1)
    acc = full((ROWS, v_head_dim), 0, plgpu.Layout.WGMMA)
    return Softmax(full((ROWS,), LOWEST, per_row), full((ROWS,), 0, per_row), acc)
