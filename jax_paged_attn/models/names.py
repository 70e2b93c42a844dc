"""The names of a checkpoint's tensors, and which of them make each of a `Decoder`'s parameters."""

import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from jax_paged_attn.models.config import DecoderConfig
from jax_paged_attn.models.tensors import Stored, same_values

_EMBED, _HEAD = "model.embed_tokens.weight", "lm_head.weight"

# Applied in turn, these lead from what the tools write to the names of transformers' causal LMs.
_RENAMES = {
    r"\b(_fsdp_wrapped_module|_checkpoint_wrapped_module|_orig_mod)\.": "",  # FSDP, torch.compile
    r"^((module|pretrained_model|policy|base_model\.model)\.)+": "",  # DDP, TRL, PEFT
    r"^(model\.)?language_model\.(model\.)?": "",  # A multimodal model's text tower
    r"^(?=(embed_tokens|layers|norm)\.)": "model.",  # A model without its head
}
# What no text logit depends on. Older checkpoints store RoPE's frequencies.
_UNREAD = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.|.*rotary_emb\.inv_freq$")

# The checkpoint's modules behind each of the decoder's. Several are joined along their outputs.
_TOP_LEVEL = {"embed": "model.embed_tokens", "norm": "model.norm", "unembed": "lm_head"}
_IN_LAYER = {
    "attention_norm": ["input_layernorm"],
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "q_norm": ["self_attn.q_norm"],
    "k_norm": ["self_attn.k_norm"],
    "out": ["self_attn.o_proj"],
    "mlp_norm": ["post_attention_layernorm"],
    "gate_up": ["mlp.gate_proj", "mlp.up_proj"],
    "down": ["mlp.down_proj"],
}
_IN_GEMMA_LAYER = _IN_LAYER | {
    "attention_out_norm": ["post_attention_layernorm"],
    "mlp_norm": ["pre_feedforward_layernorm"],
    "mlp_out_norm": ["post_feedforward_layernorm"],
}


def tensors_of(
    paths: Sequence[Sequence[Any]], files: Mapping[str, Any], config: DecoderConfig
) -> list[list[Stored]]:
    """For the path of each parameter, its tensors. `files` has the open file behind each name."""
    tensors = _by_plain_name(files)
    if config.tie_embeddings and (head := tensors.pop(_HEAD, None)):
        # A saver keeps either of two tied tensors, or both.
        embed = tensors.setdefault(_EMBED, head)
        if embed is not head and not same_values(embed, head):
            raise ValueError(
                f"tie_word_embeddings is set, but {head.name} differs from {embed.name}; "
                "to use both, set it to false in config.json"
            )
    names = [tensor_names(path, config) for path in paths]
    _check_names({name for parts in names for name in parts}, tensors)
    return [[tensors[name] for name in parts] for parts in names]


def _by_plain_name(files: Mapping[str, Any]) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    for name, file in files.items():
        plain, tensor = name, Stored(name, file)
        for pattern, replacement in _RENAMES.items():
            plain = re.sub(pattern, replacement, plain)
        if _UNREAD.match(plain):
            continue
        first = tensors.setdefault(plain, tensor)
        if first is not tensor and not same_values(first, tensor):
            raise ValueError(f"the checkpoint has both {first.name} and {name}, and they differ")
    return tensors


def tensor_names(path: Sequence[Any], config: DecoderConfig) -> list[str]:
    suffix = "bias" if path[-1] == "bias" else "weight"
    if path[0] == "layers":
        modules = (_IN_GEMMA_LAYER if config.post_norms else _IN_LAYER)[path[-2]]
        return [f"model.layers.{path[1]}.{module}.{suffix}" for module in modules]
    return [f"{_TOP_LEVEL[path[0]]}.{suffix}"]


def _check_names(wanted: set[str], tensors: Mapping[str, Stored]) -> None:
    extra = {name: tensors[name].name for name in sorted(tensors.keys() - wanted)}
    inside = [stored for name, stored in extra.items() if name.startswith(("model.", "lm_head."))]
    if adapters := [name for name in inside if re.search(r"\.(lora_|base_layer\.)", name)]:
        raise NotImplementedError(
            f"the checkpoint holds a PEFT adapter, as in {adapters[0]}: merge it with PEFT's "
            "merge_and_unload() before saving"
        )
    if missing := sorted(wanted - tensors.keys()):
        others = f"; it has {len(extra)} others, such as {min(extra.values())}" if extra else ""
        raise ValueError(
            f"the checkpoint lacks {len(missing)} tensors, such as {missing[0]}{others}"
        )
    if inside:
        raise NotImplementedError(
            f"the checkpoint has {len(inside)} tensors that its config has no use for, "
            f"such as {inside[0]}"
        )
    if extra:
        warnings.warn(
            f"left out {len(extra)} tensors that are no part of the language model, such as "
            f"{min(extra.values())}",
            stacklevel=4,
        )
