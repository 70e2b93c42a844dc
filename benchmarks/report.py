"""A run's results as a table and a plot."""

from pathlib import Path
from typing import Any

import matplotlib.figure

Results = dict[str, Any]
Row = dict[str, Any]


def table(results: Results) -> str:
    """The results as a Markdown table."""
    device, ceilings = results["device"], results["ceilings"]
    lines = [
        f"{device['kind']}, jax {device['jax']}, backend `{device['backend']}`, {device['dtype']}"
        + (", at toy sizes." if results["toy"] else "."),
        *([f"The kernels are not in use: {device['fallback']}."] if device["fallback"] else []),
        f"Conformance {results['conformance']['status']}: {results['conformance']['note']}.",
        f"Ceilings: {_rate(ceilings, 'bytes_per_second', 1e9)} GB/s copied, "
        f"{_rate(ceilings, 'flops_per_second', 1e12)} TFLOP/s in a {device['dtype']} matmul.",
        "",
        "| Workload | Contender | ms | Spread | GB/s | TFLOP/s | Of ceiling | MiB | Speed-up |",
        "|---|---|--:|--:|--:|--:|--:|--:|---|",
    ]
    for label, rows in _by_label(results).items():
        for row in rows:
            cells = [f"{row['status']}: {row.get('note', '')}".replace("|", "/"), *[""] * 6]
            if row["status"] == "ok":
                seconds, share = row["seconds"], _share_of_ceiling(row, ceilings)
                cells = [
                    f"{seconds * 1e3:.3f}",
                    f"{row['spread']:.0%}",
                    _rate(row, "bytes", seconds * 1e9),
                    _rate(row, "flops", seconds * 1e12),
                    f"{share:.0%}" if share else "",
                    _rate(row, "temporary_bytes", 2**20),
                    "" if row["peer"] else _speed_up(seconds, [r for r in rows if r["peer"]]),
                ]
            lines.append(f"| {label} | {_contender(row)} | {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def plot(results: Results, path: Path) -> None:
    groups = {label: rows for label, rows in _by_label(results).items() if "bytes" in rows[0]}
    contenders = list(dict.fromkeys(row["contender"] for rows in groups.values() for row in rows))
    figure = matplotlib.figure.Figure(
        (9, 2 + 0.13 * len(groups) * (len(contenders) + 1)), layout="constrained"
    )
    axes, height = figure.subplots(), 1 / (len(contenders) + 1)
    for i, name in enumerate(contenders):
        shares = [
            max(
                (_share_of_ceiling(r, results["ceilings"]) for r in rows if r["contender"] == name),
                default=0,
            )
            for rows in groups.values()
        ]
        places = [y + (i + 1) * height - 0.5 for y in range(len(groups))]
        axes.barh(places, [100 * share for share in shares], height, label=name)
    axes.set_yticks(range(len(groups)), list(groups))
    axes.invert_yaxis()
    axes.set_xlabel("% of the measured copy or matmul ceiling, whichever binds (no bar: no result)")
    axes.set_title(f"{results['device']['kind']}{', toy sizes' * results['toy']}")
    figure.legend(loc="outside lower center", ncols=3)
    figure.savefig(path, dpi=110)


def _by_label(results: Results) -> dict[str, list[Row]]:
    """The rows of each workload. A peer without pages is listed at every page size.

    It was timed only once.
    """
    rows = results["cases"]
    return {
        label: [
            r for r in rows if r["label"] == label or (r["workload"] == name and not r["paged"])
        ]
        for label, name in {r["label"]: r["workload"] for r in rows}.items()
    }


def _contender(row: Row) -> str:
    """The contender's name, with the best block sizes of its sweep and how many were timed."""
    if "trials" not in row or row["status"] != "ok":
        return row["contender"]
    blocks = ", ".join(f"{name}={size}" for name, size in row["blocks"].items()) or "its own blocks"
    timed = sum(trial["status"] == "ok" for trial in row["trials"])
    return f"{row['contender']} ({blocks}; {timed} of {len(row['trials'])} candidates timed)"


def _speed_up(seconds: float, peers: list[Row]) -> str:
    """Our speed-up over the best peer that finished.

    A peer that did not finish might have been better, so it is named.
    """
    if not (finished := [peer for peer in peers if peer["status"] == "ok"]):
        return ""
    best = min(finished, key=lambda peer: peer["seconds"])
    lost = [peer["contender"] for peer in peers if peer["status"] not in ("ok", "unsupported")]
    caveat = f", with no result from {', '.join(lost)}" if lost else ""
    return f"{best['seconds'] / seconds:.2f} over {best['contender']}{caveat}"


def _share_of_ceiling(row: Row, ceilings: Row) -> float:
    if "bytes" not in row or row["status"] != "ok" or ceilings["status"] != "ok":
        return 0
    floor = max(row[work] / ceilings[f"{work}_per_second"] for work in ("bytes", "flops"))
    return floor / row["seconds"]


def _rate(row: Row, key: str, unit: float) -> str:
    return f"{row[key] / unit:.4g}" if key in row else "-"
