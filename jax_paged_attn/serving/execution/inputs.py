"""The few padded shapes that steps take, and a plan packed into one of them."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from jax_paged_attn.serving.config.limits import Limits
from jax_paged_attn.serving.scheduling.plan import Plan

SEAT_WORDS = 7  # The prompt's length, then the packed `Knobs`.
_FEWEST_MIXED_ROWS = 16
_CHEAP_TABLE = 2**17  # Entries that a step can gather at no cost to speak of.
_WIDTH_GROWTH = 16  # Each further width of the table is one more program to compile.


class Shape(NamedTuple):
    decode_only: bool
    rows: int
    seqs: int
    draws: int
    pages: int  # Columns of the page table.

    @property
    def edits(self) -> int:
        """The changes to the page table that a step can carry: a new page and a freed one a row."""
        return 2 * self.rows


class Inputs(NamedTuple):
    """A step's arrays, as parts of one flat array, so that they take one transfer."""

    tokens: Any  # [rows]
    q_lens: Any  # [seqs]
    kv_lens: Any
    draw_rows: Any  # [draws]: the row of the batch that each is drawn after.
    draw_words: Any  # [draws, SEAT_WORDS]
    seats: Any  # [seqs]: the rows of the page table, which stays on the device.
    edits: Any  # [edits, 3]: seat, column and page. A negative seat is padding.

    @staticmethod
    def sizes(shape: Shape) -> tuple[int, ...]:
        seqs, draws = shape.seqs, shape.draws
        return shape.rows, seqs, seqs, draws, draws * SEAT_WORDS, seqs, 3 * shape.edits

    @classmethod
    def within(cls, flat: Any, shape: Shape) -> "Inputs":
        ends = itertools.pairwise((0, *itertools.accumulate(cls.sizes(shape))))
        *lengths, words, seats, edits = (flat[start:stop] for start, stop in ends)
        return cls._make((*lengths, words.reshape(shape.draws, -1), seats, edits.reshape(-1, 3)))


def all_shapes(limits: Limits) -> list[Shape]:
    """For decode and then for mixed steps: fewest rows first, and of those, narrowest first."""
    seqs, draws = limits.max_seqs, limits.max_seqs * (1 + limits.max_drafts)
    decode = [(True, n, n, n) for n in _ladder(min(seqs, limits.max_tokens), 1, 4)]
    mixed = [(False, n, min(n, seqs), min(n, draws)) for n in _ladder(limits.max_tokens)]
    widest = limits.pages_for(limits.max_len)
    return [Shape(*sizes, pages) for sizes in decode + mixed for pages in _widths(sizes[2], widest)]


def _widths(seqs: int, widest: int) -> list[int]:
    """Where the whole table is large, short sequences take only its first columns."""
    narrow = (max(_CHEAP_TABLE // seqs, 1) * _WIDTH_GROWTH**i for i in itertools.count())
    return [*itertools.takewhile(lambda pages: 2 * pages < widest, narrow), widest]


def _ladder(top: int, *first: int) -> list[int]:
    doubling = (_FEWEST_MIXED_ROWS << i for i in range(top.bit_length()))
    return [n for n in (*first, *doubling) if n < top] + [top]


def smallest_fit(shapes: list[Shape], plan: Plan, limits: Limits) -> Shape:
    wanted = not plan.q_lens and not plan.embeds
    rows, pages = len(plan.tokens), limits.pages_for(max(plan.kv_lens))
    return next(
        s for s in shapes if s.decode_only == wanted and s.rows >= rows and s.pages >= pages
    )


def pack(plan: Plan, shape: Shape, edits: list[Any], seat_words: np.ndarray) -> np.ndarray:
    """The flat array of `Inputs`. `seat_words` has a row for each seat."""
    flat = np.zeros(sum(Inputs.sizes(shape)), np.int32)
    inputs, count = Inputs.within(flat, shape), len(plan.generations)
    seats = np.array(plan.seats, np.int32)
    inputs.tokens[: len(plan.tokens)] = plan.tokens
    inputs.seats[:count] = seats
    inputs.edits[: len(edits)] = np.reshape(edits, (-1, 3))
    inputs.edits[len(edits) :] = -1
    inputs.kv_lens[:count] = plan.kv_lens
    inputs.q_lens[:count] = 1
    for index, q_len in plan.q_lens.items():
        inputs.q_lens[index] = q_len

    rows = inputs.q_lens[:count].cumsum() - 1
    if plan.drafts:  # The last few rows of each sequence, and not only the very last.
        each = np.array([1 + len(plan.drafts.get(g, ())) for g in plan.generations])
        rows = (rows + 1 - each.cumsum()).repeat(each) + np.arange(each.sum())
        seats = seats.repeat(each)
    inputs.draw_rows[: len(rows)] = rows
    inputs.draw_words[: len(rows)] = seat_words.take(seats, axis=0)
    return flat


def pack_embeds(plan: Plan, shape: Shape, dim: int, dtype: Any) -> dict[str, np.ndarray]:
    """The model's two keyword arguments."""
    embeds, mask = np.zeros((shape.rows, dim), dtype), np.zeros(shape.rows, bool)
    for row, embed in plan.embeds.items():
        embeds[row], mask[row] = embed, True
    return {"embeds": embeds, "embed_mask": mask}
