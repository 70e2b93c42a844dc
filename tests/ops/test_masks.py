"""The mask helpers, against masks drawn by hand."""

import jax
import numpy as np
import pytest

import jax_paged_attn as jpa

pytestmark = pytest.mark.every_jax


def picture(mask):
    return " ".join("".join(".x"[int(seen)] for seen in row) for row in np.asarray(mask))


@pytest.fixture(params=[lambda f: f, jax.jit], ids=["eager", "jitted"])
def run(request):
    return request.param


def test_draft_trees(run):
    batch = jpa.Batch.create([4, 0, 2], [6, 1, 3], [[0, 1], [2], [3]], page_size=3, max_tokens=7)
    mask, moved = run(jpa.masks.draft_tree)(batch, np.array([-1, 0, 0, 1, -1, -1, 5]))
    assert picture(mask) == "xxx... xxxx.. xxx.x. xxxx.x xx.... x.x... ......"
    assert moved.positions.tolist() == [2, 3, 3, 4, 1, 1, 0]
    assert moved.slots.tolist() == batch.slots.tolist()


def test_a_chain_is_causal_however_deep():
    batch = jpa.Batch.unpaged([33])
    mask, moved = jpa.masks.draft_tree(batch, np.arange(33) - 1)
    assert (mask == np.tri(33, dtype=bool)).all() and (moved.positions == batch.positions).all()


def test_start_rows(run):
    starts = np.array([[2, 2, 9, 3], [9, 1, 9, 9]])
    mask = run(jpa.masks.start_rows)(jpa.Batch.unpaged([3, 1], [4, 2]), starts)
    assert picture(mask) == "xxxx ..xx ..x. x.xx"


def test_spans(run):
    ids = np.array([[0, 1, 1, 2, 2], [0, 0, 1, 1, 0]])
    mask = run(jpa.masks.spans)(jpa.Batch.unpaged([5, 3], [5, 4]), ids)
    assert picture(mask) == "x.... xxx.. xxx.. xxxxx xxxxx xx... xxxx. xxxx."
