"""The device's side of the engine: the pool, and the step from a plan to its draws."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_paged_attn.batch import Batch
from jax_paged_attn.common.modes import standard_modes
from jax_paged_attn.ops.kv import watching_writes
from jax_paged_attn.ops.watch import Seen, watching_calls
from jax_paged_attn.serving.caches import can_copy, copy_everywhere, whole_logits
from jax_paged_attn.serving.config.limits import Limits
from jax_paged_attn.serving.execution.inputs import (
    SEAT_WORDS,
    Inputs,
    Shape,
    all_shapes,
    pack,
    pack_embeds,
    smallest_fit,
)
from jax_paged_attn.serving.execution.weights import Weights
from jax_paged_attn.serving.progress import bar
from jax_paged_attn.serving.sampling import Knobs, sample
from jax_paged_attn.serving.scheduling.plan import Plan

_BULK_EDITS = 1024


class Flight(NamedTuple):
    """A step that the device may still be running."""

    plan: Plan
    draws: jax.Array  # int32 [3, most draws]: the fields of `Draws`, as bits.

    def wait(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        count = len(self.plan.generations) + sum(map(len, self.plan.drafts.values()))
        tokens, logprobs, sampling_logprobs = np.asarray(self.draws)[:, :count]
        return tokens, logprobs.view(np.float32), sampling_logprobs.view(np.float32)


class Runner:
    """Launches steps without waiting for them. Each can read the draws of the one before."""

    def __init__(
        self,
        init_caches: Callable[..., Any],
        weights: Weights,
        limits: Limits,
        embed_dtype: Any,
        *,
        keep_writes: bool,
    ) -> None:
        """`init_caches(model)` makes the pool."""
        self._init_caches = init_caches
        self.writes: list[Any] = []  # With `keep_writes`: the K and V of the latest step's writes.
        on_write = self.writes.append if keep_writes else None
        self.weights, self._limits, self._embed_dtype = weights, limits, embed_dtype
        self._shapes = all_shapes(limits)
        self._seat_words = np.zeros((limits.max_seqs, SEAT_WORDS), np.int32)
        self._no_draws = weights.settle(np.zeros((3, self._shapes[-1].draws), np.int32))
        self._pool, self._structure = self._new_pool()  # Its last array is the page table.
        self._draws = self._no_draws
        self.can_copy = can_copy(self.caches)

        # Fixed output shardings keep each step's results like its arguments, or it would recompile.
        shardings = [x.sharding for x in self._pool]
        self._step = jax.jit(
            functools.partial(_step, weights, self._structure, limits.page_size, on_write),
            static_argnums=0,
            donate_argnums=2,
            out_shardings=(weights.home, shardings),
        )
        self._copy = jax.jit(
            functools.partial(_copy, self._structure), donate_argnums=0, out_shardings=shardings
        )
        self._edit = jax.jit(_edit, donate_argnums=0, out_shardings=shardings[-1])

    @property
    def caches(self) -> Any:
        return self._structure.unflatten(self._pool)[0]

    @property
    def table(self) -> jax.Array:
        return self._pool[-1]

    def _new_pool(self) -> tuple[list[jax.Array], Any]:
        limits, model = self._limits, self.weights.model(self.weights.arrays)
        table = np.full((limits.max_seqs, limits.pages_for(limits.max_len)), -1, np.int32)
        arrays, structure = jax.tree.flatten((self._init_caches(model), table))
        return [self.weights.settle(x) for x in arrays], structure

    def release_pool(self) -> None:
        pool, self._pool, self._draws = self._pool, [], self._no_draws
        for array in pool:  # A traceback in a notebook may still refer to them.
            array.delete()

    def ensure_pool(self) -> None:
        self.weights.check_alive()
        if not self._pool:
            self._pool, _ = self._new_pool()

    def launch(self, plan: Plan, edits: list[Any]) -> Flight:
        self.ensure_pool()
        for index in plan.admitted:
            generation, words = plan.generations[index], self._seat_words[plan.seats[index]]
            words[0] = generation.prompt_len
            words[1:] = Knobs.pack(generation.params, generation.seed)
        if plan.copies:
            self._copy_pages(plan.copies)
        embed_dim = len(next(iter(plan.embeds.values()))) if plan.embeds else None
        shape = smallest_fit(self._shapes, plan, self._limits)
        while len(edits) > shape.edits:  # A long cached prefix brings more than a step carries.
            self._edit_table(edits[:_BULK_EDITS])
            edits = edits[_BULK_EDITS:]
        self.writes.clear()
        self._run(plan, shape, edits, embed_dim)
        self._draws.copy_to_host_async()
        return Flight(plan, self._draws)

    def warm_up(self, embed_dim: int | None, progress: bool) -> None:
        """Runs every shape on nothing but padding, which leaves the pool as it was."""
        self.ensure_pool()
        draws = self._draws  # A step that is under way may have left some for the next.
        for shape, dim in bar(
            "Warm-up", progress, iterable=self._all_steps(embed_dim), unit="shape"
        ):
            self._run(Plan(), shape, [], dim)
            self._draws.block_until_ready()
        self._draws = draws
        self._edit_table([])
        if self.can_copy:
            self._copy_pages([])

    def trace_calls(self, embed_dim: int | None) -> Seen:
        """The writes and attention calls of every step that `warm_up` runs. Nothing compiles."""
        self.ensure_pool()
        with watching_calls() as seen:
            for shape, dim in self._all_steps(embed_dim):
                self._step.trace(*self._arguments(Plan(), shape, [], dim))
        return seen

    def _all_steps(self, embed_dim: int | None) -> list[tuple[Shape, int | None]]:
        steps: list[tuple[Shape, int | None]] = [(shape, None) for shape in self._shapes]
        if embed_dim:
            steps += [(shape, embed_dim) for shape in self._shapes if not shape.decode_only]
        return steps

    def _run(self, plan: Plan, shape: Shape, edits: list[Any], embed_dim: int | None) -> None:
        self._draws, self._pool = self._step(*self._arguments(plan, shape, edits, embed_dim))

    def _arguments(
        self, plan: Plan, shape: Shape, edits: list[Any], embed_dim: int | None
    ) -> tuple[Any, ...]:
        inputs = pack(plan, shape, edits, self._seat_words)
        embeds = pack_embeds(plan, shape, embed_dim, self._embed_dtype) if embed_dim else {}
        return shape, self.weights.arrays, self._pool, self._draws, inputs, embeds

    def _edit_table(self, edits: list[Any]) -> None:
        padded = edits + [(-1, -1, -1)] * (_BULK_EDITS - len(edits))
        self._pool[-1] = self._edit(self._pool[-1], np.array(padded, np.int32))

    def _copy_pages(self, copies: list[tuple[int, int]]) -> None:
        padded = copies + [(-1, -1)] * (self._limits.max_seqs - len(copies))
        self._pool = self._copy(self._pool, np.array(padded, np.int32))


@standard_modes()
def _step(
    weights: Weights,
    structure: Any,
    page_size: int,
    on_write: Callable[[Any], None] | None,
    shape: Shape,
    arrays: list[jax.Array],
    pool: list[jax.Array],
    previous: jax.Array,
    flat: jax.Array,
    embeds: dict[str, jax.Array],
) -> tuple[jax.Array, list[jax.Array]]:
    tokens, q_lens, kv_lens, rows, words, seats, edits = Inputs.within(flat, shape)
    caches, table = structure.unflatten(pool)
    table = _edit(table, edits)
    batch = Batch.from_arrays(
        jnp.pad(jnp.cumsum(q_lens), (1, 0)),
        kv_lens,
        table[seats, : shape.pages],
        page_size=page_size,
        max_tokens=len(tokens),
        mode="decode" if shape.decode_only else "mixed",
    )
    model = weights.model(arrays)
    tokens = jnp.where(tokens < 0, previous[0, jnp.maximum(~tokens, 0)], tokens)
    with watching_writes(on_write):
        hidden, caches = model(tokens, caches, batch, **embeds)

    counts = batch.positions[rows] + 1 - words[:, 0]
    logits = whole_logits(model.logits(hidden[rows]), caches)
    drawn = sample(logits, Knobs.unpack(words[:, 1:]), counts)
    bits = jnp.stack([lax.bitcast_convert_type(field, jnp.int32) for field in drawn])
    padded = jnp.pad(bits, ((0, 0), (0, previous.shape[1] - len(rows))))
    return padded, jax.tree.leaves((caches, table))


@standard_modes()
def _copy(structure: Any, pool: list[jax.Array], pairs: jax.Array) -> list[jax.Array]:
    caches, table = structure.unflatten(pool)
    return jax.tree.leaves((copy_everywhere(caches, *pairs.T), table))


def _edit(table: jax.Array, edits: jax.Array) -> jax.Array:
    seat, column, page = edits.T
    return table.at[seat, column].set(page, mode="drop", wrap_negative_indices=False)
