"""A backend compared with the reference, on this device."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_paged_attn.backends.call import describe_call
from jax_paged_attn.backends.selection import Implementation, select
from jax_paged_attn.diagnostics.scenario import Scenario, Shapes
from jax_paged_attn.ops.attention import paged_attention
from jax_paged_attn.ops.kv import write_kv

_SMOL = Shapes(q_heads=9, kv_heads=3, max_tokens=48)
_LONG = Shapes(2, 1, 128, 128, page_size=64, max_tokens=160, max_kv_len=2048, pool_tokens=4096)
_UNEVEN = Shapes(3, 3, 80, 96, page_size=32, mode="extend")

# Each batch is a list of (q_len, kv_len).
_CASES = {
    "prefill, decode and idle rows mixed": (_SMOL, [(1, 3), (21, 50), (0, 9), (1, 100), (17, 17)]),
    "lengths at the edges of pages": (_SMOL, [(1, 16), (1, 17), (2, 33), (1, 1)]),
    "nothing but padding": (_SMOL, [(0, 0)]),
    "a chunk deep in a long context": (_LONG, [(3, 5), (150, 700), (1, 1700)]),
    "decode only": (dataclasses.replace(_LONG, mode="decode"), [(1, 2), (0, 7), (1, 513)]),
    "heads of 80, values of 96": (_UNEVEN, [(13, 33), (1, 70)]),
}
_LSE_TOLERANCE = 2e-4


class Finding(NamedTuple):
    case: str
    backend: str
    error: float  # The worst one, as a share of its tolerance. NaN counts as a mismatch.

    @property
    def passed(self) -> bool:
        return self.error <= 1


def check(implementation: Implementation = None) -> Iterator[Finding]:
    """Writes and attends over awkward bfloat16 batches, with NaN wherever nothing may be read."""
    for case, (shapes, lengths) in _CASES.items():
        scenario = Scenario.random(shapes, lengths)
        q, cache, batch = scenario.paged()
        backend = select(implementation, describe_call(q, cache, batch))
        k, v = map(jnp.asarray, scenario.new_kv())
        erased = write_kv(cache, k * np.nan, v * np.nan, batch)
        written = write_kv(erased, k, v, batch, implementation=backend)
        out, lse = paged_attention(q, written, batch, return_lse=True, implementation=backend)

        # Rounding errors scale with the weighted mean of |V|, not with the output.
        exact = q.astype(jnp.float32)
        want, want_lse = paged_attention(
            exact, cache, batch, return_lse=True, implementation="reference"
        )
        _, magnitudes, _ = dataclasses.replace(scenario, v=[abs(x) for x in scenario.v]).paged()
        size = paged_attention(exact, magnitudes, batch, implementation="reference")
        errors = (
            _worst(out, want, float(jnp.finfo(out.dtype).eps) * np.asarray(size)),
            _worst(lse, want_lse, _LSE_TOLERANCE),
        )
        yield Finding(case, backend.name, float(np.max(errors)))


def _worst(got: object, want: object, tolerance: np.ndarray | float) -> float:
    a, b = np.asarray(got, np.float64), np.asarray(want, np.float64)
    with np.errstate(invalid="ignore", divide="ignore"):
        return float(np.where(a == b, 0, abs(a - b) / tolerance).max())
