"""`LLM`: a pretrained model, its tokenizer and an engine."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from jax_paged_attn.backends.selection import Implementation
from jax_paged_attn.models import from_pretrained, hub
from jax_paged_attn.serving.engine import Engine, Params
from jax_paged_attn.serving.request import RequestOutput

_TOKENIZER_FILES = (
    "*config.json",
    "tokenizer*",
    "*tokens*.json",
    "vocab.json",
    "merges.txt",
    "*.jinja",
)


class LLM:
    """Generates text. The first three arguments are `from_pretrained`'s; the rest are `Engine`'s.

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
        **engine_options: Any,
    ) -> None:
        self.model = from_pretrained(name_or_folder, dtype, implementation)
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
        self.engine = Engine(self.model, **engine_options)

    def generate(
        self,
        prompts: str | Sequence[str | Sequence[int]],
        params: Params = None,
        *,
        progress: bool = False,
    ) -> list[RequestOutput]:
        """Continues each prompt, a string or a list of token ids. No chat template is applied."""
        prompts = [prompts] if isinstance(prompts, str) else prompts
        ids = [self.tokenizer.encode(p) if isinstance(p, str) else p for p in prompts]
        outputs = self.engine.generate(ids, params, progress=progress)
        return [
            dataclasses.replace(output, text=self._continuation(list(prompt), output.token_ids))
            for prompt, output in zip(ids, outputs, strict=True)
        ]

    def _continuation(self, prompt: list[int], new: list[int]) -> str:
        """Decoded after the prompt, since some tokenizers drop the space before a first token."""
        before, whole, alone = (
            self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            for ids in (prompt, prompt + new, new)
        )
        return whole[len(before) :] if whole.startswith(before) else alone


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
