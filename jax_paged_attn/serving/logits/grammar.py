"""A regex or a JSON schema, as the tokens that may come next. This needs the `grammar` extra."""

import functools
import json
from typing import Any

import numpy as np

from jax_paged_attn.serving.config.limits import MAX_SCHEMA_DEPTH

# With free whitespace a model can go on indenting for ever. This is how `json.dumps` writes.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_CACHED = 32


def _llguidance() -> Any:
    try:
        import llguidance.hf
    except ModuleNotFoundError as error:
        raise ImportError(
            f"regex and json_schema need {error.name}: install jax-paged-attn with its `grammar` "
            "extra"
        ) from error
    return llguidance


class Grammar:
    """A compiled grammar. It says nothing of stop tokens, which are each request's own."""

    def __init__(self, start: Any, ordinary: np.ndarray) -> None:
        self._start, self._ordinary = start, ordinary

    def matcher(self) -> Any:
        """An `llguidance.LLMatcher` that has read nothing."""
        return self._start.deep_copy()

    def next_tokens(self, matcher: Any) -> np.ndarray:
        """A bit for each token, lowest first. A matcher that has failed allows none."""
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)[: len(self._ordinary)]
        return np.zeros_like(bits) if matcher.is_error() else bits & self._ordinary


class GrammarCompiler:
    """For one tokenizer, which takes about a second to index. It keeps the latest grammars."""

    def __init__(self, tokenizer: Any, vocab: int) -> None:
        """`vocab` is the model's, which may be padded past the tokenizer's."""
        self._library = library = _llguidance()
        self._tokenizer = library.hf.from_tokenizer(tokenizer, max(vocab, len(tokenizer)))
        ordinary = np.arange(vocab) < len(tokenizer)
        ordinary[[token for token in self._tokenizer.eos_tokens if token < vocab]] = False
        self._ordinary = np.packbits(ordinary, bitorder="little")
        self.compile = functools.lru_cache(_CACHED)(self._compile)

    def _compile(self, regex: str | None, json_schema: str | None) -> Grammar:
        """Of whichever is given. A `ValueError` has llguidance's reason."""
        kind = self._library.LLMatcher
        if json_schema is not None:
            _check_depth(json.loads(json_schema))
            source = kind.grammar_from_json_schema(json_schema, defaults=_JSON_STYLE)
        else:
            source = kind.grammar_from_regex(regex)
        limits = self._library.LLParserLimits(verbose_errors=False)
        matcher = kind(self._tokenizer, source, log_level=0, limits=limits)
        if (
            faults := [matcher.get_error()]
            if matcher.is_error()
            else matcher.get_grammar_warnings()
        ):
            raise ValueError(" ".join(faults[0].split())[:400])
        return Grammar(matcher, self._ordinary)


def _check_depth(schema: Any) -> None:
    """llguidance recurses through references, and a long chain would overflow its thread's stack.

    A chain follows each target at most once, so the sum of the references' depths bounds it.
    """
    depths: dict[str, int] = {}
    pending = [(schema, 1)]
    while pending:
        node, depth = pending.pop()
        if isinstance(node, list):
            pending += [(child, depth) for child in node]
        elif isinstance(node, dict):
            pending += [(child, depth + 1) for child in node.values()]
            if isinstance(target := node.get("$ref"), str):
                depths[target] = max(depths.get(target, 0), depth)
    if (total := sum(depths.values())) > MAX_SCHEMA_DEPTH:
        raise ValueError(
            f"its {len(depths)} targets of $ref could nest {total} levels deep, but the most is "
            f"{MAX_SCHEMA_DEPTH}"
        )
