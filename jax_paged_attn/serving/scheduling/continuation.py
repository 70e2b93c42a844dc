"""One continuation's state inside the engine."""

import dataclasses
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_paged_attn.serving.detokenizer import OutputText
from jax_paged_attn.serving.logits.constraint import Constraint, ConstraintState
from jax_paged_attn.serving.logits.scores import PromptScores
from jax_paged_attn.serving.request import FinishReason, RequestOutput, SamplingParams


class EncoderInput(NamedTuple):
    array: np.ndarray  # The engine's own copy.
    positions: int  # Of the encoder's output.
    digest: bytes


@dataclasses.dataclass(eq=False, slots=True)
class Allocation:
    """What a running continuation holds. Preemption discards this and nothing else."""

    request_slot: int  # Its row in the page tables, and what each kind of cache knows it by.
    num_computed: int  # Tokens in the caches, once the launched steps have run.
    num_cached_pages: int  # Leading pages that were offered to the prefix cache.
    is_cacheable: bool  # Whether what it computes may go to the prefix cache.
    # Ends of pages, in order, from which other requests are likely to go on: where its prompt ends,
    # and where that parts from an earlier one. What they would need there is kept for longest.
    checkpoints: Sequence[int] = ()
    prefilled_at: int | None = None  # The step that reached the end of the prompt.
    constraint_state: ConstraintState | None = None


@dataclasses.dataclass(eq=False, slots=True)
class Continuation:
    """One of a request's `n` sequences: its tokens, its outputs, and who reads them."""

    request_id: int
    tokens: list[int]  # The prompt, then the new tokens.
    prompt_len: int
    max_len: int
    params: SamplingParams
    seed: int = 0
    stop_ids: frozenset[int] = frozenset()
    index: int = 0
    prompt_index: int | None = None
    siblings: list["Continuation"] = dataclasses.field(default_factory=list)  # Itself included.
    embeds: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)  # By position.
    encoder_input: EncoderInput | None = None
    text: OutputText | None = None
    constraint: Constraint | None = None
    scores: PromptScores | None = None
    # Who is told when it grows: a call of `generate` or `stream`, or else whoever calls `step`.
    inbox: "Inbox" = dataclasses.field(default_factory=dict)
    added_by: threading.Thread | None = None  # The caller of `add_request`.

    logprobs: list[float] = dataclasses.field(default_factory=list)
    sampling_logprobs: list[float] = dataclasses.field(default_factory=list)
    top_logprobs: list[dict[int, float]] = dataclasses.field(default_factory=list)
    finish_reason: FinishReason | None = None
    error: str | None = None
    end_reported: bool = False
    page_keys: list[bytes] = dataclasses.field(default_factory=list)
    tokens_as_text: str = ""  # `tokens`, as the drafter searches them.
    num_reported_pieces: int = 0  # Of text, in the outputs that have reached the caller.
    wants_more: bool = dataclasses.field(init=False)  # Of the logits, than a plain draw.
    _fixed_fields: dict[str, Any] = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        self._fixed_fields = {
            "request_id": self.request_id,
            "index": self.index,
            "prompt_index": self.prompt_index,
            "finish_reason": None,
            "_count": 0,
            "_lists": {
                "token_ids": (self.tokens, self.prompt_len),
                "logprobs": (self.logprobs, 0),
                "sampling_logprobs": (self.sampling_logprobs, 0),
            },
        }
        if lists_top := self.params.logprobs is not None:
            self._fixed_fields["_lists"]["top_logprobs"] = self.top_logprobs, 0
        if self.scores:
            self._fixed_fields["prompt_logprobs"] = self.scores.logprobs
            self._fixed_fields["top_prompt_logprobs"] = self.scores.top_logprobs
        self.wants_more = bool(lists_top or self.scores or self.constraint)

    @property
    def first_needed_row(self) -> int:
        """The first position whose logits it needs. Only what is before may come from a cache."""
        scores = self.scores
        return scores.first_row if scores and not scores.is_complete else len(self.tokens) - 1

    @property
    def context(self) -> tuple[str | None, bytes | None]:
        """What, besides its tokens, another must have in common with it to share its pages."""
        return self.params.cache_salt, self.encoder_input.digest if self.encoder_input else None

    def identity(self) -> tuple[Any, ...]:
        """What it was asked to do, in a form whose `repr` is the same in any process."""
        embeds = [(position, row.tobytes()) for position, row in self.embeds.items()]
        # Stops may have come from a set, whose order follows the process's hashes.
        params = dataclasses.replace(self.params, stop=sorted(self.params.stop), stop_token_ids=())
        prompt = self.tokens[: self.prompt_len], embeds, self.context
        targets = self.scores and self.scores.targets
        return prompt, targets, params, self.seed, sorted(self.stop_ids)

    def append(self, token: int, logprob: float, sampling_logprob: float) -> None:
        self.logprobs.append(logprob)
        self.sampling_logprobs.append(sampling_logprob)
        self.tokens.append(token)
        if token in self.stop_ids or len(self.tokens) >= self.max_len or self.params.stop:
            self._check_end()

    def repair(self) -> None:
        """Completes or undoes an `append` that was interrupted."""
        count = len(self.tokens) - self.prompt_len
        del self.logprobs[count:], self.sampling_logprobs[count:]
        if count and not self.finish_reason:
            self._check_end()

    def _check_end(self) -> None:
        if self.tokens[-1] in self.stop_ids or self._has_stop_string():
            self.finish_reason = "stop"
        elif len(self.tokens) >= self.max_len:
            self.finish_reason = "length"

    def _has_stop_string(self) -> bool:
        if not (self.text and self.params.stop):
            return False
        self.text.read(self.tokens, len(self.tokens), final=False)
        return self.text.has_stop

    def output(self) -> RequestOutput:
        """Takes constant time, except for the last: the output copies a list when it is read."""
        fields = self._fixed_fields.copy()
        fields["_count"] = len(self.logprobs)
        if self.finish_reason:
            fields["finish_reason"], fields["error"] = self.finish_reason, self.error
        if self.text:
            on_stop_token = self.finish_reason == "stop" and self.tokens[-1] in self.stop_ids
            end = len(self.tokens) - on_stop_token
            self.text.read(self.tokens, end, final=bool(self.finish_reason))
            pieces, count = self.text.pieces, self.text.num_pieces
            fields["_pieces"] = pieces, count
            fields["new_text"] = "".join(pieces[self.num_reported_pieces : count])
            self.num_reported_pieces = count
        output = _new(RequestOutput)
        _set(output, "__dict__", fields)
        return dataclasses.replace(output) if self.finish_reason else output


Inbox = dict[Continuation, None]  # Those that have grown since their reader last looked, in order.
_new, _set = object.__new__, object.__setattr__
