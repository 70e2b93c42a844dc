"""The loop that every GPU kernel shares: a consumer's rows against a tile's KV blocks."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.config import ROWS
from pallas_kernels.gpu.protocol.cores import Cores
from pallas_kernels.gpu.protocol.rings import Ring, iota
from pallas_kernels.softmax import LOWEST, Softmax
from pallas_kernels.variant import At, Variant

Describe = Callable[[jax.Array], tuple[jax.Array, jax.Array]]  # A row's head and position.


@dataclasses.dataclass(frozen=True)
class Consumer:
    """A warpgroup that computes `ROWS` rows for one tile and one part of the query heads."""

    index: jax.Array  # Of the tile.
    part: jax.Array
    ring: Ring
    cores: Cores

    def attend(self, source: Any, describe: Describe, variant: Variant) -> Softmax:
        ring, cores, tile = self.ring, self.cores, self.ring.tile
        form, block_kv = ring.pages.format, ring.config.block_kv
        q = cores.load_q(source, meanwhile=ring.open)

        def attend_block(block: jax.Array, state: Softmax) -> Softmax:
            start = block * block_kv

            def at() -> At:
                row, key = iota((ROWS, block_kv), 0), iota((ROWS, block_kv), 1)
                return At(tile.seq, *describe(row), start + key)

            def add_values(acc: jax.Array, p: jax.Array) -> jax.Array:
                p = p.astype(form.dtype)
                ring.take_turn()
                return cores.add_pv(acc, p, v)

            k, v = ring.acquire(block)
            logits = variant.logits(cores.qk(q, k, meanwhile=ring.take_turn), at())
            logits = lax.cond(
                tile.needs_mask(start, block_kv),
                lambda: variant.mask(logits, at(), tile.kv_len),
                lambda: logits,
            )
            state = state.update(logits, add_values)
            ring.release(block)
            return state

        state = lax.fori_loop(*ring.blocks, attend_block, _nothing_seen(form.v_head_dim))
        ring.close()
        return state


def _nothing_seen(v_head_dim: int) -> Softmax:
    def full(shape: tuple[int, ...], value: float, layout: Any) -> jax.Array:
        return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)

    per_row = plgpu.Layout.WGMMA.reduce(1)
    acc = full((ROWS, v_head_dim), 0, plgpu.Layout.WGMMA)
    return Softmax(full((ROWS,), LOWEST, per_row), full((ROWS,), 0, per_row), acc)
