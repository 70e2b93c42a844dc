"""A model's files, from a folder or the Hugging Face Hub. This needs the `models` extra."""

import importlib
import json
import logging
import os
from pathlib import Path
from typing import Any

ModelName = str | os.PathLike[str]


def require(module: str) -> Any:
    logging.getLogger("transformers").addFilter(_not_about_torch)
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"loading a model needs {error.name}: install jax-paged-attn with its `models` extra"
        ) from error


def _not_about_torch(record: logging.LogRecord) -> bool:
    """transformers says that it has no models without torch, but only its tokenizers are used."""
    return not str(record.msg).startswith("PyTorch was not found")


def fetch(name_or_folder: ModelName, *patterns: str, revision: str | None = None) -> Path:
    """The folder with those of the model's files, which are downloaded if need be."""
    path = Path(name_or_folder).expanduser()
    if path.is_dir():
        return path
    if not isinstance(name_or_folder, str) or name_or_folder.startswith(("/", ".", "~")):
        raise FileNotFoundError(f"{path} is not a folder")
    hub = require("huggingface_hub")
    try:
        return Path(
            hub.snapshot_download(name_or_folder, revision=revision, allow_patterns=list(patterns))
        )
    except OSError as error:
        cause = str(error).strip().splitlines()[0]
        raise OSError(
            f"{name_or_folder!r} is not a folder, and the Hugging Face Hub did not give it: {cause}"
        ) from error


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
