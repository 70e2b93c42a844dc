"""How a `DecoderConfig` becomes a Hugging Face config: the inverse of `families`."""

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jax_paged_attn.models import hub
from jax_paged_attn.models.config import DecoderConfig, Origin
from jax_paged_attn.models.families import FAMILIES, decoder_config, model_type
from jax_paged_attn.models.families.common import common_settings
from jax_paged_attn.models.files import GENERATION_CONFIG
from jax_paged_attn.models.kinds import AttentionLayer
from jax_paged_attn.ops.rope import rope_frequencies

# The fields that are compared in each layer, and those that do not change what a model computes.
_NOT_COMPARED = {
    *("layer_kinds", "sliding_windows", "intermediate_size", "num_kv_heads", "head_dim"),
    *("rope_base", "rope_frequencies", "window_rope_frequencies", "attention_scale"),
    *("float32_norms", "max_position_embeddings"),
}


def write_config(folder: Path, config: DecoderConfig, origin: Origin | None, dtype: str) -> None:
    """Writes config.json, and refuses `config` if that would be read as another architecture."""
    kept = {} if origin is None else json.loads(origin.settings)
    family = model_type(config, origin)
    settings = {**common_settings(config), **FAMILIES[family].write(config), **kept}
    settings |= {"model_type": family, "architectures": [FAMILIES[family].causal_lm]}
    auto, errors = hub.require("transformers").AutoConfig, hub.require("huggingface_hub.errors")
    try:
        written = auto.for_model(**settings, dtype=dtype)
    except errors.StrictDataclassError as error:
        raise NotImplementedError(
            f"transformers' {family} cannot hold this config: {hub.one_line(error)}"
        ) from error
    written.to_json_file(folder / "config.json")
    _check_same(config, decoder_config(folder), family)
    if origin is not None and origin.generation_config is not None:
        (folder / GENERATION_CONFIG).write_bytes(origin.generation_config)


def _effective(config: DecoderConfig) -> Iterator[tuple[str, Any]]:
    """What decides a model's function, with the defaults spelled out."""
    for field in dataclasses.fields(config):
        if field.name not in _NOT_COMPARED:
            value = getattr(config, field.name)
            yield field.name, (value or 1.0) if field.name == "embed_scale" else value
    for kind in map(config._layer, range(config.num_layers)):
        yield "layer_kinds", type(kind).__name__
        fields = dict(vars(kind))
        if isinstance(kind, AttentionLayer):
            plain = tuple(rope_frequencies(fields["head_dim"], config.rope_base).tolist())
            fields["rope_frequencies"] = kind.rope_frequencies or plain
            fields["attention_scale"] = config.attention_scale or fields["head_dim"] ** -0.5
        yield from fields.items()


def _check_same(config: DecoderConfig, read: DecoderConfig, family: str) -> None:
    for (name, ours), (_, theirs) in zip(_effective(config), _effective(read), strict=True):
        is_rounded = name.endswith(("_frequencies", "_scale")) and np.size(ours) == np.size(theirs)
        if np.allclose(ours, theirs, 1e-6, 0) if is_rounded else ours == theirs:
            continue
        advice = "; scaled RoPE is saved only for a model from from_pretrained"
        raise NotImplementedError(
            f"transformers' {family}, the nearest family, cannot hold this config's "
            f"{name}={ours!r:.60}{advice if 'rope' in name else ''}"
        )
