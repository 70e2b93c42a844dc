"""`Engine`: continuous batching over token ids."""

import itertools
import math
import secrets
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from tqdm.auto import tqdm

from jax_paged_attn import _checks
from jax_paged_attn.backends.target import find_target
from jax_paged_attn.batch import Batch
from jax_paged_attn.serving.request import Request, RequestOutput, SamplingParams
from jax_paged_attn.serving.runner import Runner
from jax_paged_attn.serving.sampling import sample
from jax_paged_attn.serving.scheduler import Scheduler
from jax_paged_attn.serving.step import jit_step

_DEFAULT_POOL_TOKENS = 16384
_PAGE_SIZES = {"tpu": 128, "gpu": 64}

Params = SamplingParams | Sequence[SamplingParams] | None


class Engine:
    """Serves a decoder-only model: an `nnx.Module` with `init_caches`, `__call__` and `logits`.

    Each step runs one mixed batch: a token for every request that is decoding, and chunks of
    prompts in what is left of the token budget.

    Args:
        model: See `make_step`.
        num_pages: Pages in the pool. By default, enough for 16384 tokens or for a given
            `max_model_len`, whichever is more.
        page_size: By default 128 on a TPU, 64 on a GPU and 16 elsewhere.
        max_num_seqs: The most requests that run at once.
        max_num_batched_tokens: The most tokens in a step.
        max_model_len: The most tokens in a request, prompt included. By default the model's
            `config.max_position_embeddings`, or what the pool holds if that is less.
        eos_token_ids: Tokens that end a request.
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
    ) -> None:
        if page_size is None:
            page_size = _PAGE_SIZES.get(find_target().platform, 16)
        self.page_size = _checks.integer("page_size", page_size)
        limit = (
            None if max_model_len is None else _checks.integer("max_model_len", max_model_len, 2)
        )
        if num_pages is None:
            num_pages = -(-max(limit or 0, _DEFAULT_POOL_TOKENS) // self.page_size)
        self.num_pages = _checks.integer("num_pages", num_pages)
        pool = self.num_pages * self.page_size
        trained = getattr(getattr(model, "config", None), "max_position_embeddings", None)
        if limit and trained and limit > trained:
            raise ValueError(f"max_model_len is {limit}, but the model has {trained} positions")
        if limit and limit > pool:
            raise ValueError(f"max_model_len is {limit}, but num_pages * page_size is only {pool}")
        self.max_model_len = min(limit or trained or pool, pool)
        self._eos = frozenset(_checks.id_set("eos_token_ids", eos_token_ids))

        sizes = {
            "num_pages": self.num_pages,
            "page_size": self.page_size,
            "max_seqs": _checks.integer("max_num_seqs", max_num_seqs),
            "max_tokens": _checks.integer("max_num_batched_tokens", max_num_batched_tokens),
        }
        self._vocab_size = _vocab_size(model, self.page_size)
        self._scheduler = Scheduler(**sizes)
        self._runner = Runner(model, max_pages=-(-self.max_model_len // self.page_size), **sizes)
        self._ids = itertools.count()
        self._step_failed = False

    @property
    def num_unfinished(self) -> int:
        """Requests that are waiting or running."""
        return len(self._scheduler.waiting) + len(self._scheduler.running)

    @property
    def num_free_pages(self) -> int:
        return len(self._scheduler.free_pages)

    def add_request(self, token_ids: Sequence[int], params: SamplingParams | None = None) -> int:
        """Queues a prompt and returns the request's id."""
        request = self._request("token_ids", token_ids, params)
        self._scheduler.add(request)
        return request.id

    def abort(self, request_id: int) -> RequestOutput | None:
        """Ends a request and returns what it has generated; None if it is not unfinished."""
        if (request := self._scheduler.remove(request_id)) is None:
            return None
        request.finish_reason = "abort"
        return request.output()

    def step(self) -> list[RequestOutput]:
        """Runs one batch, and returns the output so far of each request that gained a token."""
        return [request.output() for request in self._step()]

    def generate(
        self, prompts: Sequence[Sequence[int]], params: Params = None, *, progress: bool = False
    ) -> list[RequestOutput]:
        """Runs prompts to their ends. `params` is one for all, or one for each."""
        if self.num_unfinished:
            raise RuntimeError(
                f"generate would swallow the output of {self.num_unfinished} unfinished requests; "
                "step or abort them first"
            )
        each = params if isinstance(params, Sequence) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise ValueError(f"params has {len(each)} entries for {len(prompts)} prompts")
        requests = [self._request(f"prompts[{i}]", p, each[i]) for i, p in enumerate(prompts)]
        most = sum(request.max_len - request.prompt_len for request in requests)
        try:
            for request in requests:
                self._scheduler.add(request)
            with tqdm(
                total=most, unit="token", leave=False, disable=None if progress else True
            ) as bar:
                while self.num_unfinished:
                    bar.update(len(self._step()))
        finally:
            for request in requests:
                self._scheduler.remove(request.id)
        return [request.output() for request in requests]

    def _step(self) -> list[Request]:
        if self._step_failed:  # It may have taken the donated caches with it: recompute them.
            self._runner.clear()
            for request in self._scheduler.running.values():
                request.cached = 0
            self._step_failed = False
        if not (chunks := self._scheduler.schedule()):
            return []
        self._step_failed = True
        tokens, logprobs = sample(self._runner.run(chunks), [request for request, _ in chunks])
        grown = []
        for (request, size), token, logprob in zip(chunks, tokens, logprobs, strict=True):
            request.cached += size
            if not request.uncached:  # Else the rest of its prompt is still to come.
                if math.isnan(logprob):
                    warnings.warn(
                        f"the logits of request {request.id} hold NaN, so its tokens mean nothing; "
                        "try a wider dtype, and run `jax-paged-attn check`",
                        RuntimeWarning,
                        stacklevel=3,
                    )
                request.append(token, logprob)
                grown.append(request)
            if request.finish_reason:
                self._scheduler.remove(request.id)
        self._step_failed = False
        return grown

    def _request(self, name: str, token_ids: Any, params: SamplingParams | None) -> Request:
        params = SamplingParams() if params is None else params
        _checks.instance("params", params, SamplingParams)
        ids = _checks.int_array(name, token_ids, 1)
        if not len(ids):
            raise ValueError(f"{name} is empty, but a prompt needs at least one token")
        _checks.below(name, ids, self._vocab_size, "the model's tokens")
        if len(ids) >= self.max_model_len:
            raise ValueError(
                f"{name} has {len(ids)} tokens, which leaves no room for a new one within "
                f"max_model_len {self.max_model_len} "
                f"(the pool holds {self.num_pages * self.page_size})"
            )
        return Request(
            id=next(self._ids),
            tokens=ids.tolist(),
            prompt_len=len(ids),
            max_len=min(len(ids) + params.max_tokens, self.max_model_len),
            temperature=params.temperature,
            seed=secrets.randbits(64) if params.seed is None else int(params.seed),
            stop_ids=frozenset(params.stop_token_ids).union(() if params.ignore_eos else self._eos),
        )


def _vocab_size(model: Any, page_size: int) -> int:
    """Traces a step, which also shows early whether the backend takes this model."""
    step = jit_step(model)
    caches = jax.eval_shape(lambda: model.init_caches(num_pages=1, page_size=page_size))
    batch = Batch.create([1], [1], [[0]], page_size=page_size, mode="decode")
    logits, _ = jax.eval_shape(step, nnx.state(model), np.zeros(1, np.int32), caches, batch)
    return logits.shape[-1]
