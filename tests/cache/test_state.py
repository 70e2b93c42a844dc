"""`StateCache`, against running sums kept in Python."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_paged_attn as jpa

pytestmark = pytest.mark.every_jax

LIKE = {"sum": np.zeros(2, np.float32), "count": jax.ShapeDtypeStruct((), jnp.int32)}


def poisoned(**options):
    state = jpa.StateCache.create(num_states=5, like=LIKE, **options)
    return jax.tree.map(lambda x: jnp.full_like(x, np.nan if x.ndim == 2 else -99), state)


def batch_of(q_lens, kv_lens):
    return jpa.Batch.unpaged(q_lens, kv_lens, max_tokens=8)


@jax.jit
def add_positions(state, batch, layer=None):
    """Each sequence's sum of its positions so far, and how many those were."""
    old = state.read(batch, layer)
    added = jax.ops.segment_sum(batch.positions, batch.seq_ids, batch.max_seqs)
    new = {"sum": old["sum"] + added[:, None], "count": old["count"] + batch.q_lens}
    return new, state.write(new, batch, layer)


def assert_sums(got, batch):
    lengths = np.where(batch.q_lens > 0, batch.kv_lens, 0)
    assert got["count"].tolist() == lengths.tolist()
    assert got["sum"][:, 1].tolist() == (lengths * (lengths - 1) // 2).tolist()


@pytest.mark.parametrize("num_layers", [None, 2])
def test_a_state_follows_its_sequence_wherever_that_is_in_the_batch(num_layers):
    rng, state, lengths = (
        np.random.default_rng(0),
        poisoned(num_layers=num_layers),
        np.zeros(5, int),
    )
    for _ in range(30):
        lengths[rng.integers(5)] = 0  # A new sequence takes over a used row.
        rows, q_lens = rng.permutation(5)[:3], rng.integers(0, 3, 3)
        lengths[rows] += q_lens
        batch = batch_of(q_lens, lengths[rows]).with_state_rows(rows)
        for layer in range(num_layers) if num_layers else [None]:
            got, state = add_positions(state, batch, layer)
            assert_sums(got, batch)


def test_a_snapshot_is_read_and_left_as_it_was():
    _, state = add_positions(poisoned(), batch_of([4, 0, 0], [4, 0, 0]))
    for rows in [1, 2, 3], [4, 3, 2]:
        batch = batch_of([1, 2, 0], [5, 6, 4]).with_state_rows(rows, sources=[0, 0, 0])
        for _ in range(2):
            got, state = add_positions(state, batch)
            assert_sums(got, batch)
            batch = batch.advance([True] * 3)


def test_fork_copies_rows_in_every_layer():
    state, batch = poisoned(num_layers=2), batch_of([3, 5, 0], [3, 5, 0])
    for layer in 0, 1:
        _, state = add_positions(state, batch, layer)
    state, batch = state.fork([1, 0, 1]), batch_of([1, 1, 1], [6, 4, 6])
    for layer in 0, 1:
        assert_sums(add_positions(state, batch, layer)[0], batch)


def test_under_jit_a_row_out_of_range_reads_nan_and_touches_no_other_layer():
    state = jpa.StateCache.create(num_states=5, like=LIKE, num_layers=2)
    batch = batch_of([1, 0, 0], [3, 0, 0]).with_state_rows([5])
    got, after = add_positions(state, batch, 0)
    assert np.isnan(got["sum"][0]).all()
    assert not any(x.any() for x in jax.tree.leaves(after))


def test_bad_input_is_named():
    state, batch = poisoned(), batch_of([1, 1, 0], [1, 1, 0])
    x = state.read(batch)
    assert repr(state) == "StateCache(num_states=5, int32[], float32[2], 0 KiB)"
    for call, message in [
        (lambda: batch.with_state_rows([2, 2]), "row 2 to two sequences"),
        (lambda: batch.with_state_rows([2]), "no row for sequence 1"),
        (lambda: state.read(batch.with_state_rows([0, 5])), "holds 5, but .* from 0 to 4"),
        (lambda: state.read(batch, 0), "layer is only for"),
        (lambda: poisoned(num_layers=2).read(batch), "layer is required"),
        (lambda: state.write(x | {"sum": x["sum"][:2]}, batch), r"x\['sum'\] must have shape"),
        (lambda: state.write(x["sum"], batch), "structure of like"),
        (lambda: state.write(x | {"count": x["sum"][:, 0]}, batch), "cache holds int32"),
        (lambda: jpa.StateCache.create(num_states=1, like=(2, 3)), "like must be an array"),
        (lambda: state.fork([5]), "parents holds 5"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
