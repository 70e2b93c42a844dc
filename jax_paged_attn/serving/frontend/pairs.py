"""The contexts and continuations of `score`, as pairs of token ids."""

from collections.abc import Mapping
from typing import Any

from jax_paged_attn.serving.frontend.prompts import encode, listed
from jax_paged_attn.serving.request import check_unicode


def paired(contexts: Any, continuations: Any) -> list[tuple[Any, Any]]:
    """One of either goes with each of the other."""
    left, right = listed(contexts, "contexts"), listed(continuations, "continuations")
    if len(left) == 1 and right:
        left *= len(right)
    elif len(right) == 1 and left:
        right *= len(left)
    if len(left) != len(right):
        raise ValueError(
            f"there are {len(left)} contexts for {len(right)} continuations; give one for each, "
            "or one for all"
        )
    return list(zip(left, right, strict=True))


def encode_pairs(tokenizer: Any, contexts: Any, continuations: Any) -> tuple[list[Any], list[Any]]:
    """Two strings are encoded together, and cut where their tokens part from the context's own."""
    pairs = paired(*([x] if isinstance(x, str) else x for x in (contexts, continuations)))
    alone: dict[str, list[int]] = {}
    left, right = [], []
    for i, (context, continuation) in enumerate(pairs):
        for name, x in (f"contexts[{i}]", context), (f"continuations[{i}]", continuation):
            if isinstance(x, str):
                check_unicode(name, x)
            elif isinstance(x, Mapping):
                raise TypeError(f"{name} must be a string or token ids, got a {type(x).__name__}")
        text, bos = context, [tokenizer.bos_token_id] * (tokenizer.bos_token_id is not None)
        if isinstance(text, str):
            context = alone[text] = alone.get(text) or encode(tokenizer, text)[0]
        if isinstance(continuation, str) and isinstance(text, str) and continuation:
            (whole,) = encode(tokenizer, text + continuation)
            shared = enumerate(zip(context, whole, strict=False))
            cut = next((at for at, (a, b) in shared if a != b), len(context))
            context, continuation = whole[:cut], whole[cut:]
        elif isinstance(continuation, str):
            continuation = tokenizer.encode(continuation, add_special_tokens=False)
        left.append(context or bos if isinstance(text, str) else context)
        right.append(continuation)
    return left, right
