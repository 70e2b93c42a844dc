"""The whole-step benchmark reports a write that was lost or misplaced."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

import jax_paged_attn as jpa
from benchmarks import cases, writes
from benchmarks.data import Data
from benchmarks.workloads import Workload
from jax_paged_attn.backends.selection import BY_NAME


@dataclasses.dataclass(frozen=True, kw_only=True)
class LosesAWrite(jpa.backends.XLA):
    def write(self, call):
        return super().write(dataclasses.replace(call, slots=call.slots.at[1].set(-1)))


@pytest.mark.slow
def test_a_step_that_loses_one_write_is_wrong(monkeypatch):
    monkeypatch.setitem(BY_NAME, "faulty", LosesAWrite())
    result = cases.decode_step("faulty", toy=True)
    assert result["status"] == "wrong" and "seconds" not in result
    assert "layer 0 has a slot that the step left unwritten" in result["note"]


@pytest.mark.parametrize(
    ("placed", "note"),
    [
        ([(0, 0, 15), (1, 1, 3)], None),
        ([(0, 0, 15)], "layer 1 has a slot that the step left unwritten"),
        ([(0, 0, 15), (1, 1, 4)], "layer 1 has a slot that the step left unwritten"),
        ([(1, 0, 15), (0, 1, 3)], "layer 1 wrote K or V with relative error 1."),
        ([(0, 0, 15), (1, 1, 3), (1, 0, 2)], "layer 1 changed 1 of the slots"),
    ],
    ids=["right", "lost", "one slot late", "swapped", "stray"],
)
@pytest.mark.parametrize("faulty", ["k_pages", "v_pages"])
def test_each_kind_of_bad_write_is_named(placed, note, faulty):
    """`placed` has a row, and the sequence and the offset in its last page that it goes to."""
    data = writes.before_the_step(Data.random(Workload("w", ((1, 1024), (1, 20)), 16, 64, 2, 2)))
    last_pages = data.table[0, 63], data.table[1, 1]
    new = np.random.default_rng(0).normal(size=(2, 2, 64)).astype(data.q.dtype)

    def with_rows(pages, placed):
        pages = np.array(pages)
        for row, seq, offset in placed:
            pages[last_pages[seq], offset] = new[row]
        return jnp.asarray(pages)

    filled = {
        name: with_rows(getattr(data, name), [(0, 0, 15), (1, 1, 3)])
        for name in ("k_pages", "v_pages")
    }
    right = dataclasses.replace(data, **filled)
    tried = dataclasses.replace(right, **{faulty: with_rows(getattr(data, faulty), placed)})
    want = np.concatenate([new, new]).reshape(4, -1).astype(np.float32)
    found = writes.wrong_write([right.cache(), tried.cache()], data, [want, want], tolerance=0.1)
    assert found is None if note is None else found.startswith(note)
