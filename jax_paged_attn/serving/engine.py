"""`Engine`: continuous batching over token ids."""

import contextlib
import dataclasses
import functools
import operator
import os
import secrets
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.compilation_cache import compilation_cache

from jax_paged_attn import _checks
from jax_paged_attn.backends.target import find_target
from jax_paged_attn.serving import sizing
from jax_paged_attn.serving.audit import read_page
from jax_paged_attn.serving.caches import kv_caches, mesh_of
from jax_paged_attn.serving.generation import Generation
from jax_paged_attn.serving.hosts import Hosts
from jax_paged_attn.serving.intake import Intake
from jax_paged_attn.serving.kernel_check import check_kernels
from jax_paged_attn.serving.loop import Loop
from jax_paged_attn.serving.progress import bar
from jax_paged_attn.serving.request import Prompt, RequestOutput, SamplingParams
from jax_paged_attn.serving.runner import Runner
from jax_paged_attn.serving.stats import EngineStats
from jax_paged_attn.serving.step import check_model
from jax_paged_attn.serving.weights import Weights

Params = SamplingParams | Sequence[SamplingParams] | None
Tokens = Sequence[int] | Prompt


class Engine:
    """Serves a decoder-only model: an `nnx.Module` with `init_caches`, `__call__` and `logits`.

    Each step runs one mixed batch: a token for every request that is decoding, and chunks of
    prompts in what is left of the token budget. An engine is for one thread at a time.

    It runs on the mesh of the model or its caches. If that spans several hosts, every process must
    make the same calls in the same order, and each gets all the outputs.

    Args:
        model: See `make_step`.
        num_pages: Pages in the pool. By default, what `memory_fraction` holds, but no more than
            `max_num_seqs` requests can use. It takes more if a given `max_model_len` needs it, and
            raises `ValueError` if free memory cannot hold that.
        page_size: By default 128 on a TPU, 64 on a GPU and 16 elsewhere.
        max_num_seqs: The most continuations that run at once.
        max_num_batched_tokens: The most tokens in a step.
        max_model_len: The most tokens in a request, prompt included. By default the model's
            `config.max_position_embeddings`, or what the pool holds if that is less.
        eos_token_ids: Tokens that end a request.
        sliding_window: A promise that no layer looks further back, so that older pages can be
            freed. A `Decoder` needs none: its own is used.
        cache_options: More keywords for `model.init_caches`, such as an 8-bit `dtype` and scales.
        memory_fraction: The default pool's share of free memory: 0.8, or 0.05 on a CPU.
        enable_prefix_caching: Whether requests reuse the pages of prefixes seen before.
        num_speculative_tokens: Turns on speculative decoding, with drafts of up to this length.
        tokenizer: A transformers tokenizer, for the outputs' text and for stop strings.
        check_kv: Whether each step checks that the pages return the K and V written. Slow.
        compilation_cache_dir: Turns on JAX's persistent compilation cache, for the process.
    """

    def __init__(
        self,
        model: Any,
        *,
        num_pages: int | None = None,
        page_size: int | None = None,
        max_num_seqs: int = 32,
        max_num_batched_tokens: int = 512,
        max_model_len: int | None = None,
        eos_token_ids: Iterable[int] = (),
        sliding_window: int | None = None,
        cache_options: Mapping[str, Any] | None = None,
        memory_fraction: float | None = None,
        enable_prefix_caching: bool = True,
        num_speculative_tokens: int | None = None,
        tokenizer: Any = None,
        check_kv: bool = False,
        compilation_cache_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        check_model(model)
        prefix_caching = _checks.flag("enable_prefix_caching", enable_prefix_caching)
        self._check_kv = _checks.flag("check_kv", check_kv)
        if compilation_cache_dir is not None:
            compilation_cache.set_cache_dir(os.path.expanduser(compilation_cache_dir))
            compilation_cache.reset_cache()

        def init_caches(model: Any, **sizes: int) -> Any:
            return model.init_caches(**sizes, **(cache_options or {}))

        one_page = {"num_pages": 1, "page_size": sizing.page_size_of(page_size)}
        mesh = mesh_of(jax.eval_shape(lambda: init_caches(model, **one_page)))
        self._model, self._weights = model, Weights(model, mesh)
        self._hosts = hosts = Hosts(self._weights.home)
        limits = sizing.choose_limits(
            model,
            self._weights.home.addressable_devices,
            functools.partial(init_caches, model),
            num_pages=num_pages,
            page_size=page_size,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
            max_model_len=max_model_len,
            sliding_window=sliding_window,
            memory_fraction=memory_fraction,
            num_speculative_tokens=num_speculative_tokens,
            least=hosts.least,
        )
        stored = [(cache_options or {}).get(name) for name in ("dtype", "k_scale", "v_scale")]
        hosts.check_same("the engine's options", lambda: (limits, prefix_caching, check_kv, stored))
        self.num_pages, self.page_size = limits.num_pages, limits.page_size
        self.max_model_len = limits.max_len
        seed = hosts.first(secrets.randbits(64))
        self._intake = Intake(self._weights, limits, eos_token_ids, tokenizer, seed)
        make_pool = functools.partial(
            init_caches, num_pages=self.num_pages, page_size=self.page_size
        )
        runner = Runner(
            make_pool, self._weights, limits, self._intake.embed_dtype, keep_writes=check_kv
        )
        if check_kv and not kv_caches(runner.caches):
            raise ValueError("check_kv reads KVCaches, but model.init_caches returns none")
        self._loop = Loop(runner, limits, prefix_caching=prefix_caching, check_kv=check_kv)
        self._checked_embed_dims: set[int | None] = set()  # Those whose steps have been checked.

    @property
    def num_unfinished(self) -> int:
        """Requests that are waiting or running."""
        self._loop.mend()
        return len(self._loop.requests)

    @property
    def num_free_pages(self) -> int:
        """Pages that no request holds. The prefix cache gives up its own on demand."""
        self._loop.mend()
        return self._loop.scheduler.tables.pool.num_free

    @property
    def stats(self) -> EngineStats:
        """A copy of the counters."""
        used = self.num_pages - self.num_free_pages
        scheduler = self._loop.scheduler
        return dataclasses.replace(
            self._loop.stats,
            used_pages=used,
            cached_pages=scheduler.tables.pool.num_idle,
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
        if embed_dim is not None:
            self._intake.check_embed_dim("embed_dim", _checks.integer("embed_dim", embed_dim))
        self.rebuild_pool()
        runner = self._loop.runner
        if find_target(self._weights.arrays).platform != "cpu":
            self._check_kernels(embed_dim)
        with self._loop.transaction():
            runner.warm_up(embed_dim, progress)
            if self._check_kv:
                read_page(kv_caches(runner.caches), np.int32(0))

    def add_request(self, token_ids: Tokens, params: SamplingParams | None = None) -> int:
        """Queues a prompt and returns the request's id."""
        (request,) = self._agreed(lambda: [self._intake.request("token_ids", token_ids, params)])
        with self._loop.transaction():
            self._loop.add(request)
        return request[0].request_id

    def abort(self, request_id: int) -> RequestOutput | None:
        """Ends a request and returns what it has generated; None if it is not unfinished.

        With `n` above 1 it ends them all, and returns the first that was unfinished.
        """
        with self._loop.transaction():
            ended = self._loop.abort(request_id)
        return ended[0].output() if ended else None

    def step(self, *, overlap: bool = False) -> list[RequestOutput]:
        """Runs one batch, and returns the output so far of each request that gained a token.

        With `overlap` it starts the next batch before it waits for this one, so that the device
        stays busy until the next call. A request added meanwhile then joins one step later.
        """
        self._follow_model()
        return self._loop.step(overlap)

    def generate(
        self, prompts: Sequence[Tokens], params: Params = None, *, progress: bool = False
    ) -> list[RequestOutput]:
        """Runs prompts to their ends. `params` is one for all, or one for each.

        The outputs are in the prompts' order, with each prompt's `n` side by side.
        """
        requests = self._requests(prompts, params)
        generations = [generation for request in requests for generation in request]
        most = sum(generation.max_len - generation.prompt_len for generation in generations)
        stats, before = self._loop.stats, self._loop.stats.generated_tokens
        tokens = bar("Generating", progress, total=most, unit="token", leave=False)
        with tokens, self._serving(requests):
            while self.num_unfinished:
                self._loop.step_quietly()
                tokens.update(stats.generated_tokens - before - tokens.n)
        return [generation.output() for generation in generations]

    def stream(
        self, prompts: Sequence[Tokens], params: Params = None
    ) -> Generator[RequestOutput, None, None]:
        """As `generate`, but yields an output whenever one grows. Closing it aborts the rest.

        It also runs and yields any request that is added while it is open.
        """
        requests = self._requests(prompts, params)

        def outputs() -> Generator[RequestOutput, None, None]:
            with self._serving(requests):
                while self.num_unfinished:
                    yield from self.step(overlap=True)

        return outputs()

    def update_weights(self, state: Any) -> None:
        """Swaps in `state`, all or part of an `nnx.state(model)`, without recompiling.

        The prefix cache is emptied, and unfinished requests go on as if the new weights had read
        their tokens so far. The model object is left as it is.
        """
        arrays = self._weights.checked(state)
        with self._loop.transaction():
            self._weights.set(arrays)
            self._loop.restart()
            self._loop.runner.release_pool()  # Its scales may come from the weights.

    def release_pool(self) -> None:
        """Frees the pool's memory. Unfinished requests keep their tokens, and are recomputed."""
        with self._loop.transaction():
            self._loop.restart()
            self._loop.runner.release_pool()

    def rebuild_pool(self) -> None:
        """Allocates a released pool now. The next step would otherwise do so."""
        with self._loop.transaction():
            self._loop.runner.ensure_pool()

    def _check_kernels(self, embed_dim: int | None) -> None:
        if embed_dim not in self._checked_embed_dims:
            device = min(self._weights.home.addressable_devices, key=operator.attrgetter("id"))
            check_kernels(self._loop.runner.trace_calls(embed_dim), device, self._hosts)
            self._checked_embed_dims |= {None, embed_dim}

    def _follow_model(self) -> None:
        """Takes up weights that were changed in the model itself, as an optimiser does.

        Running requests keep their pages, or with an update at every step they would never end.
        """
        if not self._weights.model_changed():
            return
        if not self.num_unfinished:
            return self.update_weights({})
        arrays = self._weights.checked({})
        with self._loop.transaction():
            self._weights.set(arrays)
            self._loop.scheduler.forget_prefixes()

    def _requests(self, prompts: Sequence[Tokens], params: Params) -> list[list[Generation]]:
        each = params if isinstance(params, Sequence) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise ValueError(f"params has {len(each)} entries for {len(prompts)} prompts")
        make = self._intake.request
        return self._agreed(
            lambda: [make(f"prompts[{i}]", p, each[i], i) for i, p in enumerate(prompts)]
        )

    def _agreed(self, make: Callable[[], list[list[Generation]]]) -> list[list[Generation]]:
        """Every host takes the requests, or every host raises and is as it was before."""
        first_id, requests = self._intake.next_id, None
        try:
            try:
                requests = make()
            finally:
                self._hosts.check_same(
                    "the requests", lambda: requests and [x[0].identity() for x in requests]
                )
        except Exception:
            self._intake.next_id = first_id
            raise
        return requests

    @contextlib.contextmanager
    def _serving(self, requests: list[list[Generation]]) -> Iterator[None]:
        """Has the engine to itself, and leaves nothing behind."""
        if self.num_unfinished:
            raise RuntimeError(
                f"this call would swallow the output of {self.num_unfinished} unfinished requests; "
                "step or abort them first"
            )
        self._follow_model()
        try:
            with self._loop.transaction():
                for request in requests:
                    self._loop.add(request)
            yield
        finally:
            with self._loop.transaction():
                for request in requests:
                    self._loop.abort(request[0].request_id)
