"""Merging, RoPE, and what a call costs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_paged_attn as jpa
from pallas_kernels.tiles import Sequences, plan_decode, plan_tiles
from pallas_kernels.variant import Variant
from pallas_kernels.xla.split_kv import split_keys
from tests.support import oracle
from tests.support.scenario import Scenario, Shapes


@pytest.mark.slow
def test_merged_halves_equal_the_whole():
    whole = Scenario.random(Shapes(dtype=jnp.float32), [(5, 60), (1, 21)])
    parts = [
        Scenario(whole.shapes, whole.q, *([x[keys] for x in kv] for kv in (whole.k, whole.v)))
        for keys in (np.s_[:20], np.s_[20:])
    ]
    a, b = (
        jpa.paged_attention(*part.paged(), is_causal=causal, return_lse=True)
        for part, causal in zip(parts, (False, True), strict=True)
    )
    oracle.assert_matches(whole, *jpa.merge_attention(*a, *b))


def test_merging_empty_states():
    x, s, nothing = jnp.array([[[2.0, -3.0]]]), jnp.array([[-200.0]]), jnp.array([[-np.inf]])
    out, lse = jpa.merge_attention(0 * x, nothing, 0 * x, nothing)
    assert (out.tolist(), lse.tolist()) == ([[[0, 0]]], [[-np.inf]])
    for states in (np.nan * x, nothing, x, s), (x, s, np.nan * x, nothing):
        out, lse = jpa.merge_attention(*states)
        assert (out.tolist(), lse.tolist()) == (x.tolist(), s.tolist())


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("rotary_dim", [None, 4])
def test_rope_is_a_complex_rotation(interleaved, rotary_dim):
    x = np.random.default_rng(0).normal(size=(3, 2, 8)).astype(np.float32)
    positions, dim = np.array([0, 5, 40]), rotary_dim or 8
    real, imag = (
        (np.s_[0:dim:2], np.s_[1:dim:2])
        if interleaved
        else (np.s_[: dim // 2], np.s_[dim // 2 : dim])
    )
    angle = positions[:, None, None] / 500 ** (2 * np.arange(dim // 2) / dim)
    turned, want = (x[..., real] + 1j * x[..., imag]) * np.exp(1j * angle), x.astype(np.float64)
    want[..., real], want[..., imag] = turned.real, turned.imag
    np.testing.assert_allclose(
        jpa.apply_rope(x, positions, 500, interleaved, rotary_dim), want, atol=1e-5
    )

    every = np.arange(41)[:, None] / 500 ** (2 * np.arange(dim // 2) / dim)
    halves, neighbours = np.tile(every, 2), np.repeat(every, 2, axis=1)

    def from_tables(angles):
        tables = jnp.cos(angles), jnp.sin(angles)
        return jpa.apply_rope(x, positions, None, interleaved, rotary_dim, tables=tables)

    right, wrong = (neighbours, halves) if interleaved else (halves, neighbours)
    for angles in every, right:
        np.testing.assert_allclose(from_tables(angles), want, atol=1e-5)
    with pytest.raises(ValueError, match=f"with interleaved={interleaved} .* must be equal"):
        from_tables(wrong)
    assert np.isnan(jax.jit(from_tables)(wrong)[1:]).any()


def test_rope_keeps_far_positions_apart_in_bfloat16():
    out = jpa.apply_rope(jnp.ones((2, 1, 2), jnp.bfloat16), [100_000, 100_001])
    want = np.cos([100_000, 100_001]) - np.sin([100_000, 100_001])
    assert out.dtype == jnp.bfloat16
    np.testing.assert_allclose(out[:, 0, 0].astype(jnp.float32), want, atol=2**-7)


def test_no_tokens():
    cache = jpa.KVCache.create(num_pages=1, page_size=4, num_kv_heads=1, head_dim=8)
    batch, x = jpa.Batch.create([0], [0], [[]], page_size=4), jnp.zeros((0, 1, 8))
    assert jpa.paged_attention(x, jpa.write_kv(cache, x, x, batch), batch).shape == (0, 1, 8)


@pytest.mark.parametrize(("block_q", "align"), [(1, 1), (8, 1), (16, 8), (16, 16)])
def test_tiles_cover_each_row_once_and_follow_the_real_lengths(block_q, align):
    rng = np.random.default_rng(0)
    plan = jax.jit(lambda s: plan_tiles(s, Variant(1.0), tokens=60, block_q=block_q, align=align))
    for _ in range(200):
        edges = np.sort(np.r_[0, rng.integers(0, 61, 3), rng.choice([60, 30])]).astype(np.int32)
        q_len, extra = np.diff(edges), rng.integers(0, 99, 4, np.int32)
        tiles = jax.device_get(plan(Sequences(edges[:-1], q_len, q_len + extra)))
        real = [tiles[i] for i in range(tiles.count)]
        assert [r for t in real for r in range(t.row_start, t.row_stop)] == list(range(edges[-1]))
        for t in real:
            assert (
                t.base_row % align == 0
                and t.base_row <= t.row_start < t.row_stop <= t.base_row + block_q
            )
            assert t.key_stop == extra[t.seq] + t.row_stop - edges[t.seq]


def test_splits_cover_each_key_once_and_evenly():
    rng = np.random.default_rng(0)

    @jax.jit
    def plan(seqs):
        tiles = plan_decode(seqs, Variant(1.0), tokens=8)
        return split_keys(tiles, block_kv=64, max_kv_len=2**17, target=20).splits

    for _ in range(100):
        q_len = rng.integers(0, 2, 8, np.int32)
        kv_len = (2 ** rng.uniform(0, 17, 8)).astype(np.int32) - 1
        splits = jax.device_get(plan(Sequences(np.cumsum(q_len) - q_len, q_len, kv_len)))
        real = [splits[i] for i in range(splits.count)]
        for seq in np.flatnonzero(q_len):
            starts, stops = np.array([(t.key_start, t.key_stop) for t in real if t.seq == seq]).T
            assert [*starts, kv_len[seq]] == [0, *stops] and not (starts % 64).any()
            assert (stops - starts).max() <= max(256, (kv_len * q_len).sum() / 20 + 128)


def test_the_longest_tiles_go_first():
    seqs = Sequences(*map(jnp.array, ([0, 8, 12], [8, 4, 1], [8, 100, 0])))
    tiles = plan_tiles(seqs, Variant(1.0), tokens=24, block_q=4).longest_first()
    assert tiles.all().base_row[: tiles.count].tolist() == [8, 4, 0, 12]


def test_new_lengths_and_copies_do_not_compile(compilations):
    shapes, rng = Shapes(dtype=jnp.float32), np.random.default_rng(0)
    scenario = Scenario.random(shapes, [(1, 1)])
    (q, cache, _), (k, v) = scenario.paged(poison=0), scenario.new_kv(poison=0)
    for step in range(201):
        q_lens = rng.integers(0, 8, rng.integers(1, 5))
        table = rng.permutation(32).reshape(4, 8)[: len(q_lens)]
        kv_lens = q_lens + rng.integers(0, 100, len(q_lens))
        batch = jpa.Batch.create(q_lens, kv_lens, table, page_size=16, max_tokens=32, max_seqs=4)
        cache = jpa.copy_pages(jpa.write_kv(cache, k, v, batch), table[0, :2], table[0, 2:4])
        jpa.paged_attention(q, cache, batch)
        if step == 0:
            assert compilations
            compilations.clear()
    assert not compilations


def test_attention_weights_take_per_head_options_outside_jit():
    batch, x = jpa.Batch.unpaged([1]), jnp.zeros((1, 2, 4))
    weights = jpa.attention_weights(x, x, batch, sinks=[0, np.log(3)], alibi_slopes=[1, 2])
    np.testing.assert_allclose(weights.ravel(), [1 / 2, 1 / 4], rtol=1e-6 + oracle.SLACK.out)
    with pytest.raises(TypeError, match=r"window is not an option.* mean sliding_window"):
        jpa.ragged_attention(x, x, x, batch, window=3)
