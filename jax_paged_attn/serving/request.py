"""What a caller asks for, and what comes back."""

import dataclasses
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from jax.typing import ArrayLike

from jax_paged_attn.common import checks
from jax_paged_attn.serving.config.limits import MAX_N

FinishReason = Literal["stop", "length", "abort"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How one request is decoded. The field names are vLLM's.

    The temperature applies first, then `top_k`, `top_p` and `min_p`, each to what the one before
    has left. Tokens that tie at a filter's edge are all kept, except that `top_k=1` is greedy.

    Attributes:
        temperature: 0 is greedy.
        top_k: Keeps this many of the likeliest tokens.
        top_p: Keeps the fewest tokens whose probabilities add up to this.
        min_p: Keeps the tokens that are at least this share as likely as the likeliest.
        max_tokens: The most new tokens.
        n: How many continuations to draw. They share the prompt's pages.
        seed: Fixes the request's random stream, whatever else is in the batch.
        stop: Strings that end the request, and are left out of its text. One that spells a special
            token sees that token too.
        stop_token_ids: Tokens that end the request, besides the engine's `eos_token_ids`.
            Such a token is left out of the text.
        ignore_eos: Whether to go on past the engine's `eos_token_ids`.
        cache_salt: Only requests with the same salt share cached prefixes.
    """

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    max_tokens: int = 16
    n: int = 1
    seed: int | None = None
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    cache_salt: str | None = None

    def __post_init__(self) -> None:
        for name in "temperature", "top_p", "min_p":
            checks.instance(name, getattr(self, name), numbers.Real)
        if not 0 <= self.temperature < math.inf:
            raise ValueError(f"temperature must be 0 or more and finite, got {self.temperature}")
        if isinstance(self.top_k, numbers.Integral) and int(self.top_k) < 1:
            raise ValueError(f"top_k must be at least 1, got {self.top_k}; None turns it off")
        if self.top_k is not None:
            checks.integer("top_k", self.top_k)
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, got {self.top_p}")
        if not 0 <= self.min_p <= 1:
            raise ValueError(f"min_p must be from 0 to 1, got {self.min_p}")
        checks.integer("max_tokens", self.max_tokens)
        checks.integer("n", self.n, maximum=MAX_N)
        if self.seed is not None and checks.integer("seed", self.seed, minimum=0) >= 2**64:
            raise ValueError(f"seed must be below 2**64, got {self.seed}")
        checks.flag("ignore_eos", self.ignore_eos)
        if self.cache_salt is not None:
            checks.instance("cache_salt", self.cache_salt, str)
        object.__setattr__(self, "stop", _stop_strings(self.stop))
        stop_ids = checks.id_set("stop_token_ids", self.stop_token_ids)
        object.__setattr__(self, "stop_token_ids", stop_ids)


def check_unicode(name: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"{name} holds the lone surrogate {text[error.start]!a} at character {error.start}, "
            "which is not text; decode its source as UTF-8, or drop it with "
            "text.encode(errors='ignore').decode()"
        ) from None


def _stop_strings(stop: Any) -> tuple[str, ...]:
    several = isinstance(stop, Iterable) and not isinstance(stop, str | bytes | bytearray | Mapping)
    strings = tuple(stop) if several else () if stop is None else (stop,)
    for string in strings:
        checks.instance("each of stop", string, str)
        check_unicode("stop", string)
        if not string:
            raise ValueError("stop holds an empty string, which would match at once")
    return strings


@dataclasses.dataclass(frozen=True, eq=False)
class Prompt:
    """Token ids, with embeddings in place of some of them, or with an input for an encoder.

    Attributes:
        token_ids: Any token of the vocabulary may stand at an embedded position.
        embeds: `[rows, dim]`, with a row for each token or for each true entry of `embed_mask`.
        embed_mask: Which positions are embedded; all of them by default.
        encoder_input: For an `EncoderDecoderModel`, as its `encoder_spec` describes.
    """

    token_ids: Sequence[int]
    embeds: ArrayLike | None = None
    embed_mask: ArrayLike | Sequence[bool] | None = None
    encoder_input: ArrayLike | Sequence[int] | None = dataclasses.field(default=None, kw_only=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RequestOutput:
    """All that one of a request's `n` continuations has generated so far.

    Attributes:
        request_id: From `Engine.add_request`.
        token_ids: The new tokens, a final stop token included.
        logprobs: One for each new token, from the model's own distribution.
        finish_reason: None while the request runs.
        text: The new tokens as text, if the engine has a tokenizer, without special tokens or a
            final stop token. It only ever grows: half a character, or the start of a stop string,
            is held back.
        new_text: What `text` has gained since the previous output.
        sampling_logprobs: As `logprobs`, but after the temperature and the filters.
        index: Which of the `n` continuations this is.
        prompt_index: The prompt's place in a call of `generate` or `stream`.
    """

    request_id: int
    token_ids: list[int]
    logprobs: list[float]
    finish_reason: FinishReason | None
    # None by default. A plain default would be a class attribute, and keep `__getattr__` from it.
    text: str | None = dataclasses.field(default_factory=lambda: None)
    new_text: str | None = None
    sampling_logprobs: list[float] = dataclasses.field(default_factory=list)
    index: int = 0
    prompt_index: int | None = None

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            # The engine leaves these to be copied on first use, or else each step would take
            # longer the more had been generated. See `Continuation.output`.
            if name not in ("token_ids", "logprobs", "sampling_logprobs", "text"):
                raise AttributeError(f"RequestOutput has no attribute {name!r}")
            fields = vars(self)
            if name == "text":
                pieces, count = fields.get("_pieces") or (None, 0)
                return fields.setdefault(name, None if pieces is None else "".join(pieces[:count]))
            growing, start = fields["_lists"][name]
            return fields.setdefault(name, growing[start : start + fields["_count"]])
