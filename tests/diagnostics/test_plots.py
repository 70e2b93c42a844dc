"""The pictures show what the batch, the options and the records say."""

import subprocess
import sys

import jax
import matplotlib.colors
import matplotlib.pyplot as plt
import numpy as np
import pytest

import jax_paged_attn as jpa
from jax_paged_attn.diagnostics import (
    RequestRecord,
    StepRecord,
    plot_mask,
    plot_page_table,
    plot_timeline,
)
from tests import ROOT
from tests.support import oracle

BATCH = jpa.Batch.create([3, 0, 1], [3, 9, 5], [[2], [0, 1, 3], [5, 4]], page_size=4, max_tokens=6)
STEPS = [
    StepRecord((RequestRecord(4, 0, "prefill", 6, 6), RequestRecord(7, 0, "waiting")), 2, 0, 5),
    StepRecord(
        (RequestRecord(4, 0, "decode", 1, 7), RequestRecord(7, 0, "prefill", 3, 7, 4)), 3, 1, 5
    ),
    StepRecord((RequestRecord(4, 0, "decode", 1, 8), RequestRecord(7, 1, "preempted")), 2, 3, 5),
]


@pytest.fixture(autouse=True)
def no_windows():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def pixels(ax, points):
    """The rendered colours at points in data coordinates."""
    ax.figure.canvas.draw()
    image = np.asarray(ax.figure.canvas.buffer_rgba())[::-1, :, :3] / 255
    x, y = ax.transData.transform(points).astype(int).T
    return image[y, x]


def spell(ax, points, letters):
    """The letter whose colour is nearest to each point's."""
    colors = np.array([matplotlib.colors.to_rgb(color) for color in letters.values()])
    nearest = abs(pixels(ax, points)[:, None] - colors).sum(axis=-1).argmin(axis=1)
    return "".join(list(letters)[i] for i in nearest)


def labels(ax):
    return [label.get_text() for label in ax.get_yticklabels()]


def slots(ax, y, pages, height=0.3):
    """A row of pages of 4: a, b or c for a sequence's earlier tokens, and capitals for new ones."""
    letters = {".": "white"}
    for letter, color in zip("abc", plt.get_cmap("tab10").colors, strict=False):
        letters |= {letter: 0.65 + 0.35 * np.array(color), letter.upper(): color}
    points = [[(page + 0.23 * (i + 0.5), y + height) for i in range(4)] for page in range(pages)]
    return " ".join(spell(ax, page, letters) for page in points)


def test_the_page_table_and_the_pool_show_each_token_in_its_slot():
    ax = plot_page_table(BATCH, num_pages=7)
    assert labels(ax) == ["pool", "seq 0", "seq 1", "seq 2"]
    assert [text.get_text() for text in ax.texts] == [*"201354", *"0123456"]
    assert [slots(ax, seq, 3) for seq in range(3)] == [
        "AAA. .... ....",
        "bbbb bbbb b...",
        "cccc C... ....",
    ]
    assert slots(ax, ax.get_yticks()[0], 7) == "bbbb bbbb AAA. b... C... cccc ...."


def test_shared_pages_are_striped_and_freed_ones_are_empty():
    ax = plot_page_table(jpa.Batch.create([1, 3], [5, 10], [[0, 1], [-1, 0, 2]], page_size=4))
    assert [text.get_text() for text in ax.texts] == [*"01-02", *"012"]
    assert slots(ax, 1, 3) == ".... bbbB BB.."
    pool = ax.get_yticks()[0]
    assert [slots(ax, pool, 1, height) for height in (-0.3, 0.3)] == ["aaaa", "bbbB"]


def test_a_large_pool_wraps_and_drops_its_labels():
    table = np.arange(40 * 50).reshape(40, 50)
    ax = plot_page_table(jpa.Batch.create([1] * 40, [200] * 40, table, page_size=4))
    assert len(ax.collections[1].get_paths()) == 2 * table.size
    assert not ax.texts
    assert ax.get_xlim()[1] < 100


def seen(ax):
    rows, keys = ax.images[0].get_array().shape
    letters = {"#": "#1f5fa0", ".": "#e4e4e4", " ": "white"}
    return [spell(ax, [(x, y) for x in range(keys)], letters) for y in range(rows)]


@pytest.mark.parametrize(
    ("options", "want"),
    [
        ({}, ["#..  ", "##.  ", "###  ", "#####"]),
        ({"sliding_window": 2, "sinks": [3.0, 1.0]}, ["#..  ", "##.  ", ".##  ", "...##"]),
        ({"is_causal": False, "local_window_size": (0, 1)}, ["##.  ", ".##  ", "..#  ", "....#"]),
        (
            {"mask_mod": lambda at: at.kv_pos == at.head, "head": 2},
            ["...  "] * 2 + ["..#  ", "..#.."],
        ),
        ({"mask": np.eye(6, 8, dtype=bool)}, ["#..  ", ".#.  ", "..#  ", "...#."]),
    ],
)
def test_the_mask_shows_what_each_query_sees(options, want):
    ax = plot_mask(BATCH, **options)
    assert seen(ax) == want
    assert labels(ax) == ["seq 0", "seq 2"]


def test_crowded_labels_are_thinned():
    ax = plot_mask(jpa.Batch.unpaged([200] + [1] * 40))
    ax.figure.canvas.draw()
    heights = ax.transData.transform([(0, y) for y in ax.get_yticks()])[:, 1] / ax.figure.dpi
    assert labels(ax)[:2] == ["seq 0", "seq 1"]
    assert (-np.diff(heights) > 0.12).all()


def test_the_shade_is_the_heads_weight_and_an_unpaged_batch_goes_in_given_axes():
    _, given = plt.subplots()
    ax = plot_mask(jpa.Batch.unpaged([1], [4]), alibi_slopes=[1.0, 0.5], head=1, ax=given)
    assert ax is given
    np.testing.assert_allclose(
        ax.images[0].get_array()[0], np.exp([-1.5, -1, -0.5, 0]), rtol=1e-5 + oracle.SLACK.out
    )
    assert (np.diff(pixels(ax, [(x, 0) for x in range(4)]).sum(axis=1)) < 0).all()


def test_the_timeline_shows_states_tokens_and_pages():
    requests, tokens, pages = plot_timeline(STEPS)
    states = ["prefill", "decode", "waiting", "preempted", "prefix hit"]
    key = requests.get_legend()
    colors = ["white", *(patch.get_facecolor() for patch in key.get_patches())]
    letters = dict(zip("-PDWX", colors, strict=True))
    assert [text.get_text() for text in key.texts] == states
    assert labels(requests) == ["4", "7.0", "7.1"]
    rows = [spell(requests, [(x + 0.25, y) for x in range(3)], letters) for y in range(3)]
    assert rows == ["PDD", "WP-", "--X"]
    assert requests.lines[0].get_xydata().tolist() == [[1, 1]]

    def layers(ax):
        data = {patch.get_label(): patch.get_data() for patch in ax.patches}
        return {label: (x.values - x.baseline).tolist() for label, x in data.items()}

    assert layers(tokens) == {"decode": [0, 1, 1], "prefill": [6, 3, 0]}
    assert layers(pages) == {"in use": [2, 3, 2], "free, with a prefix": [0, 1, 3]}
    assert list(pages.lines[0].get_ydata()) == [5, 5]


EMPTY = jpa.Batch.create([0], [0], [[]], page_size=4, max_tokens=1)


@pytest.mark.parametrize(
    ("draw", "error", "message"),
    [
        (lambda: plot_page_table([[0]]), TypeError, "batch must be a Batch"),
        (lambda: plot_page_table(jpa.Batch.unpaged([2])), ValueError, "no page table"),
        (lambda: plot_page_table(EMPTY), ValueError, "no keys"),
        (lambda: plot_page_table(BATCH, num_pages=5), ValueError, "uses page 5"),
        (lambda: plot_page_table(BATCH, ax=1), TypeError, "ax must be"),
        (lambda: jax.jit(plot_mask)(BATCH), TypeError, "outside jit"),
        (lambda: plot_mask(EMPTY), ValueError, "no queries"),
        (lambda: plot_mask(BATCH, head=2, sinks=[0, 0]), ValueError, "heads 0 to 1"),
        (lambda: plot_mask(BATCH, sliding_window=0), ValueError, "sliding_window"),
        (lambda: plot_mask(BATCH, window=2), TypeError, "window is not an option"),
        (lambda: plot_timeline([]), ValueError, "steps is empty"),
        (lambda: plot_timeline([jpa.EngineStats()]), TypeError, "must be a StepRecord"),
    ],
)
def test_bad_input_is_refused_before_a_figure_is_made(draw, error, message):
    with pytest.raises(error, match=message):
        draw()
    assert not plt.get_fignums()


def test_without_matplotlib_the_package_imports_and_a_plot_names_the_extra():
    code = """
import sys
import jax_paged_attn as jpa
assert "matplotlib" not in sys.modules
sys.modules["matplotlib"] = None
jpa.diagnostics.plot_mask(jpa.Batch.unpaged([2]))
"""
    run = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert run.stderr.strip().endswith("install jax-paged-attn with its `plots` extra")
