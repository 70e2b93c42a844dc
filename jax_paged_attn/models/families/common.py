"""What a family is, and the settings that all families read and write alike."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jax_paged_attn.common import checks
from jax_paged_attn.models.config import DecoderConfig
from jax_paged_attn.models.rope import scaled_rope

Settings = Mapping[str, Any]  # A config.json, as transformers fills it in.

FULL, SLIDING = "full_attention", "sliding_attention"
TOKEN_IDS = "bos_token_id", "eos_token_id", "pad_token_id"

# Settings that would change the model's mathematics, and the values of them that are implemented.
SUPPORTED: dict[str, tuple[Any, ...]] = {
    "attn_logit_softcapping": (None,),  # transformers ignores it, so nothing could check it.
    "use_bidirectional_attention": (None, False),
    "quantization_config": (None,),
    "rope_interleaved": (None, False),
    "partial_rotary_factor": (None, 1),
    "dual_chunk_attention_config": (None,),
    "per_layer_config": (None, {}),
    "is_causal": (None, True),
}
SILU = {"hidden_act": ("silu", "swish")}
GELU = {"hidden_activation": ("gelu_pytorch_tanh",)}


class Family(NamedTuple):
    """How one `model_type` of transformers is spelled in a checkpoint."""

    causal_lm: str  # Its class there.
    read: Callable[[Settings], DecoderConfig]
    write: Callable[[DecoderConfig], Settings]  # What it adds to `common_settings`.
    scales_minus_one: str | None = None  # A pattern for the tensors that hold a norm's scale so.
    warning_in_float16: str | None = None

    def is_scale_minus_one(self, tensor: str) -> bool:
        return bool(self.scales_minus_one and re.search(self.scales_minus_one, tensor))


def check_settings(settings: Settings, supported: Settings, *, but: str | None = None) -> None:
    for name, values in supported.items():
        if name != but and (value := settings.get(name)) not in values:
            raise NotImplementedError(f"{name}={value!r} in the config is not supported")


def layer_types(settings: Settings, *known: str) -> list[str]:
    if others := set(settings["layer_types"]) - set(known):
        raise NotImplementedError(f"layer_types {min(others)!r} in the config is not supported")
    return settings["layer_types"]


def common_fields(settings: Settings) -> dict[str, Any]:
    """The arguments of `DecoderConfig` that every family has."""
    heads = checks.integer("num_attention_heads", settings["num_attention_heads"])
    head_dim = settings.get("head_dim") or settings["hidden_size"] // heads
    return {
        "vocab_size": settings["vocab_size"],
        "hidden_size": settings["hidden_size"],
        "intermediate_size": settings["intermediate_size"],
        "num_layers": settings["num_hidden_layers"],
        "num_heads": heads,
        "num_kv_heads": settings["num_key_value_heads"],
        "head_dim": checks.integer("head_dim", head_dim),
        "max_position_embeddings": settings["max_position_embeddings"],
        "norm_epsilon": settings["rms_norm_eps"],
        "tie_embeddings": bool(settings["tie_word_embeddings"]),
    }


def attention_fields(settings: Settings) -> dict[str, Any]:
    """Those of a family with a norm on Q and K, and biases on all of attention or none."""
    bias = bool(settings["attention_bias"])
    return {"qkv_bias": bias, "out_bias": bias, "qk_norm": True}


def uniform_config(settings: Settings, rope: Settings) -> DecoderConfig:
    """For a family whose layers differ only in their windows."""
    for part in settings, rope:
        check_settings(part, SUPPORTED)
    fields = common_fields(settings)
    scaled = scaled_rope(fields["head_dim"], rope, settings["max_position_embeddings"])
    return DecoderConfig(
        **fields,
        rope_base=rope["rope_theta"],
        rope_frequencies=None if rope["rope_type"] == "default" else scaled.frequencies,
        # YaRN's gain is on all of both q and k, and so its square is on the scores.
        attention_scale=None if scaled.gain == 1 else scaled.gain**2 * fields["head_dim"] ** -0.5,
        sliding_windows=_windows(settings),
    )


def _windows(settings: Settings) -> tuple[int | None, ...] | None:
    window, family = settings.get("sliding_window"), settings["model_type"]
    alike = [SLIDING if window else FULL] * settings["num_hidden_layers"]
    if family == "llama" and window:
        raise NotImplementedError(f"sliding_window={window} in a Llama config is not supported")
    # transformers gives Llama no window, and Mistral the same in every layer, whatever they list.
    known = alike[:1] if family in ("llama", "mistral") else (FULL, SLIDING)
    kinds = layer_types({"layer_types": settings.get("layer_types") or alike}, *known)
    return (
        tuple(window if kind == SLIDING else None for kind in kinds) if SLIDING in kinds else None
    )


def common_settings(config: DecoderConfig) -> dict[str, Any]:
    """The inverse of `common_fields`."""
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
        "rope_parameters": plain_rope(config),
        "tie_word_embeddings": config.tie_embeddings,
        **({} if longest is None else {"max_position_embeddings": longest}),
        **dict.fromkeys(TOKEN_IDS),  # A family's defaults are for its own tokenizer.
    }


def window_settings(config: DecoderConfig) -> dict[str, Any]:
    kinds = map(config._attention, range(config.num_layers))
    windows = [getattr(kind, "sliding_window", None) for kind in kinds]
    return {
        "layer_types": [SLIDING if window else FULL for window in windows],
        "sliding_window": next(filter(None, windows), None),
    }


def plain_rope(config: DecoderConfig) -> dict[str, Any]:
    return {"rope_type": "default", "rope_theta": config.rope_base}
