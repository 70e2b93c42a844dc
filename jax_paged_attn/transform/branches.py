"""Python's branches on the sequence's length, of which a trace would keep one side in silence."""

import contextlib
import numbers
from collections.abc import Iterator
from types import FrameType
from typing import Any

from jax import export
from jax.errors import InconclusiveDimensionOperation

from jax_paged_attn.common import compat
from jax_paged_attn.transform.refusal import Refusal

# Their tests of sizes choose among ways to the same result, or check shapes.
_LIBRARIES = {"jax", "jaxlib", "jaxtyping", "flax", "equinox", "jax_paged_attn", "pallas_kernels"}


@contextlib.contextmanager
def refusing_branches(length: Any) -> Iterator[None]:
    """Raises a `Refusal` at its end, if the model made a test that a served length would turn."""
    refusals: list[Refusal] = []

    def note(size: Any, other: Any, caller: FrameType) -> None:
        package = caller.f_globals.get("__name__", "").partition(".")[0]
        if package not in _LIBRARIES and _may_be_equal(size, other, length):
            refusals.append(
                Refusal(
                    f"asks in Python whether {size} is {other}, which depends on its length S",
                    "when serving, take one path for every length",
                    f"{caller.f_code.co_filename}:{caller.f_lineno} ({caller.f_code.co_qualname})",
                )
            )

    with compat.watching_symbols(note):
        yield
    if refusals:
        raise refusals[0]


def _may_be_equal(size: Any, other: Any, length: Any) -> bool:
    """At some lengths and not at others. A sequence with a new token has at least two."""
    is_size = export.is_symbolic_dim(other) and other.scope is size.scope
    is_ours = export.is_symbolic_dim(length) and size.scope is length.scope
    if not is_ours or not (is_size or isinstance(other, numbers.Integral)):
        return False
    gap = size - other
    if not export.is_symbolic_dim(gap) or gap in (length - 1, 1 - length):
        return False
    for difference in gap, -gap:
        with contextlib.suppress(InconclusiveDimensionOperation):
            if difference > 0:
                return False
    return True
