"""Llama, and Mistral, Qwen2 and Qwen3, which differ from it only in options."""

import dataclasses
from typing import Any

from jax_paged_attn.models.config import DecoderConfig
from jax_paged_attn.models.families import common
from jax_paged_attn.models.families.common import Family, Settings
from jax_paged_attn.models.rope import context_length


def _read(settings: Settings) -> DecoderConfig:
    common.check_settings(settings, common.SILU)
    family, rope = settings["model_type"], settings["rope_parameters"]
    config = common.uniform_config(settings, rope)
    bias = family in ("llama", "qwen3") and bool(settings["attention_bias"])
    return dataclasses.replace(
        config,
        max_position_embeddings=context_length(rope, config.max_position_embeddings),
        qkv_bias=bias or family == "qwen2",
        out_bias=bias,
        mlp_bias=family == "llama" and bool(settings["mlp_bias"]),
        qk_norm=family == "qwen3",
    )


def _write_llama(config: DecoderConfig) -> Settings:
    return {"attention_bias": config.qkv_bias, "mlp_bias": config.mlp_bias}


def _write_mistral(config: DecoderConfig) -> Settings:
    return {"sliding_window": common.window_settings(config)["sliding_window"]}


def _write_qwen2(config: DecoderConfig) -> dict[str, Any]:
    windows = common.window_settings(config)
    return windows | {"use_sliding_window": windows["sliding_window"] is not None}


def _write_qwen3(config: DecoderConfig) -> Settings:
    return _write_qwen2(config) | {"attention_bias": config.qkv_bias}


FAMILIES = {
    "llama": Family("LlamaForCausalLM", _read, _write_llama),
    "mistral": Family("MistralForCausalLM", _read, _write_mistral),
    "qwen2": Family("Qwen2ForCausalLM", _read, _write_qwen2),
    "qwen3": Family("Qwen3ForCausalLM", _read, _write_qwen3),
}
