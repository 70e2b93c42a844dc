"""Conversations through a chat template, with no keyword ignored."""

import functools
import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jax_paged_attn.common import checks
from jax_paged_attn.models import hub
from jax_paged_attn.serving.request import check_unicode

# `apply_chat_template` names these, but only hands them to the template.
_FOR_THE_TEMPLATE = "tools", "documents"
# transformers' own tag, which jinja2 does not know. It has the scope of a `with`.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation\b")


def is_read(tokenizer: Any, options: Mapping[str, Any], name: str) -> bool:
    """Whether that keyword of `apply_chat_template` has an effect."""
    if name not in _FOR_THE_TEMPLATE:
        parameter = inspect.signature(tokenizer.apply_chat_template).parameters.get(name)
        if parameter and parameter.kind is not parameter.VAR_KEYWORD:
            return True
    return name in _variables(_template(tokenizer, options))


def render(tokenizer: Any, messages: Any, options: dict[str, Any]) -> Any:
    """A prompt for one conversation, or for each of several."""
    conversations = _conversations(messages)
    _check_options(tokenizer, options)
    has_roles = "role" in _template(tokenizer, options)
    for conversation in conversations:
        for message in conversation:
            if has_roles and "role" not in message:
                raise ValueError(f'messages must each have a "role", but one is {message!r:.80}')
    for text in jax.tree.leaves((conversations, options)):
        if isinstance(text, str):
            check_unicode("messages", text)
    options = {"add_generation_prompt": not options.get("continue_final_message")} | options
    return tokenizer.apply_chat_template(conversations, return_dict=False, **options)


def _conversations(messages: Any) -> Any:
    if isinstance(messages, Mapping):
        raise TypeError(
            f"messages must be a list of messages, but is one {type(messages).__name__}; "
            'pass [{"role": ..., "content": ...}]'
        )
    several = [messages] if _is_list_of(messages, Mapping) else messages
    if not (_is_list_of(several, Sequence) and all(_is_list_of(c, Mapping) for c in several)):
        raise ValueError(
            'messages must be a list of {"role": ..., "content": ...}, or a list of such '
            f"lists, and none may be empty; got {messages!r:.80}"
        )
    return several


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, Sequence) and bool(value) and all(isinstance(x, kind) for x in value)


def _check_options(tokenizer: Any, options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        is_absent = name in _FOR_THE_TEMPLATE and (value is None or value == [])
        if not is_absent and not is_read(tokenizer, options, name):
            raise TypeError(
                f"chat got the keyword {name!r}, which is no field of SamplingParams, and which "
                "this model's chat template does not read"
            )
    if "add_generation_prompt" in options:
        checks.flag("add_generation_prompt", options["add_generation_prompt"])
    if options.get("padding"):
        raise ValueError("padding would become part of each prompt; the engine needs none")
    if options.get("max_length") is not None and not options.get("truncation"):
        raise TypeError(
            "max_length only cuts the prompt, with truncation=True; max_tokens limits the answer"
        )


def _template(tokenizer: Any, options: Mapping[str, Any]) -> str:
    return tokenizer.get_chat_template(options.get("chat_template"), options.get("tools"))


@functools.lru_cache(maxsize=16)
def _variables(template: str) -> set[str]:
    """Those that it takes from outside."""
    environment = hub.require("jinja2").Environment(extensions=["jinja2.ext.loopcontrols"])
    parsed = environment.parse(_GENERATION_TAG.sub(r"\1with", template))
    return hub.require("jinja2.meta").find_undeclared_variables(parsed)
