"""Keyword arguments: showing those behind `**options`, and answering a wrong one with a hint."""

import dataclasses
import difflib
import functools
import inspect
import textwrap
import typing
from collections.abc import Callable, Collection
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

# What FlashAttention, FlashInfer, vLLM, SGLang, PyTorch and JAX call our arguments.
_OTHER_SPELLINGS = {
    "scale": ("softmax_scale", "sm_scale", "scaling"),
    "is_causal": ("causal",),
    "sliding_window": ("window", "sliding_window_size", "per_layer_sliding_window"),
    "local_window_size": ("window_size", "window_left"),
    "logits_soft_cap": ("softcap", "soft_cap", "logit_cap", "attn_logits_soft_cap"),
    "sinks": ("s_aux", "learnable_sink", "attention_sink"),
    "mask": ("attn_mask", "attention_mask", "custom_mask"),
    "bias": ("attn_bias",),
    "q_scale": ("q_descale",),
    "dropout_rate": ("dropout_p", "dropout"),
    "return_lse": ("return_softmax_lse", "return_residual", "return_residuals"),
    "implementation": ("backend",),
}


@dataclasses.dataclass(frozen=True)
class Keyword:
    """What `help` shows of a `TypedDict`'s key, given as `Annotated[type, Keyword(...)]`."""

    doc: str = ""
    default: Any = dataclasses.field(default=None, kw_only=True)


def declared_in(typed_dict: type) -> dict[str, tuple[Any, Any]]:
    """Each key's type and its `Keyword`."""
    found = {}
    for name, hint in typing.get_type_hints(typed_dict, include_extras=True).items():
        is_annotated = typing.get_origin(hint) is typing.Annotated
        found[name] = typing.get_args(hint) if is_annotated else (hint, Keyword())
    return found


def shows_options(function: Function) -> Function:
    """Spells out `**options: Unpack[...]` for `inspect.signature` and `help`.

    Type checkers read the `TypedDict` themselves. The function's behaviour does not change.
    """
    signature = inspect.signature(function)
    *named, options = signature.parameters.values()
    declared = declared_in(*typing.get_args(options.annotation))
    declared = {name: x for name, x in declared.items() if name not in signature.parameters}
    named += [
        inspect.Parameter(name, options.KEYWORD_ONLY, default=keyword.default, annotation=kind)
        for name, (kind, keyword) in declared.items()
    ]
    function.__signature__ = signature.replace(parameters=named)  # type: ignore[attr-defined]
    entries = [
        textwrap.fill(
            f"{name}: {keyword.doc}", 96, initial_indent=" " * 4, subsequent_indent=" " * 8
        )
        for name, (_, keyword) in declared.items()
        if keyword.doc
    ]
    if function.__doc__:
        function.__doc__ = "\n".join([inspect.cleandoc(function.__doc__), "", "Options:", *entries])
    return function


def did_you_mean(name: str, known: Collection[str]) -> str:
    """The end of an error about an unknown keyword; empty if none of `known` is like it."""
    for ours, others in _OTHER_SPELLINGS.items():
        if name in others and ours in known:
            return f"; did you mean {ours}?"
        if name in others:
            return f"; this package calls it {ours}, but does not take it here"
    close = difflib.get_close_matches(name, known, 1, 0.5)
    return f"; did you mean {close[0]}?" if close else ""


def suggests_keywords(function: Function) -> Function:
    """Refuses a keyword that the signature lacks as Python would, and names the likely one."""
    known = tuple(inspect.signature(function).parameters)

    @functools.wraps(function)
    def checked(*args: Any, **keywords: Any) -> Any:
        if unknown := [name for name in keywords if name not in known]:
            raise TypeError(
                f"{function.__qualname__}() got an unexpected keyword argument {unknown[0]!r}"
                f"{did_you_mean(unknown[0], known)}"
            )
        return function(*args, **keywords)

    return cast(Function, checked)
