"""A decoder's weights on the host, as they are without a mesh and with its adapters merged in."""

import functools
from typing import Any

import numpy as np
from flax import nnx

from jax_paged_attn.models.block import Block
from jax_paged_attn.models.decoder import Decoder
from jax_paged_attn.models.gated_delta import GatedDelta
from jax_paged_attn.nn import interception
from jax_paged_attn.nn.linear import has_stock_matmul
from jax_paged_attn.nn.parallel import (
    ColumnParallelLinear,
    KeyPath,
    RowParallelLinear,
    VocabParallelEmbed,
    placements,
)
from jax_paged_attn.nn.state import whole

_TABLES = nnx.Embed, VocabParallelEmbed


class MergedWeights:
    """Reads one weight at a time, so that the host never holds the whole model."""

    def __init__(self, model: Decoder) -> None:
        self._model, self._placements = model, placements(model)
        params = nnx.to_flat_state(nnx.state(model, nnx.Param))
        self._unread = {id(param): path for path, param in params}

    def __getitem__(self, path: KeyPath) -> np.ndarray:
        """The float32 value for a path in a plain decoder's state."""
        module, name = path[:-1], path[-1]
        if module == ("unembed",):
            return self._kernel(module).T
        if name == "kernel":
            return self._kernel(module)
        if name == "bias":
            while type(self._at(module)) is nnx.LoRA:
                module = (*module, "base_module")
        elif type(self._at(module)) not in (nnx.RMSNorm, Block, GatedDelta, *_TABLES):
            raise self._unknown(module)
        return self._read((*module, name))

    def check_all_read(self) -> None:
        if self._unread:
            raise NotImplementedError(
                f"the model has {_dotted(next(iter(self._unread.values())))}, for which a "
                "checkpoint has no place; remove it, and save it by itself"
            )

    def _kernel(self, path: KeyPath) -> np.ndarray:
        """The `[in, out]` matrix that the module at `path` multiplies by."""
        module = self._at(path)
        if type(module) is nnx.LoRA:
            base = 0 if module.base_module is None else self._kernel((*path, "base_module"))
            return base + self._product(path, "lora")
        if type(module) in _TABLES:
            return self._read((*path, "embedding")).T
        is_split = type(module) in (ColumnParallelLinear, RowParallelLinear)
        is_flax = type(module) in (nnx.Linear, nnx.LoRALinear) and has_stock_matmul(module)
        if not (is_split or is_flax):
            raise self._unknown(path)
        kernel = self._read((*path, "kernel"))
        if type(module) is nnx.LoRALinear:
            kernel = kernel + self._kernel((*path, "lora"))
        if hasattr(module, "kernel_lora_a"):
            scale = interception.lora_scale(self._model, module)
            kernel = kernel + scale * self._product(path, "kernel_lora")
        return kernel

    def _product(self, path: KeyPath, name: str) -> np.ndarray:
        return self._read((*path, f"{name}_a")) @ self._read((*path, f"{name}_b"))

    def _read(self, path: KeyPath) -> np.ndarray:
        param = self._at(path)
        if not isinstance(param, nnx.Variable):
            raise NotImplementedError(
                f"{_dotted(path)} is a {type(param).__name__}, but only a plain parameter can be "
                "saved; save the model that it was quantised or made from"
            )
        self._unread.pop(id(param), None)
        return whole(param[...], self._placements.get(path)).astype(np.float32)

    def _at(self, path: KeyPath) -> Any:
        def child(node: Any, key: Any) -> Any:
            return node[key] if isinstance(key, int) else getattr(node, key, None)

        return functools.reduce(child, path, self._model)

    def _unknown(self, path: KeyPath) -> NotImplementedError:
        return NotImplementedError(
            f"{_dotted(path)} is a {type(self._at(path)).__name__} that may compute anything, so "
            "it cannot be saved; merge it into a plain layer first. nnx.LoRA, nnx.LoRALinear and "
            "qwix's LoRA are merged for you"
        )


def _dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))
