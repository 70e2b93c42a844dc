"""What a config's `rope_parameters` make of RoPE, and of the length of the context."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_paged_attn.common import checks
from jax_paged_attn.nn.yarn import Rope
from jax_paged_attn.ops.rope import rope_frequencies

_ORIGINAL = "original_max_position_embeddings"


def scaled_rope(head_dim: int, rope: Mapping[str, Any], positions: int) -> Rope:
    """RoPE's frequencies and gain. `positions` is the config's `max_position_embeddings`."""
    kind, base = rope["rope_type"], _number(rope, "rope_theta")
    plain = rope_frequencies(head_dim, base)
    if kind == "default":
        return Rope(tuple(plain.tolist()))
    if kind == "linear":
        return Rope(tuple((plain / _number(rope, "factor")).tolist()))
    if kind == "llama3":
        return Rope(tuple(_llama3(plain, rope).tolist()))
    if kind == "yarn":
        return _yarn(head_dim, base, rope, positions)
    raise NotImplementedError(
        f"rope_type {kind!r} is not supported; 'default', 'linear', 'llama3' and 'yarn' are"
    )


def proportional_rope(head_dim: int, rope: Mapping[str, Any]) -> tuple[float, ...]:
    """Gemma 4's frequencies: the fastest pairs turn as in plain RoPE, and the others not at all."""
    rope = {"factor": 1, "partial_rotary_factor": 1, **rope}
    speeds = rope_frequencies(head_dim, _number(rope, "rope_theta")) / _number(rope, "factor")
    speeds[int(_number(rope, "partial_rotary_factor") * head_dim // 2) :] = 0
    return tuple(speeds.tolist())


def context_length(rope: Mapping[str, Any], positions: int) -> int:
    """The longest sequence that a config allows, after RoPE's scaling.

    Linear scaling stretches `positions`, and YaRN stretches the original context. With Llama 3's
    scaling, `positions` is already the stretched length.
    """
    stretched = {"linear": positions, "yarn": rope.get(_ORIGINAL)}.get(rope["rope_type"])
    return max(positions, int((stretched or 0) * (rope.get("factor") or 1)))


def _number(rope: Mapping[str, Any], name: str) -> float:
    return checks.positive_number(f"RoPE's {name}", rope.get(name))


def _llama3(plain: np.ndarray, rope: Mapping[str, Any]) -> np.ndarray:
    """Slows the pairs that turn seldom in the original context, and keeps those that turn often."""
    turns = _number(rope, _ORIGINAL) * plain / (2 * np.pi)
    between = [_number(rope, "low_freq_factor"), _number(rope, "high_freq_factor")]
    kept = np.interp(turns, between, [0, 1])
    return plain * (kept + (1 - kept) / _number(rope, "factor"))


def _yarn(head_dim: int, base: float, rope: Mapping[str, Any], positions: int) -> Rope:
    names = _ORIGINAL, "factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"
    settings = {name: rope.get(name) for name in names}
    if settings["factor"] is None:
        settings["factor"] = positions / _number(rope, _ORIGINAL)
    yarn = Rope.create(head_dim, base, settings, truncate=bool(rope.get("truncate", True)))
    gain = yarn.gain if rope.get("attention_factor") is None else _number(rope, "attention_factor")
    return Rope(yarn.frequencies, gain)
