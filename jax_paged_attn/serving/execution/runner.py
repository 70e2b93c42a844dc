"""The device's side of the engine: the pool, and the jitted step that ends in sampled tokens."""

import contextlib
import functools
import itertools
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_paged_attn.backends.watch import Seen, watching_calls
from jax_paged_attn.common.limits import check_fits
from jax_paged_attn.nn.pieces import marking_pieces
from jax_paged_attn.serving.caches import (
    can_copy,
    init_pools,
)
from jax_paged_attn.serving.config.limits import Limits
from jax_paged_attn.serving.config.options import EngineOptions
from jax_paged_attn.serving.execution import records
from jax_paged_attn.serving.execution.compiler import Step, StepCompiler
from jax_paged_attn.serving.execution.encoder_runner import EncoderRunner
from jax_paged_attn.serving.execution.inputs import (
    DRAW,
    PAGE_COPY,
    REQUEST,
    TABLE_EDIT,
    StepShape,
    all_shapes,
    inputs_dtype,
    padded,
    prepare_embeds,
    prepare_inputs,
    smallest_fit,
)
from jax_paged_attn.serving.execution.offload import Offloader
from jax_paged_attn.serving.execution.row_sampler import RowSampler
from jax_paged_attn.serving.execution.traced import StepArrays, copy_pages, edit_table, run_step
from jax_paged_attn.serving.execution.weights import Weights
from jax_paged_attn.serving.progress import bar, notice
from jax_paged_attn.serving.sampling import Draws, SamplingTensors
from jax_paged_attn.serving.scheduling.output import SchedulerOutput
from jax_paged_attn.serving.scheduling.pages import TableEdit

_BULK_EDITS = 1024  # In one launch of their own, when they are too many to ride with a step.


class PendingStep(NamedTuple):
    """A step that the device may still be running."""

    scheduled: SchedulerOutput
    draws: jax.Array  # The words of a `DRAW` for each sampled token, and then padding.

    def wait(self) -> Draws:
        """As NumPy arrays."""
        count = len(self.scheduled.continuations) + sum(map(len, self.scheduled.drafts.values()))
        draws = records.as_records(np.asarray(self.draws)[:count], DRAW)
        return Draws(**{name: draws[name] for name in Draws._fields})  # type: ignore[arg-type]


class _Arguments(NamedTuple):
    """Of the jitted step."""

    shape: StepShape
    weights: list[jax.Array]
    pool: list[jax.Array]
    previous_draws: jax.Array
    inputs: np.ndarray
    embeds: dict[str, np.ndarray]


class ModelRunner:
    """Launches steps without waiting for them. Each can read the draws of the one before."""

    def __init__(
        self, options: EngineOptions, weights: Weights, limits: Limits, embed_dtype: Any
    ) -> None:
        self._init_caches = functools.partial(_new_caches, options, limits)
        self._jitted_init: tuple[Weights, Any] | None = None
        self.writes: list[Any] = []  # With `check_kv`: the K and V of the latest step's writes.
        self._on_write = self.writes.append if options.check_kv else None
        self.weights, self._limits, self._embed_dtype = weights, limits, embed_dtype
        self._shapes = all_shapes(limits)
        self._requests = np.zeros(limits.max_seqs, REQUEST)  # By request slot.
        self._no_draws = weights.on_devices(
            records.as_words(np.zeros(self._shapes[-1].draws, DRAW))
        )
        self._pool, self._structure = self._new_pool(weights)  # The page tables are last.
        self._draws = self._no_draws
        self.can_copy = can_copy(self.caches)

        # Fixed output shardings keep each step's results like its arguments, or it would recompile.
        shardings = [x.sharding for x in self._pool]
        self._jit_options: dict[str, Any] = {
            "static_argnums": 0,
            "donate_argnums": 2,
            "keep_unused": True,  # Or steps that read different weights could lower alike.
            "out_shardings": (weights.replicated, shardings, None),
        }
        self._step, self._traced_with = self._jit_step(weights)
        self._compiler = StepCompiler(self._step, weights.replicated)
        self._compiled: dict[tuple[StepShape, int | None], Step] = {}  # With their `embed_dim`.
        # `jit` keeps a shape's trace even if its compilation is then interrupted.
        self._traced: set[tuple[StepShape, int | None]] = set()
        self._offloader = limits.host and Offloader(self._structure, shardings, limits)
        self._copy = jax.jit(
            functools.partial(copy_pages, self._structure, limits),
            donate_argnums=0,
            out_shardings=shardings,
        )
        self._edit = jax.jit(edit_table, donate_argnums=0, out_shardings=shardings[-1])
        self._row_sampler = RowSampler(weights.replicated)
        self._encoder = None
        if limits.encoder:
            self._encoder = EncoderRunner(weights, self._structure, shardings, limits)

    @property
    def caches(self) -> Any:
        return self._structure.unflatten(self._pool)[0]

    @property
    def table(self) -> jax.Array:
        """Each pool's, one below another."""
        return self._pool[-1]

    def _jit_step(self, weights: Weights) -> tuple[Any, list[Weights]]:
        """The jitted step, and a one-item list of the `Weights` that it traces new shapes with.

        Replacing that item keeps the shapes that are already compiled.
        """
        traced_with = [weights]
        step = functools.partial(
            run_step, traced_with, self._structure, self._limits, self._on_write
        )
        return jax.jit(marking_pieces(step), **self._jit_options), traced_with

    def fits_pool(self, weights: Weights) -> bool:
        """Whether a changed model would make the same pool."""

        def program(weights: Weights) -> Any:
            lowered = self._jit_init(weights).lower(weights.arrays)
            return lowered.out_tree, lowered.as_text()

        return program(weights) == program(self.weights)

    def replace_weights(self, weights: Weights) -> None:
        """For a changed model that `fits_pool`. Steps compile again only if they would differ."""
        self._pool = self._pool or self._new_pool(weights)[0]
        trial, _ = self._jit_step(weights)

        def is_same(shape: StepShape, embed_dim: int | None) -> bool:
            _, arrays, *rest = self._arguments(SchedulerOutput(), shape, [], embed_dim)
            old, new = (
                self._step.lower(shape, arrays, *rest),
                trial.lower(shape, weights.arrays, *rest),
            )
            return old.as_text() == new.as_text()

        # One that never compiled is not compared, since it may be its trace that failed.
        is_complete = self._traced == self._compiled.keys()
        if not (is_complete and all(itertools.starmap(is_same, self._traced))):
            self._compiled = {}
            self._step, self._traced_with = self._jit_step(weights)  # `trial` has traces by now.
            self._compiler = StepCompiler(self._step, weights.replicated)
            self._traced = set()  # Last, so that after an interrupt all this is done again.
        if self._encoder:
            self._encoder.replace_weights(weights, self._pool)
        self.weights = self._traced_with[0] = weights

    def _jit_init(self, weights: Weights) -> Any:
        init = self._init_caches
        return jax.jit(lambda arrays: init(weights.model(arrays)), keep_unused=True)

    def _make_caches(self, weights: Weights) -> Any:
        if len(set(self._limits.pages_by_window.values())) == 1:
            return self._init_caches(weights.model(weights.arrays))
        if self._jitted_init is None or self._jitted_init[0] is not weights:
            self._jitted_init = weights, self._jit_init(weights)
        make = self._jitted_init[1]
        shapes = jax.tree.leaves(make.eval_shape(weights.arrays))
        check_fits("the caches of num_pages", sum(x.size * x.dtype.itemsize for x in shapes))
        return make(weights.arrays)

    def _new_pool(self, weights: Weights) -> tuple[list[jax.Array], Any]:
        limits = self._limits
        rows = len(limits.pools) * limits.max_seqs
        table = np.full((rows, limits.pages_for(limits.max_len)), -1, np.int32)
        arrays, structure = jax.tree.flatten((*self._make_caches(weights), table))
        return [weights.on_devices(x) for x in arrays], structure

    def release_pool(self) -> None:
        pool, self._pool, self._draws = self._pool, [], self._no_draws
        for array in pool:  # A traceback in a notebook may still refer to them.
            array.delete()

    def ensure_pool(self) -> None:
        self.weights.check_alive()
        if not self._pool:
            self._pool, _ = self._new_pool(self.weights)

    def launch(
        self, scheduled: SchedulerOutput, edits: list[TableEdit]
    ) -> tuple[PendingStep, StepArrays]:
        self.ensure_pool()
        for index in scheduled.admitted:
            continuation, request = (
                scheduled.continuations[index],
                self._requests[scheduled.request_slots[index]],
            )
            request["prompt_len"] = continuation.prompt_len
            request["sampling"] = SamplingTensors.of(continuation.params, continuation.seed)
        for run in scheduled.encoder_runs:
            assert self._encoder is not None
            self._pool = self._encoder.run(self._pool, run)
        if self._offloader:
            self._pool = self._offloader.run(self._pool, scheduled.saves, scheduled.loads)
        if scheduled.copies:
            self._copy_pages(scheduled.copies)
        embed_dim = len(next(iter(scheduled.embeds.values()))) if scheduled.embeds else None
        shape = smallest_fit(self._shapes, scheduled, self._limits)
        while len(edits) > shape.edits:  # A long cached prefix brings more than a step carries.
            self._edit_table(edits[:_BULK_EDITS])
            edits = edits[_BULK_EDITS:]
        self.writes.clear()
        arrays = self._run(scheduled, shape, edits, embed_dim)
        self._draws.copy_to_host_async()
        return PendingStep(scheduled, self._draws), arrays

    def replace_draws(self, latest: PendingStep, draws: jax.Array) -> PendingStep:
        """Gives the latest step other draws, which the next will read."""
        self._draws = draws
        draws.copy_to_host_async()
        return latest._replace(draws=draws)

    def warm_up(self, embed_dim: int | None, progress: bool) -> None:
        """Compiles every shape, and what may run between steps. The pool stays as it was."""
        self.ensure_pool()
        draws = self._draws  # A step that is under way may have left some for the next.
        steps = self._all_steps(embed_dim)
        new = [key for key in steps if key not in self._compiled]
        self._traced.update(new)
        compiled = self._compiler.compile(
            self._arguments(SchedulerOutput(), shape, [], dim) for shape, dim in new
        )
        with contextlib.closing(compiled):
            for shape, dim in bar("Warm-up", progress, iterable=steps, unit="shape"):
                if (shape, dim) not in self._compiled:
                    self._compiled[shape, dim] = next(compiled)
                self._row_sampler.warm_up(self._no_draws, self._rehearse(shape, dim))
        self._draws = draws
        self._edit_table([])
        if self._encoder:
            for length in bar("Encoder", progress, iterable=self._encoder.lengths, unit="shape"):
                self._pool = jax.block_until_ready(self._encoder.warm_up(self._pool, length))
        if self.can_copy:
            self._copy_pages({})
        if self._offloader:
            self._pool = self._offloader.warm_up(self._pool)

    def _rehearse(self, shape: StepShape, embed_dim: int | None) -> StepArrays:
        """Runs a step on nothing but padding, which shows whether its temporaries fit.

        One in pieces holds only a layer's at a time, so zeros stand in for its results.
        """
        if self._compiled[shape, embed_dim] is self._step:
            return jax.block_until_ready(self._run(SchedulerOutput(), shape, [], embed_dim))
        *_, shapes = self._step.eval_shape(
            *self._arguments(SchedulerOutput(), shape, [], embed_dim)
        )
        return jax.tree.map(lambda x: self.weights.on_devices(np.zeros(x.shape, x.dtype)), shapes)

    def trace_calls(self, embed_dim: int | None) -> Seen:
        """The writes and attention calls of every step that `warm_up` runs. Nothing compiles."""
        self.ensure_pool()
        with watching_calls() as seen:
            for shape, dim in self._all_steps(embed_dim):
                self._step.trace(*self._arguments(SchedulerOutput(), shape, [], dim))
            if self._encoder:
                self._encoder.trace(self._pool)
        return seen

    def _all_steps(self, embed_dim: int | None) -> list[tuple[StepShape, int | None]]:
        steps: list[tuple[StepShape, int | None]] = [(shape, None) for shape in self._shapes]
        if embed_dim:
            steps += [(shape, embed_dim) for shape in self._shapes if not shape.decode_only]
        return steps

    def _run(
        self,
        scheduled: SchedulerOutput,
        shape: StepShape,
        edits: list[TableEdit],
        embed_dim: int | None,
    ) -> StepArrays:
        arguments = self._arguments(scheduled, shape, edits, embed_dim)
        if (step := self._compiled.get((shape, embed_dim))) is None:
            self._traced.add((shape, embed_dim))
            kind = "decode" if shape.decode_only else "prefill"
            with notice(f"Compiling a {kind} step of size {shape.rows}"):
                (step,) = self._compiler.compile([arguments])
            self._compiled[shape, embed_dim] = step
        self._draws, self._pool, arrays = step(*arguments)
        if arrays.num_generated is not None:
            requests = records.as_records(arguments.inputs, inputs_dtype(shape))["requests"]
            self._draws = self._row_sampler.redrawn(self._draws, arrays, requests)
        return arrays

    def _arguments(
        self,
        scheduled: SchedulerOutput,
        shape: StepShape,
        edits: list[TableEdit],
        embed_dim: int | None,
    ) -> _Arguments:
        inputs = records.as_words(prepare_inputs(scheduled, shape, edits, self._requests))
        embeds = prepare_embeds(scheduled, shape, embed_dim, self._embed_dtype) if embed_dim else {}
        return _Arguments(shape, self.weights.arrays, self._pool, self._draws, inputs, embeds)

    def _edit_table(self, edits: list[TableEdit]) -> None:
        words = records.as_words(padded(edits, _BULK_EDITS, TABLE_EDIT))
        self._pool[-1] = self._edit(self._pool[-1], words)

    def _copy_pages(self, copies: dict[int, list[tuple[int, int]]]) -> None:
        pools, most = range(len(self._limits.pools)), self._limits.max_seqs
        each = np.stack([padded(copies.get(index, []), most, PAGE_COPY) for index in pools])
        self._pool = self._copy(self._pool, records.as_words(each))


def _new_caches(options: EngineOptions, limits: Limits, model: Any) -> tuple[Any, Any]:
    """The decoder's caches, and the encoder's or None."""
    page_size, states = limits.page_size, max(limits.num_states, 1)
    init = functools.partial(options.init_caches, model, page_size=page_size, num_states=states)
    return (
        init_pools(init, limits.pages_by_window),
        options.init_encoder_caches(model, num_pages=limits.num_encoder_pages, page_size=page_size),
    )
