"""Planning: a batch is cut into tiles, tiles grouped into grid steps, and steps dealt to cores.

The scalar unit does this in one small kernel. As XLA operations it would be some thirty, which take
longer to compile than attention does.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Int

from pallas_kernels.tiles import Sequences, Tile, Tiles, max_tiles
from pallas_kernels.tpu.config import TPUConfig
from pallas_kernels.variant import Variant


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GridPlan:
    """A grid step serves all the tiles in one block of rows, and a core takes consecutive steps.

    Every core has at least one step, if only an empty one, and no block is in two steps. So the
    cores never write the same block. Inside a kernel the arrays are refs.
    """

    block: Int[Array, " steps"]  # Each step's block of query rows.
    first_tile: Int[Array, " steps+1"]
    first_step: Int[Array, " cores+1"]
    most_steps: Int[Array, " 1"]  # On any one core: the size of the grid.

    @property
    def cores(self) -> int:
        return self.first_step.shape[0] - 1

    def locate(self, core: jax.Array, nth: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A core's `nth` step, and whether it has one. If not, it stays on its last."""
        step, last = self.first_step[core] + nth, self.first_step[core + 1] - 1
        return lax.min(step, last), step <= last

    def tiles_of_step(self, step: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self.first_tile[step], self.first_tile[step + 1]

    def tiles_of_core(self, core: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self.first_tile[self.first_step[core]], self.first_tile[self.first_step[core + 1]]


def plan(
    seqs: Sequences, variant: Variant, config: TPUConfig, *, tokens: int, tile_rows: int
) -> Any:
    """`(tiles, steps)`, with tiles of `tile_rows` rows. Entries past their counts are undefined."""
    blocks = pl.cdiv(tokens, config.block_q)
    cores = min(config.chip.cores, blocks)
    if tile_rows == 1:  # Decode has one row from each sequence.
        capacity = min(tokens, len(seqs.q_len))
    else:
        capacity = max_tiles(len(seqs.q_len), tokens, tile_rows, align=tile_rows)

    def kernel(seqs: Sequences, tiles: Tiles, steps: GridPlan, work: Any) -> None:
        count = _list_tiles(seqs, variant, tile_rows, tiles)
        tiles.packed[Tiles.size(capacity) - 1] = count
        used = _list_steps(tiles, count, config.block_q, steps, work)

        # Empty steps for idle cores. There is then at most one real step, whose block they avoid.
        @pl.loop(used, cores)
        def _(step: jax.Array) -> None:
            steps.block[step] = lax.rem(steps.block[0] + step, jnp.int32(blocks))
            steps.first_tile[step + 1], work[step + 1] = count, work[step]

        _balance_cores(lax.max(used, jnp.int32(cores)), work, steps)

    def ints(size: int) -> Any:
        return jax.ShapeDtypeStruct((size,), jnp.int32)

    types = (
        Tiles(ints(Tiles.size(capacity))),
        GridPlan(*map(ints, (blocks, blocks + 1, cores + 1, 1))),
    )
    in_smem = pl.BlockSpec(memory_space=pltpu.SMEM)
    return pl.pallas_call(
        kernel,
        types,
        in_specs=[jax.tree.map(lambda _: in_smem, seqs)],
        out_specs=jax.tree.map(lambda _: in_smem, types),
        scratch_shapes=[pltpu.SMEM((blocks + 1,), jnp.int32)],
        interpret=config.interpret,  # It has no copy or second core for a checker to watch.
        name="plan_tiles",
    )(seqs)


def _list_tiles(seqs: Sequences, variant: Variant, rows: int, tiles: Tiles) -> jax.Array:
    def add_sequence(seq: jax.Array, count: jax.Array) -> jax.Array:
        sequence = jax.tree.map(lambda ref: ref[seq], seqs)
        first = lax.div(sequence.first_row, jnp.int32(rows))
        last = lax.div(sequence.first_row + sequence.q_len - 1, jnp.int32(rows))
        num_tiles = lax.select(sequence.q_len > 0, last + 1 - first, jnp.int32(0))

        @pl.loop(0, num_tiles)
        def _(nth: jax.Array) -> None:
            tiles.put(count + nth, Tile.of(seq, sequence, (first + nth) * rows, rows, variant))

        return count + num_tiles

    return lax.fori_loop(0, seqs.q_len.shape[0], add_sequence, jnp.int32(0))


def _list_steps(
    tiles: Tiles, count: jax.Array, block_q: int, steps: GridPlan, work: Any
) -> jax.Array:
    """Groups tiles into steps, and counts the steps.

    It also leaves in `work[i]` the cost of the steps before `i`, in units of 128 keys.
    """

    def add_tile(index: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        used, previous, done = carry
        tile = tiles[index]
        block = lax.div(tile.base_row, jnp.int32(block_q))
        used += (block != previous).astype(jnp.int32)
        done += ((tile.key_stop - tile.key_start) >> 7) + 2
        steps.block[used - 1], steps.first_tile[used], work[used] = block, index + 1, done
        return used, block, done

    zero = steps.block[0] = steps.first_tile[0] = work[0] = jnp.int32(0)
    return lax.fori_loop(0, count, add_tile, (zero, jnp.int32(-1), zero))[0]


def _balance_cores(used: jax.Array, work: Any, steps: GridPlan) -> None:
    """Gives the first of two cores each step whose middle lies in the first half of the work."""
    middle = used
    if steps.cores == 2:
        middle = lax.while_loop(
            lambda step: (step < used - 1) & (work[step] + work[step + 1] < work[used]),
            lambda step: step + 1,
            jnp.int32(1),
        )
    steps.first_step[0], steps.first_step[1] = jnp.int32(0), middle
    steps.first_step[steps.cores] = used
    steps.most_steps[0] = lax.max(middle, used - middle)
