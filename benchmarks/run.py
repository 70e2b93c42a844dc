"""Checks this device's backend, then times it beside every installed peer. Needs no network."""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks import cases, report
from benchmarks.worker import Worker
from benchmarks.workloads import workloads

_ROOT = Path(__file__).parent.parent


def common_options(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--toy", action="store_true", help="tiny sizes, to try the harness on a CPU"
    )
    parser.add_argument("--only", default="", help="keep the workloads whose label has this text")
    parser.add_argument(
        "--seconds", type=float, default=510, help="for the whole run (default: 510)"
    )
    parser.add_argument("--case-seconds", type=float, default=60, help="for one case (default: 60)")
    return parser


def find_device(worker: Worker, limit: float) -> dict[str, Any]:
    device = worker.run(limit, cases.describe_device)
    if device["status"] != "ok":
        raise SystemExit(f"jax could not start a device: {device['note']}")
    return device


def _conformance(backend: str, limit: float) -> dict[str, str]:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=line", "-p", "no:cacheprovider"]
    command += ["tests/test_conformance.py", "-m", "core and not slow", "-k", backend]
    try:
        run = subprocess.run(command, cwd=_ROOT, capture_output=True, text=True, timeout=limit)
    except subprocess.TimeoutExpired:
        return {"status": "timeout", "note": f"no result in {limit:.0f} s"}
    log = (run.stdout + run.stderr if run.returncode else run.stdout).strip()
    return {"status": "wrong" if run.returncode else "ok", "note": log.splitlines()[-1], "log": log}


def _cases(
    worker: Worker, device: dict[str, Any], args: argparse.Namespace
) -> Iterator[dict[str, Any]]:
    """Most wanted first, in case the time runs out."""

    def attention(contender: str) -> Iterator[dict[str, Any]]:
        peer, seen = cases.PEERS.get(contender), set()
        paged = peer is None or peer.paged
        for w in workloads(args.toy):
            if args.only in w.label and (paged or w.name not in seen):
                seen.add(w.name)
                yield {
                    "workload": w.name,
                    "label": w.label,
                    "contender": contender,
                    "peer": peer is not None,
                    "paged": paged,
                    "bytes": w.bytes,
                    "flops": w.flops,
                } | worker.run(args.case_seconds, cases.attention, w, contender, {})

    def step(backend: str) -> Iterator[dict[str, Any]]:
        if args.only in "decode step":
            row = {"workload": "step", "label": "decode step", "peer": False, "paged": True}
            result = worker.run(2 * args.case_seconds, cases.decode_step, backend, args.toy)
            yield row | {"contender": backend} | result

    yield from attention(device["backend"])
    yield from step(device["backend"])
    for peer in device["peers"]:
        yield from attention(peer)
    if device["backend"] != "xla":
        yield from attention("xla")
        yield from step("xla")


def main(argv: Sequence[str] | None = None) -> int:
    """Exits with 1 unless the backend conforms and all its own cases have a right result."""
    parser = common_options(__doc__)
    parser.add_argument("--out", type=Path, default=Path("benchmark-results"), help="a folder")
    args = parser.parse_args(argv)
    if not any(
        args.only in label for label in ["decode step", *(w.label for w in workloads(args.toy))]
    ):
        parser.error(f"--only {args.only!r} matches no workload")
    args.out.mkdir(parents=True, exist_ok=True)

    worker = Worker(args.seconds)
    device = find_device(worker, args.case_seconds)
    worker.close()  # The tests need the device.
    rows: list[dict[str, Any]] = []
    results = {
        "toy": args.toy,
        "device": device,
        "conformance": _conformance(
            device["backend"], min(2 * args.case_seconds, worker.seconds_left)
        ),
        "ceilings": worker.run(args.case_seconds, cases.ceilings, args.toy),
        "cases": rows,
    }
    for row in _cases(worker, device, args):
        rows.append(row)
        print(f"{row['status']:12} {row['contender']}: {row['label']}", file=sys.stderr, flush=True)
        (args.out / "results.json").write_text(json.dumps(results, indent=1))
    worker.close()

    table = report.table(results)
    print(table)
    (args.out / "results.md").write_text(table)
    report.plot(results, args.out / "results.png")
    ours = [results["conformance"], *(row for row in rows if row["contender"] == device["backend"])]
    return int(any(row["status"] != "ok" for row in ours))


if __name__ == "__main__":
    raise SystemExit(main())
