"""A decoder's architecture."""

import dataclasses
import functools
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_paged_attn.common import checks
from jax_paged_attn.models.kinds import (
    AttentionLayer,
    LayerKind,
    SharedKVLayer,
    check_fields,
    frequencies,
    size,
)

MAX_LAYERS = 4096

_SIZES = "vocab_size", "hidden_size", "intermediate_size", "num_heads", "num_kv_heads", "head_dim"
_FLAGS = (
    *("qkv_bias", "out_bias", "mlp_bias", "qk_norm"),
    *("tie_embeddings", "post_norms", "float32_norms", "layer_scales"),
)
_NUMBERS = "rope_base", "attention_scale", "embed_scale", "final_soft_cap"


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """The sizes and options of a `Decoder`. Lists and arrays are stored as tuples."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_position_embeddings: int = 8192  # The longest sequence, after any scaling of RoPE.
    norm_epsilon: float = 1e-5
    rope_base: float = 10000.0
    rope_frequencies: tuple[float, ...] | None = None  # In place of `rope_base`, for scaled RoPE.
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    tie_embeddings: bool = False
    sliding_windows: tuple[int | None, ...] | None = None  # One for each layer.
    window_rope_frequencies: tuple[float, ...] | None = None  # For layers with a window.
    attention_scale: float | None = None
    activation: str = "silu"  # Or "gelu", in its tanh form.
    post_norms: bool = False  # Whether attention's and the MLP's outputs are normalised too.
    float32_norms: bool = False  # Whether the norms' factors are float32 in a 16-bit model too.
    embed_scale: float | None = None
    final_soft_cap: float | None = None  # On the logits over the vocabulary.
    layer_kinds: tuple[LayerKind, ...] | None = None  # One for each layer; by default, attention.
    layer_embed_dim: int | None = None  # Of a further embedding of each token for each layer.
    layer_scales: bool = False  # Whether a learned number multiplies each layer's output.

    def __post_init__(self) -> None:
        check = functools.partial(check_fields, self)
        check(size, *_SIZES)
        check(size, "max_position_embeddings", "layer_embed_dim", optional=True)
        check(lambda name, n: checks.integer(name, n, maximum=MAX_LAYERS), "num_layers")
        check(checks.loose_flag, *_FLAGS)
        check(_epsilon, "norm_epsilon")
        check(checks.positive_number, *_NUMBERS, optional=True)
        whole_head = functools.partial(frequencies, pairs=self.head_dim // 2)
        check(whole_head, "rope_frequencies", "window_rope_frequencies", optional=True)
        check(self._windows, "sliding_windows", optional=True)
        checks.one_of("activation", self.activation, ("silu", "gelu"))
        if self.num_heads % self.num_kv_heads:
            raise ValueError(
                f"num_kv_heads {self.num_kv_heads} must divide num_heads {self.num_heads}"
            )
        check(self._kinds, "layer_kinds", optional=True)

    def _layer(self, index: int) -> Any:
        """A layer's kind, with the config's value for each that it leaves as None."""
        if self.layer_kinds is not None:
            return self._filled(self.layer_kinds[index])
        window = self.sliding_windows[index] if self.sliding_windows else None
        speeds = self.window_rope_frequencies if window else None
        return self._filled(AttentionLayer(sliding_window=window, rope_frequencies=speeds))

    def _attention(self, index: int) -> Any:
        """As `_layer`, but for a layer that shares K and V it is its source's kind."""
        kind = self._layer(index)
        return self._layer(kind.source) if isinstance(kind, SharedKVLayer) else kind

    def _filled(self, kind: Any) -> Any:
        names = ["intermediate_size"]
        if isinstance(kind, AttentionLayer):
            names += "num_kv_heads", "head_dim", "rope_frequencies"
        return dataclasses.replace(
            kind, **{name: getattr(kind, name) or getattr(self, name) for name in names}
        )

    def _for_each_layer(self, name: str, given: Any, entry: str) -> Sequence[Any]:
        values = given.tolist() if isinstance(given, np.ndarray) else given
        if not isinstance(values, Sequence) or isinstance(values, str | bytes | bytearray):
            raise TypeError(f"{name} must be a tuple, of {entry} a layer; got {given!r:.80}")
        if len(values) != self.num_layers:
            raise ValueError(
                f"{name} needs one entry for each of {self.num_layers} layers, got {len(values)}"
            )
        return values

    def _windows(self, name: str, given: Any) -> tuple[int | None, ...]:
        windows = self._for_each_layer(name, given, "an int or None")
        return tuple(None if w is None else size(f"{name}[{i}]", w) for i, w in enumerate(windows))

    def _kinds(self, name: str, given: Any) -> tuple[LayerKind, ...]:
        kinds = tuple(self._for_each_layer(name, given, "one kind"))
        for other in "sliding_windows", "window_rope_frequencies":
            if getattr(self, other) is not None:
                raise ValueError(f"with {name}, leave out {other}: each AttentionLayer has its own")
        for i, kind in enumerate(kinds):
            if not isinstance(kind, LayerKind):
                raise TypeError(
                    f"{name}[{i}] must be an AttentionLayer, a SharedKVLayer or a GatedDeltaLayer, "
                    f"got {kind!r:.80}"
                )
            if isinstance(kind, AttentionLayer):
                self._check_heads(f"{name}[{i}]", self._filled(kind))
            elif isinstance(kind, SharedKVLayer) and not (
                kind.source < i and isinstance(kinds[kind.source], AttentionLayer)
            ):
                raise ValueError(
                    f"{name}[{i}] has source={kind.source}, which is not an earlier AttentionLayer"
                )
        return kinds

    def _check_heads(self, name: str, kind: Any) -> None:
        if self.num_heads % kind.num_kv_heads:
            raise ValueError(
                f"{name} has num_kv_heads {kind.num_kv_heads}, which must divide num_heads "
                f"{self.num_heads}"
            )
        if (pairs := len(kind.rope_frequencies or ())) > kind.head_dim // 2:
            raise ValueError(
                f"{name} has {pairs} rope_frequencies, but a head of {kind.head_dim} has only "
                f"{kind.head_dim // 2} pairs"
            )

    @property
    def _sharded_sizes(self) -> dict[str, int]:
        """The sizes that are sharded over a mesh's `head_axis`."""
        sizes = {"num_heads": self.num_heads, "intermediate_size": self.intermediate_size}
        return sizes | {"kv_heads": self.num_kv_heads}


@dataclasses.dataclass(frozen=True, repr=False)
class Origin:
    """What a checkpoint said that a `DecoderConfig` does not, kept for `save_pretrained`."""

    settings: str  # As JSON: the family, how RoPE is scaled, and the special tokens.
    generation_config: bytes | None  # That file, which lists a chat model's end-of-turn tokens.


def _epsilon(name: str, value: Any) -> float:
    is_zero = isinstance(value, numbers.Real) and value is not False and value == 0
    return 0.0 if is_zero else checks.positive_number(name, value)
