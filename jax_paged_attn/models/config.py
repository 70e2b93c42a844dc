"""A decoder's architecture."""

import dataclasses
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jax_paged_attn.common import checks

MAX_LAYERS = 4096

_SIZES = "vocab_size", "hidden_size", "intermediate_size", "num_heads", "num_kv_heads", "head_dim"
_FLAGS = (
    *("qkv_bias", "out_bias", "mlp_bias", "qk_norm"),
    *("tie_embeddings", "post_norms", "float32_norms"),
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

    def __post_init__(self) -> None:
        def check(rule: Callable[[str, Any], Any], *names: str, optional: bool = False) -> None:
            for name in names:
                if (value := getattr(self, name)) is not None or not optional:
                    object.__setattr__(self, name, rule(name, value))

        check(_size, *_SIZES)
        check(_size, "max_position_embeddings", optional=True)
        check(lambda name, n: checks.integer(name, n, maximum=MAX_LAYERS), "num_layers")
        check(checks.loose_flag, *_FLAGS)
        check(_epsilon, "norm_epsilon")
        check(checks.positive_number, *_NUMBERS, optional=True)
        check(self._frequencies, "rope_frequencies", "window_rope_frequencies", optional=True)
        check(self._windows, "sliding_windows", optional=True)
        checks.one_of("activation", self.activation, ("silu", "gelu"))
        if self.num_heads % self.num_kv_heads:
            raise ValueError(
                f"num_kv_heads {self.num_kv_heads} must divide num_heads {self.num_heads}"
            )

    def _frequencies(self, name: str, given: Any) -> tuple[float, ...]:
        speeds = checks.real_array(name, given)
        checks.float_array(name, speeds, pairs=self.head_dim // 2)
        if not np.isfinite(speeds).all():
            raise ValueError(f"{name} must be finite, but holds {speeds[~np.isfinite(speeds)][0]}")
        return tuple(map(float, given))

    def _windows(self, name: str, given: Any) -> tuple[int | None, ...]:
        windows = given.tolist() if isinstance(given, np.ndarray) else given
        if not isinstance(windows, Sequence) or isinstance(windows, str | bytes | bytearray):
            raise TypeError(f"{name} must be a tuple, of an int or None a layer; got {given!r:.80}")
        if len(windows) != self.num_layers:
            raise ValueError(
                f"{name} needs one entry for each of {self.num_layers} layers, got {len(windows)}"
            )
        return tuple(None if w is None else _size(f"{name}[{i}]", w) for i, w in enumerate(windows))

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


def _size(name: str, value: Any) -> int:
    return checks.integer(name, value, maximum=checks.INT32_MAX)


def _epsilon(name: str, value: Any) -> float:
    is_zero = isinstance(value, numbers.Real) and value is not False and value == 0
    return 0.0 if is_zero else checks.positive_number(name, value)
