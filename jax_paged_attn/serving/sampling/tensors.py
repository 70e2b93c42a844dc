"""`SamplingParams` as arrays."""

from typing import Any, NamedTuple

import numpy as np

from jax_paged_attn.common import checks
from jax_paged_attn.serving.request import SamplingParams

_FLOAT32 = np.finfo(np.float32)
_MAX_TEMPERATURE = float(_FLOAT32.max) / 64  # The noise is below 64, so their product is finite.


class SamplingTensors(NamedTuple):
    """Each row's sampling options."""

    seed: Any  # uint32 [rows, 2]; the others are [rows].
    top_k: Any
    temperature: Any
    top_p: Any
    min_p: Any

    @classmethod
    def of(cls, params: SamplingParams, seed: int = 0) -> "SamplingTensors":
        """One row, in NumPy."""
        return cls.of_arrays(np.array(divmod(seed, 2**32), np.uint32), **options_of(params))

    @classmethod
    def of_arrays(
        cls, seed: Any, *, top_k: Any, temperature: Any, top_p: Any, min_p: Any
    ) -> "SamplingTensors":
        """From NumPy's arrays or JAX's."""
        # A filter keeps ties, which bfloat16 logits are full of, but `top_k=1` means greedy.
        temperature = temperature.clip(max=np.float32(_MAX_TEMPERATURE)) * (top_k != 1)
        return cls(seed, top_k, temperature, top_p, min_p)


def options_of(params: SamplingParams) -> dict[str, Any]:
    """The fields that shape the distribution, as NumPy's scalars of 32 bits."""
    return {
        "top_k": np.int32(min(params.top_k or checks.INT32_MAX, checks.INT32_MAX)),
        "temperature": np.float32(min(float(params.temperature), _MAX_TEMPERATURE)),
        "top_p": np.float32(max(float(params.top_p), float(_FLOAT32.tiny))),
        "min_p": np.float32(params.min_p),
    }
