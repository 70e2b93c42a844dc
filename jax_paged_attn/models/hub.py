"""A model's files, from a folder or the Hugging Face Hub. This needs the `models` extra."""

import importlib
import json
import logging
import os
from pathlib import Path
from typing import Any

ModelName = str | os.PathLike[str]


def require(module: str) -> Any:
    """Imports a package of the `models` extra, or says how to install it."""
    logging.getLogger("transformers").addFilter(_not_about_torch)
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"loading a model needs {error.name}: install jax-paged-attn with its `models` extra"
        ) from error


def _not_about_torch(record: logging.LogRecord) -> bool:
    """Drops transformers' notice that torch is missing, since its models are not used."""
    return not str(record.msg).startswith("PyTorch was not found")


def fetch(name_or_folder: ModelName, *patterns: str, revision: str | None = None) -> Path:
    """A folder with the model's files that match `patterns`, downloaded if need be."""
    _check_arguments(name_or_folder, revision)
    path = Path(name_or_folder).expanduser()
    if path.is_dir():
        if revision is not None:
            raise ValueError(
                f"revision={revision!r} is for a name on the Hub, but {path} is a folder"
            )
        return path
    if path.is_file():
        raise FileNotFoundError(f"{path} is not a folder but a file; give the folder that holds it")
    if not isinstance(name_or_folder, str) or name_or_folder.startswith(("/", ".", "~")):
        raise FileNotFoundError(f"{path} is not a folder")
    hub, errors = require("huggingface_hub"), require("huggingface_hub.errors")
    try:
        return Path(
            hub.snapshot_download(name_or_folder, revision=revision, allow_patterns=list(patterns))
        )
    except errors.HFValidationError as error:
        raise ValueError(
            f"{name_or_folder!r} is not a folder, nor a name such as 'owner/model' on the Hub"
        ) from error
    except OSError as error:
        wanted = "it" if revision is None else f"its revision {revision!r}"
        cause = str(error).strip().partition("\n")[0]
        raise OSError(
            f"{name_or_folder!r} is not a folder, and the Hugging Face Hub did not give {wanted}: "
            f"{cause}"
        ) from error


def _check_arguments(name_or_folder: Any, revision: Any) -> None:
    if not isinstance(name_or_folder, str | os.PathLike):
        raise TypeError(
            f"name_or_folder must be a string or a path, got {type(name_or_folder).__name__}"
        )
    if not isinstance(revision, str | None):
        raise TypeError(f"revision must be a branch, tag or commit as a string, got {revision!r}")
    if name_or_folder == "":  # As a path, it would be the working directory.
        raise ValueError("name_or_folder is empty; give a folder or a name on the Hub")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, but holds {content!r:.40}")
    return content


def one_line(error: Exception) -> str:
    return " ".join(str(error).split())
