"""A layer's rotary embedding, plain or stretched by YaRN."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_paged_attn.common import checks
from jax_paged_attn.ops.rope import apply_rope, rope_frequencies

_REQUIRED = "factor", "original_max_position_embeddings"
_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "mscale": None, "mscale_all_dim": None}


class Rope(NamedTuple):
    frequencies: tuple[float, ...]
    gain: float = 1.0  # YaRN's factor on the rotated part of each query and key.
    score_gain: float = 1.0  # YaRN's factor on the softmax scale.

    @classmethod
    def create(
        cls, dim: int, base: float, scaling: Mapping[str, Any] | None, *, truncate: bool = True
    ) -> "Rope":
        """`scaling` is the `rope_scaling` of a DeepSeek checkpoint's config.json.

        YaRN slows the low frequencies, along a ramp over the rotated pairs. `truncate` widens that
        ramp to whole pairs, as transformers' option of that name does.
        """
        speeds = rope_frequencies(dim, checks.positive_number("rope_base", base))
        if (yarn := _settings(scaling, base)) is None:
            return cls(tuple(speeds.tolist()))

        def pair_that_turns(times: float) -> float:
            """Which pair makes this many turns over the original context."""
            wavelength = yarn["original_max_position_embeddings"] / times
            return dim / 2 * math.log(wavelength / (2 * math.pi), base)

        def temperature(weight: float | None) -> float:
            return 1 + 0.1 * (weight or 0) * max(math.log(yarn["factor"]), 0)

        fast, slow = pair_that_turns(yarn["beta_fast"]), pair_that_turns(yarn["beta_slow"])
        if truncate:
            fast, slow = math.floor(fast), math.ceil(slow)
        fast, slow = max(fast, 0), min(slow, dim - 1)
        slowed = np.clip((np.arange(dim // 2) - fast) / ((slow - fast) or 1e-3), 0, 1)
        speeds *= 1 - slowed + slowed / yarn["factor"]
        rotated, whole = yarn["mscale"], yarn["mscale_all_dim"]
        gain = temperature(rotated) / temperature(whole) if rotated and whole else temperature(1)
        return cls(tuple(speeds.tolist()), gain, temperature(whole) ** 2)

    def __call__(self, x: jax.Array, positions: jax.Array, *, interleaved: bool) -> jax.Array:
        turned = apply_rope(x, positions, interleaved=interleaved, frequencies=self.frequencies)
        return turned if self.gain == 1 else turned * self.gain


def _settings(scaling: Mapping[str, Any] | None, base: float) -> dict[str, Any] | None:
    if scaling is None:
        return None
    checks.instance("rope_scaling", scaling, Mapping)
    given = {name: value for name, value in scaling.items() if value is not None}
    kind, *again = [given.pop(name) for name in ("rope_type", "type") if name in given] or ["yarn"]
    if again and again != [kind]:
        raise ValueError(f"rope_scaling has rope_type {kind!r}, but type {again[0]!r}")
    checks.one_of("the type of rope_scaling", kind, ("yarn", "default"))
    if (theta := given.pop("rope_theta", base)) != base:
        raise ValueError(f"rope_scaling has rope_theta {theta}, but rope_base is {base}")
    if kind == "default":
        if given:
            raise ValueError(
                f"rope_scaling has {list(given)}, which its type 'default' never reads"
            )
        return None
    if missing := [name for name in _REQUIRED if name not in given]:
        raise ValueError(f"rope_scaling lacks {' and '.join(missing)}")
    for name, value in given.items():
        checks.one_of("each key of rope_scaling", name, (*_REQUIRED, *_DEFAULTS))
        if value or name in _REQUIRED:
            checks.positive_number(f"rope_scaling[{name!r}]", value)
    return _DEFAULTS | {name: value for name, value in given.items() if value}
