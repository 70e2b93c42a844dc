"""Values for the `mask` option of attention, as `bool[tokens, keys]`. All are traceable."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jax_paged_attn.batch import Batch, Ints, Table
from jax_paged_attn.batch.layout import TokenRows
from jax_paged_attn.common import checks
from jax_paged_attn.common.limits import MAX_KV_LEN, check_fits
from jax_paged_attn.common.modes import standard_modes
from jax_paged_attn.options import check_width

__all__ = ["draft_tree", "spans", "start_rows"]


@standard_modes()
def draft_tree(
    batch: Batch, parents: Ints, max_kv_len: int | None = None
) -> tuple[Bool[Array, "T keys"], Batch]:
    """For queries that form a tree: each sees the keys before the step, its ancestors and itself.

    Args:
        batch: A step whose queries are the trees' nodes, each after its parent.
        parents: For each row, which of its own sequence's queries is its parent; -1 for a root.
            Padding rows may be left out.
        max_kv_len: The mask's width; by default that of the page table.

    Returns:
        The mask, and the batch with `positions` that follow depth, so that siblings share one.
    """
    rows = _rows(batch)
    if max_kv_len is None:
        paged = batch.page_table is not None and batch.page_size is not None
        max_kv_len = batch.page_table.shape[1] * batch.page_size if paged else batch.max_tokens  # type: ignore[union-attr, operator]
    max_kv_len = checks.integer("max_kv_len", max_kv_len, maximum=MAX_KV_LEN)
    check_width("max_kv_len", max_kv_len, batch)
    # Each round below holds three masks.
    check_fits(f"a mask of max_kv_len={max_kv_len}", (3 * batch.max_tokens + 4) * max_kv_len)
    parent = rows.given("parents", parents, -1)
    row = np.arange(batch.max_tokens)
    nth = row - jnp.asarray(batch.cu_q_lens)[rows.seq_ids]  # Within its sequence's queries.
    if checks.is_concrete(parent, nth):
        wrong = np.flatnonzero((parent < -1) | (parent >= np.asarray(nth)))
        if wrong.size:
            i = wrong[0]
            raise ValueError(f"parents[{i}] is {parent[i]}, but must be from -1 to {nth[i] - 1}")

    key, position = jnp.arange(max_kv_len, dtype=jnp.int32), jnp.asarray(rows.positions)
    mask = (key == position[:, None]) | (key < (position - nth)[:, None])
    jump = jnp.where((parent >= 0) & (parent < nth), row - nth + parent, row)
    depth = (jump != row).astype(jnp.int32)
    for _ in range(batch.max_tokens.bit_length()):  # Each round doubles the ancestors seen.
        mask, depth, jump = mask | mask[jump], depth + depth[jump], jump[jump]
    positions = jnp.where(rows.real, position - nth + depth, 0).astype(jnp.int32)
    moved = dataclasses.replace(batch, positions=positions, _custom_positions=True)
    return mask & rows.real[:, None], moved


@standard_modes()
def start_rows(batch: Batch, starts: Table) -> Bool[Array, "T keys"]:
    """Hides key `j` of sequence `s` from the queries at positions `starts[s, j]` and later."""
    rows = _rows(batch)
    return rows.positions[:, None] < _by_row("starts", starts, batch, rows)


@standard_modes()
def spans(batch: Batch, span_ids: Table) -> Bool[Array, "T keys"]:
    """Causal, except that the tokens of a span, such as an image, see each other both ways.

    `span_ids[s, j]` names the span of token `j` of sequence `s`, and is 0 for none. Pass
    `is_causal=False` with this mask, and do not let a chunk end inside a span.
    """
    rows = _rows(batch)
    ids, position = _by_row("span_ids", span_ids, batch, rows), rows.positions[:, None]
    own = jnp.take_along_axis(ids, position, axis=1, mode="fill", fill_value=0)
    together = (ids == own) & (own != 0) & (position >= 0)
    return (np.arange(ids.shape[1]) <= position) | together


def _rows(batch: Batch) -> TokenRows:
    checks.instance("batch", batch, Batch)
    arrays = batch.cu_q_lens, batch.kv_lens
    cu, kv = map(np.asarray, arrays) if checks.is_concrete(arrays) else arrays
    return TokenRows.of(cu, kv, batch.max_tokens)


def _by_row(name: str, per_key: Any, batch: Batch, rows: TokenRows) -> jax.Array:
    """From `[seqs, keys]` to `[tokens, keys]`. Idle sequences at the end may be left out."""
    table = checks.int_array(name, per_key, 2)
    fewest = int(rows.seq_ids.max(initial=0)) + 1 if checks.is_concrete(rows) else 1
    if not fewest <= len(table) <= batch.max_seqs:
        raise ValueError(f"{name} has {len(table)} rows for {fewest} to {batch.max_seqs} sequences")
    check_width(name, table.shape[1], batch)
    return jnp.asarray(table)[rows.seq_ids]
