"""The batches that are timed, in 16 bits, at Llama-3-8B's heads or DeepSeek-V3's latents."""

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
    latent_dim: int | None = None  # For latent attention: V is this much of the one head's K.

    @property
    def v_head_dim(self) -> int:
        return self.latent_dim or self.head_dim

    @property
    def label(self) -> str:
        return f"{self.name}, page {self.page_size}"

    @property
    def tokens(self) -> int:
        return sum(q for q, _ in self.lengths)

    @property
    def flops(self) -> int:
        """The FLOPs of the two matmuls, for visible keys only."""
        pairs = sum(q * kv - q * (q - 1) // 2 for q, kv in self.lengths)
        return 2 * pairs * self.q_heads * (self.head_dim + self.v_head_dim)

    @property
    def bytes(self) -> int:
        """K, V and Q read once, and the output written once."""
        keys, both = sum(kv for _, kv in self.lengths), self.head_dim + self.v_head_dim
        per_key = self.head_dim if self.latent_dim else both * self.kv_heads
        return 2 * (keys * per_key + self.tokens * self.q_heads * both)


def latent(name: str, lengths: tuple[tuple[int, int], ...], heads: int) -> Workload:
    sizes = {"head_dim": 576, "kv_heads": 1, "latent_dim": 512}
    return Workload(f"latent {name}, {heads} heads", lengths, q_heads=heads, **sizes)  # type: ignore[arg-type]


def workloads(toy: bool = False) -> list[Workload]:
    """Every workload, those with pages of 64 first. The toy sizes only exercise the harness."""
    if toy:
        lengths = {
            "decode": ((1, 64),) * 2,
            "mix": ((16, 16), (1, 9), (1, 64)),
            "chunk": ((8, 64),),
        }
        plain = [
            Workload(name, x, head_dim=64, q_heads=4, kv_heads=2) for name, x in lengths.items()
        ]
        small = latent("decode", lengths["decode"], 2)
        return [*plain, small, dataclasses.replace(plain[0], page_size=16)]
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
        Workload("drafts 64 x 4 at 4096", ((4, 4096),) * 64),
        Workload("chunk 128 at 32768", ((128, 32768),)),
    ]
    headlines = [dataclasses.replace(w, headline=i in (0, 2, 3, 6)) for i, w in enumerate(plain)]
    narrow = [
        dataclasses.replace(w, name=f"{w.name}, dim 64", head_dim=64) for w in (plain[0], plain[3])
    ]
    latents = [
        latent(plain[i].name, plain[i].lengths, heads) for i, heads in ((0, 16), (0, 128), (5, 16))
    ]
    return [*headlines, *latents, *narrow, *(dataclasses.replace(w, page_size=16) for w in plain)]
