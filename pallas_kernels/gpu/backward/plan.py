"""The backward kernels' work items: tiles of queries for dQ, and tiles of keys for dK and dV."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from pallas_kernels.gpu.backward.config import KernelConfig
from pallas_kernels.gpu.config import ROW_TILE
from pallas_kernels.tiles import Sequences, plan_tiles
from pallas_kernels.variant import Variant


class Side(NamedTuple):
    """Where each sequence's queries, or its keys, lie in a packed array of `rows` rows."""

    first_row: Int[Array, " seqs"]
    length: Int[Array, " seqs"]
    first_position: Int[Array, " seqs"]
    rows: int

    def with_padding(self) -> "Side":
        """Adds the rows after the last sequence as one more."""
        stop = self.first_row[-1] + self.length[-1]
        return self.with_sequence(stop, self.rows - stop)

    def with_sequence(self, first_row: Any, length: Any) -> "Side":
        return self._replace(
            first_row=jnp.append(self.first_row, first_row),
            length=jnp.append(self.length, length),
            first_position=jnp.append(self.first_position, 0),
        )


class Block(NamedTuple):
    """`size` streamed rows. Those outside `[start, stop)` are stale, and may hold anything."""

    row: jax.Array
    position: jax.Array  # That `row` stands for.
    start: jax.Array  # Positions.
    stop: jax.Array
    size: int

    @property
    def has_stale_rows(self) -> jax.Array:
        return (self.position < self.start) | (self.position + self.size > self.stop)


class HeldTile(NamedTuple):
    """Consecutive rows of one sequence, and the range of the other side's that they meet.

    As in `Tile`, the rows are aligned for copying and may overhang the sequence.
    """

    seq: jax.Array
    base_row: jax.Array
    row_start: jax.Array  # The rows that are its sequence's. There are none in a padding tile.
    row_stop: jax.Array
    base_position: jax.Array
    # The rest describe the streamed side.
    first_row: jax.Array  # Of the first block.
    first_position: jax.Array
    start: jax.Array  # The positions that some row of the tile meets.
    stop: jax.Array
    blocks: jax.Array
    first_unmasked: jax.Array  # The run of blocks that need no mask.
    unmasked: jax.Array
    recounts: jax.Array  # 1 if the sequence's normalisers must be computed again, and else 0.

    @classmethod
    def load(cls, plan: Any, index: jax.Array) -> "HeldTile":
        return cls(*(plan[index, field] for field in range(len(cls._fields))))

    def owns(self, row: jax.Array) -> jax.Array:
        return (row >= self.row_start) & (row < self.row_stop)

    @property
    def masked(self) -> jax.Array:
        """How many blocks need a mask."""
        return self.blocks - self.unmasked

    def block(self, turn: jax.Array, size: int, rows: int) -> Block:
        """The `turn`th block to be visited. The masked ones come first.

        One that would overrun the array's `rows` moves back, over rows that it takes for stale.
        """
        among_masked = jnp.where(turn < self.first_unmasked, turn, turn + self.unmasked)
        index = jnp.where(
            turn < self.masked, among_masked, turn - self.masked + self.first_unmasked
        )
        row, position = self.first_row + index * size, self.first_position + index * size
        back = lax.max(row + (size - rows), jnp.int32(0))
        start = jnp.maximum(self.start, position)
        return Block(row - back, position - back, start, self.stop, size)


@jax.named_scope("plan_tiles")
def plan(
    held: Side,
    streamed: Side,
    variant: Variant,
    recounts: Bool[Array, " seqs"],
    config: KernelConfig,
) -> Int[Array, "tiles fields"]:
    """A `HeldTile` in each row, longest first. `variant` gives the range of what is streamed.

    The padding rows meet nothing, so the kernels write their zeros.
    """
    held, streamed = held.with_padding(), streamed.with_sequence(0, 0)
    seqs = Sequences(held.first_row, held.length, streamed.length)
    tiles = plan_tiles(seqs, variant, tokens=held.rows, block_q=config.tile_rows, align=ROW_TILE)
    tile = tiles.kept_in_bounds(held.rows, config.tile_rows).longest_first().all()

    # A `Tile` counts what is streamed from 0, and so do these.
    origin, size = streamed.first_row[tile.seq], config.block
    first = (origin + tile.key_start) // ROW_TILE * ROW_TILE - origin
    blocks = jnp.where(tile.key_start < tile.key_stop, -((first - tile.key_stop) // size), 0)
    first_unmasked = -((first - tile.unmasked_start) // size)
    unmasked = (tile.unmasked_stop - first) // size - first_unmasked
    recounted = jnp.append(recounts, False)[tile.seq]
    offset = streamed.first_position[tile.seq]
    fields = HeldTile(
        *tile[:4],
        base_position=tile.base_row + (held.first_position - held.first_row)[tile.seq],
        first_row=origin + first,
        first_position=offset + first,
        start=offset + tile.key_start,
        stop=offset + tile.key_stop,
        blocks=blocks,
        first_unmasked=first_unmasked,
        # Only the masked path subtracts both of a normaliser's terms.
        unmasked=jnp.where(recounted, 0, jnp.clip(unmasked, 0, blocks)),
        recounts=recounted,
    )
    return jnp.stack([x.astype(jnp.int32) for x in fields], axis=1)
