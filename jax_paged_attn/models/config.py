"""A decoder's architecture, and how it is read from a Hugging Face config."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_paged_attn.ops.rope import rope_frequencies

FAMILIES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}

# Settings that would change the model's mathematics, and the values of them that are implemented.
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "quantization_config": (None,),
    "sliding_window": (None,),
    "rope_interleaved": (None, False),
    "partial_rotary_factor": (None, 1),
    "dual_chunk_attention_config": (None,),
    "is_causal": (None, True),
    "auto_map": (None, {}),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """The sizes and options of a `Decoder`."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_position_embeddings: int = 8192
    norm_epsilon: float = 1e-5
    rope_base: float = 10000.0
    rope_frequencies: tuple[float, ...] | None = None  # In place of `rope_base`, for scaled RoPE.
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    tie_embeddings: bool = False


def check_family(config: Mapping[str, Any]) -> None:
    family = config.get("model_type")
    if family not in FAMILIES:
        raise NotImplementedError(
            f"model_type {family!r} is not supported; these are: {', '.join(FAMILIES)}"
        )
    if config.get("architectures") not in (None, [FAMILIES[family]]):
        raise NotImplementedError(
            f"architectures {config['architectures']} is not supported; {FAMILIES[family]} is"
        )


def from_hugging_face(config: Mapping[str, Any]) -> DecoderConfig:
    """Reads a config that transformers has normalised, and refuses what the decoder lacks."""
    check_family(config)
    family, rope = config["model_type"], config["rope_parameters"]
    settings = {**config, **rope}
    if family != "llama" and set(config["layer_types"]) == {"full_attention"}:
        settings["sliding_window"] = None  # Qwen configs name a window that no layer uses.
    for name, values in _SUPPORTED.items():
        if settings.get(name) not in values:
            raise NotImplementedError(f"{name}={settings[name]!r} in the config is not supported")
    for kind in set(config.get("layer_types") or ()) - {"full_attention"}:
        raise NotImplementedError(f"layer_types {kind!r} in the config is not supported")

    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    bias = family != "qwen2" and config["attention_bias"]
    return DecoderConfig(
        vocab_size=config["vocab_size"],
        hidden_size=config["hidden_size"],
        intermediate_size=config["intermediate_size"],
        num_layers=config["num_hidden_layers"],
        num_heads=config["num_attention_heads"],
        num_kv_heads=config["num_key_value_heads"],
        head_dim=head_dim,
        max_position_embeddings=config["max_position_embeddings"],
        norm_epsilon=config["rms_norm_eps"],
        rope_base=rope["rope_theta"],
        rope_frequencies=_scaled_frequencies(head_dim, rope),
        qkv_bias=bias or family == "qwen2",
        out_bias=bias,
        mlp_bias=family == "llama" and config["mlp_bias"],
        qk_norm=family == "qwen3",
        tie_embeddings=config["tie_word_embeddings"],
    )


def _scaled_frequencies(head_dim: int, rope: Mapping[str, Any]) -> tuple[float, ...] | None:
    if rope["rope_type"] == "default":
        return None
    if rope["rope_type"] != "llama3":
        raise NotImplementedError(
            f"rope_type {rope['rope_type']!r} is not supported; 'default' and 'llama3' are"
        )
    # Llama 3 slows the pairs that turn few times in the original context, keeps those that turn
    # often, and blends those between.
    plain = rope_frequencies(head_dim, rope["rope_theta"])
    turns = rope["original_max_position_embeddings"] * plain / (2 * np.pi)
    kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return tuple((plain * (kept + (1 - kept) / rope["factor"])).tolist())
