"""Small DeepSeek attention layers: their configs, seeded weights under transformers' names."""

import numpy as np

_COMMON = {
    "hidden_size": 16,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "kv_lora_rank": 12,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 6,
    "v_head_dim": 5,
    "q_lora_rank": 10,
    "max_position_embeddings": 2560,
}
_YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 40.0}
_YARN |= {"original_max_position_embeddings": 64, "beta_fast": 4.0, "beta_slow": 1.0}
CONFIGS = {
    "v3": _COMMON | {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "v3, other gains": _COMMON
    | {"rope_parameters": _YARN | {"mscale": 1.3, "mscale_all_dim": 0.6}, "attention_bias": True},
    "v3, plain": _COMMON
    | {"rope_parameters": {"rope_type": "default", "rope_theta": 1000.0}}
    | {"q_lora_rank": None, "rope_interleave": False},
    "v3.2": _COMMON
    | {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}
    | {"index_topk": 6, "index_n_heads": 12, "index_head_dim": 14},
}
TOKENS = 24
ROWS = [0, 7, 16, 17, 22, 23]  # Of the output, that are stored.


def inputs():
    return np.random.RandomState(1).standard_normal((TOKENS, 16)).astype(np.float32)


def tensors(config):
    hidden, heads, latent = (
        config[key] for key in ("hidden_size", "num_attention_heads", "kv_lora_rank")
    )
    rope, nope, v_dim = (config[f"{part}_head_dim"] for part in ("qk_rope", "qk_nope", "v"))
    shapes = {
        "kv_a_proj_with_mqa.weight": (latent + rope, hidden),
        "kv_a_layernorm.weight": (latent,),
        "kv_b_proj.weight": (heads * (nope + v_dim), latent),
        "o_proj.weight": (hidden, heads * v_dim),
    }
    if rank := config["q_lora_rank"]:
        shapes["q_a_proj.weight"], shapes["q_a_layernorm.weight"] = (rank, hidden), (rank,)
    shapes["q_b_proj.weight" if rank else "q_proj.weight"] = (heads * (nope + rope), rank or hidden)
    if config.get("attention_bias"):
        biased = "q_a_proj", "kv_a_proj_with_mqa", "o_proj"
        shapes |= {f"{name}.bias": shapes[f"{name}.weight"][:1] for name in biased}
    if "index_topk" in config:
        index_heads, dim = config["index_n_heads"], config["index_head_dim"]
        shapes |= {
            "indexer.wq_b.weight": (index_heads * dim, rank),
            "indexer.wk.weight": (dim, hidden),
            "indexer.k_norm.weight": (dim,),
            "indexer.k_norm.bias": (dim,),
            "indexer.weights_proj.weight": (index_heads, hidden),
        }
    rng = np.random.RandomState(0)  # The one generator whose stream NumPy keeps fixed.
    return {
        name: (0.3 * rng.standard_normal(shape) + ("norm.weight" in name)).astype(np.float32)
        for name, shape in shapes.items()
    }
