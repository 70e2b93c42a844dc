"""The kinds of layer that a `Decoder` is composed of."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jax_paged_attn.common import checks


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionLayer:
    """Softmax attention, with its own `KVCache`. A size or RoPE left as None is the config's."""

    sliding_window: int | None = None
    num_kv_heads: int | None = None
    head_dim: int | None = None
    rope_frequencies: tuple[float, ...] | None = None  # For the first pairs of a head, or for all.
    v_norm: bool = False  # Whether each value head goes through an RMS norm with no weight.
    v_from_k: bool = False  # Whether V is K's projection, as it is before K's norm and RoPE.
    output_gate: bool = False  # Whether a sigmoid of the input scales the heads' outputs.
    intermediate_size: int | None = None  # Of the layer's MLP.

    def __post_init__(self) -> None:
        sizes = "sliding_window", "num_kv_heads", "head_dim", "intermediate_size"
        check_fields(self, size, *sizes, optional=True)
        check_fields(self, frequencies, "rope_frequencies", optional=True)
        check_fields(self, checks.loose_flag, "v_norm", "v_from_k", "output_gate")


@dataclasses.dataclass(frozen=True, kw_only=True)
class SharedKVLayer:
    """Attention over the K and V of an earlier `AttentionLayer`, whose other settings it takes."""

    source: int  # That layer's index.
    intermediate_size: int | None = None

    def __post_init__(self) -> None:
        index = functools.partial(checks.integer, minimum=0, maximum=checks.INT32_MAX)
        check_fields(self, index, "source")
        check_fields(self, size, "intermediate_size", optional=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GatedDeltaLayer:
    """A short causal convolution and the gated delta rule, with a `StateCache` and no pages."""

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    conv_size: int = 4  # The tokens that the convolution sees, its own included.
    intermediate_size: int | None = None

    def __post_init__(self) -> None:
        check_fields(self, size, "num_key_heads", "num_value_heads", "key_dim", "value_dim")
        check_fields(self, lambda name, n: checks.integer(name, n, 2, maximum=256), "conv_size")
        check_fields(self, size, "intermediate_size", optional=True)
        if self.num_value_heads % self.num_key_heads:
            raise ValueError(
                f"num_key_heads {self.num_key_heads} must divide num_value_heads "
                f"{self.num_value_heads}"
            )

    @property
    def _columns(self) -> tuple[int, int, int, int]:
        """Of its fused projection: Q, K and V together; the output gate; beta; and the decay."""
        keys, values = self.num_key_heads * self.key_dim, self.num_value_heads * self.value_dim
        return 2 * keys + values, values, self.num_value_heads, self.num_value_heads


LayerKind = AttentionLayer | SharedKVLayer | GatedDeltaLayer


def check_fields(
    record: Any, rule: Callable[[str, Any], Any], *names: str, optional: bool = False
) -> None:
    """Replaces fields of a frozen dataclass by what `rule(name, value)` returns."""
    for name in names:
        if (value := getattr(record, name)) is not None or not optional:
            object.__setattr__(record, name, rule(name, value))


def size(name: str, value: Any) -> int:
    return checks.integer(name, value, maximum=checks.INT32_MAX)


def frequencies(name: str, given: Any, pairs: int | None = None) -> tuple[float, ...]:
    speeds = checks.real_array(name, given)
    checks.float_array(name, speeds, pairs=pairs)
    if not np.isfinite(speeds).all():
        raise ValueError(f"{name} must be finite, but holds {speeds[~np.isfinite(speeds)][0]}")
    if pairs is None and not len(speeds):
        raise ValueError(f"{name} is empty; give 0 for a pair that does not turn")
    return tuple(map(float, given))
