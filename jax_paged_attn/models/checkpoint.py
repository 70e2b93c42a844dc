"""Loading Hugging Face checkpoints into a `Decoder`."""

import warnings
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jax_paged_attn.backends.pallas import PallasBackend
from jax_paged_attn.backends.selection import Implementation, named_backend
from jax_paged_attn.backends.target import find_target
from jax_paged_attn.common import checks
from jax_paged_attn.models import files, hub
from jax_paged_attn.models.config import DecoderConfig
from jax_paged_attn.models.decoder import Decoder
from jax_paged_attn.models.families import FAMILIES, decoder_config, described, model_type
from jax_paged_attn.models.names import is_transposed, tensor_names, tensors_of
from jax_paged_attn.models.tensors import Joined, Stored, same_values
from jax_paged_attn.nn.parallel import placements
from jax_paged_attn.nn.placement import Placement
from jax_paged_attn.sharding.axis import MeshAxis


def from_pretrained(
    name_or_folder: hub.ModelName,
    dtype: DTypeLike | None = None,
    implementation: Implementation = None,
    mesh: jax.sharding.Mesh | None = None,
    *,
    head_axis: str = "model",
    revision: str | None = None,
    param_dtype: DTypeLike | None = None,
    remat: bool = False,
) -> Decoder:
    """Loads a Llama, SmolLM2, Mistral, Qwen2, Qwen3, Qwen3.5, Gemma 3 or Gemma 4 checkpoint.

    Of a multimodal model, it loads the text tower.

    Args:
        name_or_folder: A name on the Hugging Face Hub, or a folder.
        dtype: Of weights, computation and caches. By default bfloat16; but float32 on a CPU, where
            it is faster, unless `implementation` names Pallas kernels.
        implementation: As in `paged_attention`.
        mesh: Shards the model over `head_axis`. Each host reads only its own devices' shards.
        head_axis: An axis of `mesh`.
        revision: A branch, tag or commit on the Hub. A folder has none.
        param_dtype: Of the weights alone, as in `Decoder`.
        remat: As in `Decoder`.

    Raises:
        NotImplementedError: The checkpoint asks for something that the decoder lacks.
        ValueError: Its files contradict its config, or each other.
    """
    options: Any = {"head_axis": head_axis, "param_dtype": param_dtype, "remat": remat}
    # The config and the mesh are checked before the large download.
    model = abstract_model(
        name_or_folder, dtype, implementation, mesh, revision=revision, **options
    )
    folder = files.fetch_weights(name_or_folder, revision)
    family, mesh_axis = (
        FAMILIES[model_type(model.config, model.origin)],
        MeshAxis.of(mesh, head_axis),
    )
    if family.warning_in_float16 and model.dtype == jnp.float16:
        warnings.warn(family.warning_in_float16, stacklevel=2)

    (graph, state), placed = nnx.split(model), placements(model)
    params = dict(nnx.to_flat_state(state))
    stored = tensors_of(list(params), open_tensors(folder), model.config)
    for (path, param), tensors in zip(params.items(), stored, strict=True):
        placement = mesh_axis and placed.get(path, Placement(mesh_axis, param.shape))
        shape = placement.plain_shape if placement else param.shape
        value: Any = Joined(tensors, shape, param.dtype, transposed=is_transposed(path))
        if family.is_scale_minus_one(next(iter(tensor_names(path, model.config)))):
            value = value[(slice(None),)] + np.float32(1)
        if placement:
            param.set_value(placement.load(value, param.dtype))
        else:
            param.set_value(jax.device_put(value[(slice(None),) * len(shape)]))
    return nnx.merge(graph, state)


def abstract_model(
    name_or_folder: hub.ModelName,
    dtype: DTypeLike | None = None,
    implementation: Implementation = None,
    mesh: jax.sharding.Mesh | None = None,
    *,
    head_axis: str = "model",
    revision: str | None = None,
    **options: Any,
) -> Decoder:
    """What `from_pretrained` gives, with shapes in place of weights. Only the config is read."""
    backend, _ = named_backend(implementation), MeshAxis.of(mesh, head_axis)
    if isinstance(mesh, jax.sharding.AbstractMesh):
        raise TypeError("mesh must have devices to load onto, but it is an AbstractMesh")
    dtype = checks.float_dtype("dtype", default_dtype(backend, mesh) if dtype is None else dtype)
    config, origin = described(fetch_config(name_or_folder, revision))
    options |= {"implementation": backend, "mesh": mesh, "head_axis": head_axis}
    model = nnx.eval_shape(lambda: Decoder(config, dtype=dtype, rngs=nnx.Rngs(0), **options))
    model.origin = origin
    return model


def default_dtype(backend: Implementation, mesh: jax.sharding.Mesh | None) -> DTypeLike:
    platform = find_target().platform if mesh is None else mesh.devices.flat[0].platform
    is_plain_cpu = platform == "cpu" and not isinstance(backend, PallasBackend)
    return jnp.float32 if is_plain_cpu else jnp.bfloat16


def read_config(name_or_folder: hub.ModelName, *, revision: str | None = None) -> DecoderConfig:
    return decoder_config(fetch_config(name_or_folder, revision))


def fetch_config(name_or_folder: hub.ModelName, revision: str | None) -> Path:
    names = "config.json", files.GENERATION_CONFIG, files.ADAPTER
    folder = hub.fetch(name_or_folder, *names, revision=revision)
    files.refuse_adapter(folder, name_or_folder)
    return folder


def open_tensors(folder: Path) -> dict[str, Any]:
    """The open file behind each tensor name. Where two files have a tensor, they must agree."""
    opened = {path: _open(path) for path in files.weight_files(folder)}
    homes: dict[str, Path] = {}
    for path, file in opened.items():
        for name in file.keys():  # noqa: SIM118 (not a dict)
            first = homes.setdefault(name, path)
            if first != path and not same_values(Stored(name, opened[first]), Stored(name, file)):
                raise ValueError(
                    f"{first} and {path.name} disagree on {name}, so one is left from an earlier "
                    "save; remove that save's files"
                )
    return {name: opened[path] for name, path in homes.items()}


def _open(path: Path) -> Any:
    safetensors = hub.require("safetensors")
    try:
        file = safetensors.safe_open(path, framework="numpy")
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is damaged, or is a Git LFS pointer; download it again ({error})"
        ) from error
    for name in file.keys():  # noqa: SIM118
        dtype = file.get_slice(name).get_dtype()
        if dtype.partition("_")[0] in ("F8", "F6", "F4"):  # NumPy cannot read these.
            raise NotImplementedError(f"{name} is {dtype}; quantised weights are not supported")
    return file
