"""Split-KV decode, as in Flash-Decoding, so that a few long sequences can fill a wide chip.

Each sequence's keys are cut into splits, which are attended to in parallel and merged by their LSE.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.softmax import Attended, merge
from pallas_kernels.tiles import Sequences, Tiles, plan_decode, segment_of
from pallas_kernels.variant import Variant

_FEWEST_KEYS = 256  # A shorter split would spend its time starting and finishing.


class SplitPlan(NamedTuple):
    """Decode tiles cut into splits of about equal length.

    A split is a `Tile` with a part of the keys. Its `base_row` is the index of the tile that it
    came from, which is its row once each tile's query has been gathered.
    """

    splits: Tiles
    first: jax.Array  # For each whole tile: the index of its first split, and how many it has.
    counts: jax.Array
    max_splits: int  # Static bounds: on one tile's splits, and on the tiles that have several.
    max_split_tiles: int

    def merge(self, partial: Attended) -> tuple[jax.Array, jax.Array]:
        """From a float32 result for each split to one for each tile, summed in a fixed order."""
        assert partial.lse is not None
        out, lse = partial.out[self.first], partial.lse[self.first]
        if self.max_splits == 1:
            return out, lse
        (split_tiles,) = jnp.nonzero(
            self.counts > 1, size=self.max_split_tiles, fill_value=len(out)
        )
        nth = jnp.arange(self.max_splits)[:, None]
        real = nth < self.counts[split_tiles]
        split = jnp.where(real, self.first[split_tiles] + nth, 0)
        merged = merge(partial.out[split], jnp.where(real[..., None], partial.lse[split], -jnp.inf))
        return (
            out.at[split_tiles].set(merged[0], mode="drop"),
            lse.at[split_tiles].set(merged[1], mode="drop"),
        )


@jax.named_scope("plan_tiles")
def split_keys(tiles: Tiles, *, block_kv: int, max_kv_len: int, target: int) -> SplitPlan:
    """Cuts at block boundaries, so that no split has more than `1 / target` of all the keys."""
    fewest_blocks = -(-_FEWEST_KEYS // block_kv)
    max_splits = min(target, -(-max_kv_len // (fewest_blocks * block_kv)))
    whole = tiles.all()
    first_block, stop_block = whole.blocks(block_kv)
    blocks = stop_block - first_block
    longest = jnp.maximum(-(-blocks.sum() // target), fewest_blocks)
    counts = jnp.where(tiles.real(), jnp.maximum(-(-blocks // longest), 1), 0)
    ends = jnp.cumsum(counts, dtype=jnp.int32)

    index = jnp.arange(min(tiles.capacity * max_splits, tiles.capacity + target), dtype=jnp.int32)
    source = segment_of(ends, index)
    length = (-(-blocks // jnp.maximum(counts, 1)) * block_kv)[source]
    start = first_block[source] * block_kv + (index - (ends - counts)[source]) * length
    tile = jax.tree.map(lambda field: field[source], whole)
    splits = tile._replace(
        base_row=source,
        key_start=jnp.maximum(tile.key_start, start),
        key_stop=jnp.minimum(tile.key_stop, start + length),
    )
    max_split_tiles = min(tiles.capacity, target)
    return SplitPlan(
        Tiles.pack(splits, ends[-1]), ends - counts, counts, max_splits, max_split_tiles
    )


def split_kv_decode(
    attend: Callable[[jax.Array, Tiles], Attended],
    q: jax.Array,
    old: Attended,
    seqs: Sequences,
    variant: Variant,
    **sizes: int,
) -> Attended:
    """Split-KV decode. Writes the result for each sequence's last row into `old`.

    `attend(queries, splits)` attends from `queries[split.base_row]` to each split's keys. It leaves
    out `Variant.finish`, which is applied here, after the merge. `sizes` are for `split_keys`.
    """
    tiles = plan_decode(seqs, variant, tokens=len(q))
    rows, plan = tiles.all().row_start, split_keys(tiles, **sizes)
    out, lse = plan.merge(attend(q[rows], plan.splits))
    new = variant.map_arrays(per_head=lambda x: jnp.broadcast_to(x, lse.shape)).finish(out, lse)
    rows = jnp.where(tiles.real(), rows, len(q))

    def put(whole: jax.Array, part: jax.Array) -> jax.Array:
        return whole.at[rows].set(part.astype(whole.dtype), mode="drop")

    return jax.tree.map(put, old, new._replace(lse=None) if old.lse is None else new)
