"""The names of a checkpoint's tensors, and which of them make each of a `Decoder`'s parameters."""

import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from jax_paged_attn.models.config import DecoderConfig
from jax_paged_attn.models.kinds import GatedDeltaLayer, SharedKVLayer
from jax_paged_attn.models.tensors import Stored, same_values

_EMBED, _HEAD = "model.embed_tokens.weight", "lm_head.weight"

# Applied in turn, these lead from what the tools write to the names of transformers' causal LMs.
_RENAMES = {
    r"\b(_fsdp_wrapped_module|_checkpoint_wrapped_module|_orig_mod)\.": "",  # FSDP, torch.compile
    r"^((module|pretrained_model|policy|base_model\.model)\.)+": "",  # DDP, TRL, PEFT
    r"^(model\.)?language_model\.(model\.)?": "",  # A multimodal model's text tower
    r"^(?=(embed_tokens\w*|per_layer_\w+|layers|norm)\.)": "model.",  # A model without its head
}
# What no text logit depends on: other towers, a drafter, and older checkpoints' RoPE frequencies.
_OTHER_PARTS = (
    *("vision_tower", "multi_modal_projector", "audio_tower", "embed_vision", "embed_audio"),
    *("vision_embedder", "visual", "mtp"),
)
_UNREAD = re.compile(rf"(model\.)?({'|'.join(_OTHER_PARTS)})\.|.*rotary_emb\.inv_freq$")
_KV_OF_LAYER = re.compile(r"model\.layers\.(\d+)\.self_attn\.[kv]_(proj|norm)\.")

# The checkpoint's module behind each of the decoder's.
_TOP_LEVEL = {
    "embed": "model.embed_tokens",
    "norm": "model.norm",
    "unembed": "lm_head",
    "layer_embed.table": "model.embed_tokens_per_layer",
    "layer_embed.projection": "model.per_layer_model_projection",
    "layer_embed.norm": "model.per_layer_projection_norm",
}
_IN_LAYER = {
    "attention_norm": "input_layernorm",
    "attention.q_norm": "self_attn.q_norm",
    "attention.k_norm": "self_attn.k_norm",
    "attention.out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "down": "mlp.down_proj",
    "embed_gate": "per_layer_input_gate",
    "embed_up": "per_layer_projection",
    "embed_out_norm": "post_per_layer_input_norm",
}
_WITH_POST_NORMS = {
    "attention_out_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_out_norm": "post_feedforward_layernorm",
}
_IN_GATED_DELTA = {
    "attention.out": "linear_attn.out_proj",
    "attention.out_norm": "linear_attn.norm",
}
# The tensor behind each parameter of a layer that is no module's weight or bias.
_LOOSE = {
    "output_scale": "layer_scalar",
    "conv": "linear_attn.conv1d.weight",
    "log_rate": "linear_attn.A_log",
    "rate_bias": "linear_attn.dt_bias",
}


def tensors_of(
    paths: Sequence[Sequence[Any]], files: Mapping[str, Any], config: DecoderConfig
) -> list[list[Stored]]:
    """For the path of each parameter, its tensors. `files` has the open file behind each name."""
    tensors = {k: x for k, x in _by_plain_name(files).items() if not _is_never_used(k, config)}
    if config.tie_embeddings:
        drop_tied_head(tensors, _EMBED, _HEAD)
    names = [tensor_names(path, config) for path in paths]
    check_names({name for parts in names for name in parts}, tensors)
    return [[tensors[name] for name in parts] for parts in names]


def drop_tied_head(tensors: dict[str, Stored], embed_name: str, head_name: str) -> None:
    """A saver keeps either of two tied tensors, or both. This leaves the embedding."""
    if head := tensors.pop(head_name, None):
        embed = tensors.setdefault(embed_name, head)
        if embed is not head and not same_values(embed, head):
            raise ValueError(
                f"tie_word_embeddings is set, but {head.name} differs from {embed.name}; "
                "to use both, set it to false in config.json"
            )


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


def tensor_names(path: Sequence[Any], config: DecoderConfig) -> dict[str, int | None]:
    """The tensors behind a parameter. Several are joined along their outputs, which it counts."""
    suffix = "bias" if path[-1] == "bias" else "weight"
    if path[0] != "layers":
        return {f"{_TOP_LEVEL['.'.join(path[:-1])]}.{suffix}": None}
    layer = f"model.layers.{path[1]}"
    if path[-1] in _LOOSE:
        return {f"{layer}.{_LOOSE[path[-1]]}": None}
    modules = _modules(".".join(path[2:-1]), config, path[1])
    return {f"{layer}.{module}.{suffix}": outputs for module, outputs in modules.items()}


def is_transposed(path: Sequence[Any]) -> bool:
    return path[-1] in ("kernel", "conv")


def _modules(ours: str, config: DecoderConfig, index: int) -> Mapping[str, int | None]:
    kind = config._layer(index)
    is_delta = isinstance(kind, GatedDeltaLayer)
    if ours == "gate_up":
        return dict.fromkeys(["mlp.gate_proj", "mlp.up_proj"], kind.intermediate_size)
    if ours != "attention.qkv":
        names = _IN_LAYER | (_WITH_POST_NORMS if config.post_norms else {})
        return {(names | _IN_GATED_DELTA if is_delta else names)[ours]: None}
    if is_delta:
        parts = zip(("qkv", "z", "b", "a"), kind._columns, strict=True)
        return {f"linear_attn.in_proj_{part}": outputs for part, outputs in parts}
    own = config._attention(index)
    q = config.num_heads * own.head_dim * (2 if own.output_gate else 1)
    kv = "" if isinstance(kind, SharedKVLayer) else "k" if own.v_from_k else "kv"
    kv_names = [f"self_attn.{part}_proj" for part in kv]
    return {"self_attn.q_proj": q} | dict.fromkeys(kv_names, own.num_kv_heads * own.head_dim)


def _is_never_used(name: str, config: DecoderConfig) -> bool:
    """A checkpoint may have K and V weights in a layer that reads another's."""
    index = int(found[1]) if (found := _KV_OF_LAYER.match(name)) else config.num_layers
    return index < config.num_layers and isinstance(config._layer(index), SharedKVLayer)


def check_names(wanted: set[str], tensors: Mapping[str, Stored]) -> None:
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
