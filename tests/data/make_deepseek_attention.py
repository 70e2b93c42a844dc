"""Writes deepseek_attention.json: transformers' outputs for tests/support/deepseek.py.

This needs torch, which the tests do not. Run `python -m tests.data.make_deepseek_attention`.
"""

import copy
import json
from pathlib import Path

import torch
import transformers

from tests.support import deepseek


def attention_output(settings):
    """The layer runs inside a model, which makes its mask and its RoPE tables."""
    family = "deepseek_v32" if "index_topk" in settings else "deepseek_v3"
    rest = {"num_hidden_layers": 1, "vocab_size": 8, "intermediate_size": 8}
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(settings), **rest)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    block, seen = model.layers[0], []
    block.input_layernorm = torch.nn.Identity()
    block.self_attn.load_state_dict(
        {name: torch.tensor(x) for name, x in deepseek.tensors(settings).items()}
    )
    block.self_attn.register_forward_hook(lambda _, __, result: seen.append(result[0]))
    with torch.no_grad():
        model(inputs_embeds=torch.tensor(deepseek.inputs())[None], use_cache=False)
    return seen[0][0, deepseek.ROWS].double().round(decimals=6).tolist()


outputs = {name: attention_output(settings) for name, settings in deepseek.CONFIGS.items()}
made = {"transformers": transformers.__version__, "torch": torch.__version__}
Path(__file__).with_name("deepseek_attention.json").write_text(
    json.dumps(made | {"outputs": outputs}) + "\n"
)
