"""What callers give as prompts, and what they give by mistake."""

import functools
import numbers
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from jax_paged_attn.serving.request import Prompt, check_unicode


def listed(prompts: Any, name: str = "prompts") -> list[Any]:
    """Refuses whatever would iterate over something other than prompts, or in no order."""
    kind, wanted = type(prompts).__name__, f"{name} must be a list of {name}"
    if isinstance(prompts, Mapping):
        _refuse_mapping(name, prompts)
    if isinstance(prompts, Prompt):
        raise TypeError(f"{wanted}, but is one Prompt; pass [prompt]")
    if hasattr(prompts, "columns"):
        raise TypeError(f"{name} is a {kind}, which iterates over its column names; pass a column")
    is_misread = isinstance(prompts, set | frozenset | str | bytes | bytearray)
    if is_misread or not isinstance(prompts, Iterable):
        raise TypeError(f"{wanted}, got the {kind} {prompts!r:.60}")
    each = list(prompts)
    if each and (isinstance(each[0], numbers.Number) or getattr(each[0], "shape", None) == ()):
        raise TypeError(f"{wanted}, but is one list of token ids; pass [token_ids]")
    return each


def check_is_tokens(name: str, prompt: Any) -> None:
    if isinstance(prompt, str):
        raise TypeError(f"{name} is text, but an Engine takes token ids; encode it, or use LLM")
    if isinstance(prompt, Mapping):
        _refuse_mapping(name, prompt)


def _refuse_mapping(name: str, given: Mapping[Any, Any]) -> None:
    keys = ", ".join(map(repr, given))
    if "input_ids" in given:
        remedy = 'pass its "input_ids", without padding, as a list of prompts'
    elif "role" in given:
        remedy = "a conversation goes to LLM.chat"
    else:
        remedy = "pass the text or the token ids themselves"
    raise TypeError(f"{name} is a {type(given).__name__} with the keys {keys:.80}; {remedy}")


def encode(tokenizer: Any, prompts: Any) -> list[Any]:
    """Token ids for each of `LLM.generate`'s prompts."""
    each = listed([prompts] if isinstance(prompts, str) or _vllm_key(prompts) else prompts)
    # Before Python 3.12 a comprehension has a frame of its own, which would misplace a warning.
    names = (f"prompts[{i}]" for i in range(len(each)))
    return list(map(functools.partial(_encode_one, tokenizer), names, each))


def _vllm_key(prompt: Any) -> str | None:
    """vLLM takes a prompt as a dict with one of these."""
    is_single = isinstance(prompt, Mapping) and len(prompt) == 1
    return next(
        (key for key in ("prompt", "prompt_token_ids") if is_single and key in prompt), None
    )


def _encode_one(tokenizer: Any, name: str, prompt: Any) -> Any:
    prompt = prompt[key] if (key := _vllm_key(prompt)) else prompt
    two_bos = [tokenizer.bos_token_id] * 2
    if not isinstance(prompt, str):
        is_vector = isinstance(prompt, list | tuple) or getattr(prompt, "ndim", None) == 1
        if is_vector and [x for x in prompt[:2] if not getattr(x, "ndim", 0)] == two_bos:
            warnings.warn(
                f"{name} starts with two BOS tokens, which harms most models; encode a rendered "
                "chat template with add_special_tokens=False",
                stacklevel=5,
            )
        return prompt
    check_unicode(name, prompt)
    ids = tokenizer.encode(prompt)
    # A rendered chat template spells its own BOS, and the tokenizer has added another.
    if ids[:2] == two_bos and len(tokenizer.encode(prompt, add_special_tokens=False)) < len(ids):
        return ids[1:]
    return ids
