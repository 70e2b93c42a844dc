"""How a Hugging Face config becomes a `DecoderConfig`, and what in one is refused."""

import json
import re
import warnings
from pathlib import Path
from typing import Any

from jax_paged_attn.models import hub
from jax_paged_attn.models.config import DecoderConfig, Origin
from jax_paged_attn.models.families import gemma, llama, qwen3_5
from jax_paged_attn.models.families.common import SUPPORTED, TOKEN_IDS, Settings, check_settings
from jax_paged_attn.models.files import GENERATION_CONFIG

FAMILIES = llama.FAMILIES | gemma.FAMILIES | qwen3_5.FAMILIES
# A multimodal model's type is its text tower's, without the suffix.
_MODEL_TYPES = sorted({*FAMILIES, *(name.removesuffix("_text") for name in FAMILIES)})
# Wrappers rename a class freely, as to FSDPLlamaForCausalLM, but they keep its task.
_OTHER_TASK = re.compile(r"For(?!CausalLM|ConditionalGeneration)[A-Z]")


def decoder_config(folder: Path) -> DecoderConfig:
    return described(folder)[0]


def described(folder: Path) -> tuple[DecoderConfig, Origin]:
    """The architecture in a folder's config.json, and what saving it again needs besides."""
    settings, generation = _settings(folder), folder / GENERATION_CONFIG
    kept = "model_type", "rope_parameters", "max_position_embeddings", *TOKEN_IDS
    return FAMILIES[settings["model_type"]].read(settings), Origin(
        json.dumps({name: settings.get(name) for name in kept}, sort_keys=True),
        generation.read_bytes() if generation.exists() else None,
    )


def model_type(config: DecoderConfig, origin: Origin | None) -> str:
    """The family that a model was loaded from, or else the nearest to its config."""
    if origin is not None:
        return json.loads(origin.settings)["model_type"]
    kinds = [config._attention(i) for i in range(config.num_layers)]
    if any(getattr(kind, "output_gate", True) for kind in kinds):  # A recurrent layer has one.
        return "qwen3_5_text"
    if config.post_norms:
        return "gemma4_text" if config.layer_scales else "gemma3_text"
    if config.qk_norm:
        return "qwen3"
    if config.qkv_bias and not config.out_bias:
        return "qwen2"
    return "mistral" if any(kind.sliding_window for kind in kinds) else "llama"


def read_settings(folder: Path) -> dict[str, Any]:
    """Reads config.json with transformers, which knows each family's defaults and older forms."""
    path = folder / "config.json"
    auto, errors = hub.require("transformers").AutoConfig, hub.require("huggingface_hub.errors")
    try:
        return auto.from_pretrained(folder, trust_remote_code=False).to_dict()
    except (errors.StrictDataclassError, ArithmeticError, AttributeError, KeyError) as error:
        raise ValueError(f"transformers refuses {path}: {hub.one_line(error)}") from error


def _settings(folder: Path) -> dict[str, Any]:
    _check_model(hub.read_json(folder / "config.json"))  # Before transformers looks for its class.
    config = read_settings(folder)
    _check_family(config)  # It may have chosen another.
    return config if config["model_type"] in FAMILIES else _text_tower(config)


def _check_family(config: Settings) -> None:
    if (family := config.get("model_type")) not in _MODEL_TYPES:
        raise NotImplementedError(
            f"model_type {family!r} is not supported; these are: {', '.join(_MODEL_TYPES)}"
            + "; load_whisper loads this one" * (family == "whisper")
        )


def _check_model(config: Settings) -> None:
    _check_family(config)
    if _OTHER_TASK.search(str(config.get("architectures"))):
        raise NotImplementedError(
            f"architectures {config['architectures']} is not supported; a causal language model is"
        )
    if config.get("auto_map"):
        warnings.warn(
            f"the code in the config's auto_map is not run; the model is a plain "
            f"{config['model_type']}, as in transformers without trust_remote_code",
            stacklevel=1,
        )


def _text_tower(config: Settings) -> dict[str, Any]:
    """The text model's config, from that of a multimodal model.

    In transformers the LM head belongs to the outer model. So the outer config says whether it is
    tied, and Gemma 3's has no soft cap.
    """
    check_settings(config, SUPPORTED)
    text = dict(config["text_config"])
    check_settings(text, {"model_type": (config["model_type"] + "_text",)})
    if config["model_type"] == "gemma3" and (cap := text["final_logit_softcapping"]):
        warnings.warn(
            f"final_logit_softcapping={cap} is not applied, as in transformers' multimodal Gemma 3",
            stacklevel=1,
        )
        text["final_logit_softcapping"] = None
    tied = config.get("tie_word_embeddings", text["tie_word_embeddings"])
    tokens = {name: config[name] for name in TOKEN_IDS if config.get(name) is not None}
    return text | tokens | {"tie_word_embeddings": tied}
