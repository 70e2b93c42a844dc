"""Checks this device's backend, then times it beside every installed peer. Needs no network."""

import argparse
import collections
import functools
import json
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from subprocess import PIPE, STDOUT
from typing import Any

from benchmarks import cases, report, tuning
from benchmarks.report import Row
from benchmarks.worker import Worker
from benchmarks.workloads import Workload, workloads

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


def conformance_tests(backend: str) -> list[str]:
    """The pytest arguments that select the backend's core conformance tests."""
    return [
        str(_ROOT / "tests/backends/test_conformance.py"),
        "-m",
        "core and not slow",
        "-k",
        backend,
    ]


def _conformance(backend: str, limit: float) -> dict[str, str]:
    command = [sys.executable, "-u", "-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider"]
    command += conformance_tests(backend)
    try:
        run = subprocess.run(command, cwd=_ROOT, stdout=PIPE, stderr=STDOUT, timeout=limit)
        status, log = "wrong" if run.returncode else "ok", run.stdout
    except subprocess.TimeoutExpired as error:
        status, log = "timeout", error.stdout or b""
    text = log.decode(errors="replace").strip()
    last_line = text.rpartition("\n")[2].strip("= ")  # The counts, or the test that hung.
    return {"status": status, "note": last_line, "log": text}


def _attention_cases(
    device: dict[str, Any], args: argparse.Namespace
) -> list[tuple[str, Workload]]:
    """The `(contender, workload)` pairs, most important first in case the time runs out."""
    chosen = [w for w in workloads(args.toy) if args.only in w.label]
    first_of_name = [w for w in chosen if w is next(x for x in chosen if x.name == w.name)]
    pairs = [
        (contender, w)
        for contender in dict.fromkeys([device["backend"], *device["peers"], "xla"])
        for w in (chosen if _is_paged(contender) else first_of_name)
        if not w.latent_dim or contender not in cases.PEERS or cases.PEERS[contender].latent
    ]
    return sorted(pairs, key=lambda pair: not pair[1].headline)


def _is_paged(contender: str) -> bool:
    return contender not in cases.PEERS or cases.PEERS[contender].paged


def _time_attention(worker: Worker, limit: float, w: Workload, contender: str) -> Row:
    """Each of a peer's block sizes is run by itself, so one that fails or hangs loses no other."""

    def with_blocks(limit: float, blocks: tuning.Blocks) -> Row:
        return worker.run(limit, cases.attention, w, contender, blocks)

    if (peer := cases.PEERS.get(contender)) and peer.blocks:
        return tuning.best_of(peer.blocks(w), with_blocks, limit)
    return with_blocks(limit, {})


def _rows(worker: Worker, device: dict[str, Any], args: argparse.Namespace) -> Iterator[Row]:
    timeouts: collections.Counter[str] = collections.Counter()

    def run(contender: str, case: Callable[[], Row]) -> Row:
        result = {"status": "not run", "note": "it has timed out twice"}
        if timeouts[contender] < 2:
            result = case()
        timeouts[contender] += result["status"] == "timeout"
        kind = {"peer": contender in cases.PEERS, "paged": _is_paged(contender)}
        return {"contender": contender, **kind, **result}

    def step(backend: str) -> Iterator[Row]:
        if args.only in "decode step":
            limit = 2 * args.case_seconds
            case = functools.partial(worker.run, limit, cases.decode_step, backend, args.toy)
            yield {"workload": "step", "label": "decode step"} | run(backend, case)

    def attention(pairs: list[tuple[str, Workload]]) -> Iterator[Row]:
        for contender, w in pairs:
            work = {"workload": w.name, "label": w.label, "bytes": w.bytes, "flops": w.flops}
            case = functools.partial(_time_attention, worker, args.case_seconds, w, contender)
            yield work | run(contender, case)

    pairs, ours = _attention_cases(device, args), device["backend"]
    early = [(contender, w) for contender, w in pairs if w.headline or contender == ours]
    yield from attention(early)
    yield from step(ours)
    yield from attention([pair for pair in pairs if pair not in early])
    if ours != "xla":
        yield from step("xla")


def main(argv: Sequence[str] | None = None) -> int:
    """Exits with 1 unless the backend conforms and all its own cases have a correct result."""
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
    for row in _rows(worker, device, args):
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
