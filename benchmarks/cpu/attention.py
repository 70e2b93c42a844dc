"""`xla` attention in float32, beside padded `jax.nn.dot_product_attention` and torch's SDPA.

The peers get contiguous K and V, prepared outside the timing. Needs torch.
"""

import argparse
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

import jax_paged_attn as jpa
from benchmarks.cpu.clock import best_in_turn

Q_HEADS, KV_HEADS, HEAD_DIM, PAGE_SIZE = 32, 8, 128, 16
GROUP = Q_HEADS // KV_HEADS

# A (q_len, kv_len) for each sequence.
WORKLOADS = {
    "decode": [(1, 2048)] * 32,
    "prefill": [(2048, 2048)],
    "mix": [(512, 4096), *((1, round(n)) for n in np.geomspace(64, 4096, 31))],
}


@dataclasses.dataclass(frozen=True)
class Contiguous:
    """One sequence, as `[length, heads, dim]`."""

    q: np.ndarray
    k: np.ndarray
    v: np.ndarray

    def visible(self, keys: int) -> np.ndarray:
        positions = np.arange(len(self.k) - len(self.q), len(self.k))
        return np.arange(keys) <= positions[:, None]


# Runs a workload to its end, and returns outputs that concatenate to the packed rows.
Run = Callable[[], Sequence[Any]]


def random_sequences(lengths: Sequence[tuple[int, int]]) -> list[Contiguous]:
    rng = np.random.default_rng(0)

    def keys(n: int) -> np.ndarray:
        return 4 * rng.random((n, KV_HEADS, HEAD_DIM), np.float32) - 2

    return [
        Contiguous(rng.standard_normal((q, Q_HEADS, HEAD_DIM), np.float32), keys(kv), keys(kv))
        for q, kv in lengths
    ]


def paged(seqs: Sequence[Contiguous]) -> Run:
    """One mixed batch, in shuffled pages."""
    counts = [-(-len(s.k) // PAGE_SIZE) for s in seqs]
    order = np.random.default_rng(0).permutation(sum(counts))

    def pool(parts: list[np.ndarray]) -> np.ndarray:
        whole = [_pad(x, n * PAGE_SIZE) for x, n in zip(parts, counts, strict=True)]
        return np.concatenate(whole).reshape(-1, PAGE_SIZE, KV_HEADS, HEAD_DIM)[order.argsort()]

    cache = jpa.KVCache.from_pages(pool([s.k for s in seqs]), pool([s.v for s in seqs]), "NHD")
    batch = jpa.Batch.create(
        [len(s.q) for s in seqs],
        [len(s.k) for s in seqs],
        np.split(order, np.cumsum(counts)[:-1]),
        page_size=PAGE_SIZE,
        max_seqs=32,
        max_pages=4096 // PAGE_SIZE,
    )
    q = jax.device_put(np.concatenate([s.q for s in seqs]))
    attend = jax.jit(lambda *operands: jpa.paged_attention(*operands, implementation="xla"))
    return lambda: [attend(q, cache, batch).block_until_ready()]


def padded(seqs: Sequence[Contiguous]) -> Run:
    """One call for each query length, with keys padded to that group's longest."""
    calls = []
    for q_len in dict.fromkeys(len(s.q) for s in seqs):
        group = [s for s in seqs if len(s.q) == q_len]
        keys = max(len(s.k) for s in group)
        rows = [(s.q, _pad(s.k, keys), _pad(s.v, keys), s.visible(keys)[None]) for s in group]
        calls.append([jax.device_put(np.stack(x)) for x in zip(*rows, strict=True)])
    attend = jax.jit(lambda q, k, v, mask: jax.nn.dot_product_attention(q, k, v, mask=mask))
    return lambda: jax.block_until_ready([attend(*call) for call in calls])


def sdpa(seqs: Sequence[Contiguous]) -> Run:
    """One call a sequence, so nothing is padded, with a KV head's query heads folded into rows.

    A whole prompt is the exception. Unfolded it can use `is_causal`, which skips half the work.
    """
    import torch

    def prepare(s: Contiguous) -> Callable[[], Any]:
        q, k, v = (torch.from_numpy(x).transpose(0, 1).contiguous()[None] for x in (s.q, s.k, s.v))
        options: dict[str, Any] = {}
        if len(s.q) == len(s.k):
            options = {"is_causal": True, "enable_gqa": True}
        else:
            q = q.reshape(1, KV_HEADS, -1, HEAD_DIM)
            if len(s.q) > 1:
                mask = np.where(s.visible(len(s.k)), 0, -np.inf).astype(np.float32)
                options = {"attn_mask": torch.from_numpy(np.tile(mask, (GROUP, 1)))}
        attend = torch.nn.functional.scaled_dot_product_attention
        return lambda: attend(q, k, v, **options).reshape(Q_HEADS, -1, HEAD_DIM).transpose(0, 1)

    calls = [prepare(s) for s in seqs]
    return lambda: [call() for call in calls]


def _pad(x: np.ndarray, length: int) -> np.ndarray:
    return np.pad(x, ((0, length - len(x)), (0, 0), (0, 0)))


def _rows(run: Run) -> np.ndarray:
    return np.concatenate([np.asarray(out).reshape(-1, Q_HEADS, HEAD_DIM) for out in run()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    print("| Workload | `xla` | Padded JAX | Speed-up | torch SDPA | `xla` / SDPA |")
    print("|---|---|---|---|---|---|")
    for name, lengths in WORKLOADS.items():
        seqs = random_sequences(lengths)
        runs = {"xla": paged(seqs), "padded": padded(seqs), "sdpa": sdpa(seqs)}
        want, *others = map(_rows, runs.values())
        for got in others:
            np.testing.assert_allclose(got, want, atol=1e-4)
        ours, dense, torch = (1e3 * t.wall for t in best_in_turn(runs, rounds).values())
        print(
            f"| {name} | {ours:.0f} ms | {dense:.0f} ms | {dense / ours:.1f}x "
            f"| {torch:.0f} ms | {ours / torch:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
