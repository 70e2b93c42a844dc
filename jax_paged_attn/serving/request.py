"""What a caller asks for, and what comes back."""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import Literal

from jax_paged_attn import _checks

FinishReason = Literal["stop", "length", "abort"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How one request is decoded. The field names are vLLM's.

    Attributes:
        temperature: 0 is greedy.
        max_tokens: The most new tokens.
        seed: Fixes the request's random stream, whatever else is in the batch.
        stop_token_ids: Tokens that end the request, besides the engine's `eos_token_ids`.
        ignore_eos: Whether to go on past the engine's `eos_token_ids`.
    """

    temperature: float = 1.0
    max_tokens: int = 16
    seed: int | None = None
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        _checks.instance("temperature", self.temperature, numbers.Real)
        if not 0 <= self.temperature < math.inf:
            raise ValueError(f"temperature must be 0 or more and finite, got {self.temperature}")
        _checks.integer("max_tokens", self.max_tokens)
        if self.seed is not None and _checks.integer("seed", self.seed, minimum=0) >= 2**64:
            raise ValueError(f"seed must be below 2**64, got {self.seed}")
        _checks.flag("ignore_eos", self.ignore_eos)
        stop = _checks.id_set("stop_token_ids", self.stop_token_ids)
        object.__setattr__(self, "stop_token_ids", stop)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RequestOutput:
    """All that a request has generated so far.

    Attributes:
        request_id: From `Engine.add_request`.
        token_ids: The new tokens, a final stop token included.
        logprobs: One for each new token, from the model's own distribution.
        finish_reason: None while the request runs.
        text: The new tokens as text, without special tokens. Only `LLM` fills it in.
    """

    request_id: int
    token_ids: list[int]
    logprobs: list[float]
    finish_reason: FinishReason | None
    text: str | None = None


@dataclasses.dataclass(eq=False)
class Request:
    """A request's state inside the engine."""

    id: int
    tokens: list[int]  # The prompt, then the new tokens.
    prompt_len: int
    max_len: int
    temperature: float
    seed: int
    stop_ids: frozenset[int]
    logprobs: list[float] = dataclasses.field(default_factory=list)
    pages: list[int] = dataclasses.field(default_factory=list)
    cached: int = 0  # How many of `tokens` have their K and V in `pages`.
    finish_reason: FinishReason | None = None

    @property
    def uncached(self) -> int:
        return len(self.tokens) - self.cached

    def append(self, token: int, logprob: float) -> None:
        self.tokens.append(token)
        self.logprobs.append(logprob)
        if token in self.stop_ids:
            self.finish_reason = "stop"
        elif len(self.tokens) >= self.max_len:
            self.finish_reason = "length"

    def output(self) -> RequestOutput:
        return RequestOutput(
            request_id=self.id,
            token_ids=self.tokens[self.prompt_len :],
            logprobs=list(self.logprobs),
            finish_reason=self.finish_reason,
        )
