"""How far a right result may be from the exact one, on each chip.

The tests, `jax-paged-attn check` and the warm-up check all take their bounds from here.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_paged_attn.backends.mosaic_tpu import DEVICE_KINDS
from jax_paged_attn.backends.target import Target, find_target

_ULP = 2.0**-23  # float32's unit in the last place, at its largest relative to the value.


class Accuracy(NamedTuple):
    """The worst errors of a chip's float32 functions. Relative, but absolute for `log`."""

    exp: float
    log: float
    tanh: float
    reciprocal: float

    @classmethod
    def in_ulps(cls, *, exp: float, log: float, tanh: float, reciprocal: float) -> "Accuracy":
        # A logarithm is its argument's exponent plus the logarithm of the mantissa. Only the second
        # is approximated, and it is below 1, where the last place is half of `_ULP`.
        return cls(exp * _ULP, log * _ULP / 2, tanh * _ULP, reciprocal * _ULP)


# From the float32 table in JAX's docs/accuracy.md; `exp` is the worse of exp and exp2.
_BEFORE_V5P = Accuracy.in_ulps(exp=141.5, log=4030.5, tanh=1365.5, reciprocal=198)
_SINCE_V6E = Accuracy.in_ulps(exp=90, log=2.5, tanh=1.5, reciprocal=1.5)
ACCURACY = {
    "cpu": Accuracy(0, 0, 0, 0),  # The base tolerances below already cover its errors.
    # Except for `exp`, these are the errors of the approximate instructions that the kernels use.
    "gpu": Accuracy.in_ulps(exp=69, log=4, tanh=2**12, reciprocal=2),
    "v4": _BEFORE_V5P,
    "v5e": _BEFORE_V5P,
    "v5p": Accuracy.in_ulps(exp=133, log=62, tanh=92, reciprocal=40),
    "v6e": _SINCE_V6E,
    "tpu7x": _SINCE_V6E,
}


class Tolerance(NamedTuple):
    out: float  # Relative to the weighted mean of |V|, which rounding errors scale with.
    lse: float  # Absolute. One key in 1,000 moves an LSE by 1e-3.

    def plus(self, other: "Tolerance") -> "Tolerance":
        return Tolerance(self.out + other.out, self.lse + other.lse)


def chip_of(target: Target) -> str:
    """The target's key in `ACCURACY`. A chip that is not listed counts as the least accurate."""
    if target.platform in ACCURACY:
        return target.platform
    return next((chip for chip, kind in DEVICE_KINDS.items() if kind == target.device_kind), "v4")


def slack(chip: str | None = None, capped_score: float = 0.0, *, merges: int = 1) -> Tolerance:
    """What a chip's approximate functions add to an error: nothing on a CPU.

    Args:
        chip: A key of `ACCURACY`; by default the device in use.
        capped_score: The magnitude of the largest score that comes out of a `tanh`.
        merges: How often results are merged by their LSEs, as split-KV, a shared prefix and
            sinks are. Each takes one more logarithm, and puts the last one's error in the output.
    """
    accuracy = ACCURACY[chip or chip_of(find_target())]
    weight = accuracy.exp + accuracy.tanh * capped_score
    merged = merges * (accuracy.exp + accuracy.log)
    # A weight's error counts twice in the output: in the weighted sum, and in the normaliser.
    return Tolerance(2 * (weight + merged) + accuracy.reciprocal, weight + merged + accuracy.log)


def from_exact(dtype: DTypeLike, chip: str | None = None, capped_score: float = 0.0) -> Tolerance:
    """The tolerance against float64.

    Rounding the weights and the output costs at most `dtype`'s epsilon.
    """
    base = Tolerance(max(float(jnp.finfo(dtype).eps), 1e-5), 5e-5)
    return base.plus(slack(chip, capped_score))


def from_reference(
    dtype: DTypeLike, chip: str | None = None, capped_score: float = 0.0
) -> Tolerance:
    """The tolerance against `Reference` in float32 on the same chip, which has errors too."""
    base = Tolerance(max(float(jnp.finfo(dtype).eps), 1e-4), 2e-4)
    return base.plus(slack(chip, capped_score)).plus(slack(chip, capped_score, merges=0))
