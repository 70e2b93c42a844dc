"""How a Hugging Face config becomes a `DecoderConfig`, and what in one is refused."""

import dataclasses
import json
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jax_paged_attn.common import checks
from jax_paged_attn.models import hub
from jax_paged_attn.models.config import DecoderConfig, Origin
from jax_paged_attn.models.files import GENERATION_CONFIG
from jax_paged_attn.models.rope import context_length, scaled_rope

_FAMILIES = "llama", "mistral", "qwen2", "qwen3", "gemma3", "gemma3_text"
FULL, SLIDING = "full_attention", "sliding_attention"
TOKEN_IDS = "bos_token_id", "eos_token_id", "pad_token_id"
# Wrappers rename a class freely, as to FSDPLlamaForCausalLM, but they keep its task.
_OTHER_TASK = re.compile(r"For(?!CausalLM|ConditionalGeneration)[A-Z]")

# Settings that would change the model's mathematics, and the values of them that are implemented.
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "attn_logit_softcapping": (None,),  # transformers ignores it, so nothing could check it.
    "use_bidirectional_attention": (None, False),
    "quantization_config": (None,),
    "rope_interleaved": (None, False),
    "partial_rotary_factor": (None, 1),
    "dual_chunk_attention_config": (None,),
    "per_layer_config": (None, {}),
    "is_causal": (None, True),
}
_SILU = {"hidden_act": ("silu", "swish")}
_GELU = {"hidden_activation": ("gelu_pytorch_tanh",)}


def decoder_config(folder: Path) -> DecoderConfig:
    return described(folder)[0]


def described(folder: Path) -> tuple[DecoderConfig, Origin]:
    """The architecture in a folder's config.json, and what saving it again needs besides."""
    settings, generation = _settings(folder), folder / GENERATION_CONFIG
    config = _gemma(settings) if settings["model_type"] == "gemma3_text" else _llama(settings)
    kept = "model_type", "rope_parameters", "max_position_embeddings", *TOKEN_IDS
    return config, Origin(
        json.dumps({name: settings.get(name) for name in kept}, sort_keys=True),
        generation.read_bytes() if generation.exists() else None,
    )


def _settings(folder: Path) -> dict[str, Any]:
    """Reads config.json with transformers, which knows each family's defaults and older forms."""
    path = folder / "config.json"
    _check_model(hub.read_json(path))  # Before transformers looks for its class.
    auto, errors = hub.require("transformers").AutoConfig, hub.require("huggingface_hub.errors")
    try:
        config = auto.from_pretrained(folder, trust_remote_code=False).to_dict()
    except (errors.StrictDataclassError, ArithmeticError, AttributeError, KeyError) as error:
        raise ValueError(f"transformers refuses {path}: {hub.one_line(error)}") from error
    _check_family(config)  # It may have chosen another.
    return _text_tower(config) if config["model_type"] == "gemma3" else config


def _check_family(config: Mapping[str, Any]) -> None:
    if (family := config.get("model_type")) not in _FAMILIES:
        raise NotImplementedError(
            f"model_type {family!r} is not supported; these are: {', '.join(_FAMILIES)}"
        )


def _check_model(config: Mapping[str, Any]) -> None:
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


def _check_settings(settings: Mapping[str, Any], supported: Mapping[str, tuple[Any, ...]]) -> None:
    for name, values in supported.items():
        if (value := settings.get(name)) not in values:
            raise NotImplementedError(f"{name}={value!r} in the config is not supported")


def _text_tower(config: Mapping[str, Any]) -> dict[str, Any]:
    """The text model's config, from that of a multimodal Gemma 3.

    In transformers the LM head belongs to the outer model. So the outer config says whether it is
    tied, and it has no soft cap.
    """
    _check_settings(config, _SUPPORTED)
    text = config["text_config"]
    if cap := text["final_logit_softcapping"]:
        warnings.warn(
            f"final_logit_softcapping={cap} is not applied, as in transformers' multimodal Gemma 3",
            stacklevel=1,
        )
    tied = config.get("tie_word_embeddings", text["tie_word_embeddings"])
    tokens = {name: config[name] for name in TOKEN_IDS if config.get(name) is not None}
    return text | tokens | {"tie_word_embeddings": tied, "final_logit_softcapping": None}


def _llama(config: Mapping[str, Any]) -> DecoderConfig:
    """For Llama, and for Mistral, Qwen2 and Qwen3, which differ from it only in options."""
    _check_settings(config, _SILU)
    family, rope = config["model_type"], config["rope_parameters"]
    common = _common(config, rope)
    bias = family in ("llama", "qwen3") and bool(config["attention_bias"])
    return dataclasses.replace(
        common,
        max_position_embeddings=context_length(rope, common.max_position_embeddings),
        qkv_bias=bias or family == "qwen2",
        out_bias=bias,
        mlp_bias=family == "llama" and bool(config["mlp_bias"]),
        qk_norm=family == "qwen3",
    )


def _gemma(config: Mapping[str, Any]) -> DecoderConfig:
    """For Gemma 3, whose `max_position_embeddings` is already the length after RoPE's scaling."""
    _check_settings(config, _GELU)
    ropes = config["rope_parameters"]
    if "yarn" in (ropes[FULL]["rope_type"], ropes[SLIDING]["rope_type"]):
        raise NotImplementedError("rope_type 'yarn' in a Gemma 3 config is not supported")
    _check_settings(ropes[SLIDING], _SUPPORTED)
    common = _common(config, ropes[FULL])
    local = scaled_rope(common.head_dim, ropes[SLIDING], common.max_position_embeddings)
    scalar = checks.positive_number("query_pre_attn_scalar", config["query_pre_attn_scalar"])
    return dataclasses.replace(
        common,
        qkv_bias=bool(config["attention_bias"]),
        out_bias=bool(config["attention_bias"]),
        qk_norm=True,
        window_rope_frequencies=local.frequencies,
        attention_scale=scalar**-0.5,
        activation="gelu",
        post_norms=True,
        float32_norms=True,
        embed_scale=common.hidden_size**0.5,
        final_soft_cap=config["final_logit_softcapping"],
    )


def _common(config: Mapping[str, Any], rope: Mapping[str, Any]) -> DecoderConfig:
    for settings in config, rope:
        _check_settings(settings, _SUPPORTED)
    heads = checks.integer("num_attention_heads", config["num_attention_heads"])
    head_dim = checks.integer("head_dim", config.get("head_dim") or config["hidden_size"] // heads)
    scaled = scaled_rope(head_dim, rope, config["max_position_embeddings"])
    return DecoderConfig(
        vocab_size=config["vocab_size"],
        hidden_size=config["hidden_size"],
        intermediate_size=config["intermediate_size"],
        num_layers=config["num_hidden_layers"],
        num_heads=heads,
        num_kv_heads=config["num_key_value_heads"],
        head_dim=head_dim,
        max_position_embeddings=config["max_position_embeddings"],
        norm_epsilon=config["rms_norm_eps"],
        rope_base=rope["rope_theta"],
        rope_frequencies=None if rope["rope_type"] == "default" else scaled.frequencies,
        # YaRN's gain is on all of both q and k, and so its square is on the scores.
        attention_scale=None if scaled.gain == 1 else scaled.gain**2 * head_dim**-0.5,
        tie_embeddings=bool(config["tie_word_embeddings"]),
        sliding_windows=_windows(config),
    )


def _windows(config: Mapping[str, Any]) -> tuple[int | None, ...] | None:
    window, family = config.get("sliding_window"), config["model_type"]
    kinds = config.get("layer_types") or [SLIDING if window else FULL] * config["num_hidden_layers"]
    # transformers gives Llama no window, and Mistral the same in every layer, whatever they list.
    fixed = {"llama": FULL, "mistral": SLIDING if window else FULL}
    if family == "llama" and window:
        raise NotImplementedError(f"sliding_window={window} in a Llama config is not supported")
    if others := set(kinds) - ({fixed[family]} if family in fixed else {FULL, SLIDING}):
        raise NotImplementedError(f"layer_types {min(others)!r} in the config is not supported")
    return (
        tuple(window if kind == SLIDING else None for kind in kinds) if SLIDING in kinds else None
    )
