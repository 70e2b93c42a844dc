"""The backward kernels' plan meets each visible score once, and skips the hidden blocks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import packed
from pallas_kernels.gpu.backward.config import KernelConfig
from pallas_kernels.gpu.backward.plan import HeldTile, Side, plan
from pallas_kernels.gpu.config import ARCHS, ROW_TILE
from pallas_kernels.variant import Variant

SEQS, ROWS, BLOCK = 4, 600, 32
CONFIG = KernelConfig(ARCHS["8.0"], (64, 64), jnp.dtype("float16"), 1, BLOCK, True, False)


def random_lengths(rng, rows):
    """Some are 0, and in half of the batches they fill the array."""
    ends = np.sort(rng.choice(rng.integers(0, rows, SEQS + 1), SEQS))
    ends[-1] = rng.choice([ends[-1], rows])
    return np.diff(ends, prepend=0).astype(np.int32)


def visible_scores(queries, keys, left, right):
    (q_seq, q_pos), (k_seq, k_pos) = map(sequences_and_positions, (queries, keys))
    ahead = k_pos - q_pos[:, None]
    is_near = (ahead >= -(ROWS if left is None else left)) & (ahead <= right)
    return is_near & (q_seq[:, None] == k_seq) & (k_seq < SEQS)


def sequences_and_positions(side):
    seq = np.repeat(np.arange(SEQS + 1), [*side.length, ROWS - side.length.sum()])
    return seq, np.arange(ROWS) + np.append(side.first_position - side.first_row, 0)[seq]


@pytest.mark.parametrize("holds", ["queries", "keys"])
@pytest.mark.parametrize(("left", "right"), [(None, 0), (130, 20)])
def test_every_visible_score_is_met_once_and_no_block_in_vain(holds, left, right):
    variant, rng = Variant(1.0, is_causal=False, window=(left, right)), np.random.default_rng(0)

    @jax.jit
    def tiles_and_blocks(held, streamed):
        sides = (Side(*x, ROWS) for x in (held, streamed))
        own = variant.transposed() if holds == "keys" else variant
        tiles = HeldTile(*plan(*sides, own, jnp.zeros(SEQS, bool), CONFIG).T)
        return tiles, tiles.block(jnp.arange(ROWS // BLOCK + 2)[:, None], BLOCK, ROWS)

    unmasked = 0
    for _ in range(20):
        q_len, kv_len = random_lengths(rng, ROWS), random_lengths(rng, ROWS)
        queries = Side(np.cumsum(q_len) - q_len, q_len, kv_len - q_len, ROWS)
        keys = Side(np.cumsum(kv_len) - kv_len, kv_len, 0 * kv_len, ROWS)
        sides, visible = (queries[:3], keys[:3]), visible_scores(queries, keys, left, right)
        if holds == "keys":
            sides, visible = sides[::-1], visible.T
        tiles, blocks = jax.device_get(tiles_and_blocks(*sides))
        met, written = np.zeros((ROWS, ROWS), int), np.zeros(ROWS, int)
        for i, tile in enumerate(map(HeldTile._make, zip(*tiles, strict=True))):
            rows = slice(tile.row_start, tile.row_stop)
            written[rows] += 1
            for turn in range(tile.blocks):
                row, position, start = (x[turn, i] for x in blocks[:3])
                assert row % ROW_TILE == 0 and 0 <= row <= ROWS - BLOCK
                columns = np.arange(max(start - position, 0), min(tile.stop - position, BLOCK))
                met[rows, row + columns] += 1
                assert visible[rows, row + columns].any()
                if turn >= tile.masked:
                    unmasked += 1
                    assert len(columns) == BLOCK and visible[rows, row + columns].all()
        assert (written == 1).all() and (met[visible] == 1).all()
    assert unmasked > 20


def test_the_forward_kernel_reads_whole_blocks_inside_packed_keys():
    rng, rows = np.random.default_rng(0), 3 * packed.ROW_MULTIPLE
    kv_len = np.stack([random_lengths(rng, rows) for _ in range(500)])
    stop = np.cumsum(kv_len, axis=1)
    start = np.asarray(packed.rows_read_from(stop - kv_len, kv_len, rows))
    assert (start % ROW_TILE == 0).all() and (start >= 0).all() and (start <= stop - kv_len).all()
    assert (stop + (start - stop) % packed.ROW_MULTIPLE <= rows).all()
