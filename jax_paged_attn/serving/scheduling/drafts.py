"""Prompt lookup: a guess that the text will go on as it did the last time that it got here."""

import sys

from jax_paged_attn.serving.scheduling.continuation import Continuation

_MATCH_LENGTHS = (4, 3, 2)


def propose(continuation: Continuation, most: int) -> list[int]:
    """Up to `most` tokens that followed the latest earlier match of the last few."""
    tokens = continuation.tokens
    # A character for each token lets `str` do the search. A collision only makes a poor guess.
    new_tokens = tokens[len(continuation.tokens_as_text) :]
    continuation.tokens_as_text += "".join(chr(token % sys.maxunicode) for token in new_tokens)
    tokens_as_text = continuation.tokens_as_text
    for length in _MATCH_LENGTHS:
        if (at := tokens_as_text.rfind(tokens_as_text[-length:], 0, -1)) >= 0:
            following = tokens[at + length : at + length + most]
            return (following * most)[:most]  # A match near the end is a loop, so go round again.
    return []
