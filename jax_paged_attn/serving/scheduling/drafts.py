"""Prompt lookup: a guess that the text will go on as it did the last time that it got here."""

import sys

from jax_paged_attn.serving.scheduling.generation import Generation

_MATCH_LENGTHS = (4, 3, 2)


def propose(generation: Generation, most: int) -> list[int]:
    """Up to `most` tokens that followed the latest earlier match of the last few."""
    tokens = generation.tokens
    # A character for each token lets `str` do the search. A collision only makes a poor guess.
    unspelled = tokens[len(generation.spelled) :]
    generation.spelled += "".join(chr(token % sys.maxunicode) for token in unspelled)
    spelled = generation.spelled
    for length in _MATCH_LENGTHS:
        if (at := spelled.rfind(spelled[-length:], 0, -1)) >= 0:
            following = tokens[at + length : at + length + most]
            return (following * most)[:most]  # A match near the end is a loop, so go round again.
    return []
