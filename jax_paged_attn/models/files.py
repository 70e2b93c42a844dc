"""Which of a checkpoint's files hold its weights, and what to do where none can be read."""

from pathlib import Path

from jax_paged_attn.models import hub

ADAPTER, GENERATION_CONFIG = "adapter_config.json", "generation_config.json"
WHOLE, INDEX = "model.safetensors", "model.safetensors.index.json"

_RESAVE = "load it with transformers and call save_pretrained, which writes safetensors"
_INSTEAD = {
    "pytorch_model*.bin": _RESAVE,
    "**/*.distcp": "join FSDP's shards with `accelerate merge-weights`",
    "shard-*.safetensors": "consolidate the ranks' shards with torch.distributed.checkpoint",
    "model-*-of-*.safetensors": f"restore the {INDEX} that lists the shards",
    "*.safetensors": f"if that is the whole model, in transformers' names, rename it {WHOLE}",
    "*.gguf": "use the checkpoint that it was converted from",
}


def refuse_adapter(folder: Path, name: hub.ModelName) -> None:
    """Refuses a folder with a PEFT adapter.

    transformers would apply it, and nothing says whether it is already merged into the weights
    beside it.
    """
    if (folder / ADAPTER).exists():
        has_model = (folder / "config.json").exists()
        other_way = f", or remove {ADAPTER} to load the weights beside it" if has_model else ""
        raise NotImplementedError(
            f"{name} holds a PEFT adapter: merge it with PEFT's merge_and_unload() and "
            f"save_pretrained to a new folder{other_way}"
        )


def fetch_weights(name_or_folder: hub.ModelName, revision: str | None) -> Path:
    """Downloads the config and only the weights that will be read. Returns their folder."""
    lists = "config.json", "*.safetensors.index.json"
    names = _listed(hub.fetch(name_or_folder, *lists, revision=revision))
    return hub.fetch(name_or_folder, *lists, *names, revision=revision)


def weight_files(folder: Path) -> list[Path]:
    """Every file that may hold the newest weights.

    `save_pretrained` removes an earlier save's shards, but neither its index nor its whole file.
    So an index without its shards is stale, and of a whole file and shards, either may be.
    """
    listed = [folder / name for name in _listed(folder)]
    present = [path for path in listed if path.exists()]
    if folder / WHOLE in present:
        return present
    if missing := [path for path in listed if path not in present and path != folder / WHOLE]:
        raise FileNotFoundError(f"{missing[0]} is listed as part of the checkpoint, but is missing")
    if not present:
        raise FileNotFoundError(f"{folder} has no {WHOLE}{_advice(folder)}")
    return present


def _listed(folder: Path) -> list[str]:
    named = hub.read_json(folder / "config.json").get("transformers_weights")
    names = []
    for name in [named] if named else [WHOLE, INDEX]:
        if not name.endswith(".json"):
            names.append(name)
        elif named or (folder / name).exists():
            names += _shards(folder / name)
    return list(dict.fromkeys(names))


def _shards(index: Path) -> list[str]:
    files = hub.read_json(index).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise ValueError(f"{index} has no weight_map, from each tensor's name to its file")
    return sorted(set(files.values()))


def _advice(folder: Path) -> str:
    for pattern, advice in _INSTEAD.items():
        if found := min(folder.glob(pattern), default=None):
            return f", but {found.relative_to(folder)}: {advice}"
    return f". If the model is in pytorch_model.bin, {_RESAVE}"  # That is never downloaded.
