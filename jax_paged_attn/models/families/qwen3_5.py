"""Qwen3.5: gated delta layers, with gated attention between them."""

from jax_paged_attn.common import checks
from jax_paged_attn.models.config import DecoderConfig
from jax_paged_attn.models.families import common
from jax_paged_attn.models.families.common import FULL, Family, Settings
from jax_paged_attn.models.kinds import AttentionLayer, GatedDeltaLayer
from jax_paged_attn.models.rope import context_length, scaled_rope
from jax_paged_attn.ops.rope import check_rotary_dim

_LINEAR = "linear_attention"
_SIZES = {
    "num_key_heads": "linear_num_key_heads",
    "num_value_heads": "linear_num_value_heads",
    "key_dim": "linear_key_head_dim",
    "value_dim": "linear_value_head_dim",
    "conv_size": "linear_conv_kernel_dim",
}


def _read(settings: Settings) -> DecoderConfig:
    """Its multimodal RoPE is plain RoPE for text, whose three coordinates are the position."""
    rope, fields = settings["rope_parameters"], common.common_fields(settings)
    common.check_settings(settings, common.SUPPORTED | common.SILU, but="partial_rotary_factor")
    common.check_settings(rope, common.SUPPORTED, but="partial_rotary_factor")
    share = checks.positive_number("partial_rotary_factor", rope.get("partial_rotary_factor", 1))
    rotary_dim = check_rotary_dim(int(fields["head_dim"] * share), fields["head_dim"])
    scaled = scaled_rope(rotary_dim, rope, fields["max_position_embeddings"])
    if scaled.gain != 1:  # It would be on only the rotated part of each score.
        raise NotImplementedError("rope_type 'yarn' in a Qwen3.5 config is not supported")
    kinds = {
        FULL: AttentionLayer(rope_frequencies=scaled.frequencies, output_gate=True),
        _LINEAR: GatedDeltaLayer(**{ours: settings[theirs] for ours, theirs in _SIZES.items()}),
    }
    fields["max_position_embeddings"] = context_length(rope, fields["max_position_embeddings"])
    return DecoderConfig(
        **fields,
        **common.attention_fields(settings),
        rope_base=rope["rope_theta"],
        float32_norms=True,
        layer_kinds=tuple(kinds[name] for name in common.layer_types(settings, *kinds)),  # type: ignore[misc]
    )


def _write(config: DecoderConfig) -> Settings:
    kinds = [config._attention(i) for i in range(config.num_layers)]
    settings = {"attention_bias": config.qkv_bias, "partial_rotary_factor": 1.0}
    for kind in kinds:
        if isinstance(kind, GatedDeltaLayer):
            settings |= {theirs: getattr(kind, ours) for ours, theirs in _SIZES.items()}
        elif kind.rope_frequencies:
            settings["partial_rotary_factor"] = 2 * len(kind.rope_frequencies) / kind.head_dim
    types = [_LINEAR if isinstance(kind, GatedDeltaLayer) else FULL for kind in kinds]
    return settings | {"layer_types": types}


FAMILIES = {
    "qwen3_5_text": Family(
        "Qwen3_5ForCausalLM", _read, _write, scales_minus_one=r"(?<!linear_attn\.)norm\.weight$"
    )
}
