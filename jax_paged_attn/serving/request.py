"""What a caller asks for, and what comes back."""

import dataclasses
import json
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from jax.typing import ArrayLike

from jax_paged_attn.common import checks
from jax_paged_attn.serving.config.limits import MAX_GRAMMAR_CHARACTERS, MAX_N, MAX_TOP_LOGPROBS

FinishReason = Literal["stop", "length", "abort", "error"]

# The fields of `SamplingParams` that change the logits, and those that report more of them.
CONSTRAINTS = (
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias"),
    *("allowed_token_ids", "min_tokens", "regex", "json_schema"),
)
REPORTS = "logprobs", "prompt_logprobs"
_MAX_OFFSET = 1e6  # Of a bias or a penalty. The logits stay finite, at any length.


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How one request is decoded. The field names are vLLM's.

    The constraints apply first: `logit_bias`, the penalties, and whatever rules tokens out. Then
    come the temperature, `top_k`, `top_p` and `min_p`, each on what the one before has left.
    Tokens that tie at a filter's edge are all kept, except that `top_k=1` is greedy.

    Attributes:
        temperature: 0 is greedy.
        top_k: Keeps this many of the likeliest tokens.
        top_p: Keeps the fewest tokens whose probabilities add up to this.
        min_p: Keeps the tokens that are at least this share as likely as the likeliest.
        max_tokens: The most new tokens. With None, the engine's `max_model_len` is the limit.
        n: How many continuations to draw. They share the prompt's pages.
        seed: Fixes the request's random stream, whatever else is in the batch.
        stop: Strings that end the request, and are left out of its text. One that spells a special
            token sees that token too.
        stop_token_ids: Tokens that end the request, besides the engine's `eos_token_ids`.
            Such a token is left out of the text.
        ignore_eos: Whether to go on past the engine's `eos_token_ids`.
        cache_salt: Only requests with the same salt share cached prefixes.
        logprobs: Lists this many of the likeliest tokens for each new one, in `top_logprobs`.
        prompt_logprobs: Scores the prompt's own tokens, and lists this many of the likeliest for
            each. It may be 0. The prompt then takes nothing from the prefix cache.
        repetition_penalty: Divides the positive logits, and multiplies the negative ones, of the
            tokens in the prompt or the output.
        presence_penalty: Is taken from the logit of each token in the output.
        frequency_penalty: The same, once for each time that it is there.
        logit_bias: What to add to some tokens' logits, by id. -inf rules a token out.
        allowed_token_ids: Rules out all other tokens, even stop tokens.
        min_tokens: No stop token is drawn among this many, nor a stop string looked for in them.
        regex: The whole text must match it. This needs a tokenizer, and the `grammar` extra.
        json_schema: The same for a JSON schema: a dict, its JSON, or a Pydantic model. It is kept
            as JSON.
    """

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    max_tokens: int | None = 16
    n: int = 1
    seed: int | None = None
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    cache_salt: str | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = dataclasses.field(default=None, hash=False)
    allowed_token_ids: Sequence[int] | None = None
    min_tokens: int = 0
    regex: str | None = None
    json_schema: Mapping[str, Any] | str | type | None = None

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
        if self.max_tokens is not None:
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
        for name in REPORTS:
            if getattr(self, name) is not None:
                checks.integer(name, getattr(self, name), 0, maximum=MAX_TOP_LOGPROBS)
        self._check_constraints()

    def _check_constraints(self) -> None:
        _check_number("repetition_penalty", self.repetition_penalty, 1 / _MAX_OFFSET)
        _check_number("presence_penalty", self.presence_penalty)
        _check_number("frequency_penalty", self.frequency_penalty)
        if checks.integer("min_tokens", self.min_tokens, 0) > (self.max_tokens or math.inf):
            raise ValueError(f"min_tokens is {self.min_tokens}, but max_tokens {self.max_tokens}")
        if self.logit_bias is not None:
            object.__setattr__(self, "logit_bias", _logit_bias(self.logit_bias))
        if self.allowed_token_ids is not None:
            if not (allowed := checks.id_set("allowed_token_ids", self.allowed_token_ids)):
                raise ValueError("allowed_token_ids is empty, so no token is left; None allows all")
            object.__setattr__(self, "allowed_token_ids", tuple(sorted(set(allowed))))
        if self.regex is not None:
            _check_grammar("regex", self.regex)
        if self.json_schema is not None:
            object.__setattr__(self, "json_schema", _schema_text(self.json_schema))
            if self.regex is not None:
                raise ValueError("regex and json_schema are both given, but a request takes one")


def fields_in_use(params: SamplingParams, names: Iterable[str]) -> list[str]:
    """Those that are not at their defaults."""
    return [name for name in names if getattr(params, name) != getattr(SamplingParams, name)]


def _check_number(name: str, value: Any, least: float = -_MAX_OFFSET) -> None:
    checks.instance(name, value, numbers.Real)
    if not least <= value <= _MAX_OFFSET:
        raise ValueError(f"{name} must be from {least:g} to {_MAX_OFFSET:g}, got {value}")


def _logit_bias(given: Any) -> dict[int, float] | None:
    checks.instance("logit_bias", given, Mapping)
    for token, bias in given.items():
        checks.integer("each key of logit_bias", token, 0)
        if not (isinstance(bias, numbers.Real) and bias == -math.inf):
            _check_number(f"logit_bias[{token}], unless it is -inf,", bias)
    return {int(token): float(given[token]) for token in sorted(given)} or None


def _schema_text(schema: Any) -> str:
    if callable(getattr(schema, "model_json_schema", None)):
        schema = schema.model_json_schema()
    if not isinstance(schema, Mapping | str):
        raise TypeError(
            f"json_schema must be a dict, its JSON or a Pydantic model; got {schema!r:.80}"
        )
    try:
        text = schema if isinstance(schema, str) else json.dumps(dict(schema), allow_nan=False)
        is_object = len(text) > MAX_GRAMMAR_CHARACTERS or isinstance(json.loads(text), dict)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"json_schema is not JSON: {error}") from None
    if not is_object:
        raise ValueError(f"json_schema must be a JSON object, got {text:.80}")
    _check_grammar("json_schema", text)
    return text


def _check_grammar(name: str, text: Any) -> None:
    checks.instance(name, text, str)
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise ValueError(
            f"{name} has {len(text)} characters, but may have at most {MAX_GRAMMAR_CHARACTERS}"
        )
    check_unicode(name, text)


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
        finish_reason: None while the request runs. It is "error" if its constraints left no token.
        text: The new tokens as text, if the engine has a tokenizer, without special tokens or a
            final stop token. It only ever grows: half a character, or the start of a stop string,
            is held back.
        new_text: What `text` has gained since the previous output.
        sampling_logprobs: As `logprobs`, but after the constraints, temperature and filters.
        index: Which of the `n` continuations this is.
        prompt_index: The prompt's place in a call of `generate` or `stream`.
        top_logprobs: With `logprobs=k`, a dict for each new token: the `k` likeliest ids in the
            model's own distribution, likeliest first, and their log-probabilities.
        prompt_logprobs: With `prompt_logprobs=k`, one for each prompt token after the first.
        top_prompt_logprobs: And for each of those, a dict as in `top_logprobs`.
        error: The reason, if `finish_reason` is "error".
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
    top_logprobs: list[dict[int, float]] | None = dataclasses.field(default_factory=lambda: None)
    prompt_logprobs: list[float] | None = None
    top_prompt_logprobs: list[dict[int, float]] | None = None
    error: str | None = None

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            # The engine leaves these to be copied on first use, or else each step would take
            # longer the more had been generated. See `Continuation.output`.
            if name not in ("token_ids", "logprobs", "sampling_logprobs", "top_logprobs", "text"):
                raise AttributeError(f"RequestOutput has no attribute {name!r}")
            fields = vars(self)
            if name == "text":
                pieces, count = fields.get("_pieces") or (None, 0)
                return fields.setdefault(name, None if pieces is None else "".join(pieces[:count]))
            if name not in fields.get("_lists", ()):
                return None
            growing, start = fields["_lists"][name]
            return fields.setdefault(name, growing[start : start + fields["_count"]])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Score:
    """How likely a continuation is, after its context.

    Attributes:
        token_ids: The continuation's tokens.
        logprobs: One for each. Their sum is the continuation's.
        is_greedy: Whether each was the likeliest token.
    """

    token_ids: list[int]
    logprobs: list[float]
    is_greedy: bool
