"""A checkpoint's tokenizer, and the tokens that end its answers."""

from typing import Any

from jax_paged_attn.common import checks
from jax_paged_attn.models import hub

_VOCABULARIES = "tokenizer.json", "tokenizer.model", "vocab.json"
_FILES = "*config.json", "tokenizer*", "*tokens*.json", "vocab.json", "merges.txt", "*.jinja"


def load_tokenizer(name_or_folder: hub.ModelName, *, revision: str | None = None) -> Any:
    """The model's transformers tokenizer."""
    folder = hub.fetch(name_or_folder, *_FILES, revision=revision)
    found = [name for name in _VOCABULARIES if (folder / name).exists()]
    if not found:  # transformers may build an empty tokenizer, and say nothing.
        raise FileNotFoundError(
            f"{name_or_folder} has no tokenizer.json: save the model's tokenizer there, or give "
            "token ids to an Engine"
        )
    transformers = hub.require("transformers")
    utils = transformers.utils
    if found == ["tokenizer.model"] and not (
        utils.is_sentencepiece_available() and utils.is_protobuf_available()
    ):
        raise ImportError(
            f"{name_or_folder} has tokenizer.model but no tokenizer.json: to read it, "
            "pip install sentencepiece protobuf"
        )
    try:
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (ValueError, KeyError) as error:
        raise ValueError(
            f"transformers cannot make a tokenizer of {folder / found[0]}: {hub.one_line(error)}"
        ) from error


def read_eos_token_ids(
    name_or_folder: hub.ModelName, tokenizer: Any, *, revision: str | None = None
) -> list[int]:
    """The ids that end an answer, from the configs and the tokenizer.

    Chat models list their end-of-turn tokens in the generation config.
    """
    names = "config.json", "generation_config.json"
    folder = hub.fetch(name_or_folder, *names, revision=revision)
    configs = [hub.read_json(folder / name) for name in names if (folder / name).exists()]
    configs += [config.get("text_config") or {} for config in configs]
    listed = [*(config.get("eos_token_id") for config in configs), tokenizer.eos_token_id]
    return sorted({token for ids in listed for token in checks.id_set("eos_token_id", ids)})


def read_generation_config(
    name_or_folder: hub.ModelName, *, revision: str | None = None
) -> dict[str, Any]:
    """Empty if the checkpoint has none."""
    name = "generation_config.json"
    path = hub.fetch(name_or_folder, "config.json", name, revision=revision) / name
    return hub.read_json(path) if path.exists() else {}
