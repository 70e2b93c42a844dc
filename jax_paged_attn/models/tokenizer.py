"""A checkpoint's tokenizer, and the tokens that end its answers."""

from typing import Any

from jax_paged_attn import _checks
from jax_paged_attn.models import hub

_VOCABULARIES = "tokenizer.json", "tokenizer.model", "vocab.json"
_FILES = "*config.json", "tokenizer*", "*tokens*.json", "vocab.json", "merges.txt", "*.jinja"


def load_tokenizer(name_or_folder: hub.ModelName, *, revision: str | None = None) -> Any:
    """The model's transformers tokenizer."""
    folder = hub.fetch(name_or_folder, *_FILES, revision=revision)
    # Without these transformers may build an empty tokenizer, and say nothing.
    if not any((folder / name).exists() for name in _VOCABULARIES):
        raise FileNotFoundError(f"{name_or_folder} has no tokenizer.json; Engine takes token ids")
    auto = hub.require("transformers").AutoTokenizer
    return auto.from_pretrained(folder, trust_remote_code=False)


def read_eos_token_ids(
    name_or_folder: hub.ModelName, tokenizer: Any, *, revision: str | None = None
) -> list[int]:
    """Chat models list their end-of-turn tokens in the generation config."""
    names = "config.json", "generation_config.json"
    folder = hub.fetch(name_or_folder, *names, revision=revision)
    configs = [hub.read_json(folder / name) for name in names if (folder / name).exists()]
    configs += [config.get("text_config") or {} for config in configs]
    listed = [*(config.get("eos_token_id") for config in configs), tokenizer.eos_token_id]
    return sorted({token for ids in listed for token in _checks.id_set("eos_token_id", ids)})
