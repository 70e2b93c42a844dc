"""Decode tiles cut along their keys, so that a few long sequences can fill a wide chip."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.softmax import Attended, merge
from pallas_kernels.tiles import Sequences, Tiles, plan_decode, segment_of
from pallas_kernels.variant import Variant

_FEWEST_KEYS = 256  # A shorter piece would spend its time starting and finishing.


class Splits(NamedTuple):
    """Pieces of about equal length. Each piece's `window` is the index of its whole tile."""

    pieces: Tiles
    first: jax.Array  # For each whole tile: its first piece, and how many it has.
    counts: jax.Array
    most_pieces: int  # Static bounds: on one tile's pieces, and on the tiles that have several.
    most_split: int

    def merge(self, partial: Attended) -> tuple[jax.Array, jax.Array]:
        """From a float32 result for each piece to one for each tile, in a fixed order."""
        assert partial.lse is not None
        out, lse = partial.out[self.first], partial.lse[self.first]
        if self.most_pieces == 1:
            return out, lse
        (split,) = jnp.nonzero(self.counts > 1, size=self.most_split, fill_value=len(out))
        nth = jnp.arange(self.most_pieces)[:, None]
        real = nth < self.counts[split]
        piece = jnp.where(real, self.first[split] + nth, 0)
        merged = merge(partial.out[piece], jnp.where(real[..., None], partial.lse[piece], -jnp.inf))
        return (
            out.at[split].set(merged[0], mode="drop"),
            lse.at[split].set(merged[1], mode="drop"),
        )


@jax.named_scope("plan_tiles")
def split_keys(tiles: Tiles, *, block_kv: int, max_kv_len: int, target: int) -> Splits:
    """Cuts at block boundaries, so that no piece has more than `1 / target` of all the keys."""
    fewest_blocks = -(-_FEWEST_KEYS // block_kv)
    most_pieces = min(target, -(-max_kv_len // (fewest_blocks * block_kv)))
    whole = tiles.all()
    first_block, stop_block = whole.blocks(block_kv)
    blocks = stop_block - first_block
    longest = jnp.maximum(-(-blocks.sum() // target), fewest_blocks)
    counts = jnp.where(tiles.real(), jnp.maximum(-(-blocks // longest), 1), 0)
    ends = jnp.cumsum(counts, dtype=jnp.int32)

    index = jnp.arange(min(tiles.capacity * most_pieces, tiles.capacity + target), dtype=jnp.int32)
    source = segment_of(ends, index)
    length = (-(-blocks // jnp.maximum(counts, 1)) * block_kv)[source]
    start = first_block[source] * block_kv + (index - (ends - counts)[source]) * length
    tile = jax.tree.map(lambda field: field[source], whole)
    pieces = tile._replace(
        window=source,
        key_start=jnp.maximum(tile.key_start, start),
        key_stop=jnp.minimum(tile.key_stop, start + length),
    )
    most_split = min(tiles.capacity, target)
    return Splits(Tiles.pack(pieces, ends[-1]), ends - counts, counts, most_pieces, most_split)


def decode_in_pieces(
    attend: Callable[[jax.Array, Tiles], Attended],
    q: jax.Array,
    old: Attended,
    seqs: Sequences,
    variant: Variant,
    **sizes: int,
) -> Attended:
    """`old`, with the result for the last row of each of `seqs` filled in.

    `attend(rows, pieces)` attends from `rows[piece.window]` to each piece's keys, and leaves the
    results unfinished. `sizes` are for `split_keys`.
    """
    tiles = plan_decode(seqs, variant, tokens=len(q))
    rows, splits = tiles.all().row_start, split_keys(tiles, **sizes)
    out, lse = splits.merge(attend(q[rows], splits.pieces))
    new = variant.cut(per_head=lambda x: jnp.broadcast_to(x, lse.shape)).finish(out, lse)
    rows = jnp.where(tiles.real(), rows, len(q))

    def put(whole: jax.Array, part: jax.Array) -> jax.Array:
        return whole.at[rows].set(part.astype(whole.dtype), mode="drop")

    return jax.tree.map(put, old, new._replace(lse=None) if old.lse is None else new)
