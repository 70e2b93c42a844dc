"""Small random checkpoints in Hugging Face's format, made without torch."""

import json

import numpy as np
from safetensors.numpy import save_file

_COMMON = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-3,
    "rope_theta": 500.0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
CONFIGS = {
    "llama": {"model_type": "llama", "attention_bias": True, "mlp_bias": True},
    "llama3": {
        "model_type": "llama",
        "head_dim": 16,
        "rope_scaling": _LLAMA3_ROPE,
        "tie_word_embeddings": True,
    },
    "qwen2": {"model_type": "qwen2", "sliding_window": 8, "use_sliding_window": False},
    "qwen3": {"model_type": "qwen3", "head_dim": 16, "tie_word_embeddings": True},
    "qwen2-window": {
        "model_type": "qwen2",
        "sliding_window": 8,
        "use_sliding_window": True,
        "max_window_layers": 1,
    },
    "mistral": {"model_type": "mistral", "head_dim": 16, "sliding_window": 7},
    "gemma3": {
        "model_type": "gemma3_text",
        "num_hidden_layers": 3,
        "head_dim": 16,
        "sliding_window": 5,
        "sliding_window_pattern": 2,
        "rope_local_base_freq": 30.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "query_pre_attn_scalar": 24,
        "final_logit_softcapping": 3.0,
        "tie_word_embeddings": True,
    },
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
_TUNED_YARN = {"beta_fast": 8, "beta_slow": 2, "attention_factor": 1.3, "truncate": False}
# Other configs for the same tensors.
VARIANTS = {
    "qwen2-yarn": ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4.0}}),
    "qwen3-yarn": ("qwen3", {"rope_scaling": _YARN}),
    "qwen3-tuned-yarn": ("qwen3", {"rope_scaling": _YARN | _TUNED_YARN}),
    "llama-mscale": ("llama", {"rope_scaling": _YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
    "llama-linear": ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
}
# As Google's from 4B up, it leaves RoPE's bases, the layers' pattern and more to the defaults.
_TEXT_TOWER = {
    "model_type": "gemma3_text",
    "num_hidden_layers": 6,
    "head_dim": 16,
    "sliding_window": 5,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    **{name: _COMMON[name] for name in ("vocab_size", "hidden_size", "intermediate_size")},
}
_VISION_TOWER = {
    "model_type": "siglip_vision_model",
    **dict.fromkeys(("hidden_size", "intermediate_size", "image_size"), 8),
    **dict.fromkeys(("num_hidden_layers", "num_attention_heads", "patch_size"), 2),
}
# The prefixes of the text tower, its head and the rest: as published, and in transformers.
MULTIMODAL_NAMES = {
    "published": ("language_model.model.", "language_model.", ""),
    "in-memory": ("model.language_model.", "", "model."),
}
PROMPT = [(7 * i * i + 3) % 50 for i in range(24)]


def tensors(config):
    hidden, inner, family = config["hidden_size"], config["intermediate_size"], config["model_type"]
    dim = config.get("head_dim", hidden // config["num_attention_heads"])
    q, kv = dim * config["num_attention_heads"], dim * config["num_key_value_heads"]
    bias, mlp_bias = config.get("attention_bias"), config.get("mlp_bias")
    qkv_bias = bias or family == "qwen2"
    linears = {
        "self_attn.q_proj": (q, hidden, qkv_bias),
        "self_attn.k_proj": (kv, hidden, qkv_bias),
        "self_attn.v_proj": (kv, hidden, qkv_bias),
        "self_attn.o_proj": (hidden, q, bias),
        "mlp.gate_proj": (inner, hidden, mlp_bias),
        "mlp.up_proj": (inner, hidden, mlp_bias),
        "mlp.down_proj": (hidden, inner, mlp_bias),
    }
    norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
    if family == "gemma3_text":
        norms |= {"pre_feedforward_layernorm": hidden, "post_feedforward_layernorm": hidden}
    if family in ("qwen3", "gemma3_text"):
        norms |= {"self_attn.q_norm": dim, "self_attn.k_norm": dim}

    shapes = {
        "model.embed_tokens.weight": (config["vocab_size"], hidden),
        "model.norm.weight": (hidden,),
    }
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = (config["vocab_size"], hidden)
    for layer in range(config["num_hidden_layers"]):
        for name, (outputs, inputs, biased) in linears.items():
            shapes[f"model.layers.{layer}.{name}.weight"] = (outputs, inputs)
            if biased:
                shapes[f"model.layers.{layer}.{name}.bias"] = (outputs,)
        shapes |= {f"model.layers.{layer}.{name}.weight": (size,) for name, size in norms.items()}
    rng = np.random.RandomState(0)  # The one generator whose stream NumPy keeps fixed.
    return {
        name: (
            0.25 * rng.standard_normal(shape) + ("norm" in name and "gemma" not in family)
        ).astype(np.float32)
        for name, shape in shapes.items()
    }


def save(folder, name, shards=1, edit=None, **overrides):
    """`overrides` change the config but not the tensors, and `edit(tensors)` the reverse."""
    config = _COMMON | CONFIGS[name]
    weights = tensors(config)
    if edit:
        edit(weights)
    (folder / "config.json").write_text(json.dumps(config | overrides))
    return write(folder, weights, shards)


def save_multimodal(folder, names="published", tied=True, **text_overrides):
    """A Gemma 3 with a little of a vision tower."""
    tower, head, rest = MULTIMODAL_NAMES[names]
    defaults = {"num_attention_heads": 8, "num_key_value_heads": 4, "tie_word_embeddings": tied}
    weights = {
        tower + name.removeprefix("model.") if name.startswith("model.") else head + name: x
        for name, x in tensors(_TEXT_TOWER | defaults).items()
    }
    for name in (
        "vision_tower.vision_model.post_layernorm",
        "multi_modal_projector.mm_soft_emb_norm",
    ):
        weights[f"{rest}{name}.weight"] = np.ones(8, np.float32)
    config = {
        "model_type": "gemma3",
        "architectures": ["Gemma3ForConditionalGeneration"],
        "mm_tokens_per_image": 4,
        "text_config": _TEXT_TOWER | text_overrides,
        "vision_config": _VISION_TOWER,
    }
    untied = {} if tied else {"tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps(config | untied))
    return write(folder, weights)


def write(folder, weights, shards=1):
    files = {key: f"model-{i % shards}.safetensors" for i, key in enumerate(weights)}
    if shards == 1:
        files = dict.fromkeys(weights, "model.safetensors")
    else:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    for file in set(files.values()):
        save_file(
            {k: w for k, w in weights.items() if files[k] == file}, folder / file, {"format": "pt"}
        )
    return folder
