"""A picture of a batch's page table, and of the pool that it points into."""

import collections
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jax_paged_attn.batch import Batch
from jax_paged_attn.common import checks
from jax_paged_attn.common.limits import MAX_PLOTTED_PAGES
from jax_paged_attn.diagnostics import drawing

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_WIDTH, _HEIGHT = 0.92, 0.76  # Of a page, in a grid of unit cells.
_MOST_LABELLED = 32  # With more rows or columns than this, no page ids are drawn.
_PALE = 0.35


class _Entry(NamedTuple):
    """An entry of the table. Its first `earlier` slots were filled before this step."""

    seq: int
    column: int
    page: int
    earlier: int
    filled: int


def plot_page_table(
    batch: Batch, *, num_pages: int | None = None, ax: "Axes | None" = None
) -> "Axes":
    """Draws each sequence's pages in order, and below them the same pages in the pool.

    Each sequence has a colour: pale for its earlier tokens, and full for this step's. In the pool,
    a shared page has a stripe for each holder. A page freed behind a window is a dash.

    Args:
        batch: A concrete batch with a page table.
        num_pages: The pool's size. By default it ends at the last page in use.
        ax: Where to draw; by default in a new figure.
    """
    entries = _entries(batch)
    needed = max(entry.page for entry in entries) + 1
    pages = needed if num_pages is None else checks.integer("num_pages", num_pages)
    if pages < needed:
        raise ValueError(f"num_pages is {pages}, but the batch uses page {needed - 1}")
    _check_drawable("num_pages is", pages)
    seqs = entries[-1].seq + 1
    longest = max(entry.column for entry in entries) + 1
    columns = max(longest, min(pages, 16), math.isqrt(2 * pages))
    top, rows = seqs + 0.5, seqs + 0.5 + -(-pages // columns)
    ax = drawing.axes_or_new(ax, min(3 + 0.5 * columns, 12), min(0.6 + 0.42 * rows, 9))

    in_table = {(e.column, float(e.seq)): [e] for e in entries}
    holders = collections.defaultdict(list)
    for entry in entries:
        holders[entry.page].append(entry)
    places = [(page % columns, top + page // columns) for page in range(pages)]
    in_pool = {place: holders[page] for page, place in enumerate(places)}
    _draw_pages(ax, in_table | in_pool, batch.page_size or 1)
    if max(columns, rows) <= _MOST_LABELLED:
        ids = [entry.page for entry in entries] + list(range(pages))
        for (x, y), page in zip([*in_table, *in_pool], ids, strict=True):
            ax.text(x + _WIDTH / 2, y, str(page) if page >= 0 else "-", ha="center", va="center")

    ax.set(xlim=(-0.1, columns), ylim=(rows - 0.5, -0.5), xticks=[], frame_on=False)
    drawing.row_labels(ax, [top, *range(seqs)], ["pool", *(f"seq {i}" for i in range(seqs))])
    ax.set_title(f"Pages of {batch.page_size} tokens", loc="left")
    drawing.legend(ax, {"earlier tokens": (0.4, 0.4, 0.4, _PALE), "new tokens": "0.4"})
    return ax


def _check_drawable(what: str, pages: int) -> None:
    if pages > MAX_PLOTTED_PAGES:
        raise ValueError(f"{what} {pages}, but a plot takes at most {MAX_PLOTTED_PAGES}")


def _entries(batch: Batch) -> list[_Entry]:
    q_lens, kv_lens = drawing.lengths(batch)
    if batch.page_table is None or batch.page_size is None:
        raise ValueError("batch has no page table; make it with Batch.create")
    if not kv_lens.any():
        raise ValueError("batch has no keys, so there are no pages to draw")
    size, entries = batch.page_size, []
    _check_drawable("the pages that batch lists number", int((-(-kv_lens // size)).sum()))
    for seq, (q_len, kv_len) in enumerate(zip(q_lens.tolist(), kv_lens.tolist(), strict=True)):
        pages = np.asarray(batch.page_table)[seq, : -(-kv_len // size)]
        for column, page in enumerate(pages.tolist()):
            left = kv_len - column * size if page >= 0 else 0
            earlier, filled = (min(max(n, 0), size) for n in (left - q_len, left))
            entries.append(_Entry(seq, column, page, earlier, filled))
    return entries


def _draw_pages(ax: "Axes", pages: dict[tuple[int, float], list[_Entry]], size: int) -> None:
    """`pages` has the entries to show in each cell of the grid."""
    palette = drawing.matplotlib("pyplot").get_cmap("tab10")
    outlines, boxes, colors = [], [], []
    for (x, y), entries in pages.items():
        outlines.append(_box(x, x + _WIDTH, y - _HEIGHT / 2, y + _HEIGHT / 2))
        for i, entry in enumerate(entries):
            y0, y1 = (y + _HEIGHT * (n / len(entries) - 0.5) for n in (i, i + 1))
            for start, stop, alpha in (0, entry.earlier, _PALE), (entry.earlier, entry.filled, 0.9):
                if stop > start:
                    boxes.append(_box(x + _WIDTH * start / size, x + _WIDTH * stop / size, y0, y1))
                    colors.append(palette(entry.seq % palette.N, alpha))
    polygons = drawing.matplotlib("collections").PolyCollection
    ax.add_collection(polygons(boxes, facecolors=colors, linewidths=0))
    thickness = 0.8 if len(pages) < 1000 else 0.1
    ax.add_collection(polygons(outlines, facecolors="none", edgecolors="0.5", linewidths=thickness))


def _box(x0: float, x1: float, y0: float, y1: float) -> Any:
    return (x0, y0), (x1, y0), (x1, y1), (x0, y1)
