"""`EncoderSpec`: what an encoder takes."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_paged_attn.common import checks
from jax_paged_attn.common.limits import MAX_TOKENS


@dataclasses.dataclass(frozen=True, kw_only=True)
class EncoderSpec:
    """One request's input to an encoder: an array whose last axis is time.

    Attributes:
        shape: Of the longest input.
        vocab_size: If given, the input is int32 token ids below this. Otherwise it is float32.
        min_length: Of the last axis.
        stride: The steps of that axis for each position of the encoder's output, rounded up.
    """

    shape: Sequence[int]
    vocab_size: int | None = None
    min_length: int = 1
    stride: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.shape, tuple | list) or not self.shape:
            raise TypeError(f"shape must be a tuple that ends in a length, got {self.shape!r:.80}")
        shape = tuple(checks.integer("each of shape", n, maximum=MAX_TOKENS) for n in self.shape)
        object.__setattr__(self, "shape", shape)
        if self.vocab_size is not None:
            checks.integer("vocab_size", self.vocab_size, maximum=checks.INT32_MAX)
        for name in "min_length", "stride":
            checks.integer(name, getattr(self, name), maximum=shape[-1])

    @property
    def _dtype(self) -> type:
        return np.float32 if self.vocab_size is None else np.int32

    @property
    def _max_positions(self) -> int:
        return self._positions(self.shape[-1])

    def _positions(self, length: Any) -> Any:
        return -(-length // self.stride)

    def _array(self, name: str, given: Any, *, batched: bool = False) -> Any:
        """One input, or with a leading axis several, in the right dtype and of a right shape."""
        *features, longest = self.shape
        x = checks.as_array(name, given, "numbers" if self.vocab_size is None else "integers")
        own = list(x.shape[batched:])
        if own[:-1] != features or not own or not self.min_length <= own[-1] <= longest:
            length = longest if self.min_length == longest else f"{self.min_length} to {longest}"
            wanted = ", ".join(map(str, [*["prompts"] * batched, *features, length]))
            raise ValueError(f"{name} must have shape [{wanted}], got {list(x.shape)}")
        if self.vocab_size is None:
            return checks.real_array(name, x)
        return checks.int_array(name, x, x.ndim)

    def _check_values(self, name: str, x: np.ndarray) -> None:
        if self.vocab_size is not None:
            checks.below(name, x, self.vocab_size, "the encoder's tokens")
        elif not np.isfinite(x).all():
            raise ValueError(f"{name} holds NaN or Inf, as float32")
