"""The few padded shapes that steps take, and a step's inputs laid out in one of them."""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np

from jax_paged_attn.serving.config.limits import Limits
from jax_paged_attn.serving.execution.records import as_words
from jax_paged_attn.serving.request import SamplingParams
from jax_paged_attn.serving.sampling import SamplingTensors
from jax_paged_attn.serving.scheduling.output import SchedulerOutput
from jax_paged_attn.serving.scheduling.pages import TableEdit

_FEWEST_DOUBLED_ROWS = 16
_FEWEST_PREFILL_ROWS = 64  # Enough for most turns of a chat, which then compile nothing new.
_CHEAP_TABLE = 2**17  # Entries that a step can gather at no cost to speak of.
_WIDTH_GROWTH = 16  # Each further width of the table is one more program to compile.

# The records that cross between host and device. See `records`.
_SAMPLING = [
    (name, x.dtype, x.shape) for name, x in SamplingTensors.of(SamplingParams())._asdict().items()
]
REQUEST = np.dtype([("prompt_len", np.int32), ("sampling", _SAMPLING)])
TABLE_EDIT = np.dtype([(name, np.int32) for name in TableEdit._fields])
PAGE_COPY = np.dtype([("src", np.int32), ("dst", np.int32)])
DRAW = np.dtype([("tokens", np.int32), ("logprobs", np.float32), ("sampling_logprobs", np.float32)])


class StepShape(NamedTuple):
    """The padded sizes of a step. Each compiles once."""

    decode_only: bool
    rows: int  # Tokens.
    seqs: int
    draws: int  # Tokens to sample: one for each sequence, and one for each of its drafts.
    pages: int  # Columns of the page tables.
    tables: int
    has_states: bool
    encoder_pages: int  # Columns of the encoder's page table, if there is one.

    @property
    def edits(self) -> int:
        """The changes to the tables that a step can carry: each row's new pages, and some more."""
        return (self.tables + 1) * self.rows


@functools.cache
def inputs_dtype(shape: StepShape) -> np.dtype:
    """All that the host tells a step, as one record."""
    fields = [
        ("tokens", np.int32, shape.rows),
        ("q_lens", np.int32, shape.seqs),
        ("kv_lens", np.int32, shape.seqs),
        ("request_slots", np.int32, shape.seqs),  # Rows of the page table, which is on the device.
        ("table_edits", TABLE_EDIT, shape.edits),
        ("logit_rows", np.int32, shape.draws),  # The row of the batch that each draw follows.
        ("requests", REQUEST, shape.draws),
    ]
    if shape.has_states:
        fields += [("state_rows", np.int32, shape.seqs), ("state_sources", np.int32, shape.seqs)]
    if shape.encoder_pages:
        fields += [("encoder_rows", np.int32, shape.seqs * (1 + shape.encoder_pages))]
    return np.dtype([(name, dtype, (count,)) for name, dtype, count in fields])


def all_shapes(limits: Limits) -> list[StepShape]:
    """For decode and then for mixed steps: fewest rows first, and of those, narrowest first."""
    seqs, draws = limits.max_seqs, limits.max_seqs * (1 + limits.max_drafts)
    decode = [(True, n, n, n) for n in ladder(min(seqs, limits.max_tokens), 1, 4)]
    # With drafts most steps are mixed, and small.
    fewest = 1 if limits.max_drafts else min(_FEWEST_PREFILL_ROWS, limits.max_tokens)
    rows = [n for n in ladder(limits.max_tokens) if n >= fewest]
    mixed = [(False, n, min(n, seqs), min(n, draws)) for n in rows]
    widest = limits.pages_for(limits.max_len)
    kinds = len(limits.pools), bool(limits.num_states), limits.encoder_width
    return [
        StepShape(*sizes, pages, *kinds)
        for sizes in decode + mixed
        for pages in _widths(sizes[2], widest)
    ]


def _widths(seqs: int, widest: int) -> list[int]:
    """Where the whole table is large, short sequences take only its first columns."""
    narrow = (max(_CHEAP_TABLE // seqs, 1) * _WIDTH_GROWTH**i for i in itertools.count())
    return [*itertools.takewhile(lambda pages: 2 * pages < widest, narrow), widest]


def ladder(top: int, *first: int) -> list[int]:
    doubling = (_FEWEST_DOUBLED_ROWS << i for i in range(top.bit_length()))
    return [n for n in (*first, *doubling) if n < top] + [top]


def smallest_fit(shapes: list[StepShape], scheduled: SchedulerOutput, limits: Limits) -> StepShape:
    wanted = not scheduled.q_lens and not scheduled.embeds
    rows, pages = len(scheduled.tokens), limits.pages_for(max(scheduled.kv_lens))
    return next(
        s for s in shapes if s.decode_only == wanted and s.rows >= rows and s.pages >= pages
    )


def prepare_inputs(
    scheduled: SchedulerOutput, shape: StepShape, edits: list[TableEdit], requests: np.ndarray
) -> np.ndarray:
    """A record of `inputs_dtype(shape)`. `requests` has a `REQUEST` for each request slot."""
    inputs, count = np.zeros((), inputs_dtype(shape)), len(scheduled.continuations)
    request_slots = np.array(scheduled.request_slots, np.int32)
    inputs["tokens"][: len(scheduled.tokens)] = scheduled.tokens
    inputs["request_slots"][:count] = request_slots
    inputs["table_edits"] = padded(edits, shape.edits, TABLE_EDIT)
    inputs["kv_lens"][:count] = scheduled.kv_lens
    if scheduled.state_rows is not None:
        inputs["state_rows"][:count], inputs["state_sources"][:count] = scheduled.state_rows
    if scheduled.encoder_rows is not None:
        inputs["encoder_rows"][: scheduled.encoder_rows.size] = scheduled.encoder_rows.ravel()
    q_lens = inputs["q_lens"][:count]
    q_lens[:] = 1
    for index, q_len in scheduled.q_lens.items():
        q_lens[index] = q_len

    rows = q_lens.cumsum() - 1
    if scheduled.drafts:  # The last few rows of each sequence, and not only the very last.
        each = np.array([1 + len(scheduled.drafts.get(c, ())) for c in scheduled.continuations])
        rows = (rows + 1 - each.cumsum()).repeat(each) + np.arange(each.sum())
        request_slots = request_slots.repeat(each)
    inputs["logit_rows"][: len(rows)] = rows
    # NumPy would copy records field by field.
    as_words(inputs["requests"])[: len(rows)] = as_words(requests).take(request_slots, axis=0)
    return inputs


def padded(tuples: list[Any], length: int, dtype: np.dtype) -> np.ndarray:
    """Records of int32 fields. Those of the padding are all -1."""
    records = np.full(length * dtype.itemsize, -1, np.int8).view(dtype)
    records[: len(tuples)] = tuples
    return records


def prepare_embeds(
    scheduled: SchedulerOutput, shape: StepShape, dim: int, dtype: Any
) -> dict[str, np.ndarray]:
    """The model's two keyword arguments."""
    embeds, mask = np.zeros((shape.rows, dim), dtype), np.zeros(shape.rows, bool)
    for row, embed in scheduled.embeds.items():
        embeds[row], mask[row] = embed, True
    return {"embeds": embeds, "embed_mask": mask}
