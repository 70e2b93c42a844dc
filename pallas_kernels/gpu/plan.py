"""Shares a batch's work out among a fixed number of thread blocks, by its real lengths.

A tile is `block_q` *packed rows* of one sequence, so a block of K and V is read once for all the
query heads that use it. Packed row `r` of a KV head is token `r // group`, and that KV head's query
head number `r % group`.

A *work item* is one split of a tile's keys, for one KV head. The items are sorted by length and
dealt out like cards, but back and forth, so that the thread block that gets the longest item of one
round gets the shortest of the next. Neighbouring tiles so run at the same time, and find each
other's K and V in L2. Several degrees of splitting are dealt on trial, and the one whose busiest
thread block has the least to do is kept.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels.gpu.config import GPUConfig
from pallas_kernels.pages import pad_to_multiple
from pallas_kernels.tiles import Sequences, Tile, max_tiles, segment_of
from pallas_kernels.variant import Variant

FEWEST_KEYS = 256  # A shorter split would spend its time starting and finishing.
_TRIED_ROUNDS = 0, 1, 2, 3, 4, 6, 8  # The splits that a thread block's even share is cut into.
_PARTIAL_ROWS = 256  # For each multiprocessor: room for the float32 results of splits.
# What an item costs besides its keys, in keys: to start, and for each row that must be merged.
_ITEM_COST, _PARTIAL_ROW_COST = 128, 2


class Split(NamedTuple):
    """A tile with some or all of its keys.

    Its `row_start` and `row_stop` are packed rows, and its `base_row` is the token of the first.
    """

    tile: Tile
    parts: jax.Array  # How many splits the tile has. If several, each gives a partial result.
    first_partial: jax.Array  # The first row's place among those. Rows are `parts` places apart.


_FIELDS = len(Tile._fields) + 2


class Plan(NamedTuple):
    """The splits of one kernel, longest first. In the kernel both fields are refs."""

    splits: Int[Array, "capacity fields"]
    length: Int[Array, " 1"]

    def thread_blocks(self, config: GPUConfig) -> int:
        """How many are launched: those that the chip runs at once, if there can be work for all."""
        return min(config.thread_blocks, len(self.splits) * config.form.kv_heads)

    def items_of(self, thread_block: jax.Array, thread_blocks: int, kv_heads: int) -> jax.Array:
        """How many work items are dealt to a thread block."""
        items = self.length[0] * kv_heads
        whole_rounds = lax.div(items, jnp.int32(thread_blocks))
        one_more = _dealt(whole_rounds, thread_block, thread_blocks) < items
        return whole_rounds + one_more.astype(jnp.int32)

    def item(
        self, nth: jax.Array, thread_block: jax.Array, thread_blocks: int, kv_heads: int
    ) -> tuple[Split, jax.Array]:
        """A thread block's `nth` split, and its KV head."""
        item, heads = _dealt(nth, thread_block, thread_blocks), jnp.int32(kv_heads)
        index = lax.div(item, heads)
        *tile, parts, first_partial = (self.splits[index, field] for field in range(_FIELDS))
        return Split(Tile(*tile), parts, first_partial), lax.rem(item, heads)


def _dealt(round_: Any, thread_block: Any, thread_blocks: int) -> jax.Array:
    """The item that a thread block gets in a round."""
    place = jnp.where(round_ & 1 == 0, thread_block, thread_blocks - 1 - thread_block)
    return round_ * thread_blocks + place


class Partials(NamedTuple):
    """For each tile: the rows that have partial results, which lie in the tiles' order."""

    row_start: Int[Array, " tiles"]
    rows: Int[Array, " tiles"]  # 0 if it was not split.
    parts: Int[Array, " tiles"]
    first: Int[Array, " tiles"]


class Limits(NamedTuple):
    """Static bounds on a kernel's batches."""

    group: int  # Query heads for each KV head.
    tokens: int
    longest_query: int  # Of those that have keys.
    max_kv_len: int

    def partial_rows(self, config: GPUConfig) -> int:
        """The room for each KV head's partial results. With 0, no tile is split."""
        most_splits = self.max_kv_len // FEWEST_KEYS
        if not config.splits_keys or most_splits < 2:
            return 0
        tile_rows = min(self.longest_query * self.group, config.block_q)
        return min(
            _PARTIAL_ROWS * config.multiprocessors // config.form.kv_heads,
            self.extra_splits(config) * tile_rows,
            self.tokens * self.group * most_splits,
        )

    def extra_splits(self, config: GPUConfig) -> int:
        return max(_TRIED_ROUNDS) * config.thread_blocks // config.form.kv_heads


class Kernel(NamedTuple):
    name: str
    seqs: Sequences  # Its share of the batch.
    limits: Limits
    config: GPUConfig


@jax.named_scope("plan_tiles")
def plan_work(kernel: Kernel, variant: Variant, first_partial: int = 0) -> tuple[Plan, Partials]:
    """This kernel's partial results go from `first_partial` on."""
    _, seqs, limits, config = kernel
    tiles, real = _packed_tiles(seqs, variant, config.block_q, limits)
    first_block, stop_block = tiles.blocks(config.block_kv)
    blocks = jnp.where(real, stop_block - first_block, 0)
    rows, room = tiles.row_stop - tiles.row_start, limits.partial_rows(config)
    capacity = len(real) + (limits.extra_splits(config) if room else 0)

    counts = real.astype(jnp.int32)
    if room:
        tried = jnp.where(real, _split_counts(blocks, config), 0)
        busiest = functools.partial(_busiest, blocks, rows, config, capacity)
        fits = (_partial_rows(rows, tried) * tried).sum(axis=1) <= room
        fits &= tried.sum(axis=1) <= capacity
        counts = tried[jnp.where(fits, jax.vmap(busiest)(tried), jnp.inf).argmin()]

    rows = _partial_rows(rows, counts)
    places = first_partial + jnp.cumsum(rows * counts, dtype=jnp.int32) - rows * counts
    source, nth = _longest_first(blocks, counts, capacity)
    whole = jax.tree.map(lambda field: field[source], Split(tiles, counts, places))
    splits = jnp.stack(jax.tree.leaves(_nth_split(whole, nth, config.block_kv)), axis=1)
    plan = Plan(splits.astype(jnp.int32), counts.sum(dtype=jnp.int32)[None])
    return plan, Partials(tiles.row_start, rows, counts, places)


def _packed_tiles(
    seqs: Sequences, variant: Variant, block_q: int, limits: Limits
) -> tuple[Tile, jax.Array]:
    """Every tile at once, in row order, and a mask of the real ones."""
    group, seqs = limits.group, seqs.within(limits.tokens)
    counts = -(-seqs.q_len * group // block_q)
    ends = jnp.cumsum(counts, dtype=jnp.int32)
    index = jnp.arange(max_tiles(len(counts), limits.tokens * group, block_q, 1), dtype=jnp.int32)
    seq = segment_of(ends, index)
    sequence = jax.tree.map(lambda field: field[seq], seqs)

    row_start = sequence.first_row * group + (index - (ends - counts)[seq]) * block_q
    row_stop = jnp.minimum(row_start + block_q, (sequence.first_row + sequence.q_len) * group)
    first_token, stop_token = row_start // group, -(-row_stop // group)
    tiles = Tile.of(seq, sequence, first_token, stop_token - first_token, variant)
    return tiles._replace(row_start=row_start, row_stop=row_stop), index < ends[-1]


def _split_counts(blocks: Int[Array, " tiles"], config: GPUConfig) -> Int[Array, "tried tiles"]:
    """They round down, so that the splits do not spill over into one more round."""
    items = jnp.array(_TRIED_ROUNDS, jnp.float32)[:, None] * config.thread_blocks
    sizes = blocks.astype(jnp.float32)  # Their sum may not fit in an integer.
    counts = (items * sizes / jnp.maximum(sizes.sum() * config.form.kv_heads, 1)).astype(jnp.int32)
    return jnp.maximum(jnp.minimum(counts, blocks // (FEWEST_KEYS // config.block_kv)), 1)


def _partial_rows(rows: jax.Array, counts: jax.Array) -> jax.Array:
    return jnp.where(counts > 1, rows, 0)


def _longest_first(blocks: jax.Array, counts: jax.Array, capacity: int) -> tuple[Any, Any]:
    """For each split, its tile and its number in that tile. Past the last, both are arbitrary."""
    order = jnp.argsort(-blocks // jnp.maximum(counts, 1), stable=True).astype(jnp.int32)
    ends = jnp.cumsum(counts[order], dtype=jnp.int32)
    index = jnp.arange(capacity, dtype=jnp.int32)
    place = segment_of(ends, index)
    return order[place], index - (ends - counts[order])[place]


def _blocks_before(nth: jax.Array, blocks: jax.Array, count: jax.Array) -> jax.Array:
    """In the first `nth` of `count` splits that are as even as can be."""
    each, left_over = jnp.divmod(blocks, jnp.maximum(count, 1))
    return nth * each + jnp.minimum(nth, left_over)


def _nth_split(whole: Split, nth: jax.Array, block_kv: int) -> Split:
    tile, (first, stop) = whole.tile, whole.tile.blocks(block_kv)
    start, end = (
        (first + _blocks_before(n, stop - first, whole.parts)) * block_kv for n in (nth, nth + 1)
    )
    tile = tile._replace(
        key_start=jnp.maximum(tile.key_start, start), key_stop=jnp.minimum(tile.key_stop, end)
    )
    return Split(tile, whole.parts, whole.first_partial + nth)


def _busiest(
    blocks: jax.Array, rows: jax.Array, config: GPUConfig, capacity: int, counts: jax.Array
) -> Float[Array, ""]:
    """The most work that any thread block is dealt, in keys."""
    source, _ = _longest_first(blocks, counts, capacity)
    keys = -(-blocks // jnp.maximum(counts, 1)) * config.block_kv
    cost = keys + _ITEM_COST + _PARTIAL_ROW_COST * _partial_rows(rows, counts)
    cost = jnp.where(jnp.arange(capacity) < counts.sum(), cost[source], 0).astype(jnp.float32)
    by_item = pad_to_multiple(jnp.repeat(cost, config.form.kv_heads), 2 * config.thread_blocks)
    forth, back = by_item.reshape(-1, 2, config.thread_blocks).sum(axis=0)
    return (forth + back[::-1]).max()
