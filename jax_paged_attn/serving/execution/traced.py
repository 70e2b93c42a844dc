"""What the runner jits: a step, and the changes to the pool between steps."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_paged_attn.batch import Batch
from jax_paged_attn.common.modes import standard_modes
from jax_paged_attn.nn.pieces import as_piece
from jax_paged_attn.ops.kv import watching_writes
from jax_paged_attn.serving.caches import (
    check_states_written,
    copy_everywhere,
    whole_logits,
)
from jax_paged_attn.serving.config.limits import Limits
from jax_paged_attn.serving.encoder import encoder_keywords
from jax_paged_attn.serving.execution import records
from jax_paged_attn.serving.execution.inputs import (
    DRAW,
    PAGE_COPY,
    TABLE_EDIT,
    StepShape,
    inputs_dtype,
)
from jax_paged_attn.serving.execution.weights import Weights
from jax_paged_attn.serving.sampling import (
    SamplingTensors,
    draws_row_by_row,
    sample,
    sample_greedily,
)


class StepArrays(NamedTuple):
    """What else a step leaves on the device, for requests that want more than a draw."""

    hidden: jax.Array  # For each row of the batch.
    logits: jax.Array  # For each draw.
    # If the step's draws are all greedy, and the others left to a `RowSampler`: what that needs.
    num_generated: jax.Array | None = None


@standard_modes()
def run_step(
    traced_with: list[Weights],
    structure: Any,
    limits: Limits,
    on_write: Callable[[Any], None] | None,
    shape: StepShape,
    arrays: list[jax.Array],
    pool: list[jax.Array],
    previous_draws: jax.Array,
    input_words: jax.Array,
    embeds: dict[str, jax.Array],
) -> tuple[jax.Array, list[jax.Array], StepArrays]:
    """Edits the page table, runs the model and samples. The draws and the new pool come first."""
    inputs = records.unpack(input_words, inputs_dtype(shape))
    caches, encoder_caches, table = structure.unflatten(pool)
    table = _edited(table, **inputs["table_edits"])
    batch = _batch(inputs, table, shape, limits)
    tokens, just_drawn = inputs["tokens"], records.unpack(previous_draws, DRAW)["tokens"]
    tokens = jnp.where(
        tokens < 0, just_drawn[jnp.maximum(~tokens, 0)], tokens
    )  # See `SchedulerOutput.tokens`.
    rows, requests = inputs["logit_rows"], inputs["requests"]
    (weights,) = traced_with
    model, keywords = weights.model(arrays), dict[str, Any](embeds)
    if shape.encoder_pages:
        each = inputs["encoder_rows"].reshape(shape.seqs, -1)
        keywords |= encoder_keywords(encoder_caches, batch, each[:, 0], each[:, 1:])
    with watching_writes(on_write):
        hidden, written = model(tokens, caches, batch, **keywords)
    logits = whole_logits(model.logits(hidden[rows]), caches)
    check_states_written(caches, written)
    num_generated = batch.positions[rows] + 1 - requests["prompt_len"]
    if draws_row_by_row(logits) and weights.replicated.num_devices == 1:
        drawn, left = sample_greedily(logits), StepArrays(hidden, logits, num_generated)
    else:
        drawn = as_piece(sample)(logits, SamplingTensors(**requests["sampling"]), num_generated)
        left = StepArrays(hidden, logits)
    # Every shape returns as many, so that any step can follow any other.
    padding = (0, len(previous_draws) - shape.draws), (0, 0)
    draws = jnp.pad(records.pack(drawn._asdict(), DRAW), padding)
    return draws, jax.tree.leaves((written, encoder_caches, table)), left


def _batch(inputs: Any, table: jax.Array, shape: StepShape, limits: Limits) -> Batch:
    tables = {
        pool.window: table[index * limits.max_seqs + inputs["request_slots"], : shape.pages]
        for index, pool in enumerate(limits.pools)
    }
    batch = Batch.from_arrays(
        jnp.pad(jnp.cumsum(inputs["q_lens"]), (1, 0)),
        inputs["kv_lens"],
        tables[None] if list(tables) == [None] else tables,
        page_size=limits.page_size,
        max_tokens=shape.rows,
        mode="decode" if shape.decode_only else "mixed",
    )
    if shape.has_states:
        return batch.with_state_rows(inputs["state_rows"], inputs["state_sources"])
    return batch


@standard_modes()
def copy_pages(
    structure: Any, limits: Limits, pool: list[jax.Array], copy_words: jax.Array
) -> list[jax.Array]:
    caches, *others = structure.unflatten(pool)
    pairs = records.unpack(copy_words, PAGE_COPY)
    src, dst = (dict(zip(limits.pages_by_window, pairs[x], strict=True)) for x in ("src", "dst"))
    caches = copy_everywhere(caches, src, dst)
    return jax.tree.leaves((caches, others))


def edit_table(table: jax.Array, edit_words: jax.Array) -> jax.Array:
    return _edited(table, **records.unpack(edit_words, TABLE_EDIT))


def _edited(table: jax.Array, *, row: jax.Array, column: jax.Array, page: jax.Array) -> jax.Array:
    """An edit with a negative row is padding."""
    return table.at[row, column].set(page, mode="drop", wrap_negative_indices=False)
