"""`Engine`: continuous batching over token ids."""

import contextlib
import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax

from jax_paged_attn.common import checks
from jax_paged_attn.common.windows import ByWindow
from jax_paged_attn.serving.config.options import EngineOptions
from jax_paged_attn.serving.core import EngineCore, Submission
from jax_paged_attn.serving.execution.compiler import keep_programs_in
from jax_paged_attn.serving.frontend.pairs import paired
from jax_paged_attn.serving.frontend.prompts import listed
from jax_paged_attn.serving.lock import EngineLock
from jax_paged_attn.serving.loop import Receipt
from jax_paged_attn.serving.model import EncoderDecoderModel, Model
from jax_paged_attn.serving.progress import TokenBar
from jax_paged_attn.serving.request import Prompt, RequestOutput, SamplingParams, Score
from jax_paged_attn.serving.stats import EngineStats

Params = SamplingParams | Sequence[SamplingParams] | None
Tokens = Sequence[int] | Prompt


class Engine:
    """Serves a model: an `nnx.Module` with `init_caches`, `__call__` and `logits`.

    Each step runs one mixed batch: a token for every request that is decoding, and chunks of
    prompts in what is left of the token budget.

    Any thread may call any method. Calls take turns between steps, and the requests of several
    `generate` and `stream` calls share batches. The properties neither wait nor change anything.

    It runs on the mesh of the model or its caches. If that spans several hosts, every process must
    make the same calls in the same order, and each gets all the outputs.

    Args:
        model: See `Model` and `EncoderDecoderModel`.
        num_pages: Pages in the pool. By default, what `memory_fraction` holds, but no more than
            `max_num_seqs` requests can use. It takes more if a given `max_model_len` needs it, and
            raises `ValueError` if free memory cannot hold that. Where the caches declare several
            sliding windows, each has a pool: this is the widest's, and the others follow from it,
            or it is a dict from each window to its size.
        num_states: Rows of each `StateCache`: one for each running continuation, and the rest for
            snapshots. By default three for each and eight more, in at most half of the memory.
        num_encoder_pages: Pages for the K and V of an encoder's outputs. By default enough for
            the longest input of each running request, in at most half of the memory.
        page_size: By default 128 on a TPU, 64 on a GPU and 16 elsewhere.
        max_num_seqs: The most continuations that run at once.
        max_num_batched_tokens: The most tokens in a step.
        max_model_len: The most tokens in a request, prompt included. By default the model's
            `config.max_position_embeddings`, or what the pool holds if that is less.
        eos_token_ids: Tokens that end a request.
        sliding_window: A promise that no layer looks further back, so that older pages can be
            freed. It is only for caches that declare no window of their own.
        cache_options: More keywords for `model.init_caches`, such as an 8-bit `dtype` and scales.
        encoder_cache_options: The same for `model.init_encoder_caches`.
        memory_fraction: The default pool's share of free memory: 0.8, or 0.05 on a CPU.
        enable_prefix_caching: Whether requests reuse the pages of prefixes seen before.
        host_cache_bytes: Host memory, for each device, that keeps what the prefix cache evicts.
        num_speculative_tokens: Turns on speculative decoding, with drafts of up to this length.
        tokenizer: A transformers tokenizer, for the outputs' text and for stop strings.
        check_kv: Whether each step checks that the pages return the K and V written. Slow.
        compilation_cache_dir: Turns on JAX's persistent compilation cache, for the process.
    """

    def __init__(
        self,
        model: Model | EncoderDecoderModel,
        *,
        num_pages: int | ByWindow[int] | None = None,
        num_states: int | None = None,
        num_encoder_pages: int | None = None,
        page_size: int | None = None,
        max_num_seqs: int = 32,
        max_num_batched_tokens: int = 512,
        max_model_len: int | None = None,
        eos_token_ids: Iterable[int] = (),
        sliding_window: int | None = None,
        cache_options: Mapping[str, Any] | None = None,
        encoder_cache_options: Mapping[str, Any] | None = None,
        memory_fraction: float | None = None,
        enable_prefix_caching: bool = True,
        host_cache_bytes: int | None = None,
        num_speculative_tokens: int | None = None,
        tokenizer: Any = None,
        check_kv: bool = False,
        compilation_cache_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        options = EngineOptions(
            model=model,
            num_pages=num_pages,
            num_states=num_states,
            num_encoder_pages=num_encoder_pages,
            page_size=page_size,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
            max_model_len=max_model_len,
            eos_token_ids=eos_token_ids,
            sliding_window=sliding_window,
            cache_options=cache_options,
            encoder_cache_options=encoder_cache_options,
            memory_fraction=memory_fraction,
            enable_prefix_caching=enable_prefix_caching,
            host_cache_bytes=host_cache_bytes,
            num_speculative_tokens=num_speculative_tokens,
            tokenizer=tokenizer,
            check_kv=check_kv,
            compilation_cache_dir=compilation_cache_dir,
        )
        options.warn_of_unused()
        if compilation_cache_dir is not None:
            keep_programs_in(compilation_cache_dir)

        self._core, self._lock = EngineCore(model, options), EngineLock()
        self._loop, limits = self._core.loop, self._core.limits
        self.num_pages, self.page_size = limits.num_pages, limits.page_size
        self.num_pages_by_window, self.num_states = limits.pages_by_window, limits.num_states
        self.num_encoder_pages, self.max_model_len = limits.num_encoder_pages, limits.max_len

    @property
    def _model(self) -> Any:
        return self._core.model

    @property
    def num_unfinished(self) -> int:
        """Requests that are waiting or running."""
        return len(self._loop.requests)

    @property
    def num_free_pages(self) -> int:
        """The widest pool's pages that no request holds. The prefix cache gives up its own."""
        return self._loop.scheduler.kv_manager.pool.num_free

    @property
    def stats(self) -> EngineStats:
        """A copy of the counters."""
        scheduler = self._loop.scheduler
        return dataclasses.replace(
            self._loop.stats,
            used_pages=self.num_pages - scheduler.kv_manager.pool.num_free,
            cached_pages=scheduler.kv_manager.pool.num_evictable,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
        )

    def warmup(self, *, embed_dim: int | None = None, progress: bool = True) -> None:
        """Compiles every shape that a step can take. Otherwise each compiles on first use.

        On an accelerator it first compares the attention calls of those steps with the reference,
        and raises `RuntimeError` if they differ.

        Args:
            embed_dim: Also compile the steps for `Prompt`s with embeddings of this width.
            progress: Whether to show a progress bar.
        """
        self._lock.run(self._core.warm_up, embed_dim, checks.loose_flag("progress", progress))

    def add_request(self, token_ids: Tokens, params: SamplingParams | None = None) -> int:
        """Queues a prompt and returns the request's id."""
        return self._lock.run(self._core.add_request, token_ids, params)

    def abort(self, request_id: int) -> RequestOutput | None:
        """Ends a request and returns what it has generated; None if it is not unfinished.

        With `n` above 1 it ends them all, and returns the first that was unfinished.
        """
        if request_id is None:  # As from a lookup that found no request.
            return None
        number = int(checks.int_array("request_id", request_id, 0))
        return self._lock.run(self._core.abort, number)

    def step(self, *, overlap: bool = False) -> list[RequestOutput]:
        """Runs one batch, and returns the output so far of each added request that has grown.

        With `overlap` it starts the next batch before it waits for this one, so that the device
        stays busy until the next call. A request added meanwhile then joins one step later.
        """
        return self._reporting(
            functools.partial(self._core.step, checks.loose_flag("overlap", overlap))
        )

    def generate(
        self, prompts: Sequence[Tokens], params: Params = None, *, progress: bool = False
    ) -> list[RequestOutput]:
        """Runs prompts to their ends. `params` is one for all, or one for each.

        The outputs are in the prompts' order, with each prompt's `n` side by side.
        """
        shown = checks.loose_flag("progress", progress)
        submission = self._new_submission(prompts, params)
        self._finish(submission, TokenBar(submission.continuations, shown, "Generating", "token"))
        return submission.outputs()

    def score(
        self,
        contexts: Sequence[Tokens],
        continuations: Sequence[Sequence[int]],
        *,
        progress: bool = False,
    ) -> list[Score]:
        """The log-probability of each continuation's tokens, after its context.

        A list with one context, or one continuation, goes with each entry of the other. Contexts
        that start alike share their pages through the prefix cache.
        """
        shown = checks.loose_flag("progress", progress)
        submission = self._new_scoring(contexts, continuations)
        self._finish(submission, TokenBar(submission.continuations, shown, "Scoring", "text"))
        return submission.scores()

    def stream(
        self, prompts: Sequence[Tokens], params: Params = None
    ) -> Generator[RequestOutput, None, None]:
        """As `generate`, but yields an output whenever one grows. Closing it aborts the rest.

        It also runs and yields any request that is added while it is open, by the thread that
        made it or the one that reads it.
        """
        submission = self._new_submission(prompts, params)

        def outputs() -> Generator[RequestOutput, None, None]:
            with self._serving(submission):
                while len(submission.unfinished) or self._lock.run(
                    self._core.count_added, submission
                ):
                    yield from self._lock.run(self._core.stream_step, submission)
                    yield from self._added_outputs(submission)

        return outputs()

    def update_weights(self, state: Any) -> None:
        """Swaps in `state`, all or part of an `nnx.state(model)`, without recompiling.

        A model from `paged` also takes all or part of the tree that it was made with.

        The prefix cache is emptied, and unfinished requests go on as if the new weights had read
        their tokens so far. The model object is left as it is. Float32 master weights are rounded
        to a 16-bit model's dtype. Other JAX arrays are shared, not copied: after donating them,
        call this again before the next step.
        """
        self._lock.run(self._core.update_weights, state)
        if not jax.tree.leaves(state):
            warnings.warn("state is empty, so no weight was updated", stacklevel=2)

    def release_pool(self) -> None:
        """Frees the pool's memory. Unfinished requests keep their tokens, and are recomputed."""
        self._lock.run(self._core.release_pool)

    def rebuild_pool(self) -> None:
        """Allocates a released pool now. The next step would otherwise do so."""
        self._lock.run(self._core.rebuild_pool)

    def _replace_model(self, model: Model) -> None:
        self._lock.run(self._core.replace_model, model)

    def _added_outputs(self, submission: Submission) -> Iterator[RequestOutput]:
        report = functools.partial(self._core.next_added, submission)
        while self._loop.inbox and (outputs := self._reporting(report)):
            yield from outputs

    def _new_submission(self, prompts: Sequence[Tokens], params: Params) -> Submission:
        prompts = listed(prompts)
        if not isinstance(params, SamplingParams | Sequence | None) or isinstance(params, str):
            raise TypeError(
                f"params must be a SamplingParams, or a list of them; got {params!r:.80}"
            )
        each = params if isinstance(params, Sequence) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise ValueError(f"params has {len(each)} entries for {len(prompts)} prompts")
        return self._lock.run(self._core.new_submission, prompts, each)

    def _new_scoring(self, contexts: Any, continuations: Any) -> Submission:
        return self._lock.run(self._core.new_scoring, paired(contexts, continuations))

    def _finish(self, submission: Submission, bar: TokenBar) -> None:
        with bar, self._serving(submission):
            while submission.unfinished:
                bar.count(self._lock.run(self._core.wait_for_updates, submission))

    @contextlib.contextmanager
    def _serving(self, submission: Submission) -> Iterator[None]:
        """Leaves none of the call's requests behind."""
        try:
            self._lock.run(self._core.start, submission)
            yield
        finally:
            if submission.unfinished:
                self._lock.run_soon(functools.partial(self._core.abandon, submission))

    def _reporting(
        self, report: Callable[[list[Receipt]], list[RequestOutput]]
    ) -> list[RequestOutput]:
        """Runs `report` under the lock. If it is interrupted, a later call gives its outputs."""
        receipts: list[Receipt] = []
        try:
            return self._lock.run(report, receipts)
        except BaseException:
            if receipts:
                self._lock.run(self._core.take_back, receipts)
            raise
