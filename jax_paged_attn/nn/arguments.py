"""The keywords and the checks that the layers share."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx

from jax_paged_attn.backends.selection import Implementation
from jax_paged_attn.common import checks, limits
from jax_paged_attn.common.windows import layer_windows
from jax_paged_attn.options import CacheOptions
from jax_paged_attn.sharding.axis import Mesh

MAX_FEATURES = 2**20
MAX_WEIGHTS = 2**32  # In one matrix: fourteen times Llama-3-405B's fused QKV.


class CallKeywords(CacheOptions, total=False):
    """What a layer's call passes on to attention, in place of the layer's own settings."""

    scale: float | None
    implementation: Implementation
    # The rest are for a call with no cache.
    dropout_rate: float | None
    dropout_rng: jax.Array | None
    mesh: Mesh | None
    head_axis: str | None


def size(name: str, value: Any, minimum: int = 1) -> int:
    """Checks a count of heads, or a head's width."""
    return checks.integer(name, value, minimum, maximum=limits.MAX_HEAD_DIM)


def compute_dtype(dtype: Any, param_dtype: Any) -> jnp.dtype:
    if dtype is None:
        return checks.float_dtype("param_dtype, the default dtype,", param_dtype)
    if not isinstance(param_dtype, type | str | jnp.dtype) or not jnp.issubdtype(
        param_dtype, jnp.floating
    ):
        raise TypeError(f"param_dtype must be a floating-point dtype, got {param_dtype!r}")
    return checks.float_dtype("dtype", dtype)


def check_rngs(rngs: Any) -> None:
    if not isinstance(rngs, nnx.Rngs):
        raise TypeError(f"rngs must be an nnx.Rngs, such as nnx.Rngs(0); got {type(rngs).__name__}")


def check_matrices(**shapes: tuple[int, int]) -> None:
    """Refuses weight matrices that are too large, before any of them is allocated."""
    for name, (rows, columns) in shapes.items():
        if rows * columns > MAX_WEIGHTS:
            raise ValueError(
                f"these sizes make {name} a matrix of {rows} by {columns}, but one may hold at "
                f"most {MAX_WEIGHTS} weights"
            )
    limits.check_fits("the layer's weights", 4 * sum(map(math.prod, shapes.values())))


def cache_window(layer: Any, asked: int | Literal["own"] | None, num_pages: Any) -> Any:
    """The `sliding_window` of a layer's cache: by default its own, if each window has a pool."""
    if not (isinstance(asked, str) and asked == "own"):
        return asked
    if not (layer_windows.value or isinstance(num_pages, Mapping)):
        return None
    back, _ = getattr(layer, "local_window_size", None) or (None, None)
    return None if back is None else back + 1


def check_one_result(options: Mapping[str, Any]) -> None:
    if checks.flag("return_lse", options.get("return_lse", False)):
        raise TypeError("return_lse is not for a layer, which returns the projected output")
    if checks.is_per_token("output_scale", options.get("output_scale")):
        raise TypeError('output_scale="per_token" is not for a layer, which projects the output')
