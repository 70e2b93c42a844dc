"""From a request's parameters to its `Constraint`, or to the reason why it has no first token."""

import functools
from collections.abc import Collection
from typing import Any

import numpy as np

from jax_paged_attn.common import checks
from jax_paged_attn.serving.logits.constraint import Constraint
from jax_paged_attn.serving.logits.grammar import Grammar, GrammarCompiler
from jax_paged_attn.serving.request import CONSTRAINTS, SamplingParams, fields_in_use


class ConstraintMaker:
    """Requests in a row that ask for the same share one `Constraint`."""

    def __init__(self, tokenizer: Any, vocab: int) -> None:
        self._tokenizer, self._vocab = tokenizer, vocab
        self._latest: tuple[Any, Constraint] | None = None

    def make(
        self, name: str, params: SamplingParams, stop_ids: Collection[int]
    ) -> Constraint | None:
        if not fields_in_use(params, CONSTRAINTS):
            return None
        asked = [getattr(params, field) for field in CONSTRAINTS], stop_ids
        if self._latest is None or self._latest[0] != asked:
            self._latest = asked, self._checked(name, params, stop_ids)
        return self._latest[1]

    def _checked(self, name: str, params: SamplingParams, stop_ids: Collection[int]) -> Constraint:
        for field in "logit_bias", "allowed_token_ids":
            ids = np.array(list(getattr(params, field) or ()))
            checks.below(f"{field} of {name}", ids, self._vocab, "the model's tokens")
        constraint = Constraint(params, stop_ids, self._vocab, self._grammar(name, params))
        if not (state := constraint.start([], 0)).rules():
            reason = state.why_no_token() or "its grammar allows only an empty text"
            raise ValueError(f"{name} cannot start: {reason}")
        return constraint

    def _grammar(self, name: str, params: SamplingParams) -> Grammar | None:
        if not (given := fields_in_use(params, ("regex", "json_schema"))):
            return None
        if self._tokenizer is None:
            raise ValueError(f"{name} has a {given[0]}, which needs Engine(tokenizer=...) or LLM")
        try:
            return self._compiler.compile(params.regex, params.json_schema)
        except ValueError as error:
            raise ValueError(f"the {given[0]} of {name} cannot be compiled: {error}") from None

    @functools.cached_property
    def _compiler(self) -> GrammarCompiler:
        return GrammarCompiler(self._tokenizer, self._vocab)
