"""A picture of what each query sees."""

from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from jax_paged_attn.batch import Batch
from jax_paged_attn.cache import KVCache
from jax_paged_attn.common import checks
from jax_paged_attn.common.limits import MAX_HEADS, MAX_PLOTTED_WEIGHTS
from jax_paged_attn.diagnostics import drawing
from jax_paged_attn.ops.ragged import attention_weights
from jax_paged_attn.options import having_axis

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_RULED = 80  # With more rows or columns than this, no grid lines are drawn.


def plot_mask(batch: Batch, *, head: int = 0, ax: "Axes | None" = None, **options: Any) -> "Axes":
    """Draws a row for each query and a column for each key position.

    A key that the query sees is blue, one that it gives no weight is grey, and past the sequence's
    end is blank. The shade is the key's weight over the row's largest when every `dot(q, k)` is 0,
    so it shows what ALiBi, a bias or a `score_mod` adds.

    Args:
        batch: A concrete batch, with pages or without.
        head: The query head, for options that differ between heads.
        ax: Where to draw; by default in a new figure.
        **options: Those of `paged_attention`.
    """
    colors = drawing.matplotlib("colors")
    q_lens, kv_lens = drawing.lengths(batch)
    if not (active := np.flatnonzero(q_lens)).size:
        raise ValueError("batch has no queries, so there are no rows to draw")
    rows, keys = int(q_lens.sum()), max(int(kv_lens[active].max()), 1)
    weights = _weights(batch, int(kv_lens.max()), head, options)[:rows, :keys]
    shares = weights / np.maximum(weights.max(axis=1, keepdims=True), np.finfo(np.float32).tiny)
    past_the_end = np.arange(keys) >= kv_lens.repeat(q_lens)[:, None]
    image = np.ma.masked_array(np.where(weights > 0, shares, -1), past_the_end)

    ax = drawing.axes_or_new(ax, np.clip(0.18 * keys, 2, 7) + 1.8, np.clip(0.18 * rows, 1, 5) + 0.9)
    blues = colors.LinearSegmentedColormap.from_list("seen", ["#cfe3f5", "#1f5fa0"])
    shades = blues.with_extremes(under=drawing.GREY)
    ax.imshow(image, cmap=shades, vmin=0, vmax=1, aspect="auto", interpolation="nearest")
    if max(rows, keys) <= _MOST_RULED:
        ax.hlines(np.arange(1, rows) - 0.5, -0.5, keys - 0.5, "white", linewidth=0.5)
        ax.vlines(np.arange(1, keys) - 0.5, -0.5, rows - 0.5, "white", linewidth=0.5)
    ends = q_lens.cumsum()[active] - 0.5
    ax.hlines(ends[:-1], -0.5, keys - 0.5, "black", linewidth=min(0.8, 40 / rows))
    drawing.whole_ticks(ax.xaxis)
    ax.set(xlabel="key position", ylabel="queries", xlim=(-0.5, keys - 0.5))
    ax.set_ylim(rows - 0.5, -0.5)
    drawing.row_labels(ax, ends - q_lens[active] / 2, [f"seq {i}" for i in active])
    return ax


def _weights(batch: Batch, longest: int, head: int, options: dict[str, Any]) -> np.ndarray:
    """One head's softmax weights, from the reference, so that no masking rule is repeated here.

    Every sequence reads the same single page of zeros.
    """
    head = checks.integer("head", head, minimum=0, maximum=MAX_HEADS - 1)
    if head >= (heads := _num_heads(options) or head + 1):
        raise ValueError(f"head is {head}, but the options are for heads 0 to {heads - 1}")
    size = max(longest, 1)
    if batch.max_tokens * heads * size > MAX_PLOTTED_WEIGHTS:
        raise ValueError(
            f"batch has {batch.max_tokens} rows of {size} keys, for {heads} heads, but a plot "
            f"takes at most {MAX_PLOTTED_WEIGHTS} weights"
        )
    cache = KVCache.create(num_pages=1, page_size=size, num_kv_heads=1, head_dim=1)
    in_one_page = batch.with_page_table(np.zeros((batch.max_seqs, 1), np.int32), size)
    q = jnp.zeros((batch.max_tokens, heads, 1), cache.dtype)
    return np.asarray(attention_weights(q, cache, in_one_page, **options))[:, head]


def _num_heads(options: dict[str, Any]) -> int | None:
    """The number of heads that the options' arrays imply, or None if they imply none.

    A scalar, or an axis of 1, may stand for any number of heads.
    """
    for name, dim in having_axis("heads").items():
        if options.get(name) is not None:
            shape = checks.real_array(name, options[name]).shape
            if len(shape) > dim and shape[dim] > 1:
                return shape[dim]
    return None
