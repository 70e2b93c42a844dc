"""Conversations through a chat template, with no keyword ignored."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jax_paged_attn.common import checks
from jax_paged_attn.serving.frontend.template import takes_content_parts, variables
from jax_paged_attn.serving.request import check_unicode

# `apply_chat_template` names these, but only hands them to the template.
_FOR_THE_TEMPLATE = "tools", "documents"


def is_read(tokenizer: Any, options: Mapping[str, Any], name: str) -> bool:
    """Whether that keyword of `apply_chat_template` has an effect."""
    if name not in _FOR_THE_TEMPLATE:
        parameter = inspect.signature(tokenizer.apply_chat_template).parameters.get(name)
        if parameter and parameter.kind is not parameter.VAR_KEYWORD:
            return True
    return name in variables(_template(tokenizer, options))


def render(tokenizer: Any, messages: Any, options: dict[str, Any]) -> Any:
    """A prompt for one conversation, or for each of several."""
    conversations = _conversations(messages)
    _check_options(tokenizer, options)
    template = _template(tokenizer, options)
    conversations = [[_checked(message, template) for message in c] for c in conversations]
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
    several = [messages] if _is_conversation(messages) else messages
    if not (isinstance(several, Sequence) and several and all(map(_is_conversation, several))):
        raise ValueError(
            'messages must be a list of {"role": ..., "content": ...}, or a list of such '
            f"lists, and none may be empty; got {messages!r:.80}"
        )
    return several


def _is_conversation(value: Any) -> bool:
    """A message may also be an object, such as a client library's."""
    is_list = isinstance(value, Sequence) and bool(value)
    return is_list and all(isinstance(x, Mapping) or hasattr(x, "role") for x in value)


def _checked(message: Any, template: str) -> Any:
    """jinja2 renders a missing field as nothing, and a list as its `repr`."""
    if not isinstance(message, Mapping):
        return message
    if "role" in template and "role" not in message:
        raise ValueError(f'messages must each have a "role", but one is {message!r:.80}')
    content, needs_text = message.get("content"), message.get("role") in ("user", "system")
    if "content" in template and needs_text and content is None:
        raise ValueError(f'a user or system message needs a "content", but one is {message!r:.80}')
    parts = content if isinstance(content, list | tuple) else ()
    types = {part.get("type") if isinstance(part, Mapping) else None for part in parts}
    if not parts or takes_content_parts(template):
        return message
    if types == {"text"}:
        return {**message, "content": "\n".join(part["text"] for part in parts)}
    if needs_text and None not in types:
        raise ValueError(f"this model's chat template takes only text, but got {content!r:.80}")
    return message


def _check_options(tokenizer: Any, options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        is_absent = name in _FOR_THE_TEMPLATE and (value is None or value in ([], ()))
        if not is_absent and not is_read(tokenizer, options, name):
            raise TypeError(
                f"chat got the keyword {name!r}, which is no field of SamplingParams, and which "
                "this model's chat template does not read"
            )
    if "add_generation_prompt" in options:
        checks.loose_flag("add_generation_prompt", options["add_generation_prompt"])
    if options.get("padding"):
        raise ValueError("padding would become part of each prompt; the engine needs none")
    if options.get("max_length") is not None and not options.get("truncation"):
        raise TypeError(
            "max_length only cuts the prompt, with truncation=True; max_tokens limits the answer"
        )


def _template(tokenizer: Any, options: Mapping[str, Any]) -> str:
    return tokenizer.get_chat_template(options.get("chat_template"), options.get("tools"))
