import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_paged_attn as jpa

pytestmark = pytest.mark.every_jax


def example(**options):
    return jpa.Batch.create([2, 0, 3], [6, 2, 3], [[5, 1], [7], [2, 0, 9]], page_size=4, **options)


def assert_same(a, b):
    assert jax.tree.structure(a) == jax.tree.structure(b)
    jax.tree.map(lambda x, y: np.testing.assert_array_equal(x, y, strict=True), a, b)


def test_create():
    batch = example(max_tokens=7)
    assert batch.q_lens.tolist() == [2, 0, 3, 0]
    assert batch.kv_lens.tolist() == [6, 2, 3, 0]
    assert batch.cu_q_lens.tolist() == [0, 2, 2, 5, 5]
    assert batch.page_table.tolist() == [[5, 1, -1, -1], [7, -1, -1, -1], [2, 0, 9, -1], [-1] * 4]
    assert batch.positions.tolist() == [4, 5, 0, 1, 2, 0, 0]
    assert batch.slots.tolist() == [4, 5, 8, 9, 10, -1, -1]
    assert batch.seq_ids.tolist() == [0, 0, 2, 2, 2, 0, 0]
    assert batch.token_mask.tolist() == [True] * 5 + [False] * 2
    assert batch.last_tokens.tolist() == [1, 0, 4, 0]
    assert example().max_tokens == 5


def test_repr_says_lengths_shapes_and_bytes():
    batch = jpa.Batch.create([20, 1], [20, 6], [[7, 3], [0]], page_size=16)
    # In int32: 3 offsets, 2 lengths, a table of 4, and a position, slot and id for each of 21 rows.
    sizes = "max_tokens=21, max_seqs=2, max_pages=2, page_size=16, mode='mixed', 288 bytes)"
    assert repr(batch) == f"Batch(q_lens=[20 1], kv_lens=[20 6], {sizes}"
    assert repr(jax.eval_shape(lambda: batch)) == f"Batch({sizes}"
    batch.kv_lens.delete()  # As donation does.
    assert repr(batch) == f"Batch({sizes}"
    assert repr(jax.tree.map(lambda x: None, batch)) == "Batch(None, ...)"
    assert repr(jpa.Batch.unpaged([1] * 100)) == (
        "Batch(q_lens=[1 1 1 ... 1 1 1], kv_lens=[1 1 1 ... 1 1 1], max_tokens=100, max_seqs=100, "
        "mode='mixed', 1,604 bytes)"
    )


def test_unused_entries_may_hold_any_integer():
    table = np.array([[-1, 3, 2**40], [-(2**50), 0, 0]])
    assert jpa.Batch.create([1, 0], [5, 0], table, page_size=4).slots.tolist() == [12]


def test_traced_and_host_construction_agree():
    batch = example(max_tokens=7)
    build = jax.jit(lambda *x: jpa.Batch.from_arrays(*x, page_size=4, max_tokens=7))
    assert_same(build(batch.cu_q_lens, batch.kv_lens, batch.page_table), batch)


def test_traced_lengths_are_clamped():
    build = jax.jit(lambda *x: jpa.Batch.from_arrays(*x, page_size=4, max_tokens=4))
    batch = build(np.array([1, 3, 2, 9]), np.array([3, -2, 1]), np.zeros((3, 1), int))
    assert (batch.cu_q_lens.tolist(), batch.kv_lens.tolist()) == ([0, 3, 3, 4], [3, 0, 1])


def test_a_batch_made_inside_jit_from_constants():
    assert jax.jit(lambda: example().advance().positions)().tolist() == [6, 3, 0, 0, 0]


def test_positions_change_only_what_rope_sees():
    batch = example(max_tokens=6, positions=[4, 4, 0, 1, 1])
    assert batch.positions.tolist() == [4, 4, 0, 1, 1, 0]
    assert batch.slots.tolist() == example(max_tokens=6).slots.tolist()
    assert batch.with_page_table(batch.page_table).positions.tolist() == [4, 4, 0, 1, 1, 0]


def test_advance():
    batch = example().advance()
    assert (batch.q_lens.tolist(), batch.kv_lens.tolist()) == ([1, 0, 1, 0], [7, 2, 4, 0])
    assert batch.slots.tolist() == [6, 11, -1, -1, -1]
    assert batch.advance([False, True, True]).slots.tolist() == [30, 0, -1, -1, -1]


def test_advance_in_a_scan():
    last, slots = jax.lax.scan(lambda b, _: (b.advance(), b.slots[:2]), example(), length=2)
    assert slots.tolist() == [[4, 5], [6, 11]]
    assert_same(last, example().advance().advance())


def test_with_page_table():
    batch = example().with_page_table([[0, 3], [1], [4]])
    assert batch.slots.tolist() == [12, 13, 16, 17, 18]
    assert_same(jax.jit(jpa.Batch.with_page_table)(example(), batch.page_table), batch)


def test_with_page_table_keeps_the_shapes_and_the_unwritten_rows():
    rows = np.array([[0, 3], [1, 0], [4, 0]])
    for batch in (
        example().with_page_table(rows),
        jax.jit(jpa.Batch.with_page_table)(example(), rows),
    ):
        assert batch.page_table.shape == example().page_table.shape
        assert batch.slots.tolist() == [12, 13, 16, 17, 18]
    batch = jpa.Batch.from_arrays([0, 2], [2], [[0]], page_size=4, max_tokens=2, slots=[-1, 1])
    assert batch.with_page_table([[3]]).slots.tolist() == [-1, 13]


def test_under_jit_only_sequences_with_a_row_advance():
    batch = jpa.Batch.create([1, 0], [1, 1], [[0], [1]], page_size=4)
    batch = jax.jit(jpa.Batch.advance)(batch, np.array([True, True]))
    assert (batch.q_lens.tolist(), batch.kv_lens.tolist()) == ([1, 0], [2, 1])


def test_from_padded_takes_a_ragged_table():
    batch = jpa.Batch.from_padded([[1, 1], [0, 1]], [5, 1], [[2, 0], [1]], 4)
    assert batch.slots.tolist() == [11, 0, 4, -1]


def test_unpaged():
    batch = jpa.Batch.unpaged([2, 1], max_tokens=4)
    assert (batch.positions.tolist(), batch.page_table, batch.slots) == ([0, 1, 0, 0], None, None)
    assert_same(jax.jit(lambda q: jpa.Batch.unpaged(q, max_tokens=4))(np.array([2, 1])), batch)
    assert jpa.Batch.unpaged([2], [5]).positions.tolist() == [3, 4]
    assert batch.with_page_table([[1], [0]], page_size=4).slots.tolist() == [4, 5, 0, -1]


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_from_padded(transform):
    valid = np.array([[0, 1, 1], [0, 0, 0], [1, 0, 0]], bool)
    x = np.where(valid, np.arange(9.0).reshape(3, 3), np.nan)

    @transform
    def run(valid, x):
        batch = jpa.Batch.from_padded(valid, np.array([3, 0, 1]), np.array([[2], [0], [1]]), 4)
        return batch.slots, batch.pack(x), batch.unpack(batch.pack(x)), batch.advance().pack(x + 1)

    slots, packed, unpacked, _ = run(valid, x)
    assert slots[:4].tolist() == [9, 10, 4, -1]
    assert packed.tolist() == [1, 2, 6, 0, 0, 0, 0, 0, 0]
    np.testing.assert_array_equal(unpacked, np.nan_to_num(x))


def test_both_types_pass_through_transformations():
    cache = jpa.KVCache.create(num_pages=10, page_size=4, num_kv_heads=1, head_dim=8)
    pair, mesh = (cache, example()), jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Auto,))
    assert_same(
        jax.shard_map(lambda x: x, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())(pair), pair
    )
    _, looped = jax.lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1]), (0, pair))
    assert_same(looped, pair)
    shapes = jax.eval_shape(lambda x: x, pair)
    assert (shapes[0].num_pages, shapes[1].max_tokens) == (10, 5)
    assert jax.eval_shape(jpa.paged_attention, jnp.zeros((5, 2, 8)), *shapes).shape == (5, 2, 8)
