"""A decoder's architecture, and how it is read from a Hugging Face config."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_paged_attn import _checks
from jax_paged_attn.ops.rope import rope_frequencies

FAMILIES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "gemma3_text": "Gemma3ForCausalLM",
}
_FULL, _SLIDING = "full_attention", "sliding_attention"

# Settings that would change the model's mathematics, and the values of them that are implemented.
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "hidden_act": (None, "silu", "swish"),
    "hidden_activation": (None, "gelu_pytorch_tanh"),
    "attn_logit_softcapping": (None,),  # transformers ignores it, so nothing could check it.
    "use_bidirectional_attention": (None, False),
    "quantization_config": (None,),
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
    sliding_windows: tuple[int | None, ...] | None = None  # One for each layer.
    window_rope_frequencies: tuple[float, ...] | None = None  # If layers with a window have others.
    attention_scale: float | None = None
    activation: str = "silu"  # Or "gelu", in its tanh form.
    post_norms: bool = False  # Whether attention's and the MLP's outputs are normalised too.
    embed_scale: float | None = None
    final_soft_cap: float | None = None  # On the logits over the vocabulary.

    def __post_init__(self) -> None:
        _checks.one_of("activation", self.activation, ("silu", "gelu"))
        if self.sliding_windows is not None and len(self.sliding_windows) != self.num_layers:
            raise ValueError(
                f"sliding_windows needs one entry for each of {self.num_layers} layers"
            )

    @property
    def _split_sizes(self) -> dict[str, int]:
        """Those that a mesh's `head_axis` cuts."""
        sizes = {"num_heads": self.num_heads, "intermediate_size": self.intermediate_size}
        return sizes | {"kv_heads": self.num_kv_heads}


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
    is_gemma = family == "gemma3_text"
    rope = rope[_FULL] if is_gemma else rope
    settings = {**config, **rope}
    for name, values in _SUPPORTED.items():
        if settings.get(name) not in values:
            raise NotImplementedError(f"{name}={settings[name]!r} in the config is not supported")

    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    bias = family not in ("qwen2", "mistral") and config["attention_bias"]
    common = DecoderConfig(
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
        rope_frequencies=None if rope["rope_type"] == "default" else _frequencies(head_dim, rope),
        qkv_bias=bias or family == "qwen2",
        out_bias=bias,
        mlp_bias=family == "llama" and config["mlp_bias"],
        qk_norm=family == "qwen3" or is_gemma,
        tie_embeddings=config["tie_word_embeddings"],
        sliding_windows=_windows(config),
    )
    if not is_gemma:
        return common
    return dataclasses.replace(
        common,
        window_rope_frequencies=_frequencies(head_dim, config["rope_parameters"][_SLIDING]),
        attention_scale=config["query_pre_attn_scalar"] ** -0.5,
        activation="gelu",
        post_norms=True,
        embed_scale=config["hidden_size"] ** 0.5,
        final_soft_cap=config["final_logit_softcapping"],
    )


def _windows(config: Mapping[str, Any]) -> tuple[int | None, ...] | None:
    window, family = config.get("sliding_window"), config["model_type"]
    kinds = (
        config.get("layer_types") or [_SLIDING if window else _FULL] * config["num_hidden_layers"]
    )
    # transformers gives Llama no window, and Mistral the same in every layer, whatever they list.
    fixed = {"llama": _FULL, "mistral": _SLIDING if window else _FULL}
    if family == "llama" and window:
        raise NotImplementedError(f"sliding_window={window} in a Llama config is not supported")
    for kind in set(kinds) - ({fixed[family]} if family in fixed else {_FULL, _SLIDING}):
        raise NotImplementedError(f"layer_types {kind!r} in the config is not supported")
    return (
        tuple(window if kind == _SLIDING else None for kind in kinds) if _SLIDING in kinds else None
    )


def _frequencies(head_dim: int, rope: Mapping[str, Any]) -> tuple[float, ...]:
    plain, kind = rope_frequencies(head_dim, rope["rope_theta"]), rope["rope_type"]
    if kind in ("default", "linear"):
        return tuple((plain / (rope["factor"] if kind == "linear" else 1)).tolist())
    if kind != "llama3":
        raise NotImplementedError(
            f"rope_type {kind!r} is not supported; 'default', 'linear' and 'llama3' are"
        )
    # Llama 3 slows the pairs that turn few times in the original context, keeps those that turn
    # often, and blends those between.
    turns = rope["original_max_position_embeddings"] * plain / (2 * np.pi)
    kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return tuple((plain * (kept + (1 - kept) / rope["factor"])).tolist())
