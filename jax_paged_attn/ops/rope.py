"""Rotary position embedding."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jax_paged_attn.common import checks
from jax_paged_attn.common.modes import standard_modes
from pallas_kernels.rope import rotate, unpair


def rope_frequencies(rotary_dim: int, base: float) -> np.ndarray:
    """Radians per position, for each rotated pair."""
    return base ** -(np.arange(0, rotary_dim, 2) / rotary_dim)


def check_rotary_dim(rotary_dim: int, head_dim: int) -> int:
    if checks.integer("rotary_dim", rotary_dim) % 2 or rotary_dim > head_dim:
        raise ValueError(
            f"rotary_dim must be even and at most head_dim {head_dim}, got {rotary_dim}"
        )
    return int(rotary_dim)


@standard_modes()
def apply_rope(
    x: Float[Array, "T H D"],
    positions: ArrayLike | Sequence[int],
    base: float = 10000.0,
    interleaved: bool = False,
    rotary_dim: int | None = None,
    *,
    frequencies: ArrayLike | Sequence[float] | None = None,
    tables: tuple[ArrayLike, ArrayLike] | None = None,
) -> Float[Array, "T H D"]:
    """Rotates pairs of each head's features by the token's position, in float32.

    Args:
        x: Queries or keys.
        positions: One per token, usually `batch.positions`.
        base: Pair `i` turns by `base ** (-2 * i / rotary_dim)` radians per position.
        interleaved: Pair neighbours `(2i, 2i + 1)`, as GPT-J does, and not the two halves
            `(i, i + rotary_dim / 2)`, as Llama does.
        rotary_dim: How many leading features rotate; all by default.
        frequencies: Radians per position for each pair, in place of `base`: for scaled RoPE.
        tables: `(cos, sin)` in place of either, each `[positions, pairs]`, whose width then sets
            `rotary_dim`. Or each has a column for every rotated feature, as in transformers: it
            is as wide as a head, or as a given `rotary_dim`. Under `jit`, a position past their
            end takes the nearest row, and a pair whose two columns differ gives NaN.
    """
    positions = checks.positions("positions", positions)
    checks.float_array("x", x, tokens=len(positions), heads=None, head_dim=None)
    checks.flag("interleaved", interleaved)
    if base is not None or frequencies is tables is None:
        base = checks.positive_number("base", base)
    if tables is not None:
        check_tables("tables", tables)
        if frequencies is not None:
            raise ValueError("tables must be (cos, sin), and stands in place of frequencies")
    if rotary_dim is None:
        width = x.shape[-1] if tables is None else np.shape(tables[0])[-1]
        rotary_dim = width if width == x.shape[-1] else 2 * width
    dim = check_rotary_dim(rotary_dim, x.shape[-1])
    if tables is None:
        if frequencies is None:
            frequencies = rope_frequencies(dim, base)
        cos, sin = angles_at(frequencies, positions, dim // 2)
    else:
        cos, sin = _from_tables(tables, positions, dim, interleaved)

    x = jnp.asarray(x)
    turned = rotate(x[..., :dim], cos, sin, interleaved=interleaved)
    # On jax 0.10.2 an empty slice of a sharded array fails outside `jit`.
    return turned if dim == x.shape[-1] else jnp.concatenate([turned, x[..., dim:]], axis=-1)


def check_tables(name: str, tables: Any) -> None:
    if not isinstance(tables, tuple | list) and not getattr(tables, "shape", ()):
        raise TypeError(f"{name} must be (cos, sin), got a {type(tables).__name__}")
    if len(tables) != 2:
        raise ValueError(f"{name} must be (cos, sin), but has {len(tables)} entries")
    for table in tables:
        checks.float_array(name, table, positions=None, pairs=None)


def angles_at(frequencies: Any, positions: Any, pairs: int) -> list[Array]:
    """The cosine and the sine of each pair's angle, as `[tokens, 1, pairs]`."""
    speeds = checks.real_array("frequencies", frequencies)
    checks.float_array("frequencies", speeds, pairs=pairs)
    angles = jnp.asarray(positions, jnp.float32)[:, None, None] * speeds
    return [jnp.cos(angles), jnp.sin(angles)]


def _from_tables(tables: Any, positions: Any, dim: int, interleaved: bool) -> list[Array]:
    rows, width = np.shape(tables[0])
    if width not in (dim // 2, dim):
        raise ValueError(
            f"tables have {width} columns, but {dim} rotated features need {dim // 2} or {dim}"
        )
    for table in tables:
        checks.float_array("tables", table, positions=rows, pairs=width)
    checks.below("positions", positions, rows, "the rows of tables")
    picked = [
        jnp.take(x, positions, axis=0, mode="clip")[:, None].astype(jnp.float32) for x in tables
    ]
    return [_by_pair(x, interleaved) for x in picked] if width == dim else picked


def _by_pair(table: Array, interleaved: bool) -> Array:
    """From a column for each feature. A pair's two must agree, or the layout is another."""
    first, second = unpair(table, interleaved=interleaved)
    if checks.is_concrete(table) and (first != second).any():
        raise ValueError(
            f"tables have a column for each feature, so with interleaved={interleaved} "
            f"{'neighbouring columns' if interleaved else 'their two halves'} must be equal"
        )
    return jnp.where(first == second, first, jnp.nan)
