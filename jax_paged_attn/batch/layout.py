"""The arithmetic and the checks behind `Batch`'s constructors.

Concrete values go through NumPy, where they are checked and nothing compiles. Traced values go
through the same lines in `jax.numpy`, where they are clamped instead.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_paged_attn.common import checks
from jax_paged_attn.common.limits import (
    MAX_KV_LEN,
    MAX_SEQS,
    MAX_TABLE_ENTRIES,
    MAX_TOKENS,
    check_table,
)


def namespace(*trees: Any) -> Any:
    """NumPy if every value is concrete, and otherwise `jax.numpy`."""
    return np if checks.is_concrete(*trees) else jnp


def _first_true(mask: np.ndarray) -> int | None:
    return int(mask.argmax()) if mask.any() else None


def lengths(name: str, values: Any) -> Any:
    """A length for each sequence, as int32."""
    array = checks.as_array(name, values, "integers")
    if array.size > MAX_SEQS:
        raise ValueError(f"{name} has {array.size} entries, but a batch has at most {MAX_SEQS}")
    array = checks.int_array(name, array, 1)
    if checks.is_concrete(array):
        i = _first_true((array < 0) | (array > MAX_KV_LEN))
        if i is not None:
            raise ValueError(f"{name}[{i}] is {array[i]}, but must be from 0 to {MAX_KV_LEN}")
    return array


def total(q_lens: np.ndarray) -> int:
    """The `max_tokens` that fits exactly."""
    if (tokens := int(q_lens.sum(dtype=np.int64))) > MAX_TOKENS:
        raise ValueError(f"q_lens add up to {tokens}, but a batch has at most {MAX_TOKENS} rows")
    return tokens


def offsets(counts: Any) -> Any:
    """Cumulative sums from 0, as in `cu_q_lens`."""
    xp = namespace(counts)
    return xp.pad(xp.cumsum(counts), (1, 0))


def check_seqs(seqs: int, **arrays: Any) -> None:
    for name, array in arrays.items():
        if len(array) != seqs:
            raise ValueError(f"{name} has {len(array)} entries, but there are {seqs} sequences")


def padded_size(name: str, given: int | None, needed: int, what: str, maximum: int) -> int:
    """`given` if it holds `needed`; without it, `needed` rounded up to a power of two."""
    if given is None:
        return 1 << max(needed - 1, 0).bit_length()
    if checks.integer(name, given, maximum=maximum) < needed:
        raise ValueError(f"{name} is {given}, but the batch has {needed} {what}")
    return int(given)


def sequences(cu_q_lens: Any, kv_lens: Any, tokens: int, *, decode_only: bool) -> tuple[Any, Any]:
    """`cu_q_lens` and `kv_lens`, checked or clamped.

    The offsets rise from 0 to at most `tokens`, and the lengths are not negative.
    """
    cu, kv = checks.int_array("cu_q_lens", cu_q_lens, 1), lengths("kv_lens", kv_lens)
    if len(cu) < 2:
        raise ValueError("cu_q_lens must cover at least one sequence, even if an idle one")
    check_seqs(len(cu) - 1, kv_lens=kv)
    if not checks.is_concrete(kv):
        kv = jnp.clip(kv, 0, MAX_KV_LEN)
    if not checks.is_concrete(cu):
        return lax.cummax(jnp.clip(cu.at[0].set(0), 0, tokens)), kv
    q = np.diff(cu.astype(np.int64))
    if cu[0] != 0 or (q < 0).any():
        raise ValueError(f"cu_q_lens must start at 0 and never fall, got {cu}")
    if cu[-1] > tokens:
        raise ValueError(f"max_tokens is {tokens}, but the batch has {cu[-1]} query tokens")
    if decode_only and q.max() > 1:
        raise ValueError(
            f"mode='decode' allows one query each, but q_lens[{q.argmax()}] is {q.max()}"
        )
    return cu, kv


def rectangular_table(
    page_table: Any, kv: np.ndarray, page_size: int, seqs: int, max_pages: int | None
) -> np.ndarray:
    """Rows of any length, padded with -1 to `seqs` by `max_pages`, or else by a power of two."""
    if not checks.is_concrete(page_table):
        raise TypeError("page_table must be concrete here; under jit use Batch.from_arrays")
    if isinstance(page_table, list | tuple):
        rows = [checks.int_array(f"page_table row {i}", x, 1) for i, x in enumerate(page_table)]
    else:
        rows = list(_int_table(page_table))
    check_seqs(len(kv), page_table=rows)
    widths = np.array([len(row) for row in rows], int)
    _check_enough_pages(widths, kv, page_size)
    longest = int(widths.max(initial=1))
    width = padded_size("max_pages", max_pages, longest, "pages in a row", MAX_TABLE_ENTRIES)
    _check_shape(seqs, width, page_size)
    padded = np.full((seqs, width), -1, np.int32)
    for target, row in zip(padded, rows, strict=False):
        target[: len(row)] = row
    return padded


def table(page_table: Any, kv: Any, page_size: int) -> Any:
    """A page table as a checked int32 matrix, from an array or from lists of any lengths."""
    if isinstance(page_table, list | tuple) and checks.is_concrete(page_table, kv):
        longest = max((np.size(row) for row in page_table), default=0)
        page_table = rectangular_table(page_table, kv, page_size, len(kv), max(longest, 1))
    pages = _int_table(page_table)
    check_seqs(len(kv), page_table=pages)
    _check_shape(len(pages), pages.shape[1], page_size)
    return pages


def check_covers(pages: Any, kv: Any, page_size: int) -> None:
    """Checks that the table is wide enough for every sequence's keys."""
    if checks.is_concrete(kv):
        _check_enough_pages(np.full(len(kv), pages.shape[1]), kv, page_size)


def replacement_table(page_table: Any, kv: Any, page_size: int, width: int) -> Any:
    """The table for `with_page_table`.

    It is padded with -1 to the batch's sequences and to at least `width`, which keeps the batch's
    shapes.
    """
    if not isinstance(page_table, list | tuple):
        page_table = _int_table(page_table)
    if checks.is_concrete(page_table, kv):
        kv = np.asarray(kv)
        listed = kv[: max(len(page_table), len(np.trim_zeros(kv, "b")))]
        pages = table(page_table, listed, page_size)
        check_covers(pages, listed, page_size)
    else:
        pages = _int_table(page_table)
    check_table(len(kv), max(width, pages.shape[1]))
    missing = (0, max(len(kv) - len(pages), 0)), (0, max(width - pages.shape[1], 0))
    return namespace(pages).pad(pages, missing, constant_values=-1)


def state_rows(name: str, values: Any, cu: Any, *, distinct: bool) -> Any:
    """A row of a `StateCache` for each sequence, padded with -1."""
    rows, seqs = checks.int_array(name, values, 1), len(cu) - 1
    if len(rows) > seqs or (len(rows) < seqs and not checks.is_concrete(cu)):
        check_seqs(seqs, **{name: rows})
    rows = namespace(rows).pad(rows, (0, seqs - len(rows)), constant_values=-1)
    if checks.is_concrete(rows, cu):
        active = np.diff(np.asarray(cu)) > 0
        if (i := _first_true(active & (rows < 0))) is not None:
            raise ValueError(f"{name} has no row for sequence {i}, which has a query")
        if distinct and (pair := checks.first_repeat(np.where(active, rows, -1))):
            raise ValueError(f"{name} gives row {rows[pair[0]]} to two sequences: {pair}")
    return rows


def _int_table(page_table: Any) -> Any:
    """As int32. The size is checked first, since the conversion copies it."""
    array = checks.as_array("page_table", page_table, "integers")
    if array.ndim == 2:
        check_table(*array.shape)
    return checks.int_array("page_table", array, 2)


def _check_shape(seqs: int, width: int, page_size: int) -> None:
    if not 0 < width * page_size <= MAX_KV_LEN:
        raise ValueError(
            f"page_table rows span {width * page_size} tokens (max_pages={width} of "
            f"page_size={page_size}), but must span from 1 to {MAX_KV_LEN}"
        )
    check_table(seqs, width)


def _check_enough_pages(widths: np.ndarray, kv: np.ndarray, page_size: int) -> None:
    needed = -(-kv // page_size)
    if (i := _first_true(widths < needed)) is not None:
        raise ValueError(
            f"page_table row {i} lists {widths[i]} pages, "
            f"but kv_len {kv[i]} needs {needed[i]} at page_size {page_size}"
        )


class TokenRows(NamedTuple):
    """Each token row's place in its sequence."""

    real: Any  # False for padding rows.
    seq_ids: Any
    positions: Any

    @classmethod
    def of(cls, cu: Any, kv: Any, tokens: int) -> "TokenRows":
        xp = namespace(cu, kv)
        row, ends = xp.arange(tokens, dtype=np.int32), xp.asarray(cu[1:])
        real = row < ends[-1]
        how = {} if xp is np else {"method": "compare_all"}
        seq = xp.where(real, xp.searchsorted(ends, row, side="right", **how), 0).astype(np.int32)
        return cls(real, seq, xp.where(real, row + (kv - ends)[seq], 0))

    def slots(self, pages: Any, page_size: int) -> Any:
        """The slot that each row's K and V are written to (vLLM's `slot_mapping`), or -1."""
        xp = namespace(self, pages)
        column, offset = xp.divmod(self.positions, page_size)
        # Queries before position 0, as in cross-attention, have no key to write.
        listed = self.real & (column >= 0) & (column < pages.shape[1])
        page = xp.asarray(pages)[self.seq_ids, xp.clip(column, 0, pages.shape[1] - 1)]
        if xp is np and (i := _first_true(listed & (page < 0))) is not None:
            raise ValueError(
                f"page_table row {self.seq_ids[i]} has no page for position "
                f"{self.positions[i]}: entry {column[i]} is {page[i]}"
            )
        # A huge page id must not overflow into a real slot. INT32_MAX is past every pool.
        too_large = page >= checks.INT32_MAX // page_size
        slot = xp.where(too_large, checks.INT32_MAX, page * page_size + offset)
        return xp.where(listed & (page >= 0), slot, -1).astype(np.int32)

    def given(self, name: str, values: Any, padding: int) -> Any:
        """The caller's own value for each row, with `padding` in the padding rows.

        The caller may give values for the real rows alone.
        """
        array, tokens = checks.int_array(name, values, 1), len(self.real)
        fewest = int(self.real.sum()) if checks.is_concrete(self.real) else tokens
        if len(array) not in (fewest, tokens):
            raise ValueError(f"{name} has {len(array)} entries, but the batch has {fewest} rows")
        xp = namespace(self, array)
        return xp.where(self.real, xp.pad(array, (0, tokens - len(array))), padding)
