"""An engine's options, and all checks of them that need no weights."""

import dataclasses
import os
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from jax_paged_attn.common import checks
from jax_paged_attn.common.windows import ByWindow, layer_windows
from jax_paged_attn.serving.caches import Footprint, can_copy, init_caches, kv_caches
from jax_paged_attn.serving.config import sizing
from jax_paged_attn.serving.encoder import encoder_spec, init_encoder_caches
from jax_paged_attn.serving.layer_windows import why_no_layer_windows
from jax_paged_attn.serving.model import check_model


@dataclasses.dataclass(kw_only=True)
class EngineOptions:
    """`Engine`'s keywords, checked against a model, which may have shapes in place of weights."""

    model: dataclasses.InitVar[Any]
    num_pages: int | ByWindow[int] | None
    num_states: int | None
    num_encoder_pages: int | None
    page_size: int | None
    max_num_seqs: int
    max_num_batched_tokens: int
    max_model_len: int | None
    eos_token_ids: Any
    sliding_window: int | None
    cache_options: Any
    encoder_cache_options: Any
    memory_fraction: float | None
    enable_prefix_caching: bool
    host_cache_bytes: int | None
    num_speculative_tokens: int | None
    tokenizer: Any
    check_kv: bool
    compilation_cache_dir: Any

    def __post_init__(self, model: Any) -> None:
        check_model(model)
        for name in "enable_prefix_caching", "check_kv":
            setattr(self, name, checks.flag(name, getattr(self, name)))
        self.eos_token_ids = checks.id_set("eos_token_ids", self.eos_token_ids)
        for name in "cache_options", "encoder_cache_options":
            setattr(self, name, _copied_cache_options(name, getattr(self, name)))
        if self.encoder_cache_options and encoder_spec(model) is None:
            raise ValueError("encoder_cache_options is given, but the model has no encoder_spec")
        if self.tokenizer is not None and not _can_decode(self.tokenizer):
            raise TypeError(
                "tokenizer must be a transformers tokenizer, as AutoTokenizer.from_pretrained "
                f"gives; got {self.tokenizer!r:.80}"
            )
        if not isinstance(self.compilation_cache_dir, str | os.PathLike | None):
            raise TypeError(
                f"compilation_cache_dir must be a path, got {self.compilation_cache_dir!r:.80}"
            )
        page_size = sizing.page_size_of(self.page_size)
        self._why_no_windows = why_no_layer_windows(model, page_size, **self.cache_options)
        caches, encoder_caches = self.one_page(model)
        sizing.requested_budget(model, Footprint.of(caches, encoder_caches), **self.sizes)
        if self.host_cache_bytes and not can_copy(caches):
            raise ValueError(
                "host_cache_bytes needs to know where pages lie, but model.init_caches returns "
                "arrays of its own"
            )
        if self.check_kv and not kv_caches(caches):
            raise ValueError("check_kv reads KVCaches, but model.init_caches returns none")

    @property
    def sizes(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in sizing.OPTIONS}

    def init_caches(self, model: Any, **sizes: int) -> Any:
        with layer_windows(not self._why_no_windows):
            return init_caches(model, **sizes, **self.cache_options)

    def init_encoder_caches(self, model: Any, **sizes: int) -> Any:
        return init_encoder_caches(model, **sizes, **self.encoder_cache_options)

    def one_page(self, model: Any) -> tuple[Any, Any]:
        """The shapes of the caches with one page and one state, and of any encoder's caches."""
        graph, state = nnx.split(model)
        sizes = {"num_pages": 1, "page_size": sizing.page_size_of(self.page_size)}

        def both(model: Any) -> tuple[Any, Any]:
            return self.init_caches(model, **sizes), self.init_encoder_caches(model, **sizes)

        if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(state)):
            return jax.eval_shape(lambda s: both(nnx.merge(graph, s)), state)
        return jax.eval_shape(lambda: both(model))

    def warn_of_unused(self) -> None:
        if self._why_no_windows:
            warnings.warn(self._why_no_windows, stacklevel=3)
        if self.num_pages is not None and self.memory_fraction is not None:
            warnings.warn("memory_fraction has no effect, since num_pages is given", stacklevel=3)


def _can_decode(tokenizer: Any) -> bool:
    return callable(getattr(tokenizer, "decode", None)) and not isinstance(
        tokenizer, bytes | bytearray
    )


def _copied_cache_options(what: str, options: Any) -> dict[str, Any]:
    """The pool is made again after each change of weights, when the caller's may have changed."""
    if not isinstance(options, Mapping | None) or not all(type(k) is str for k in options or ()):
        raise TypeError(f"{what} must be a dict of keywords, got {options!r:.80}")
    for name in "num_pages", "page_size", "num_states":
        if name in (options or {}):
            raise TypeError(f"{what} has {name}, which is an option of the engine itself")
    return {
        name: value.copy() if isinstance(value, np.ndarray | list) else value
        for name, value in (options or {}).items()
    }
