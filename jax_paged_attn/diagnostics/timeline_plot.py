"""A picture of an engine's steps."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from jax_paged_attn.common import checks
from jax_paged_attn.diagnostics import drawing
from jax_paged_attn.diagnostics.recording import StepRecord

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_STATES = {
    "prefill": "#f0a03c",
    "decode": "#3b7fbf",
    "waiting": drawing.GREY,
    "preempted": "#b2182b",
}
_PAGES = {"in use": "#3d8f62", "free, with a prefix": "#c2e2cf"}
_MOST_RULED = 120  # Grid lines are drawn for up to this many steps, and a quarter as many rows.


def plot_timeline(steps: Sequence[StepRecord]) -> tuple["Axes", "Axes", "Axes"]:
    """Draws the steps from `record_steps`, or a slice of them, in a new figure.

    Returns:
        Its three axes: what each request did, the tokens in each batch, and the pool's pages.
    """
    checks.instance("steps", steps, Sequence)
    for step in steps:
        checks.instance("each of steps", step, StepRecord)
    if not steps:
        raise ValueError("steps is empty: run the engine inside `with record_steps(engine)`")
    rows = sorted({(r.request_id, r.continuation) for step in steps for r in step.requests})
    heights = [np.clip(0.26 * len(rows), 1.2, 6), 0.9, 0.9]
    _, (requests, tokens, pages) = drawing.matplotlib("pyplot").subplots(
        3, sharex=True, figsize=(9, sum(heights) + 0.9), height_ratios=heights, layout="constrained"
    )
    _draw_requests(requests, steps, rows)

    kinds = {state: _STATES[state] for state in ("decode", "prefill")}
    counts = [[sum(r.q_len for r in s.requests if r.state == k) for s in steps] for k in kinds]
    _draw_stack(tokens, counts, kinds)
    tokens.set_ylabel("tokens")

    _draw_stack(pages, [[s.used_pages for s in steps], [s.cached_pages for s in steps]], _PAGES)
    size = pages.axhline(steps[0].num_pages, color="0.2", ls="--", lw=0.8, label="pool size")
    drawing.legend(pages, _PAGES, size)
    pages.set(xlabel="step", ylabel="pages", xlim=(-0.5, len(steps) - 0.5))
    pages.set_ylim(0, 1.1 * steps[0].num_pages)
    drawing.whole_ticks(pages.xaxis, pages.yaxis, tokens.yaxis)
    for ax in requests, tokens, pages:
        ax.spines[["top", "right"]].set_visible(False)
    return requests, tokens, pages


def _draw_requests(ax: "Axes", steps: Sequence[StepRecord], rows: list[tuple[int, int]]) -> None:
    row_of = {key: row for row, key in enumerate(rows)}
    grid, hits = np.full((len(rows), len(steps)), np.nan), []
    for x, step in enumerate(steps):
        for record in step.requests:
            y = row_of[record.request_id, record.continuation]
            grid[y, x] = list(_STATES).index(record.state)
            if record.prefix_hit_tokens:
                hits.append((x, y))
    colors = drawing.matplotlib("colors").ListedColormap(list(_STATES.values()))
    top = len(_STATES) - 0.5
    ax.imshow(grid, cmap=colors, vmin=-0.5, vmax=top, aspect="auto", interpolation="nearest")
    if len(steps) <= _MOST_RULED:
        ax.vlines(np.arange(1, len(steps)) - 0.5, -0.5, len(rows) - 0.5, "white", linewidth=0.6)
    if len(rows) <= _MOST_RULED / 4:
        ax.hlines(np.arange(1, len(rows)) - 0.5, -0.5, len(steps) - 0.5, "white", linewidth=3)
    dots = ax.plot(*zip(*hits, strict=True), "k.", markersize=6, label="prefix hit") if hits else []
    drawing.legend(ax, _STATES, *dots)

    forked = {request for request, continuation in rows if continuation}
    labels = [f"{request}.{i}" if request in forked else str(request) for request, i in rows]
    ax.set(ylabel="request", ylim=(len(rows) - 0.5, -0.5))
    drawing.row_labels(ax, range(len(rows)), labels)


def _draw_stack(ax: "Axes", layers: list[list[int]], colors: dict[str, str]) -> None:
    below, edges = np.zeros(len(layers[0])), np.arange(len(layers[0]) + 1) - 0.5
    for layer, (label, color) in zip(layers, colors.items(), strict=True):
        ax.stairs(below + layer, edges, baseline=below, fill=True, color=color, label=label, lw=0)
        below = below + layer
