"""`LLM`: a pretrained model, its tokenizer and an engine."""

from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from jax_paged_attn.backends.selection import Implementation
from jax_paged_attn.models import from_pretrained, hub
from jax_paged_attn.serving.engine import Engine, Params, Tokens
from jax_paged_attn.serving.request import RequestOutput

_TOKENIZER_FILES = (
    "*config.json",
    "tokenizer*",
    "*tokens*.json",
    "vocab.json",
    "merges.txt",
    "*.jinja",
)

Conversation = Sequence[Mapping[str, Any]]


class LLM:
    """Generates text. The named arguments are `from_pretrained`'s; the rest are `Engine`'s.

    Attributes:
        model: The `Decoder`.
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
        **engine_options: Any,
    ) -> None:
        self.model = from_pretrained(
            name_or_folder, dtype, implementation, mesh, head_axis=head_axis
        )
        folder = hub.fetch(name_or_folder, *_TOKENIZER_FILES)
        # Without these transformers may build an empty tokenizer, and say nothing.
        if not any(
            (folder / f).exists() for f in ("tokenizer.json", "tokenizer.model", "vocab.json")
        ):
            raise FileNotFoundError(
                f"{name_or_folder} has no tokenizer.json; Engine takes token ids"
            )
        auto = hub.require("transformers").AutoTokenizer
        self.tokenizer = auto.from_pretrained(folder, trust_remote_code=False)
        engine_options.setdefault("eos_token_ids", _eos_token_ids(folder, self.tokenizer))
        self.engine = Engine(self.model, tokenizer=self.tokenizer, **engine_options)

    def generate(
        self,
        prompts: str | Sequence[str | Tokens],
        params: Params = None,
        *,
        progress: bool = False,
    ) -> list[RequestOutput]:
        """Continues each prompt, a string or a list of token ids. No chat template is applied."""
        return self.engine.generate(self._encode(prompts), params, progress=progress)

    def stream(
        self, prompts: str | Sequence[str | Tokens], params: Params = None
    ) -> Generator[RequestOutput, None, None]:
        """As `generate`, but yields an output whenever one grows. Print its `new_text`."""
        return self.engine.stream(self._encode(prompts), params)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        params: Params = None,
        *,
        progress: bool = False,
        **template_options: Any,
    ) -> list[RequestOutput]:
        """Answers a conversation, or each of several, through the model's chat template.

        A conversation is a list of `{"role": ..., "content": ...}`. Other keywords, such as
        `tools`, go to the tokenizer's `apply_chat_template`.
        """
        return self.generate(self._render(messages, template_options), params, progress=progress)

    def stream_chat(
        self,
        messages: Conversation | Sequence[Conversation],
        params: Params = None,
        **template_options: Any,
    ) -> Generator[RequestOutput, None, None]:
        """`chat`, streamed."""
        return self.stream(self._render(messages, template_options), params)

    def _encode(self, prompts: str | Sequence[str | Tokens]) -> list[Tokens]:
        prompts = [prompts] if isinstance(prompts, str) else prompts
        return [self.tokenizer.encode(p) if isinstance(p, str) else p for p in prompts]

    def _render(self, messages: Any, options: dict[str, Any]) -> list[list[int]]:
        conversations = [messages] if messages and isinstance(messages[0], Mapping) else messages
        if not conversations or not all(c and isinstance(c[0], Mapping) for c in conversations):
            raise ValueError(
                'messages must be a list of {"role": ..., "content": ...}, or a list of such '
                f"lists, and none may be empty; got {messages!r:.80}"
            )
        options = {"add_generation_prompt": not options.get("continue_final_message")} | options
        return self.tokenizer.apply_chat_template(conversations, return_dict=False, **options)


def _eos_token_ids(folder: Path, tokenizer: Any) -> list[int]:
    """Chat models list their end-of-turn tokens in the generation config."""
    files = [folder / "config.json", folder / "generation_config.json"]
    listed = [hub.read_json(file).get("eos_token_id") for file in files if file.exists()]
    return [
        int(token)
        for ids in (*listed, tokenizer.eos_token_id)
        if ids is not None
        for token in np.atleast_1d(ids)
    ]
