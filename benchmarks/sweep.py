"""Times this device's backend at several block sizes, and prints the best for each workload."""

import itertools
from collections.abc import Sequence

from benchmarks import cases
from benchmarks.run import common_options, find_device
from benchmarks.worker import Worker
from benchmarks.workloads import Workload, workloads

# The values of block_q and of block_kv.
_SIZES = {
    "mosaic_gpu": ((64, 128), (64, 128)),
    "mosaic_tpu": ((64, 128, 256), (256, 512, 1024)),
    "xla": ((128, 512), (256, 1024)),
}


def _candidates(backend: str, workload: Workload) -> list[dict[str, int]]:
    """The block sizes to try, starting with the backend's defaults."""
    block_qs, block_kvs = _SIZES[backend]
    if workload.tokens == len(workload.lengths):  # Decode has no use for block_q.
        return [{}, *({"block_kv": kv} for kv in block_kvs)]
    return [
        {},
        *({"block_q": q, "block_kv": kv} for q, kv in itertools.product(block_qs, block_kvs)),
    ]


def main(argv: Sequence[str] | None = None) -> int:
    """Exits with 1 if some workload has no correct result."""
    parser = common_options(__doc__)
    args = parser.parse_args(argv)
    if not (chosen := [w for w in workloads(args.toy) if args.only in w.label]):
        parser.error(f"--only {args.only!r} matches no workload")
    worker = Worker(args.seconds)
    device = find_device(worker, args.case_seconds)
    print(f"{device['kind']}, jax {device['jax']}, {device['dtype']}")
    winners = []
    for workload in chosen:
        times = {}
        for knobs in _candidates(device["backend"], workload):
            name = ", ".join(f"{knob}={size}" for knob, size in knobs.items()) or "defaults"
            result = worker.run(
                args.case_seconds, cases.attention, workload, device["backend"], knobs
            )
            outcome = f"{result['status']}: {result.get('note')}"
            if result["status"] == "ok":
                times[name] = result["seconds"]
                outcome = f"{result['seconds'] * 1e3:.3f} ms, spread {result['spread']:.0%}"
            print(f"{workload.label}; {name}: {outcome}", flush=True)
        if times:
            best = min(times, key=times.__getitem__)
            gain = (
                f", {times['defaults'] / times[best]:.2f}x the defaults' speed"
                if "defaults" in times
                else ""
            )
            winners.append(f"{workload.label}: {best} ({times[best] * 1e3:.3f} ms{gain})")
    worker.close()
    print(f"\nFastest for {device['backend']} on {device['kind']}:", *winners, sep="\n")
    return int(len(winners) < len(chosen))


if __name__ == "__main__":
    raise SystemExit(main())
