"""A ragged batch cut into tiles, the kernels' work items. The cutting runs on the device."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from pallas_kernels.variant import At, Variant


class Sequences(NamedTuple):
    """The batch's sequences, as one kernel sees them: those that it skips have `q_len` 0."""

    first_row: Int[Array, " seqs"]
    q_len: Int[Array, " seqs"]
    kv_len: Int[Array, " seqs"]
    kv_start: Any = None  # The first key to attend to, where a shared prefix is done separately.
    # The lowest and highest query position, where the rows are gathered from several sequences.
    positions: Any = None

    def where(self, chosen: Bool[Array, " seqs"]) -> "Sequences":
        """Skips the sequences that are not `chosen`."""
        return self._replace(q_len=jnp.where(chosen, self.q_len, 0))

    def within(self, tokens: int) -> "Sequences":
        """Under jit a batch's rows are not checked, and a kernel must not reach past Q."""
        first_row = jnp.clip(self.first_row, 0, tokens)
        return self._replace(first_row=first_row, q_len=jnp.clip(self.q_len, 0, tokens - first_row))

    def last_rows(self) -> "Sequences":
        """Keeps only the last query of each sequence."""
        q_len = jnp.minimum(self.q_len, 1)
        return self._replace(first_row=self.first_row + self.q_len - q_len, q_len=q_len)

    def with_padding(self, first_row: jax.Array, tokens: int) -> "Sequences":
        """Adds the padding rows as a sequence with no keys, for which a kernel writes zeros."""
        padding = jax.tree.map(lambda _: jnp.int32(0), self)
        return jax.tree.map(
            jnp.append, self, padding._replace(first_row=first_row, q_len=tokens - first_row)
        )


class Tile(NamedTuple):
    """`block_q` consecutive query rows, and the range of keys that they attend to.

    A tile belongs to one sequence. Its rows are aligned for copying, and so may overhang that
    sequence at either end. Results for the rows outside `[row_start, row_stop)` are meaningless and
    must not be kept.
    """

    seq: jax.Array
    base_row: jax.Array  # The first of the `block_q` rows.
    row_start: jax.Array  # The rows among them that are its sequence's.
    row_stop: jax.Array
    base_position: jax.Array  # The position in the sequence that `base_row` stands for.
    key_start: jax.Array  # These four are the tile's `KeyRange`.
    key_stop: jax.Array
    unmasked_start: jax.Array
    unmasked_stop: jax.Array

    @classmethod
    def of(
        cls,
        seq: jax.Array,
        sequence: Sequences,
        base_row: jax.Array,
        block_q: int,
        variant: Variant,
    ) -> "Tile":
        """The tile of `sequence`, number `seq` in the batch, from `base_row`. Elementwise."""
        stop_row = sequence.first_row + sequence.q_len
        row_start, row_stop = (
            lax.max(base_row, sequence.first_row),
            lax.min(base_row + block_q, stop_row),
        )
        shift = sequence.kv_len - stop_row  # From a row to its position.
        first, last = sequence.positions or (row_start + shift, row_stop - 1 + shift)
        keys = variant.key_range(first, last, sequence.kv_len)
        if sequence.kv_start is not None:
            keys = keys._replace(
                start=lax.max(keys.start, sequence.kv_start),
                unmasked_start=lax.max(keys.unmasked_start, sequence.kv_start),
            )
        if sequence.kv_start is not None or variant.window[0] is not None:
            # An empty range moves to 0, where it touches no block.
            start, stop = (jnp.where(keys.start < keys.stop, x, 0) for x in keys[:2])
            keys = keys._replace(start=start, stop=stop)
        return cls(seq, base_row, row_start, row_stop, base_row + shift, *keys)

    def blocks(self, block_kv: int) -> tuple[jax.Array, jax.Array]:
        """The half-open range of KV blocks that hold a visible key."""
        size = jnp.int32(block_kv)
        return lax.div(self.key_start, size), lax.div(self.key_stop + (size - 1), size)

    def subblocks(self, start: jax.Array, block_kv: int, size: int) -> tuple[jax.Array, jax.Array]:
        """The range of `size`-key subblocks with a visible key, in the block at `start`."""
        first = lax.max(self.key_start - start, jnp.int32(0))
        stop = lax.min(self.key_stop - start, jnp.int32(block_kv))
        return lax.div(first, jnp.int32(size)), lax.div(stop + (size - 1), jnp.int32(size))

    def needs_mask(self, start: jax.Array, block_kv: int) -> jax.Array:
        """Whether some key of the block at position `start` is hidden from some query."""
        return (start < self.unmasked_start) | (start + block_kv > self.unmasked_stop)

    def mask(self, logits: jax.Array, at: At, variant: Variant) -> jax.Array:
        """Hides keys by selection, not by addition, so that a NaN key is hidden too."""
        visible = variant.visible(at, self.key_start, self.key_stop, logits)
        return jnp.where(visible, logits, -jnp.inf)

    def has_stale_keys(self, start: jax.Array, block_kv: int) -> jax.Array:
        """Whether the block at `start` has slots outside the key range, which may hold anything."""
        return (start < self.key_start) | (start + block_kv > self.key_stop)

    def zero_stale(self, v: jax.Array, kv_pos: jax.Array) -> jax.Array:
        """Zeroes the stale slots of V. A zero weight does not stop NaN: 0 * NaN = NaN."""
        live = (kv_pos >= self.key_start) & (kv_pos < self.key_stop)
        return jnp.where(live, v, jnp.zeros((), v.dtype))

    def owns(self, row: jax.Array) -> jax.Array:
        """Whether the row is this tile's to write."""
        return (row >= self.row_start) & (row < self.row_stop)


_FIELDS = len(Tile._fields)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tiles:
    """A list of tiles, padded with empty ones to a static length.

    They share one flat array so that a kernel takes them as one operand. There it is a ref.
    """

    packed: Int[Array, " capacity*fields+1"]  # The last entry is the number of real tiles.

    @classmethod
    def pack(cls, tiles: Tile, count: jax.Array) -> "Tiles":
        """From a `Tile` of vectors, whose first `count` entries are real."""
        fields = jnp.stack(tiles, axis=1)
        real = jnp.arange(len(fields))[:, None] < count
        packed = jnp.append(jnp.where(real, fields, 0).ravel(), jnp.minimum(count, len(fields)))
        return cls(packed.astype(jnp.int32))

    @staticmethod
    def size(capacity: int) -> int:
        """The length of `packed` for `capacity` tiles."""
        return capacity * _FIELDS + 1

    @property
    def capacity(self) -> int:
        return self.packed.shape[0] // _FIELDS

    @property
    def count(self) -> jax.Array:
        return self.packed[self.capacity * _FIELDS]

    def __getitem__(self, index: jax.Array | int) -> Tile:
        return Tile(*(self.packed[index * _FIELDS + field] for field in range(_FIELDS)))

    def put(self, index: jax.Array, tile: Tile) -> None:
        """Stores a tile. For use in a kernel, where `packed` is a ref."""
        for field, value in enumerate(tile):
            self.packed[index * _FIELDS + field] = value

    def all(self) -> Tile:
        """Every tile at once: each field has shape `[capacity]`."""
        return Tile(*self.packed[:-1].reshape(-1, _FIELDS).T)

    def real(self) -> jax.Array:
        """A mask over `all()`, false for the padding."""
        return jnp.arange(self.capacity) < self.count

    @jax.named_scope("plan_tiles")
    def kept_in_bounds(self, rows: int, block_q: int) -> "Tiles":
        """Moves back the tiles that would overrun `rows` rows, so that Q needs no padding."""
        tiles = self.all()
        back = jnp.maximum(tiles.base_row + block_q - rows, 0)
        slid = tiles._replace(
            base_row=tiles.base_row - back, base_position=tiles.base_position - back
        )
        return Tiles.pack(slid, self.count)

    @jax.named_scope("plan_tiles")
    def longest_first(self) -> "Tiles":
        """Sorts by key count, so that a chip that runs tiles in parallel ends on short ones."""
        tiles = self.all()
        order = jnp.argsort(tiles.key_start - tiles.key_stop, stable=True)  # Padding stays last.
        return Tiles.pack(jax.tree.map(lambda field: field[order], tiles), self.count)


def segment_of(ends: jax.Array, index: jax.Array) -> jax.Array:
    """Which of the segments that end at `ends` holds each index. Past the end, the last one."""
    segment = jnp.searchsorted(ends, index, side="right", method="compare_all")
    return jnp.minimum(segment, len(ends) - 1).astype(jnp.int32)


@jax.named_scope("plan_tiles")
def plan_tiles(
    seqs: Sequences, variant: Variant, *, tokens: int, block_q: int, align: int = 1
) -> Tiles:
    """Covers the queries with tiles of `block_q` rows that start on multiples of `align`.

    The tiles come in row order. Alignment lets a kernel copy Q from where it lies, whatever row a
    sequence starts on.
    """
    first_base_row = seqs.first_row // align * align
    stop_row = seqs.first_row + seqs.q_len
    counts = jnp.where(seqs.q_len > 0, -((first_base_row - stop_row) // block_q), 0)
    ends = jnp.cumsum(counts, dtype=jnp.int32)

    index = jnp.arange(max_tiles(len(counts), tokens, block_q, align), dtype=jnp.int32)
    seq = segment_of(ends, index)
    base_row = first_base_row[seq] + (index - (ends - counts)[seq]) * block_q
    sequence = jax.tree.map(lambda field: field[seq], seqs)
    return Tiles.pack(Tile.of(seq, sequence, base_row, block_q, variant), ends[-1])


def plan_decode(seqs: Sequences, variant: Variant, *, tokens: int) -> Tiles:
    """One tile for the last query of each sequence that has any."""
    return plan_tiles(seqs.last_rows(), variant, tokens=min(tokens, len(seqs.q_len)), block_q=1)


def max_tiles(seqs: int, tokens: int, block_q: int, align: int) -> int:
    """The most tiles that any batch of these sizes needs."""
    if align == block_q:  # Tiles lie on one grid, and each new sequence adds at most one.
        return min(tokens, -(-tokens // block_q) + seqs - 1)
    return min(tokens, (tokens + seqs * (align + block_q - 2)) // block_q)
