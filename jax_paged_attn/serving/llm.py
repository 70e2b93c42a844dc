"""`LLM`: a pretrained model, its tokenizer and an engine."""

import dataclasses
import inspect
import threading
import weakref
from collections.abc import Generator, Mapping, Sequence
from typing import Any

import jax
from flax import nnx
from jax.typing import DTypeLike

from jax_paged_attn.backends.selection import Implementation
from jax_paged_attn.common import checks
from jax_paged_attn.models import from_pretrained, hub
from jax_paged_attn.models.checkpoint import abstract_model
from jax_paged_attn.models.tokenizer import (
    load_tokenizer,
    read_eos_token_ids,
    read_generation_config,
)
from jax_paged_attn.serving.config.options import EngineOptions
from jax_paged_attn.serving.config.sizing import page_size_of
from jax_paged_attn.serving.defaults import sampling_params_of
from jax_paged_attn.serving.engine import Engine, Params, Tokens
from jax_paged_attn.serving.frontend import chat
from jax_paged_attn.serving.frontend.pairs import encode_pairs
from jax_paged_attn.serving.frontend.prompts import encode
from jax_paged_attn.serving.model import abstract_forward
from jax_paged_attn.serving.request import RequestOutput, SamplingParams, Score

Conversation = Sequence[Mapping[str, Any]]
Prompts = str | Mapping[str, Any] | Sequence[str | Mapping[str, Any] | Tokens]
Texts = str | Sequence[str | Tokens]

_SAMPLING_FIELDS = frozenset(field.name for field in dataclasses.fields(SamplingParams))


class LLM:
    """Generates text. The named arguments are `from_pretrained`'s; the rest are `Engine`'s.

    Each method takes the fields of `SamplingParams` as keywords, which replace those of `params`.
    vLLM's spellings work too: `sampling_params` for `params`, and `use_tqdm` for `progress`.

    Attributes:
        model: The `Decoder`. If another is assigned, the next call serves that.
        tokenizer: The model's transformers tokenizer.
        engine: The `Engine`.
    """

    def __init__(
        self,
        name_or_folder: hub.ModelName,
        dtype: DTypeLike | None = None,
        implementation: Implementation = None,
        mesh: jax.sharding.Mesh | None = None,
        *,
        head_axis: str = "model",
        revision: str | None = None,
        **engine_options: Any,
    ) -> None:
        source = name_or_folder, dtype, implementation, mesh
        options = _with_defaults(engine_options)
        shapes = abstract_model(*source, head_axis=head_axis, revision=revision)
        options["eos_token_ids"] = EngineOptions(model=shapes, **options).eos_token_ids
        abstract_forward(*nnx.split(shapes), page_size_of(options["page_size"]))
        self.tokenizer = options["tokenizer"] = load_tokenizer(name_or_folder, revision=revision)
        if "eos_token_ids" not in engine_options:
            eos = read_eos_token_ids(name_or_folder, self.tokenizer, revision=revision)
            options["eos_token_ids"] = eos
        self.model = from_pretrained(*source, head_axis=head_axis, revision=revision)
        self.engine = Engine(self.model, **options)
        self._served = weakref.ref(self.model)
        self._checkpoint = name_or_folder, revision
        self._encoding = threading.Lock()  # To encode, transformers first sets its truncation.

    def generate(
        self, prompts: Prompts, params: Params = None, *, progress: bool = False, **options: Any
    ) -> list[RequestOutput]:
        """Continues each prompt, a string or a list of token ids. No chat template is applied."""
        progress = _progress(progress, options)
        params = merged_params("generate", params, options)
        return self.engine.generate(self._encode(prompts), params, progress=progress)

    def stream(
        self, prompts: Prompts, params: Params = None, **options: Any
    ) -> Generator[RequestOutput, None, None]:
        """As `generate`, but yields an output whenever one grows. Print its `new_text`."""
        params = merged_params("stream", params, options)
        return self.engine.stream(self._encode(prompts), params)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        params: Params = None,
        *,
        progress: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> list[RequestOutput]:
        """Answers a conversation, or each of several, through the model's chat template.

        A conversation is a list of `{"role": ..., "content": ...}`. Keywords that the template or
        `apply_chat_template` reads, such as `tools`, go there, as do `chat_template_kwargs`.
        """
        progress = _progress(progress, options)
        prompts, ours = self._render(messages, chat_template_kwargs, options)
        return self.generate(prompts, params, progress=progress, **ours)

    def stream_chat(
        self,
        messages: Conversation | Sequence[Conversation],
        params: Params = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Generator[RequestOutput, None, None]:
        """`chat`, streamed."""
        prompts, ours = self._render(messages, chat_template_kwargs, options)
        return self.stream(prompts, params, **ours)

    def score(
        self, contexts: Texts, continuations: Texts, *, progress: bool = False
    ) -> list[Score]:
        """As `Engine.score`, for strings or token ids. One string goes with each of the others.

        Two strings are encoded as one text, and a token that spans both is the continuation's. An
        empty context stands for BOS.
        """
        return self.engine.score(*self._encode_pairs(contexts, continuations), progress=progress)

    def get_default_sampling_params(self) -> SamplingParams:
        """Those of the checkpoint's `generation_config.json`. They apply only where passed.

        As in transformers, they are greedy unless it has `do_sample`. They have no `max_tokens`
        unless it has `max_new_tokens`.
        """
        name, revision = self._checkpoint
        return sampling_params_of(read_generation_config(name, revision=revision))

    def _encode(self, prompts: Prompts) -> list[Tokens]:
        self._follow_model()
        with self._encoding:
            return encode(self.tokenizer, prompts)

    def _encode_pairs(self, contexts: Texts, continuations: Texts) -> tuple[list[Any], list[Any]]:
        self._follow_model()
        with self._encoding:
            return encode_pairs(self.tokenizer, contexts, continuations)

    def _follow_model(self) -> None:
        model = getattr(self, "model", None)
        if model is not None and model is not self._served():  # The caller has assigned another.
            self.engine._replace_model(model)
            self._served = weakref.ref(model)

    def _render(
        self, messages: Any, template_kwargs: Any, options: dict[str, Any]
    ) -> tuple[Any, dict[str, Any]]:
        """The prompts, and those of `options` that are for sampling."""
        template_kwargs = {} if template_kwargs is None else template_kwargs
        checks.instance("chat_template_kwargs", template_kwargs, Mapping)
        every = {**options, **template_kwargs}
        ours = {
            name: options.pop(name)
            for name in options.keys() & {*_SAMPLING_FIELDS, "sampling_params"}
            if name in template_kwargs or not chat.is_read(self.tokenizer, every, name)
        }
        if twice := options.keys() & template_kwargs.keys():
            raise TypeError(f"{min(twice)} is given both as a keyword and in chat_template_kwargs")
        with self._encoding:
            return chat.render(self.tokenizer, messages, {**options, **template_kwargs}), ours


def _with_defaults(given: dict[str, Any]) -> dict[str, Any]:
    _, *keywords = inspect.signature(Engine).parameters.values()
    defaults = {keyword.name: keyword.default for keyword in keywords}
    known = [name for name in defaults if name != "tokenizer"]
    if unknown := given.keys() - known:
        raise TypeError(
            f"LLM got the unexpected keyword {min(unknown)!r}; its engine takes {', '.join(known)}"
        )
    return defaults | given


def _progress(progress: bool, options: dict[str, Any]) -> bool:
    return checks.loose_flag("progress", progress) | checks.loose_flag(
        "use_tqdm", options.pop("use_tqdm", False)
    )


def merged_params(method: str, params: Any, options: dict[str, Any]) -> Params:
    """`params` or its vLLM spelling, with the fields that were given as keywords."""
    if (alias := options.pop("sampling_params", None)) is not None:
        if params is not None:
            raise TypeError("params and sampling_params are one argument, but both are given")
        params = alias
    if unknown := options.keys() - _SAMPLING_FIELDS:
        raise TypeError(
            f"{method} got the keyword {min(unknown)!r}, which is no field of SamplingParams"
        )

    def replaced(each: Any) -> SamplingParams:
        each = SamplingParams() if each is None else each
        checks.instance("params", each, SamplingParams)
        return dataclasses.replace(each, **options)

    if not options:
        return params
    return list(map(replaced, params)) if isinstance(params, list | tuple) else replaced(params)
