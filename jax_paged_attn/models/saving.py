"""Saving a `Decoder` as a Hugging Face checkpoint."""

import dataclasses
import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jax_paged_attn.common import checks
from jax_paged_attn.models import files, hub
from jax_paged_attn.models.config import DecoderConfig
from jax_paged_attn.models.decoder import Decoder
from jax_paged_attn.models.export import write_config
from jax_paged_attn.models.families import FAMILIES, model_type
from jax_paged_attn.models.merging import MergedWeights
from jax_paged_attn.models.names import is_transposed, tensor_names
from jax_paged_attn.models.tensors import rounded

MAX_SHARD_BYTES = 5 * 10**9

Tensors = Iterable[tuple[str, np.ndarray]]


def save_pretrained(
    model: Decoder, folder: str | os.PathLike[str], *, dtype: DTypeLike | None = None
) -> None:
    """Writes a folder that transformers and `from_pretrained` load, with LoRA adapters merged in.

    It replaces an earlier save's config and weights, but only once the new ones are whole. On
    several hosts all must call it, and the first one writes.

    Args:
        model: On any mesh or none. It is left as it is.
        folder: Made if it is missing. The tokenizer has its own `save_pretrained`.
        dtype: Of the saved weights. By default, the model's `param_dtype`.

    Raises:
        NotImplementedError: No family in transformers computes what this model does.
    """
    checks.instance("model", model, Decoder)
    folder = _checked_folder(folder)
    dtype = checks.float_dtype("dtype", model.param_dtype if dtype is None else dtype)
    config = dataclasses.replace(model.config, tie_embeddings=model.unembed is None)
    is_writer = jax.process_index() == 0
    if is_writer:
        folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder if is_writer else None) as name:
        staging, tensors = Path(name), _tensors(model, config, dtype)
        write_config(staging, config, model.origin, dtype.name)
        if is_writer:
            _write_weights(staging, tensors)
            _replace_save(folder, staging)
        else:
            for _ in tensors:  # Gathering a sharded weight takes every host.
                pass


def _checked_folder(folder: str | os.PathLike[str]) -> Path:
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"folder must be a string or a path, got {type(folder).__name__}")
    if folder == "":  # As a path, it would be the working directory.
        raise ValueError("folder is empty; give the folder to save in")
    path = Path(folder).expanduser()
    if path.is_file():
        raise FileExistsError(f"folder must be a folder, but {path} is a file")
    if (path / files.ADAPTER).exists():
        raise FileExistsError(
            f"{path} holds a PEFT adapter, which transformers would apply to the saved weights; "
            "choose another folder"
        )
    return path


def _tensors(model: Decoder, config: DecoderConfig, dtype: jnp.dtype) -> Tensors:
    plain = nnx.eval_shape(lambda: Decoder(config, dtype=dtype, rngs=nnx.Rngs(0)))
    weights, family = MergedWeights(model), FAMILIES[model_type(config, model.origin)]
    for path, param in nnx.to_flat_state(nnx.state(plain)):
        value, names = weights[path], tensor_names(path, config)
        if value.shape != param.shape:
            raise ValueError(
                f"the model has {'.'.join(map(str, path))} as {list(value.shape)}, but its config "
                f"implies {list(param.shape)}"
            )
        outputs = [count or 0 for count in names.values()]
        parts = np.split(value.T if is_transposed(path) else value, np.cumsum(outputs)[:-1])
        for name, part in zip(names, parts, strict=True):
            stored = part - 1 if family.is_scale_minus_one(name) else part
            yield name, np.ascontiguousarray(rounded(name, stored, param.dtype))
    weights.check_all_read()


def _shards(tensors: Tensors) -> Iterator[dict[str, np.ndarray]]:
    shard: dict[str, np.ndarray] = {}
    for name, tensor in tensors:
        if shard and sum(x.nbytes for x in (*shard.values(), tensor)) > MAX_SHARD_BYTES:
            yield shard
            shard.clear()
        shard[name] = tensor
    yield shard


def _write_weights(folder: Path, tensors: Tensors) -> None:
    save_file, contents, size = hub.require("safetensors.numpy").save_file, [], 0
    for i, shard in enumerate(_shards(tensors)):
        save_file(shard, folder / str(i), {"format": "pt"})
        contents.append(list(shard))
        size += sum(x.nbytes for x in shard.values())
    if len(contents) == 1:
        (folder / "0").rename(folder / files.WHOLE)
        return
    homes: dict[str, str] = {}
    for i, names in enumerate(contents):
        file = f"model-{i + 1:05}-of-{len(contents):05}.safetensors"
        (folder / str(i)).rename(folder / file)
        homes |= dict.fromkeys(names, file)
    index = {"metadata": {"total_size": size}, "weight_map": homes}
    (folder / files.INDEX).write_text(json.dumps(index, indent=2))


def _replace_save(folder: Path, staging: Path) -> None:
    """Moves the staged files in, and removes the earlier weights that they did not replace."""
    earlier = {folder / files.WHOLE, folder / files.INDEX}
    earlier |= set(folder.glob("model-?????-of-?????.safetensors"))
    moved = {path.replace(folder / path.name) for path in sorted(staging.iterdir())}
    for path in earlier - moved:
        path.unlink(missing_ok=True)
