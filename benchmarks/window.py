"""Times a sliding window against full attention on the same batch, at Llama-3-8B's heads."""

import argparse
import functools
from collections.abc import Sequence

import jax
import numpy as np

import jax_paged_attn as jpa
from benchmarks.data import Data
from benchmarks.timing import Runnable, measure
from benchmarks.workloads import Workload


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--window", type=int, default=1024, help="default: 1024")
    parser.add_argument("--context", type=int, default=32768, help="default: 32768")
    parser.add_argument("--implementation", help="the backend (default: the fastest here)")
    args = parser.parse_args(argv)

    print("| Workload | Full, ms | Window, ms | Share |\n|---|---|---|---|")
    for name, q_lens in ("decode, 4 sequences", [1] * 4), ("chunk of 128", [128]):
        data = Data.random(Workload(name, tuple((n, args.context) for n in q_lens)))
        batch = jpa.Batch.create(q_lens, [args.context] * len(q_lens), data.table, page_size=64)
        seconds = []
        for window in None, args.window:
            options = {"sliding_window": window, "implementation": args.implementation}
            attend = jax.jit(functools.partial(jpa.paged_attention, **options))
            run = functools.partial(attend, data.q, data.cache(), batch)
            seconds.append(measure(Runnable(run, np.asarray))[0]["seconds"])
        full, windowed = seconds
        print(f"| {name} | {1e3 * full:.1f} | {1e3 * windowed:.1f} | {windowed / full:.3f} |")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
