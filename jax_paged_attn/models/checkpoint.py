"""Loading Hugging Face checkpoints into a `Decoder`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jax_paged_attn import _checks
from jax_paged_attn._split import Split
from jax_paged_attn.backends.pallas import PallasBackend
from jax_paged_attn.backends.selection import Implementation, named_backend
from jax_paged_attn.backends.target import find_target
from jax_paged_attn.models import hub
from jax_paged_attn.models.config import DecoderConfig, check_family, from_hugging_face
from jax_paged_attn.models.decoder import Decoder
from jax_paged_attn.models.tensors import Joined
from jax_paged_attn.nn.parallel import placements
from jax_paged_attn.nn.placement import Placement

_INDEX = "model.safetensors.index.json"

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


def from_pretrained(
    name_or_folder: hub.ModelName,
    dtype: DTypeLike | None = None,
    implementation: Implementation = None,
    mesh: jax.sharding.Mesh | None = None,
    *,
    head_axis: str = "model",
    revision: str | None = None,
) -> Decoder:
    """Loads a Llama, SmolLM2, Mistral, Qwen2, Qwen3 or Gemma 3 text checkpoint in safetensors.

    Args:
        name_or_folder: A name on the Hugging Face Hub, or a folder.
        dtype: Of weights, computation and caches. By default bfloat16; but float32 on a CPU, where
            it is faster, unless `implementation` names Pallas kernels.
        implementation: As in `paged_attention`.
        mesh: Splits the model over `head_axis`. Each host reads only its own devices' shards.
        head_axis: An axis of `mesh`.
        revision: A branch, tag or commit on the Hub.

    Raises:
        NotImplementedError: The checkpoint asks for something that the decoder lacks.
    """
    # The config and the mesh are checked before the large download.
    model = abstract_model(
        name_or_folder, dtype, implementation, mesh, head_axis=head_axis, revision=revision
    )
    config, dtype, split = model.config, model.dtype, Split.of(mesh, head_axis)
    folder = hub.fetch(name_or_folder, _INDEX, "model*.safetensors", revision=revision)
    tensors = _open_tensors(folder)

    (graph, state), placed = nnx.split(model), placements(model)
    is_gemma = config.post_norms
    in_layer = _IN_GEMMA_LAYER if is_gemma else _IN_LAYER
    params = [
        (path, param, _tensor_names(path, in_layer)) for path, param in nnx.to_flat_state(state)
    ]
    _check_names({name for *_, names in params for name in names}, tensors, config.tie_embeddings)
    for path, param, names in params:
        placement = split and placed.get(path, Placement(split, param.shape))
        shape = placement.plain_shape if placement else param.shape
        value: Any = Joined(names, tensors, shape, transposed=path[-1] == "kernel")
        if is_gemma and path[-1] == "scale":  # It stores what a norm adds to 1.
            value = value[(slice(None),)].astype(np.float32) + 1
        if placement:
            param.set_value(placement.load(value, dtype))
        else:
            param.set_value(jax.device_put(value[(slice(None),) * len(shape)]).astype(dtype))
    return nnx.merge(graph, state)


def abstract_model(
    name_or_folder: hub.ModelName,
    dtype: DTypeLike | None = None,
    implementation: Implementation = None,
    mesh: jax.sharding.Mesh | None = None,
    *,
    head_axis: str = "model",
    revision: str | None = None,
) -> Decoder:
    """What `from_pretrained` gives, with shapes in place of weights. Only the config is read."""
    backend, _ = named_backend(implementation), Split.of(mesh, head_axis)
    if isinstance(mesh, jax.sharding.AbstractMesh):
        raise TypeError("mesh must have devices to load onto, but it is an AbstractMesh")
    if dtype is None:
        platform = find_target().platform if mesh is None else mesh.devices.flat[0].platform
        plain_cpu = platform == "cpu" and not isinstance(backend, PallasBackend)
        dtype = jnp.float32 if plain_cpu else jnp.bfloat16
    dtype = _checks.float_dtype("dtype", dtype)
    config = read_config(name_or_folder, revision=revision)
    options: Any = {"implementation": backend, "mesh": mesh, "head_axis": head_axis}
    return nnx.eval_shape(lambda: Decoder(config, dtype=dtype, rngs=nnx.Rngs(0), **options))


def read_config(name_or_folder: hub.ModelName, *, revision: str | None = None) -> DecoderConfig:
    folder = hub.fetch(name_or_folder, "config.json", revision=revision)
    check_family(hub.read_json(folder / "config.json"))  # Before transformers looks for its class.
    auto = hub.require("transformers").AutoConfig
    return from_hugging_face(auto.from_pretrained(folder, trust_remote_code=False).to_dict())


def _open_tensors(folder: Path) -> dict[str, Any]:
    """The open file behind each tensor name."""
    names = {"model.safetensors"}
    if (folder / _INDEX).exists():
        names = set(hub.read_json(folder / _INDEX)["weight_map"].values())
    safetensors, files = hub.require("safetensors"), []
    for name in sorted(names):
        try:
            files.append(safetensors.safe_open(folder / name, framework="numpy"))
        except safetensors.SafetensorError as error:
            raise ValueError(f"{folder / name} is damaged: {error}") from error
    return {key: file for file in files for key in file.keys()}  # noqa: SIM118 (not a dict)


def _tensor_names(path: Sequence[Any], in_layer: dict[str, list[str]]) -> list[str]:
    suffix = "bias" if path[-1] == "bias" else "weight"
    if path[0] == "layers":
        return [f"model.layers.{path[1]}.{module}.{suffix}" for module in in_layer[path[-2]]]
    return [f"{_TOP_LEVEL[path[0]]}.{suffix}"]


def _check_names(wanted: set[str], tensors: dict[str, Any], tied: bool) -> None:
    if missing := sorted(wanted - tensors.keys()):
        raise ValueError(f"the checkpoint lacks {len(missing)} tensors, such as {missing[0]}")
    # Older checkpoints store RoPE's frequencies, and some a second copy of a tied embedding.
    extra = {name for name in tensors.keys() - wanted if not name.endswith("rotary_emb.inv_freq")}
    if tied and "lm_head.weight" in extra:
        head, embed = (
            tensors[n].get_tensor(n) for n in ("lm_head.weight", "model.embed_tokens.weight")
        )
        if not np.array_equal(head, embed):
            raise ValueError(
                "tie_word_embeddings is set, but lm_head.weight differs from the embedding"
            )
        extra.remove("lm_head.weight")
    if extra:
        raise NotImplementedError(
            f"the checkpoint has {len(extra)} tensors that its config has no use for, "
            f"such as {min(extra)}"
        )
