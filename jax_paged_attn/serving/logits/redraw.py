"""Drawing some of a step's tokens again, under their requests' constraints."""

from typing import NamedTuple

import jax
import numpy as np

from jax_paged_attn.serving.logits.constraint import Offsets, Rule
from jax_paged_attn.serving.logits.pieces import filled, pieces
from jax_paged_attn.serving.logits.programs import Programs
from jax_paged_attn.serving.sampling import SamplingTensors
from jax_paged_attn.serving.scheduling.continuation import Continuation

_ROWS = 4, 32
_OFFSETS = 1024, 32768


class Redraw(NamedTuple):
    draw: int  # Its place among the step's draws, and so among the logits' rows.
    continuation: Continuation
    num_generated: int  # Before this token.
    rule: Rule


def redrawn(
    programs: Programs, draws: jax.Array, logits: jax.Array, redraws: list[Redraw]
) -> jax.Array:
    """`draws`, with these replaced. Each uses the noise of the draw that it replaces."""
    for part, size in pieces(len(redraws), _ROWS):
        indices, continuations, counts, rules = zip(*redraws[part], strict=True)
        own = programs.take(logits, filled(indices, size, np.int32))
        changed = _offset(programs, own, [rule.bias for rule in rules])
        penalties = [continuation.params.repetition_penalty for continuation in continuations]
        if any(penalty != 1 for penalty in penalties):
            seen = filled([rule.seen for rule in rules], size, np.uint8)
            changed = programs.penalize(changed, seen, filled(penalties, size, np.float32, 1))
        changed = _offset(programs, changed, [rule.penalties for rule in rules])
        each = [SamplingTensors.of(c.params, c.seed) for c in continuations]
        draws = programs.redraw(
            draws,
            filled(indices, size, np.int32, len(draws)),
            own,
            changed,
            filled([rule.allowed for rule in rules], size, np.uint8, 0xFF),
            SamplingTensors(*(filled(x, size, x[0].dtype) for x in zip(*each, strict=True))),
            filled(counts, size, np.int32),
        )
    return draws


def _offset(programs: Programs, logits: jax.Array, by_row: list[Offsets]) -> jax.Array:
    rows = np.arange(len(by_row)).repeat([len(offsets.tokens) for offsets in by_row])
    tokens, values = map(np.concatenate, zip(*by_row, strict=True))
    for part, size in pieces(len(rows), _OFFSETS):
        logits = programs.add(
            logits,
            filled(rows[part], size, np.int32, len(logits)),
            filled(tokens[part], size, np.int32),
            filled(values[part], size, np.float32),
        )
    return logits
