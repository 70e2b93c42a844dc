"""Loading a Hugging Face checkpoint into a `Whisper`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jax_paged_attn.backends.selection import Implementation, named_backend
from jax_paged_attn.common import checks
from jax_paged_attn.models import files, hub
from jax_paged_attn.models.checkpoint import default_dtype, fetch_config, open_tensors
from jax_paged_attn.models.families import read_settings
from jax_paged_attn.models.families.common import check_settings
from jax_paged_attn.models.names import check_names, drop_tied_head, is_transposed
from jax_paged_attn.models.tensors import Joined, Stored
from jax_paged_attn.models.whisper.model import StackConfig, Whisper, WhisperConfig

_SUPPORTED = {
    "activation_function": ("gelu",),
    "scale_embedding": (False,),  # transformers ignores it, so nothing could check it.
    "tie_word_embeddings": (True,),
    "quantization_config": (None,),
}
# The checkpoint's name for each step of a parameter's path.
_NAMES = {
    "conv1": "encoder.conv1",
    "conv2": "encoder.conv2",
    "embed": "decoder.embed_tokens",
    "positions": "embed_positions",
    "norm": "layer_norm",
    "attention": "self_attn",
    "attention_norm": "self_attn_layer_norm",
    "cross": "encoder_attn",
    "cross_norm": "encoder_attn_layer_norm",
    "out": "out_proj",
    "mlp_norm": "final_layer_norm",
    "up": "fc1",
    "down": "fc2",
} | dict.fromkeys(["kernel", "scale", "embedding"], "weight")
_ABSENT = ".k_proj.bias"  # It would shift all of a query's scores alike, so no checkpoint has one.


def load_whisper(
    name_or_folder: hub.ModelName,
    dtype: DTypeLike | None = None,
    implementation: Implementation = None,
    *,
    revision: str | None = None,
) -> Whisper:
    """Loads a Whisper checkpoint as an `EncoderDecoderModel`, on one device.

    The arguments and the errors are `from_pretrained`'s.
    """
    backend = named_backend(implementation)
    stored = checks.float_dtype("dtype", default_dtype(backend, None) if dtype is None else dtype)
    config = _config(fetch_config(name_or_folder, revision))
    graph, state = nnx.split(
        nnx.eval_shape(
            lambda: Whisper(config, dtype=stored, implementation=backend, rngs=nnx.Rngs(0))
        )
    )
    opened = open_tensors(files.fetch_weights(name_or_folder, revision))
    tensors = {name: Stored(name, file) for name, file in opened.items()}
    drop_tied_head(tensors, "model.decoder.embed_tokens.weight", "proj_out.weight")
    params = dict(nnx.to_flat_state(state))
    wanted = (name for path in params for name in _tensor_names(path))
    check_names({name for name in wanted if not name.endswith(_ABSENT)}, tensors)
    for path, param in params.items():
        param.set_value(jax.device_put(_read(path, param, tensors)))
    return nnx.merge(graph, state)


def _config(folder: Path) -> WhisperConfig:
    if (family := hub.read_json(folder / "config.json").get("model_type")) != "whisper":
        raise ValueError(f"model_type is {family!r}, not 'whisper'; from_pretrained loads decoders")
    settings = read_settings(folder)
    check_settings(settings, _SUPPORTED)

    def size(name: str) -> int:
        return checks.integer(name, settings[name])

    def stack(half: str, positions: str) -> StackConfig:
        return StackConfig(
            num_layers=size(f"{half}_layers"),
            num_heads=size(f"{half}_attention_heads"),
            intermediate_size=size(f"{half}_ffn_dim"),
            num_positions=size(positions),
        )

    return WhisperConfig(
        vocab_size=size("vocab_size"),
        hidden_size=size("d_model"),
        num_mel_bins=size("num_mel_bins"),
        encoder=stack("encoder", "max_source_positions"),
        decoder=stack("decoder", "max_target_positions"),
    )


def _tensor_names(path: Sequence[Any]) -> list[str]:
    name = ".".join(["model", *(_NAMES.get(step, str(step)) for step in path)])
    return [name.replace("qkv", f"{part}_proj") for part in "qkv"] if "qkv" in path else [name]


def _read(path: Sequence[Any], param: Any, tensors: Mapping[str, Stored]) -> np.ndarray:
    names = _tensor_names(path)
    shape = *param.shape[:-1], param.shape[-1] // len(names)

    def part(name: str) -> np.ndarray:
        if name.endswith(_ABSENT):
            return np.zeros(shape, param.dtype)
        joined = Joined([tensors[name]], shape, param.dtype, transposed=is_transposed(path))
        return joined[(slice(None),) * len(shape)]

    return np.concatenate(list(map(part, names)), axis=-1)
