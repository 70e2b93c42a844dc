"""As `tiny`, for the families whose layers are of several kinds."""

import json

import numpy as np

from tests.support import tiny

S, F, L = "sliding_attention", "full_attention", "linear_attention"
_COMMON = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-3,
    "tie_word_embeddings": True,
}
_GEMMA = {
    "sliding_window": 5,
    "final_logit_softcapping": 3.0,
    "rope_parameters": {
        S: {"rope_type": "default", "rope_theta": 30.0},
        F: {"rope_type": "proportional", "rope_theta": 500.0, "partial_rotary_factor": 0.25},
    },
}
CONFIGS = {
    # As E2B: shared KV, a wider MLP in those layers, and per-layer embeddings.
    "gemma4": _GEMMA
    | {
        "model_type": "gemma4_text",
        "layer_types": [S, S, F, S, F],
        "global_head_dim": 32,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": 50,
    },
    # As 12B and 31B: heads of 256 and 512, and full layers with fewer KV heads and no V.
    "gemma4-unified": _GEMMA
    | {
        "model_type": "gemma4_unified_text",
        "layer_types": [S, F],
        "head_dim": 256,
        "global_head_dim": 512,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "use_bidirectional_attention": "vision",
    },
    "qwen3.5": {
        "model_type": "qwen3_5_text",
        "layer_types": [L, F, L],
        "tie_word_embeddings": False,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 6,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 500.0,
            "partial_rotary_factor": 0.5,
            "mrope_interleaved": True,
            "mrope_section": [2, 1, 1],
        },
    },
}
_OTHER_TOWERS = {
    "gemma4": ["model.vision_tower.norm", "model.audio_tower.norm", "model.embed_audio.norm"],
    "gemma4-unified": ["model.vision_embedder.patch_ln1", "model.embed_vision.norm"],
    "qwen3.5": ["model.visual.merger.norm", "mtp.norm"],
}


def _gemma_layer(config, index):
    """A layer that shares K and V has unused weights for them."""
    is_full, dim = config["layer_types"][index] == F, config["head_dim"]
    heads = config.get("num_global_key_value_heads", 2) if is_full else 2
    dim = config["global_head_dim"] if is_full else dim
    is_shared = index >= len(config["layer_types"]) - config.get("num_kv_shared_layers", 0)
    shapes = _attention(dim, dim, heads) | _mlp(96 if is_shared else 48) | {"layer_scalar": (1,)}
    if is_full and config.get("attention_k_eq_v"):
        del shapes["self_attn.v_proj.weight"]
    norms = ["pre_feedforward_layernorm", "post_feedforward_layernorm"]
    if "hidden_size_per_layer_input" in config:
        shapes |= {"per_layer_input_gate.weight": (8, 32), "per_layer_projection.weight": (32, 8)}
        norms.append("post_per_layer_input_norm")
    return shapes | {f"{name}.weight": (32,) for name in norms}


def _qwen_layer(config, index):
    delta = {
        "in_proj_qkv.weight": (56, 32),
        "in_proj_z.weight": (24, 32),
        "in_proj_b.weight": (4, 32),
        "in_proj_a.weight": (4, 32),
        "conv1d.weight": (56, 1, 4),
        "dt_bias": (4,),
        "A_log": (4,),
        "norm.weight": (6,),
        "out_proj.weight": (32, 24),
    }
    delta = {f"linear_attn.{name}": shape for name, shape in delta.items()}
    return _mlp(48) | (delta if config["layer_types"][index] == L else _attention(32, 16, 2))


def _attention(q_width, dim, kv_heads):
    shapes = {"q_proj": (4 * q_width, 32), "o_proj": (32, 4 * dim), "q_norm": (dim,)}
    shapes |= {"k_proj": (kv_heads * dim, 32), "v_proj": (kv_heads * dim, 32), "k_norm": (dim,)}
    return {f"self_attn.{name}.weight": shape for name, shape in shapes.items()}


def _mlp(inner):
    shapes = {"gate_proj": (inner, 32), "up_proj": (inner, 32), "down_proj": (32, inner)}
    norms = {"input_layernorm.weight": (32,), "post_attention_layernorm.weight": (32,)}
    return norms | {f"mlp.{name}.weight": shape for name, shape in shapes.items()}


def tensors(config):
    is_gemma, layers = "gemma" in config["model_type"], len(config["layer_types"])
    shapes = {"model.embed_tokens.weight": (50, 32), "model.norm.weight": (32,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (50, 32)
    if "hidden_size_per_layer_input" in config:
        shapes["model.embed_tokens_per_layer.weight"] = (50, layers * 8)
        shapes["model.per_layer_model_projection.weight"] = (layers * 8, 32)
        shapes["model.per_layer_projection_norm.weight"] = (8,)
    for i in range(layers):
        layer = (_gemma_layer if is_gemma else _qwen_layer)(config, i)
        shapes |= {f"model.layers.{i}.{name}": shape for name, shape in layer.items()}

    def mean(name):
        if name.endswith("A_log"):
            return -2  # A slow decay, so that early tokens count.
        is_factor = "linear_attn.norm" in name or (is_gemma and "norm" in name) or "scalar" in name
        return is_factor and "q_norm" not in name  # Gemma 4 does not scale its scores down.

    rng = np.random.RandomState(0)
    return {
        name: np.float32(0.25 * rng.standard_normal(shape) + mean(name))
        for name, shape in shapes.items()
    }


def save(folder, name, multimodal=False, **overrides):
    """With `multimodal` it is a text tower, beside a little of the others, as published."""
    config = _COMMON | CONFIGS[name] | {"num_hidden_layers": len(CONFIGS[name]["layer_types"])}
    weights, config = tensors(config), config | overrides
    if multimodal:
        weights = {k.replace("model.", "model.language_model.", 1): x for k, x in weights.items()}
        weights |= {f"{module}.weight": np.ones(8, np.float32) for module in _OTHER_TOWERS[name]}
        config = {
            "model_type": config["model_type"].removesuffix("_text"),
            "tie_word_embeddings": config["tie_word_embeddings"],
            "text_config": config,
        }
    (folder / "config.json").write_text(json.dumps(config))
    return tiny.write(folder, weights)
