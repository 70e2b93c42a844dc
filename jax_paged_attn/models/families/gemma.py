"""Gemma 3 and Gemma 4. Their `max_position_embeddings` is the length after RoPE's scaling."""

import dataclasses
from typing import Any

from jax_paged_attn.common import checks
from jax_paged_attn.models.config import DecoderConfig
from jax_paged_attn.models.families import common
from jax_paged_attn.models.families.common import FULL, SLIDING, Family, Settings
from jax_paged_attn.models.kinds import AttentionLayer, LayerKind, SharedKVLayer
from jax_paged_attn.models.rope import proportional_rope, scaled_rope

_GEMMA4 = common.SUPPORTED | {
    "use_bidirectional_attention": (None, "vision"),  # Text is causal either way.
    "enable_moe_block": (None, False),
}
_BY_LAYER = "head_dim", "num_key_value_heads"


def _fields(settings: Settings) -> dict[str, Any]:
    common.check_settings(settings, common.GELU)
    return common.attention_fields(settings) | {
        "activation": "gelu",
        "post_norms": True,
        "embed_scale": checks.integer("hidden_size", settings["hidden_size"]) ** 0.5,
        "final_soft_cap": settings["final_logit_softcapping"],
    }


def _frequencies(settings: Settings, layer_type: str, head_dim: int) -> tuple[float, ...]:
    rope = settings["rope_parameters"][layer_type]
    if rope["rope_type"] == "yarn":
        raise NotImplementedError("rope_type 'yarn' in a Gemma config is not supported")
    if rope["rope_type"] == "proportional":
        return proportional_rope(head_dim, rope)
    common.check_settings(rope, common.SUPPORTED)
    return scaled_rope(head_dim, rope, settings["max_position_embeddings"]).frequencies


def _read_gemma3(settings: Settings) -> DecoderConfig:
    fields, head_dim = _fields(settings), common.common_fields(settings)["head_dim"]
    speeds = {kind: _frequencies(settings, kind, head_dim) for kind in (FULL, SLIDING)}
    scalar = checks.positive_number("query_pre_attn_scalar", settings["query_pre_attn_scalar"])
    return dataclasses.replace(
        common.uniform_config(settings, settings["rope_parameters"][FULL]),
        **fields,
        window_rope_frequencies=speeds[SLIDING],
        attention_scale=scalar**-0.5,
        float32_norms=True,
    )


def _read_gemma4(settings: Settings) -> DecoderConfig:
    common.check_settings(settings, _GEMMA4, but="per_layer_config")
    if layer_embed_dim := settings.get("hidden_size_per_layer_input") or None:
        common.check_settings(settings, {"vocab_size_per_layer_input": (settings["vocab_size"],)})
    return DecoderConfig(
        **common.common_fields(settings),
        **_fields(settings),
        attention_scale=1.0,
        layer_kinds=_gemma4_layers(settings),
        layer_embed_dim=layer_embed_dim,
        layer_scales=True,
    )


def _gemma4_layers(settings: Settings) -> tuple[LayerKind, ...]:
    """The last layers each read the K and V of the last layer of their type that has its own."""
    if "per_layer_config" not in settings:
        raise ImportError("this transformers does not give Gemma 4's heads by layer; upgrade it")
    by_layer = {int(i): own for i, own in (settings["per_layer_config"] or {}).items()}
    types = common.layer_types(settings, FULL, SLIDING)
    shared = checks.integer("num_kv_shared_layers", settings["num_kv_shared_layers"], minimum=0)
    wide = 2 * settings["intermediate_size"] if settings["use_double_wide_mlp"] else None
    kinds: list[LayerKind] = []
    sources: dict[str, int] = {}
    for i, layer_type in enumerate(types):
        if others := by_layer.get(i, {}).keys() - set(_BY_LAYER):
            raise NotImplementedError(f"{min(others)} in per_layer_config is not supported")
        if i < len(types) - shared:
            sources[layer_type] = i
            kinds.append(_gemma4_attention({**settings, **by_layer.get(i, {})}, layer_type))
        elif layer_type in sources:
            kinds.append(SharedKVLayer(source=sources[layer_type], intermediate_size=wide))
        else:
            raise ValueError(f"num_kv_shared_layers={shared} leaves no {layer_type} layer K and V")
    return tuple(kinds)


def _gemma4_attention(settings: Settings, layer_type: str) -> AttentionLayer:
    head_dim = checks.integer("head_dim", settings["head_dim"])
    return AttentionLayer(
        sliding_window=settings["sliding_window"] if layer_type == SLIDING else None,
        num_kv_heads=settings["num_key_value_heads"],
        head_dim=head_dim,
        rope_frequencies=_frequencies(settings, layer_type, head_dim),
        v_norm=True,
        v_from_k=layer_type == FULL and bool(settings["attention_k_eq_v"]),
    )


def _write(config: DecoderConfig) -> dict[str, Any]:
    windows = common.window_settings(config)
    return windows | {
        "sliding_window": windows["sliding_window"] or 1,  # transformers needs one, used or not.
        "attention_bias": config.qkv_bias,
        "rope_parameters": {kind: common.plain_rope(config) for kind in (FULL, SLIDING)},
        "final_logit_softcapping": config.final_soft_cap,
    }


def _write_gemma3(config: DecoderConfig) -> Settings:
    scale = config.attention_scale or config.head_dim**-0.5
    return _write(config) | {"query_pre_attn_scalar": round(scale**-2)}


def _write_unified(config: DecoderConfig) -> dict[str, Any]:
    layers = range(config.num_layers)
    kinds, last = [config._attention(i) for i in layers], config._layer(layers[-1])
    heads = ((kind.head_dim, kind.num_kv_heads) for kind in kinds)
    return _write(config) | {
        "per_layer_config": {i: dict(zip(_BY_LAYER, x, strict=True)) for i, x in enumerate(heads)},
        "attention_k_eq_v": any(kind.v_from_k for kind in kinds),
        "num_kv_shared_layers": sum(isinstance(config._layer(i), SharedKVLayer) for i in layers),
        "use_double_wide_mlp": last.intermediate_size != config.intermediate_size,
    }


def _write_gemma4(config: DecoderConfig) -> Settings:
    return _write_unified(config) | {
        "hidden_size_per_layer_input": config.layer_embed_dim or 0,
        "vocab_size_per_layer_input": config.vocab_size,
    }


FAMILIES = {
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        _read_gemma3,
        _write_gemma3,
        scales_minus_one=r"norm\.weight$",
        warning_in_float16="Gemma 3's activations can overflow float16, and then its logits are "
        "NaN; use dtype='bfloat16' or 'float32'",
    ),
    "gemma4_text": Family("Gemma4ForCausalLM", _read_gemma4, _write_gemma4),
    "gemma4_unified_text": Family("Gemma4UnifiedForCausalLM", _read_gemma4, _write_unified),
}
