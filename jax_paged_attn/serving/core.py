"""What an engine does for one thread at a time."""

import operator
import secrets
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jax_paged_attn.backends.target import find_target
from jax_paged_attn.common import checks
from jax_paged_attn.serving.caches import Footprint, mesh_of
from jax_paged_attn.serving.checks.kernel_check import check_kernels
from jax_paged_attn.serving.checks.kv_audit import by_pool, read_page
from jax_paged_attn.serving.config import sizing
from jax_paged_attn.serving.config.limits import MAX_EMBED_DIM
from jax_paged_attn.serving.config.options import EngineOptions
from jax_paged_attn.serving.encoder import encoder_spec
from jax_paged_attn.serving.execution.hosts import Hosts
from jax_paged_attn.serving.execution.runner import ModelRunner
from jax_paged_attn.serving.execution.weights import Weights
from jax_paged_attn.serving.frontend.input_processor import InputProcessor, check_total
from jax_paged_attn.serving.loop import EngineLoop, Receipt
from jax_paged_attn.serving.model import check_model
from jax_paged_attn.serving.request import RequestOutput, SamplingParams, Score
from jax_paged_attn.serving.scheduling.continuation import Continuation, Inbox
from jax_paged_attn.transform.model import PagedModel


class Submission:
    """The requests of one call of `generate` or `stream`.

    Any thread's step may advance them, so those that have grown wait in an inbox for their caller.
    """

    def __init__(self, requests: list[list[Continuation]]) -> None:
        self.requests = requests
        self.continuations = [continuation for request in requests for continuation in request]
        self.inbox: Inbox = {}
        self.thread = threading.current_thread()  # A stream may be read on another.
        self.unfinished = set(self.continuations)  # As far as the call has seen.

    def take_updated(self) -> list[Continuation]:
        """Those that have grown or ended since the last time."""
        updated = list(self.inbox)
        self.inbox.clear()
        self.unfinished.difference_update(c for c in updated if c.finish_reason)
        return updated

    def outputs(self) -> list[RequestOutput]:
        return [continuation.output() for continuation in self.continuations]

    def scores(self) -> list[Score]:
        each = [continuation.scores for continuation in self.continuations]
        if not all(scores and scores.is_complete for scores in each):
            raise RuntimeError("one of the requests of score was aborted")
        return [
            Score(token_ids=list(x.targets), logprobs=x.logprobs, is_greedy=all(x.is_greedy))
            for x in filter(None, each)
        ]


class EngineCore:
    """All of an engine's state. `Engine` calls each method with its lock held."""

    def __init__(self, model: Any, options: EngineOptions) -> None:
        self._options, self.tokenizer = options, options.tokenizer
        one_page = options.one_page(model)
        self.model, weights = model, Weights(model, mesh_of(one_page))
        self._hosts = hosts = Hosts(weights.replicated)
        self.limits = limits = sizing.choose_limits(
            model,
            weights.replicated.addressable_devices,
            Footprint.of(*one_page),
            least=hosts.least,
            **options.sizes,
        )
        prefix_caching, check_kv = options.enable_prefix_caching, options.check_kv
        each = options.cache_options, options.encoder_cache_options
        stored = [given.get(name) for given in each for name in ("dtype", "k_scale", "v_scale")]
        hosts.check_same("the engine's options", lambda: (limits, prefix_caching, check_kv, stored))
        seed = hosts.first(secrets.randbits(64))
        self._processor = InputProcessor(
            weights, limits, options.eos_token_ids, options.tokenizer, seed
        )
        runner = self._new_runner(weights)
        self.loop = EngineLoop(runner, limits, prefix_caching=prefix_caching, check_kv=check_kv)
        self._checked_embed_dims: set[int | None] = set()  # Those whose steps have been checked.

    def warm_up(self, embed_dim: int | None, progress: bool) -> None:
        self._follow_model()
        if embed_dim is not None:
            embed_dim = checks.integer("embed_dim", embed_dim, maximum=MAX_EMBED_DIM)
            self._processor.check_embed_dim("embed_dim", embed_dim)
        self.rebuild_pool()
        runner = self.loop.runner
        if find_target(runner.weights.arrays).platform != "cpu":
            self.check_kernels(embed_dim)
        with self.loop.transaction():
            runner.warm_up(embed_dim, progress)
            if self._options.check_kv:
                for caches in by_pool(runner.caches, self.limits).values():
                    read_page(caches, np.int32(0))

    def check_kernels(self, embed_dim: int | None) -> None:
        if embed_dim not in self._checked_embed_dims:
            runner = self.loop.runner
            devices = runner.weights.replicated.addressable_devices
            device = min(devices, key=operator.attrgetter("id"))
            check_kernels(runner.trace_calls(embed_dim), device, self._hosts)
            self._checked_embed_dims |= {None, embed_dim}

    def new_submission(
        self, prompts: list[Any], params: Sequence[SamplingParams | None]
    ) -> Submission:
        make = self._processor.request
        check_total(prompts, params)
        return Submission(
            self._on_every_host(
                lambda: [make(f"prompts[{i}]", p, params[i], i) for i, p in enumerate(prompts)]
            )
        )

    def new_scoring(self, pairs: list[tuple[Any, Any]]) -> Submission:
        """Those that start alike are queued together, while their pages are in the prefix cache."""
        make = self._processor.scoring_request
        check_total([x for pair in pairs for x in pair], [None] * 2 * len(pairs))
        submission = Submission(
            self._on_every_host(lambda: [make(i, *pair) for i, pair in enumerate(pairs)])
        )
        submission.requests.sort(key=lambda request: request[0].tokens)
        return submission

    def add_request(self, token_ids: Any, params: SamplingParams | None) -> int:
        (request,) = self._on_every_host(
            lambda: [self._processor.request("token_ids", token_ids, params)]
        )
        for continuation in request:
            continuation.added_by = threading.current_thread()
        with self.loop.transaction():
            self.loop.add(request, self.loop.inbox)
        return request[0].request_id

    def abort(self, request_id: int) -> RequestOutput | None:
        with self.loop.transaction():
            ended = self.loop.abort(request_id)
        return ended[0].output() if ended else None

    def step(self, overlap: bool, receipts: list[Receipt]) -> list[RequestOutput]:
        self._follow_model()
        with self.loop.transaction():
            self.loop.advance(overlap)
            return self.loop.report(list(self.loop.inbox), receipts)

    def take_back(self, receipts: list[Receipt]) -> None:
        with self.loop.transaction():
            self.loop.take_back(receipts)

    def count_added(self, submission: Submission) -> int:
        """The unfinished requests from `add_request` by its own thread, or by the calling one."""
        threads = submission.thread, threading.current_thread()
        return sum(request[0].added_by in threads for request in self.loop.requests.values())

    def next_added(self, submission: Submission, receipts: list[Receipt]) -> list[RequestOutput]:
        """The next output, if any, of the requests that `count_added` counts.

        Outputs go one at a time, so that closing the stream loses none.
        """
        threads = submission.thread, threading.current_thread()
        with self.loop.transaction():
            first = next((c for c in self.loop.inbox if c.added_by in threads), None)
            return self.loop.report([first] if first else [], receipts)

    def start(self, submission: Submission) -> None:
        if count := self.count_added(submission):
            raise RuntimeError(
                f"this thread has {count} unfinished requests from add_request, whose output this "
                "call would not return; step or abort them first"
            )
        self._follow_model()
        with self.loop.transaction():
            for request in submission.requests:
                self.loop.add(request, submission.inbox)

    def wait_for_updates(self, submission: Submission) -> list[Continuation]:
        with self.loop.transaction():
            if not submission.inbox:  # Otherwise another thread has just run a step.
                self.loop.advance(overlap=True)
        return submission.take_updated()

    def advance_for(self, submissions: list[Submission]) -> None:
        """Runs a step, unless another thread has just run one for them."""
        if submissions and not any(submission.inbox for submission in submissions):
            self._follow_model()
            with self.loop.transaction():
                self.loop.advance(overlap=True)

    def stream_step(self, submission: Submission) -> list[RequestOutput]:
        self._follow_model()
        # `abort` has returned the last output of one that it ended.
        return [c.output() for c in self.wait_for_updates(submission) if c.finish_reason != "abort"]

    def abandon(self, submission: Submission) -> None:
        """Aborts what is left of it."""
        with self.loop.transaction():
            for request in submission.requests:
                self.loop.abort(request[0].request_id)

    def release_pool(self) -> None:
        with self.loop.transaction():
            self.loop.restart()
            self.loop.runner.release_pool()

    def rebuild_pool(self) -> None:
        with self.loop.transaction():
            self.loop.runner.ensure_pool()

    def update_weights(self, state: Any) -> None:
        if isinstance(self.model, PagedModel):
            state = self.model.state_of(state)
        self.loop.runner.weights.replace_deleted(state)
        self._follow_structure()
        weights = self.loop.runner.weights
        arrays = weights.checked(state)
        with self.loop.transaction():
            weights.set(arrays, state)
            self.loop.restart()
            self.loop.runner.release_pool()  # Its scales may come from the weights.

    def replace_model(self, model: Any) -> None:
        check_model(model)
        self.model = model

    def _on_every_host(
        self, make: Callable[[], list[list[Continuation]]]
    ) -> list[list[Continuation]]:
        """Every host takes the requests, or every host raises and is as it was before."""
        first_id, requests = self._processor.next_id, None
        try:
            try:
                requests = make()
            finally:
                self._hosts.check_same(
                    "the requests", lambda: requests and [x[0].identity() for x in requests]
                )
        except Exception:
            self._processor.next_id = first_id
            raise
        return requests

    def _follow_model(self) -> None:
        """Takes up what was changed in the model itself, as by an optimiser."""
        if not self.loop.runner.weights.is_touched(self.model):
            return
        self._follow_structure()
        weights = self.loop.runner.weights
        if weights.model_changed():
            arrays = weights.checked({})
            with self.loop.transaction():
                weights.set(arrays, {})
                self._forget_old_model()

    def _follow_structure(self) -> None:
        """A model in which a module or an attribute was replaced needs steps of its own."""
        model, old = self.model, self.loop.runner.weights
        if not old.structure_changed(model):
            return
        one_page, limits = self._options.one_page(model), self.limits
        weights, footprint = Weights(model, mesh_of(one_page), before=old), Footprint.of(*one_page)
        promise = sizing.window_of(model, self._options.sliding_window)
        windows = [(window, window or promise) for window in footprint.page_bytes]
        same_pool = (
            weights.replicated == old.replicated
            and windows == [(pool.window, pool.span) for pool in limits.pools]
            and (footprint.state_bytes is not None) == bool(limits.num_states)
            and encoder_spec(model) == limits.encoder
        )
        if not (same_pool and self._processor.follow(weights)):
            raise RuntimeError(
                "the model's devices, sliding window, kinds of cache, encoder_spec, vocabulary or "
                "dtype have changed since the engine was made; make a new Engine"
            )
        with self.loop.transaction():
            runner = self.loop.runner
            self._checked_embed_dims.clear()
            if runner.fits_pool(weights):
                runner.replace_weights(weights)
            else:
                runner.release_pool()
                self.loop.runner = self._new_runner(weights)
                self.loop.restart()
            self._forget_old_model()

    def _forget_old_model(self) -> None:
        """Running requests keep their pages, or a change at every step would stall them."""
        if self.loop.is_idle:
            self.loop.restart()
            self.loop.runner.release_pool()  # Its scales may come from the weights.
        else:
            self.loop.scheduler.forget_prefixes()

    def _new_runner(self, weights: Weights) -> ModelRunner:
        return ModelRunner(self._options, weights, self.limits, self._processor.embed_dtype)
