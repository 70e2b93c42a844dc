"""The GPU kernels' plan: every row and key is dealt once, and the thread blocks get even shares."""

import collections
import functools

import jax
import numpy as np
import pytest

from benchmarks.gpu_work import keys_by_thread_block
from pallas_kernels.gpu.config import ARCHS, GPUConfig
from pallas_kernels.gpu.plan import Kernel, Limits, plan_work
from pallas_kernels.pages import PageFormat
from pallas_kernels.tiles import Sequences
from pallas_kernels.variant import Variant

SEQS, TOKENS, LONGEST, GROUP, KV_HEADS, WINDOW = 8, 256, 32768, 3, 4, 3000
BFLOAT16 = np.dtype(jax.numpy.bfloat16)
LIMITS = Limits(GROUP, TOKENS, TOKENS, LONGEST)
CONFIG = GPUConfig(
    arch=ARCHS["9.0"],
    multiprocessors=33,
    form=PageFormat(64, KV_HEADS, 128, 128, BFLOAT16),
    dtype=BFLOAT16,
    out_dtype=BFLOAT16,
    with_lse=False,
    splits_keys=True,
    interpret=False,
    block_q=128,
).fitted(None)


@functools.partial(jax.jit, static_argnums=1)
def _plan(seqs, window):
    variant = Variant(1.0, window=(window, 0))
    return plan_work(Kernel("", seqs, LIMITS, CONFIG), variant)


def plan_of(lengths, window=None):
    q_len, kv_len = np.int32([*lengths, *[(0, 0)] * (SEQS - len(lengths))]).T
    return _plan(Sequences(np.cumsum(q_len, dtype=np.int32) - q_len, q_len, kv_len), window)


def dealt(plan):
    """Every item that some thread block takes, as `(split, kv_head)`."""
    blocks, rounds = plan.thread_blocks(CONFIG), len(plan.splits) * KV_HEADS // 33 + 1
    nth, block = np.indices((rounds, blocks), np.int32).reshape(2, -1)
    taken = np.flatnonzero(nth < plan.items_of(block, blocks, KV_HEADS))
    items = jax.tree.map(np.asarray, plan.item(nth, block, blocks, KV_HEADS))
    return [jax.tree.map(lambda x, i=i: int(x[i]), items) for i in taken]


@pytest.mark.parametrize("window", [None, WINDOW])
def test_each_row_gets_its_keys_once_and_a_place_of_its_own(window):
    rng, any_split = np.random.default_rng(0), False
    for _ in range(30):
        q_lens = rng.choice([0, 1, 4, 31], rng.integers(1, SEQS))
        q_lens[0] = rng.choice([q_lens[0], TOKENS - q_lens[1:].sum()])
        kv_lens = q_lens + rng.choice([0, 300, 5000, LONGEST - TOKENS], len(q_lens))
        plan, _ = plan_of(list(zip(q_lens, kv_lens, strict=True)), window)

        ranges, places = collections.defaultdict(list), []
        for (tile, count, first_partial), kv_head in dealt(plan):
            for nth, row in enumerate(range(tile.row_start, tile.row_stop)):
                ranges[row, kv_head].append((tile.key_start, tile.key_stop, count))
                places += [(first_partial + nth * count, kv_head)] * (count > 1)
        positions = np.concatenate(
            [np.arange(k - q, k) for q, k in zip(q_lens, kv_lens, strict=True)]
        )
        assert set(ranges) == set(np.ndindex(len(positions) * GROUP, KV_HEADS))
        for (row, _), parts in ranges.items():
            starts, stops, counts = zip(*sorted(parts), strict=True)
            position = positions[row // GROUP]
            assert starts[1:] == stops[:-1] and set(counts) == {len(parts)}
            assert starts[0] <= max(position - (window or LONGEST), 0) and stops[-1] > position
        assert len(set(places)) == len(places)
        assert all(0 <= place < LIMITS.partial_rows(CONFIG) for place, _ in places)
        any_split |= bool(places)
    assert any_split


@pytest.mark.parametrize(
    "lengths",
    [
        [(1, LONGEST)],
        [(42, LONGEST)],
        [(4, 20000), (4, 9000), (1, 3000), (1, 700), (2, 70)],
    ],
)
def test_a_few_long_tiles_fill_the_chip_and_read_each_key_once(lengths):
    keys = keys_by_thread_block(plan_of(lengths)[0], CONFIG)
    assert keys.max() < 1.2 * keys.mean()
    assert keys.sum() == KV_HEADS * sum(-(-kv // 128) * 128 for _, kv in lengths)


def test_tiles_that_fill_the_chip_are_not_split():
    _, partials = plan_of([(32, 1024)] * 8)
    assert not partials.rows.any()
