"""What the plots share. matplotlib is optional and slow to import, so it loads on first use."""

import importlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jax_paged_attn.batch import Batch
from jax_paged_attn.common import checks

if TYPE_CHECKING:
    from matplotlib.axes import Axes

GREY = "#e4e4e4"
_LINE_INCHES = 0.13


def matplotlib(module: str) -> Any:
    try:
        return importlib.import_module(f"matplotlib.{module}")
    except ModuleNotFoundError as error:
        raise ImportError(
            "plots need matplotlib: install jax-paged-attn with its `plots` extra"
        ) from error


def axes_or_new(ax: "Axes | None", width: float, height: float) -> "Axes":
    if ax is None:
        return matplotlib("pyplot").subplots(figsize=(width, height), layout="constrained")[1]
    checks.instance("ax", ax, matplotlib("axes").Axes)
    return ax


def legend(ax: "Axes", colors: Mapping[str, Any], *more: Any) -> None:
    """Adds a legend to the right of the plot, where it hides nothing."""
    patch = matplotlib("patches").Patch
    handles = [*(patch(facecolor=color, label=label) for label, color in colors.items()), *more]
    ax.legend(handles=handles, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=9)


def whole_ticks(*axes: Any) -> None:
    for axis in axes:
        locator = matplotlib("ticker").MaxNLocator
        axis.set_major_locator(locator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))


def row_labels(ax: "Axes", rows: Any, labels: list[str]) -> None:
    """Labels the rows, but for labels that would overlap an earlier one. Set the y limits first."""
    inches = ax.get_window_extent().height / ax.figure.dpi
    gap = np.ptp(ax.get_ylim()) * _LINE_INCHES / inches
    kept: dict[float, str] = {}
    for row, label in zip(rows, labels, strict=True):
        if all(abs(row - other) >= gap for other in kept):
            kept[row] = label
    ax.set_yticks(list(kept), list(kept.values()))
    ax.tick_params(axis="y", length=0)


def lengths(batch: Batch) -> tuple[np.ndarray, np.ndarray]:
    """`q_lens` and `kv_lens`, on the host."""
    checks.instance("batch", batch, Batch)
    if not checks.is_concrete(batch):
        raise TypeError("batch is traced, and a plot needs its values: draw it outside jit")
    return np.diff(np.asarray(batch.cu_q_lens)), np.asarray(batch.kv_lens)
