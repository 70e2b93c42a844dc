"""Which tokens a request may draw next, and how their logits change. No device code.

A set of tokens is an array of bytes with a bit for each token, lowest first.
"""

import collections
import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_paged_attn.serving.logits.grammar import Grammar
from jax_paged_attn.serving.request import SamplingParams, fields_in_use


class Offsets(NamedTuple):
    """What to add to the logits of some tokens, each of which is listed once."""

    tokens: np.ndarray
    values: np.ndarray


class Rule(NamedTuple):
    """For one draw, in the order in which they apply."""

    bias: Offsets
    seen: np.ndarray  # The set that `repetition_penalty` lowers.
    penalties: Offsets  # For presence and frequency.
    allowed: np.ndarray


_NO_OFFSETS = Offsets(np.zeros(0, np.int32), np.zeros(0, np.float32))


def token_set(tokens: Iterable[int], vocab: int) -> np.ndarray:
    members = np.zeros(vocab, bool)
    members[list(tokens)] = True
    return np.packbits(members, bitorder="little")


class Constraint:
    """What a request's parameters ask of all its draws. It does not change."""

    def __init__(
        self, params: SamplingParams, stop_ids: Collection[int], vocab: int, grammar: Grammar | None
    ) -> None:
        self.params, self.stop_ids, self.vocab, self.grammar = params, stop_ids, vocab, grammar
        bias = params.logit_bias or {}
        finite = {token: x for token, x in bias.items() if x > -math.inf}
        self.bias = Offsets(np.array([*finite], np.int32), np.array([*finite.values()], np.float32))
        listed, every = params.allowed_token_ids, np.packbits(np.ones(vocab, bool), None, "little")
        banned = token_set(bias.keys() - finite.keys(), vocab)
        self.allowed = (every if listed is None else token_set(listed, vocab)) & ~banned
        self.stops = token_set((token for token in stop_ids if 0 <= token < vocab), vocab)

    def start(self, tokens: list[int], prompt_len: int) -> "ConstraintState":
        return ConstraintState(self, tokens, prompt_len)


class ConstraintState:
    """How far one continuation has come. It follows `tokens`, which only grows."""

    def __init__(self, constraint: Constraint, tokens: list[int], prompt_len: int) -> None:
        self._constraint, self._params = constraint, constraint.params
        self._tokens, self._prompt_len, self._num_read = tokens, prompt_len, prompt_len
        prompt = tokens[:prompt_len] if self._params.repetition_penalty != 1 else ()
        self._seen, self._counts = token_set(prompt, constraint.vocab), collections.Counter[int]()
        self._matcher: Any = constraint.grammar and constraint.grammar.matcher()

    @property
    def is_broken(self) -> bool:
        """Whether the grammar has passed one of its limits for good, perhaps by a mere draft."""
        return bool(self._matcher and self._matcher.is_error())

    def rules(self, drafts: Sequence[int] = ()) -> list[Rule]:
        """For the next token, and for the one after each draft, as far as there can be a token."""
        for token in self._tokens[self._num_read :]:
            self._read(token, self._seen, self._counts)
        self._num_read = len(self._tokens)
        count, seen, counts = self._num_read - self._prompt_len, self._seen, self._counts
        rules, guessed = list[Rule](), 0
        while (allowed := self._allowed(count + guessed)).any():
            rules.append(Rule(self._constraint.bias, seen, self._penalties(counts), allowed))
            if guessed == len(drafts) or not self._goes_on(drafts[guessed], allowed):
                break
            seen, counts = seen.copy(), counts.copy()
            self._read(drafts[guessed], seen, counts)
            guessed += 1
        if guessed and self._matcher:
            self._matcher.rollback(guessed)
        return rules

    def why_no_token(self) -> str | None:
        """After `rules` has given none. None means that the text is a whole match."""
        count = self._num_read - self._prompt_len
        if self.is_broken:
            return f"its grammar failed after {count} tokens: {self._matcher.get_error().strip()}"
        if self._matcher and self._matcher.is_accepting() and count >= self._params.min_tokens:
            return None
        names = "logit_bias", "allowed_token_ids", "min_tokens", "regex", "json_schema"
        given = " and ".join(fields_in_use(self._params, names))
        return f"no token is allowed after {count} tokens, under its {given}"

    def _read(self, token: int, seen: np.ndarray, counts: collections.Counter[int]) -> None:
        seen[token // 8] |= 1 << token % 8
        if self._params.presence_penalty or self._params.frequency_penalty:
            counts[token] += 1
        if self._matcher:
            self._matcher.consume_token(token)

    def _goes_on(self, token: int, allowed: np.ndarray) -> bool:
        return bool(allowed[token // 8] >> token % 8 & 1) and token not in self._constraint.stop_ids

    def _allowed(self, count: int) -> np.ndarray:
        """After `count` new tokens."""
        constraint = self._constraint
        allowed, may_stop = constraint.allowed, count >= self._params.min_tokens
        if constraint.grammar:
            allowed = allowed & constraint.grammar.next_tokens(self._matcher)
            may_stop &= not self.is_broken and self._matcher.is_accepting()
        stops = constraint.stops
        return allowed | (stops & constraint.allowed) if may_stop else allowed & ~stops

    def _penalties(self, counts: collections.Counter[int]) -> Offsets:
        if not counts:
            return _NO_OFFSETS
        times, params = np.fromiter(counts.values(), np.float32), self._params
        values = -float(params.presence_penalty) - float(params.frequency_penalty) * times
        return Offsets(np.fromiter(counts, np.int32), values)
