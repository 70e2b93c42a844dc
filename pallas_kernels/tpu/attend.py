"""The loop that decode and prefill share: one tile's queries against its KV blocks."""

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.pages import LANES, PageFormat
from pallas_kernels.softmax import LOWEST, RowStats, Softmax
from pallas_kernels.tiles import Tile
from pallas_kernels.tpu.config import Config
from pallas_kernels.tpu.fetch import PageStream
from pallas_kernels.variant import At, Variant

# Score matrices in flight fill about this many vector registers' worth of values.
_LOOKAHEAD_VALUES = 1 << 18


class LaneStats(RowStats):
    """Row statistics as `[rows, LANES]`, which keeps all but one reduction within a lane."""

    def max(self, x: jax.Array) -> jax.Array:
        return jnp.broadcast_to(x.max(axis=1, keepdims=True), (len(x), LANES))

    def partial_sum(self, x: jax.Array) -> jax.Array:
        return functools.reduce(jnp.add, (x[:, i : i + LANES] for i in range(0, x.shape[1], LANES)))

    def total(self, partial: jax.Array) -> jax.Array:
        return jnp.broadcast_to(partial.sum(axis=1, keepdims=True), partial.shape)

    def spread(self, stat: jax.Array, like: jax.Array) -> jax.Array:
        width = like.shape[1]
        return jnp.concatenate([stat] * pl.cdiv(width, LANES), axis=1)[:, :width]


PER_LANE = LaneStats()


class SoftmaxScratch(NamedTuple):
    """A `Softmax` in VMEM for each KV head."""

    max: Any
    sum: Any
    acc: Any

    @classmethod
    def types(cls, form: PageFormat, rows: int) -> "SoftmaxScratch":
        widths = LANES, LANES, form.v_head_dim
        return cls(*(pltpu.VMEM((form.kv_heads, rows, width), jnp.float32) for width in widths))

    def reset(self) -> None:
        for ref, value in zip(self, (LOWEST, 0.0, 0.0), strict=True):
            ref[...] = jnp.full(ref.shape, value, jnp.float32)

    def load(self, kv_head: int) -> Softmax:
        return Softmax(*(ref[kv_head] for ref in self))

    def store(self, kv_head: int, state: Softmax) -> None:
        for ref, value in zip(self, state, strict=True):
            ref[kv_head] = value


@dataclasses.dataclass(frozen=True)
class Queries:
    """A tile's queries, with the query heads of each KV head stacked as the rows of one matmul."""

    ref: Any  # [kv_heads, rows, head_dim]
    group: int
    split_row: Callable[[jax.Array], tuple[jax.Array, Any]]  # To (head in group, row in window).


def attend_tile(
    tile: Tile,
    queries: Queries,
    stream: PageStream,
    softmax: SoftmaxScratch,
    variant: Variant,
    config: Config,
) -> None:
    """Leaves the tile's result in `softmax`."""
    softmax.reset()

    @pl.loop(*stream.blocks(tile))
    def _(block: jax.Array) -> None:
        start = block * config.block_kv
        keys = _Block(*stream.next(tile, block), start, stream.pages.format)
        attend = functools.partial(_attend_block, tile, queries, keys, softmax, variant, config)

        @pl.when(start < tile.key_stop)  # A tile without keys has one block, an empty one.
        def _() -> None:
            masked = tile.needs_mask(start, config.block_kv)
            lax.cond(masked, lambda: attend(masked=True), lambda: attend(masked=False))


class _Block(NamedTuple):
    k_ref: Any
    v_ref: Any
    start: jax.Array
    form: PageFormat

    def k(self, head: int) -> jax.Array:
        return self.form.values(self.k_ref[:, pl.ds(head * self.form.head_dim, self.form.head_dim)])

    def v(self, head: int) -> jax.Array:
        dim = self.form.v_head_dim
        return self.form.values(self.v_ref[:, pl.ds(head * dim, dim)])


def _attend_block(
    tile: Tile,
    queries: Queries,
    block: _Block,
    softmax: SoftmaxScratch,
    variant: Variant,
    config: Config,
    *,
    masked: bool,
) -> None:
    kv_heads, rows, _ = queries.ref.shape
    dtype = jnp.promote_types(queries.ref.dtype, block.form.dtype)
    shape = rows, config.block_kv
    head_in_group, row = queries.split_row(lax.broadcasted_iota(jnp.int32, shape, 0))
    q_pos, kv_pos = tile.position + row, block.start + lax.broadcasted_iota(jnp.int32, shape, 1)

    def matmul(a: jax.Array, b: jax.Array, b_axis: int) -> jax.Array:
        dims = ((1,), (b_axis,)), ((), ())
        return lax.dot_general(
            a.astype(dtype), b.astype(dtype), dims, config.precision, jnp.float32
        )

    def logits(head: int) -> jax.Array:
        at = At(tile.seq, head * queries.group + head_in_group, q_pos, kv_pos)
        result = variant.logits(matmul(queries.ref[head], block.k(head), 1), at)
        return variant.mask(result, at, tile.kv_len) if masked else result

    def add_values(head: int, acc: jax.Array, p: jax.Array) -> jax.Array:
        v = block.v(head)
        if masked:  # In float32, since older chips cannot select between 16-bit values.
            position = block.start + lax.broadcasted_iota(jnp.int32, v.shape, 0)
            v = tile.zero_stale(v.astype(jnp.float32), position)
        return acc + matmul(p, v, 0)

    # Issuing later heads' QK before this head's PV keeps the MXU fed during the softmax.
    ahead = min(max(_LOOKAHEAD_VALUES // (rows * config.block_kv), 1), 8, kv_heads)
    pending = collections.deque(logits(head) for head in range(ahead))
    for head in range(kv_heads):
        if head + ahead < kv_heads:
            pending.append(logits(head + ahead))
        add = functools.partial(add_values, head)
        softmax.store(head, softmax.load(head).update(pending.popleft(), add, PER_LANE))
