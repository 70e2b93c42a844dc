"""How a `DecoderConfig` becomes a Hugging Face config: the inverse of `families`."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np

from jax_paged_attn.models import hub
from jax_paged_attn.models.config import DecoderConfig, Origin
from jax_paged_attn.models.families import FULL, SLIDING, TOKEN_IDS, decoder_config
from jax_paged_attn.models.files import GENERATION_CONFIG
from jax_paged_attn.ops.rope import rope_frequencies

_CLASSES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "gemma3_text": "Gemma3ForCausalLM",
}


def write_config(folder: Path, config: DecoderConfig, origin: Origin | None, dtype: str) -> None:
    """Writes config.json, and refuses `config` if that would be read as another architecture."""
    kept = {} if origin is None else json.loads(origin.settings)
    family = kept.pop("model_type", None) or _family(config)
    settings = _common(config) | _of_family(family, config) | kept
    auto, errors = hub.require("transformers").AutoConfig, hub.require("huggingface_hub.errors")
    try:
        written = auto.for_model(family, **settings, architectures=[_CLASSES[family]], dtype=dtype)
    except errors.StrictDataclassError as error:
        raise NotImplementedError(
            f"transformers' {family} cannot hold this config: {hub.one_line(error)}"
        ) from error
    written.to_json_file(folder / "config.json")
    _check_same(config, decoder_config(folder), family)
    if origin is not None and origin.generation_config is not None:
        (folder / GENERATION_CONFIG).write_bytes(origin.generation_config)


def _family(config: DecoderConfig) -> str:
    if config.post_norms:
        return "gemma3_text"
    if config.qk_norm:
        return "qwen3"
    if config.qkv_bias and not config.out_bias:
        return "qwen2"
    return "mistral" if any(config.sliding_windows or ()) else "llama"


def _common(config: DecoderConfig) -> dict[str, Any]:
    longest = config.max_position_embeddings
    return {
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "intermediate_size": config.intermediate_size,
        "num_hidden_layers": config.num_layers,
        "num_attention_heads": config.num_heads,
        "num_key_value_heads": config.num_kv_heads,
        "head_dim": config.head_dim,
        "rms_norm_eps": config.norm_epsilon,
        "rope_parameters": _plain_rope(config),
        "tie_word_embeddings": config.tie_embeddings,
        **({} if longest is None else {"max_position_embeddings": longest}),
        **dict.fromkeys(TOKEN_IDS),  # A family's defaults are for its own tokenizer.
    }


def _of_family(family: str, config: DecoderConfig) -> dict[str, Any]:
    windows = _windows(config)
    window = next(filter(None, windows), None)
    bias = {"attention_bias": config.qkv_bias}
    layers = {"layer_types": [SLIDING if w else FULL for w in windows], "sliding_window": window}
    qwen = layers | {"use_sliding_window": window is not None}
    gemma = {
        "rope_parameters": {kind: _plain_rope(config) for kind in (FULL, SLIDING)},
        "query_pre_attn_scalar": round(_attention_scale(config) ** -2),
        "final_logit_softcapping": config.final_soft_cap,
        "sliding_window": window or 1,  # transformers needs one, though no layer may use it.
    }
    by_family: dict[str, dict[str, Any]] = {
        "llama": {**bias, "mlp_bias": config.mlp_bias},
        "mistral": {"sliding_window": window},
        "qwen2": qwen,
        "qwen3": {**bias, **qwen},
        "gemma3_text": {**bias, **layers, **gemma},
    }
    return by_family[family]


def _plain_rope(config: DecoderConfig) -> dict[str, Any]:
    return {"rope_type": "default", "rope_theta": config.rope_base}


def _windows(config: DecoderConfig) -> tuple[int | None, ...]:
    return config.sliding_windows or (None,) * config.num_layers


def _attention_scale(config: DecoderConfig) -> float:
    return config.attention_scale or config.head_dim**-0.5


def _effective(config: DecoderConfig) -> dict[str, Any]:
    """The fields that decide what a model computes, with their defaults spelled out."""
    rope = config.rope_frequencies or tuple(rope_frequencies(config.head_dim, config.rope_base))
    fields = dataclasses.asdict(config) | {
        "rope_frequencies": rope,
        "window_rope_frequencies": config.window_rope_frequencies or rope,
        "sliding_windows": _windows(config),
        "attention_scale": _attention_scale(config),
        "embed_scale": config.embed_scale or 1.0,
    }
    del fields["rope_base"], fields["float32_norms"], fields["max_position_embeddings"]
    return fields


def _check_same(config: DecoderConfig, read: DecoderConfig, family: str) -> None:
    theirs = _effective(read)
    for name, ours in _effective(config).items():
        is_rounded = name.endswith(("_frequencies", "_scale"))
        if np.allclose(ours, theirs[name], 1e-6, 0) if is_rounded else ours == theirs[name]:
            continue
        advice = "; scaled RoPE is saved only for a model from from_pretrained"
        raise NotImplementedError(
            f"transformers' {family}, the nearest family, cannot hold this config's "
            f"{name}={getattr(config, name)!r:.60}{advice if 'rope' in name else ''}"
        )
