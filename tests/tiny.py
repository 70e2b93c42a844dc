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
