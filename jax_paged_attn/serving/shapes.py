"""The few padded shapes that steps take, and a plan packed into one of them."""

from typing import Any, NamedTuple

import numpy as np

from jax_paged_attn.serving.limits import Limits
from jax_paged_attn.serving.scheduler import Plan

_FEWEST_MIXED_ROWS = 16


class Shape(NamedTuple):
    decode_only: bool
    rows: int
    seqs: int
    draws: int


class Inputs(NamedTuple):
    """A step's arrays. They are few, since each costs a transfer."""

    tokens: Any  # [rows]
    lengths: Any  # [2, seqs]: queries and keys.
    table: Any  # [seqs, max_pages]
    draws: Any  # [draws, 8]: a row of the batch, its prompt's length, and its `Knobs`.


def all_shapes(limits: Limits) -> list[Shape]:
    """For decode and then for mixed steps, smallest first."""
    seqs, draws = limits.max_seqs, limits.max_seqs * (1 + limits.max_drafts)
    decode = [Shape(True, n, n, n) for n in _ladder(min(seqs, limits.max_tokens), 1, 4)]
    mixed = [Shape(False, n, min(n, seqs), min(n, draws)) for n in _ladder(limits.max_tokens)]
    return decode + mixed


def _ladder(top: int, *first: int) -> list[int]:
    doubling = (_FEWEST_MIXED_ROWS << i for i in range(top.bit_length()))
    return [n for n in (*first, *doubling) if n < top] + [top]


def smallest_fit(shapes: list[Shape], plan: Plan) -> Shape:
    wanted = not plan.q_lens and not plan.embeds
    return next(s for s in shapes if s.decode_only == wanted and s.rows >= len(plan.tokens))


def pack(plan: Plan, shape: Shape, tables: np.ndarray, seat_words: np.ndarray) -> Inputs:
    """`tables` and `seat_words` have a row for each seat."""
    count = len(plan.places)
    tokens = np.zeros(shape.rows, np.int32)
    tokens[: len(plan.tokens)] = plan.tokens
    seats = np.zeros(shape.seqs, np.intp)
    seats[:count] = [place.seat for place in plan.places]
    lengths = np.zeros((2, shape.seqs), np.int32)
    lengths[0, :count] = 1
    lengths[1, :count] = [place.cached for place in plan.places]
    for index, q_len in plan.q_lens.items():
        lengths[0, index] = q_len

    rows, owners = lengths[0, :count].cumsum() - 1, seats[:count]
    if plan.drafts:  # The last few rows of each sequence, and not only the very last.
        each = np.array([1 + len(plan.drafts.get(index, ())) for index in range(count)])
        rows = (rows + 1 - each.cumsum()).repeat(each) + np.arange(each.sum())
        owners = owners.repeat(each)
    draws = np.zeros((shape.draws, 1 + seat_words.shape[1]), np.int32)
    draws[: len(rows), 0], draws[: len(rows), 1:] = rows, seat_words[owners]
    return Inputs(tokens, lengths, tables[seats], draws)


def pack_embeds(plan: Plan, shape: Shape, dim: int, dtype: Any) -> dict[str, np.ndarray]:
    """The model's two keyword arguments."""
    embeds, mask = np.zeros((shape.rows, dim), dtype), np.zeros(shape.rows, bool)
    for row, embed in plan.embeds.items():
        embeds[row], mask[row] = embed, True
    return {"embeds": embeds, "embed_mask": mask}
