"""The training benchmark at toy size. Nothing here asserts a time."""

import pytest

from benchmarks import gpu_counts, training
from tests.support import absent_chips

EVEN, PACKED = training.workloads(toy=True, shrink=1)


@pytest.mark.parametrize("shrink", [1, 8])
def test_the_workloads_have_the_same_tokens(shrink):
    even, packed = training.workloads(toy=False, shrink=shrink)
    assert even.tokens == packed.tokens == 4 * 4096 // shrink
    assert min(packed.lengths)[0] > 0 and max(packed.lengths) == max(even.lengths)


@pytest.mark.exhaustive
def test_a_run(capsys):
    assert training.main(["--toy", "--only", "packed", "--case-seconds", "200"]) == 0
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[4:]]
    timed = {row[1] for row in rows if row[2][0].isdigit()}
    assert timed >= {"xla", "jax dot_product_attention"}


@pytest.mark.exhaustive
@pytest.mark.parametrize("peer", ["splash attention", "torch SDPA"])
def test_a_peer_gives_our_gradients(peer):
    if "torch" in peer:
        pytest.importorskip("torch")
    assert training.time_case(PACKED, peer)["status"] == "ok"


@pytest.mark.exhaustive
def test_a_wrong_gradient_gets_no_time(monkeypatch):
    def without_d_k(data):
        right = training.ours("xla", data)
        return right._replace(run=lambda: [x * (i != 2) for i, x in enumerate(right.run())])

    monkeypatch.setitem(training.PEERS, "wrong", (without_d_k, ()))
    assert training.time_case(EVEN, "wrong")["status"] == "wrong"


@pytest.mark.exhaustive
@pytest.mark.gpu_compiler
def test_the_backward_loops_are_counted_beside_the_peers(capsys):
    absent_chips.require("sm_90a")
    assert gpu_counts.main(["--only", "sm_90a backward"]) == 0
    rows = [line.split(" | ") for line in capsys.readouterr().out.strip().splitlines()[2:]]
    assert len(rows) == 2
    for _, unmasked, peer, _, masked, _ in rows:
        assert 0 < int(unmasked) <= 1.15 * int(peer) < int(masked)
