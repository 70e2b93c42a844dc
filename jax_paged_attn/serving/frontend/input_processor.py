"""From a caller's prompt to checked continuations."""

import hashlib
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jax_paged_attn.common import checks
from jax_paged_attn.serving.config.limits import (
    MAX_CALL_CONTINUATIONS,
    MAX_CALL_TOKENS,
    MAX_REQUEST_TOKENS,
    Limits,
)
from jax_paged_attn.serving.detokenizer import Detokenizer, OutputText
from jax_paged_attn.serving.execution.weights import Weights
from jax_paged_attn.serving.frontend.constraints import ConstraintMaker
from jax_paged_attn.serving.frontend.prompts import check_is_tokens
from jax_paged_attn.serving.logits.scores import PromptScores
from jax_paged_attn.serving.model import abstract_forward
from jax_paged_attn.serving.request import Prompt, SamplingParams
from jax_paged_attn.serving.scheduling.continuation import Continuation, EncoderInput

_ONE_TOKEN = SamplingParams(temperature=0, max_tokens=1)


class InputProcessor:
    """Refuses now whatever would otherwise fail a step, and with it every other request."""

    def __init__(
        self,
        weights: Weights,
        limits: Limits,
        eos_token_ids: Iterable[int],
        tokenizer: Any,
        seed: int,
    ) -> None:
        """Requests without a seed of their own get theirs from `seed`."""
        self._seed = seed
        self._weights, self._limits, self._eos = weights, limits, frozenset(eos_token_ids)
        self._detokenizer = None if tokenizer is None else Detokenizer(tokenizer)
        hidden, logits = abstract_forward(weights.graph, weights.model_state, limits.page_size)
        self.embed_dtype, self._vocab_size = hidden.dtype, logits.shape[-1]
        self._constraints = ConstraintMaker(tokenizer, self._vocab_size)
        self._embed_dim: int | None = None
        self.next_id = 0

    def follow(self, weights: Weights) -> bool:
        """Takes up a changed model, unless requests checked against the old one might not fit."""
        hidden, logits = abstract_forward(
            weights.graph, weights.model_state, self._limits.page_size
        )
        fits = (hidden.dtype, logits.shape[-1]) == (self.embed_dtype, self._vocab_size)
        self._weights = weights if fits else self._weights
        return fits

    def request(
        self, name: str, prompt: Any, params: SamplingParams | None, prompt_index: int | None = None
    ) -> list[Continuation]:
        params = SamplingParams() if params is None else params
        checks.instance(f"params of {name}", params, SamplingParams)
        if params.stop and self._detokenizer is None:
            raise ValueError(f"{name} has stop strings, which need Engine(tokenizer=...) or LLM")
        prompt = prompt if isinstance(prompt, Prompt) else Prompt(prompt)
        tokens = self._tokens(name, prompt.token_ids)
        embeds = self._embeds(name, prompt, len(tokens))
        encoder_input = self._encoder_input(name, prompt.encoder_input)
        if int(params.n) * len(tokens) > MAX_REQUEST_TOKENS:
            raise ValueError(
                f"{name} has {len(tokens)} tokens and n={params.n}, but their product must be at "
                f"most {MAX_REQUEST_TOKENS}; split n over several calls"
            )
        stop_ids = frozenset(params.stop_token_ids).union(() if params.ignore_eos else self._eos)
        constraint, top = self._constraints.make(name, params, stop_ids), params.prompt_logprobs
        scores = None if top is None else PromptScores(0, tokens[1:], int(top))
        room = self._limits.max_len - len(tokens)
        if params.min_tokens > room:
            raise ValueError(
                f"{name} has min_tokens={params.min_tokens}, but max_model_len leaves it {room}"
            )
        request_id, self.next_id = self.next_id, self.next_id + 1
        seed = _mixed(self._seed, request_id) if params.seed is None else int(params.seed)
        siblings: list[Continuation] = []
        for index in range(params.n):
            text = (
                OutputText(self._detokenizer, len(tokens), params.stop, params.min_tokens)
                if self._detokenizer
                else None
            )
            continuation = Continuation(
                request_id=request_id,
                tokens=list(tokens),
                prompt_len=len(tokens),
                max_len=len(tokens) + min(int(params.max_tokens or room), room),
                params=params,
                seed=sibling_seed(seed, index),
                stop_ids=stop_ids,
                index=index,
                prompt_index=prompt_index,
                siblings=siblings,
                embeds=embeds,
                encoder_input=encoder_input,
                text=text,
                constraint=constraint,
                scores=scores,
            )
            siblings.append(continuation)
        return siblings

    def scoring_request(self, index: int, context: Any, continuation: Any) -> list[Continuation]:
        """The last token is only scored, and so never runs."""
        name = f"contexts[{index}]"
        context = context if isinstance(context, Prompt) else Prompt(context)
        before = self._ids(name, context.token_ids).tolist()
        targets = self._ids(f"continuations[{index}]", continuation).tolist()
        tokens = before + targets[:-1]
        if len(tokens) > self._limits.max_len:
            raise ValueError(
                f"{name} and continuations[{index}] have {len(tokens) + 1} tokens, but "
                f"max_model_len {self._limits.max_len} can score at most {self._limits.max_len + 1}"
            )
        only = Continuation(
            request_id=self.next_id,
            tokens=tokens,
            prompt_len=len(tokens),
            max_len=len(tokens) + 1,
            params=_ONE_TOKEN,
            embeds=self._embeds(name, context, len(before)),
            encoder_input=self._encoder_input(name, context.encoder_input),
            scores=PromptScores(len(before) - 1, targets),
        )
        self.next_id += 1
        only.siblings.append(only)
        return only.siblings

    def _ids(self, name: str, token_ids: Any) -> np.ndarray:
        check_is_tokens(name, token_ids)
        ids = checks.int_array(name, token_ids, 1)
        if not len(ids):
            raise ValueError(f"{name} is empty, but needs at least one token")
        checks.below(name, ids, self._vocab_size, "the model's tokens")
        return ids

    def _tokens(self, name: str, token_ids: Any) -> list[int]:
        ids, limits = self._ids(name, token_ids), self._limits
        if len(ids) >= limits.max_len:
            raise ValueError(
                f"{name} has {len(ids)} tokens, which leaves no room for a new one within "
                f"max_model_len {limits.max_len} "
                f"(the pool holds {limits.num_pages * limits.page_size})"
            )
        return ids.tolist()

    def _embeds(self, name: str, prompt: Prompt, length: int) -> dict[int, np.ndarray]:
        if prompt.embeds is None and prompt.embed_mask is None:
            return {}
        given = np.ones(length, bool) if prompt.embed_mask is None else prompt.embed_mask
        mask = checks.bool_array(f"embed_mask of {name}", given, 1)
        if len(mask) != length:
            raise ValueError(f"embed_mask of {name} has {len(mask)} entries for {length} tokens")
        checks.float_array(f"embeds of {name}", prompt.embeds, rows=None, dim=None)
        rows = np.array(prompt.embeds, self.embed_dtype)
        if len(rows) not in (length, mask.sum()):
            raise ValueError(
                f"embeds of {name} has {len(rows)} rows, but there are {length} tokens, "
                f"of which {mask.sum()} are embedded"
            )
        rows = rows[mask] if len(rows) == length else rows
        if not np.isfinite(rows).all():
            raise ValueError(f"embeds of {name} holds NaN or Inf, as {self.embed_dtype}")
        self.check_embed_dim(f"embeds of {name}", rows.shape[1])
        return dict(zip(np.flatnonzero(mask).tolist(), rows, strict=True))

    def _encoder_input(self, name: str, given: Any) -> EncoderInput | None:
        if (spec := self._limits.encoder) is None:
            if given is not None:
                raise ValueError(f"{name} has an encoder_input, but the model has no encoder_spec")
            return None
        if given is None:
            raise ValueError(
                f"the model has an encoder, so {name} must be a Prompt with an encoder_input"
            )
        array = spec._array(f"encoder_input of {name}", given)
        spec._check_values(f"encoder_input of {name}", array)
        digest = hashlib.blake2b(array.tobytes(), digest_size=32).digest()
        return EncoderInput(array, spec._positions(array.shape[-1]), digest)

    def check_embed_dim(self, name: str, dim: int) -> None:
        """Only the model knows what width it takes. The first that it accepts then holds."""
        if self._embed_dim is None:
            embeds = {
                "embeds": np.zeros((1, dim), self.embed_dtype),
                "embed_mask": np.ones(1, bool),
            }
            try:
                abstract_forward(
                    self._weights.graph, self._weights.model_state, self._limits.page_size, **embeds
                )
            except (TypeError, ValueError) as error:
                raise ValueError(f"the model refuses {name}, of width {dim}: {error}") from error
            self._embed_dim = dim
        if dim != self._embed_dim:
            raise ValueError(f"{name} has width {dim}, but the model takes {self._embed_dim}")


def sibling_seed(seed: int, index: int) -> int:
    """The first continuation's stream is that of a request with `n=1`."""
    return _mixed(seed, index) if index else seed


def _mixed(seed: int, index: int) -> int:
    return int.from_bytes(hashlib.blake2b(f"{seed} {index}".encode(), digest_size=8).digest())


def check_total(prompts: list[Any], params: Sequence[Any]) -> None:
    """For a whole call, before any of its continuations is made."""
    counts = [int(p.n) if isinstance(p, SamplingParams) else 1 for p in params]
    lengths = (operator.length_hint(getattr(p, "token_ids", p)) for p in prompts)
    tokens = sum(map(operator.mul, counts, lengths))
    if sum(counts) > MAX_CALL_CONTINUATIONS or tokens > MAX_CALL_TOKENS:
        raise ValueError(
            f"with n, these prompts come to {sum(counts)} continuations of {tokens} tokens, but a "
            f"call takes at most {MAX_CALL_CONTINUATIONS} and {MAX_CALL_TOKENS}; make several calls"
        )
