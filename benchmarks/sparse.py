"""Times sparse latent decode against dense on `xla`, and the indexer, at DeepSeek-V3.2's sizes."""

import argparse
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

import jax_paged_attn as jpa
from benchmarks.data import Data, attend
from benchmarks.timing import Runnable, measure
from benchmarks.workloads import latent

_SEQS, _INDEX_HEADS, _INDEX_DIM = 4, 64, 128


def _time(function: Any, *operands: Any, **arrays: Any) -> tuple[float, Any]:
    run = functools.partial(jax.jit(function), *operands, **arrays)
    timing, result = measure(Runnable(run, np.asarray))
    return 1e3 * timing["seconds"], result


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--top-k", type=int, default=2048, help="default: 2048")
    parser.add_argument("--context", type=int, default=32768, help="default: 32768")
    parser.add_argument("--heads", type=int, nargs="+", default=[16, 128], help="default: 16 128")
    args = parser.parse_args(argv)

    print("| Heads | Dense, ms | Sparse, ms | Indexer, ms | Speed-up | Without the indexer |")
    print("|---|---|---|---|---|---|")
    for heads in args.heads:
        data = Data.random(latent("decode", ((1, args.context),) * _SEQS, heads))
        batch = jpa.Batch.create(
            [1] * _SEQS, [args.context] * _SEQS, data.table, page_size=64, mode="decode"
        )
        keys = data.k_pages[:, :, 0, :_INDEX_DIM]
        q = jax.random.normal(jax.random.key(3), (_SEQS, _INDEX_HEADS, _INDEX_DIM), keys.dtype)
        choosing, indices = _time(
            functools.partial(jpa.lightning_index, top_k=args.top_k),
            q,
            q[..., 0],
            jpa.LatentCache.from_pages(keys, keys[..., :0]),
            batch,
        )
        operands = functools.partial(attend, implementation="xla"), data.q, data.cache(), batch
        (dense, _), (sparse, _) = _time(*operands), _time(*operands, indices=indices)
        print(
            f"| {heads} | {dense:.2f} | {sparse:.2f} | {choosing:.2f} "
            f"| {dense / (sparse + choosing):.2g} | {dense / sparse:.1f} |"
        )
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
