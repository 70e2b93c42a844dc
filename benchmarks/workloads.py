"""The batches that are timed, at Llama-3-8B's heads in bfloat16."""

import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    lengths: tuple[tuple[int, int], ...]  # (q_len, kv_len) for each sequence.
    page_size: int = 64
    head_dim: int = 128
    q_heads: int = 32
    kv_heads: int = 8
    headline: bool = False  # Timed for every contender before any other workload is.

    @property
    def label(self) -> str:
        return f"{self.name}, page {self.page_size}"

    @property
    def tokens(self) -> int:
        return sum(q for q, _ in self.lengths)

    @property
    def flops(self) -> int:
        """Of the two matmuls, for visible keys only."""
        pairs = sum(q * kv - q * (q - 1) // 2 for q, kv in self.lengths)
        return 4 * pairs * self.q_heads * self.head_dim

    @property
    def bytes(self) -> int:
        """K, V and Q read once, and the output written once."""
        keys = sum(kv for _, kv in self.lengths)
        return 4 * self.head_dim * (keys * self.kv_heads + self.tokens * self.q_heads)


def workloads(toy: bool = False) -> list[Workload]:
    """Page 64 comes first. The toy sizes only exercise the harness."""
    if toy:
        lengths = {
            "decode": ((1, 64),) * 2,
            "mix": ((16, 16), (1, 9), (1, 64)),
            "chunk": ((8, 64),),
        }
        plain = [
            Workload(name, x, head_dim=64, q_heads=4, kv_heads=2) for name, x in lengths.items()
        ]
        return [*plain, dataclasses.replace(plain[0], page_size=16)]
    skewed = tuple(
        (1, int(n))
        for n in np.random.default_rng(0).permutation(np.geomspace(64, 16384, 63).round())
    )
    plain = [
        Workload("decode 64 x 4096", ((1, 4096),) * 64),
        Workload("decode 256 x 512", ((1, 512),) * 256),
        Workload("decode 1 x 131072", ((1, 131072),)),
        Workload("prefill 4 x 4096", ((4096, 4096),) * 4),
        Workload("prefill 1 x 16384", ((16384, 16384),)),
        Workload("chunk 512 at 8192", ((512, 8192),)),
        Workload("mix 2048 + 63 decodes", ((2048, 2048), *skewed)),
    ]
    headlines = [dataclasses.replace(w, headline=i in (0, 2, 3, 6)) for i, w in enumerate(plain)]
    narrow = [
        dataclasses.replace(w, name=f"{w.name}, dim 64", head_dim=64) for w in (plain[0], plain[3])
    ]
    return [*headlines, *narrow, *(dataclasses.replace(w, page_size=16) for w in plain)]
