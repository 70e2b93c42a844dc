"""Argument checks whose errors name the argument.

Each takes the argument's name first, and most return its value in a standard form. "Concrete"
values can be read on the host; traced ones get only the checks that shapes and dtypes allow.
"""

import math
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.formats import EIGHT_BIT

INT32_MAX = 2**31 - 1
_FLOATS = tuple(jnp.dtype(dtype) for dtype in (jnp.bfloat16, jnp.float16, jnp.float32))
_TEXT = str, bytes, bytearray  # Refused as arrays, though NumPy would read a bytearray as one.


def is_concrete(*trees: Any) -> bool:
    """Whether the values can be looked at: outside `jit`, and not partly on another host."""
    return all(map(_is_readable, jax.tree.leaves(trees)))


def _is_readable(x: Any) -> bool:
    if isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct):
        return False
    return not isinstance(x, jax.Array) or x.is_fully_addressable or x.is_fully_replicated


def instance(name: str, value: Any, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, got {type(value).__name__}")


def flag(name: str, value: Any) -> bool:
    """A static boolean."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def loose_flag(name: str, value: Any) -> bool:
    """A static boolean that may also come as 0, 1 or None, as from a checkpoint's config."""
    is_bit = value is None or (isinstance(value, int) and value in (0, 1))
    return bool(value) if is_bit else flag(name, value)


def integer(name: str, value: Any, minimum: int = 1, *, maximum: int | None = None) -> int:
    """A static integer."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a Python int, got {value!r}")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    if maximum is not None and int(value) > maximum:
        raise ValueError(f"{name} must be at most {maximum}, got {value}")
    return int(value)


def positive_number(name: str, value: Any) -> float:
    """A static number. Concrete scalar arrays count."""
    if not is_concrete(value):
        raise TypeError(f"{name} must be a static number, but it is traced")
    is_scalar = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
    if not is_scalar or np.asarray(value).dtype.kind not in "iufV":
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value}")
    return float(value)


def one_of(name: str, value: Any, choices: Sequence[str]) -> None:
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def float_dtype(name: str, dtype: Any) -> jnp.dtype:
    return _dtype(name, dtype, _FLOATS)


def stored_dtype(name: str, dtype: Any) -> jnp.dtype:
    """A dtype that a cache can hold: a float, or one of the 8-bit formats."""
    return _dtype(name, dtype, _FLOATS + EIGHT_BIT)


def _dtype(name: str, dtype: Any, allowed: tuple[jnp.dtype, ...]) -> jnp.dtype:
    try:
        parsed = None if dtype is None or isinstance(dtype, bytes) else jnp.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):  # NumPy evaluates a part of some strings.
        parsed = None
    if parsed is None or parsed not in allowed:
        narrow = "" if allowed == _FLOATS else f", or of 8 bits ({', '.join(map(str, EIGHT_BIT))})"
        raise TypeError(
            f"{name} must be bfloat16, float16 or float32{narrow}, got {parsed or dtype}"
        )
    return parsed


def float_array(name: str, x: Any, **axes: int | None) -> None:
    """Checks an array's dtype and its named axes. An axis given as None may have any size."""
    _array(name, x, _FLOATS, axes)


def stored_array(name: str, x: Any, **axes: int | None) -> None:
    """As `float_array`, with the 8-bit dtypes allowed."""
    _array(name, x, _FLOATS + EIGHT_BIT, axes)


def _array(name: str, x: Any, dtypes: tuple[jnp.dtype, ...], axes: dict[str, int | None]) -> None:
    if not (hasattr(x, "shape") and hasattr(x, "dtype")):
        raise TypeError(f"{name} must be an array, got {type(x).__name__}")
    _dtype(name, jax.dtypes.canonicalize_dtype(x.dtype), dtypes)
    if len(x.shape) != len(axes) or any(
        want not in (None, got) for want, got in zip(axes.values(), x.shape, strict=True)
    ):
        wanted = ", ".join(axis if n is None else f"{axis}={n}" for axis, n in axes.items())
        raise ValueError(f"{name} must have shape [{wanted}], got {list(x.shape)}")


def per_head(name: str, x: Any, heads: int, allow: float = np.nan) -> Any:
    """None, or one number for each head, as float32. Each is finite, or equals `allow`."""
    if x is None:
        return None
    x = real_array(name, x)
    if x.shape != (heads,):
        raise ValueError(
            f"{name} must have one entry for each of {heads} heads, got shape {list(x.shape)}"
        )
    if is_concrete(x) and (bad := x[~np.isfinite(x) & (x != allow)]).size:
        raise ValueError(f"{name} must be finite, but holds {bad[0]}")
    return x


def scales(name: str, x: Any, heads: int, layers: int | None = None) -> Any:
    """None, or positive factors as `f32[heads]`, or with `layers` as `f32[layers, heads]`."""
    if x is None:
        return None
    x, shape = real_array(name, x), (heads,) if layers is None else (layers, heads)
    if x.shape not in ((), (1,), (heads,), shape, (*shape[:-1], 1)):
        raise ValueError(
            f"{name} must be a scalar or have one entry for each of {heads} heads, "
            f"got shape {list(x.shape)}"
        )
    if isinstance(x, jax.ShapeDtypeStruct):
        return x.update(shape=shape)
    if not is_concrete(x):
        return jnp.broadcast_to(x, shape)
    if (bad := x[~(np.isfinite(x) & (x >= np.finfo(np.float32).tiny))]).size:
        raise ValueError(f"{name} must be positive and finite, got {bad[0]}; None switches it off")
    return np.broadcast_to(x, shape)


def is_per_token(name: str, scale: Any) -> bool:
    """Whether a scale is `"per_token"`, and so is to be found from the values themselves."""
    if isinstance(scale, str) and scale != "per_token":
        raise ValueError(f'{name} must be numbers or "per_token", got {scale!r:.80}')
    return isinstance(scale, str)


def as_array(name: str, x: Any, of: str) -> Any:
    """An array, a number or nested lists as an array: NumPy's if it is concrete.

    `of` says what the entries should be, such as "integers", for the error message.
    """
    if isinstance(x, (*_TEXT, Mapping, Set, Iterator)):
        raise TypeError(f"{name} must hold {of}, in an array or a list; got a {type(x).__name__}")
    try:
        return np.asarray(x) if is_concrete(x) else jnp.asarray(x)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array of {of}") from error


def real_array(name: str, x: Any) -> Any:
    """As float32: a NumPy array if it is concrete."""
    if isinstance(x, jax.ShapeDtypeStruct):
        return x.update(dtype=jnp.float32)
    array = as_array(name, x, "real numbers")
    if not jnp.issubdtype(array.dtype, jnp.number) or array.dtype.kind == "c":
        raise TypeError(f"{name} must hold real numbers, got {array.dtype}")
    return array.astype(np.float32)


def int_array(name: str, x: Any, ndim: int) -> Any:
    """As int32: a NumPy array if it is concrete. Larger values saturate, and so stay invalid."""
    array = as_array(name, x, "integers")
    if array.size and not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers, got {array.dtype}")
    if array.ndim != ndim:
        raise ValueError(f"{name} must have {ndim} axes, got shape {list(array.shape)}")
    if array.size and array.dtype != np.int32:
        limits = jnp.iinfo(array.dtype)
        array = array.clip(max(limits.min, -INT32_MAX), min(limits.max, INT32_MAX))
    return array.astype(np.int32)


def positions(name: str, x: Any) -> Any:
    """A vector as int32. A value that `int_array` would saturate is refused.

    A saturated position, unlike a saturated length or page id, would pass for a valid one.
    """
    array = int_array(name, x, 1)
    if is_concrete(array) and (beyond := np.flatnonzero(abs(array) == INT32_MAX)).size:
        raise ValueError(
            f"{name}[{beyond[0]}] is {np.asarray(x)[beyond[0]]}, but must be below {INT32_MAX} "
            "in magnitude"
        )
    return array


def bool_array(name: str, x: Any, ndim: int) -> Any:
    """Integers count as true where they are not 0, as in a tokenizer's attention mask."""
    array = as_array(name, x, "booleans")
    if array.dtype.kind not in "biu":
        raise TypeError(f"{name} must hold booleans, got {array.dtype}")
    if array.ndim != ndim:
        raise ValueError(f"{name} must have {ndim} axes, got shape {list(array.shape)}")
    return array.astype(bool)


def below(name: str, ids: Any, stop: int, what: str) -> None:
    """Checks that concrete `ids` lie in `range(stop)`. `what` names the things that they index."""
    if is_concrete(ids) and (bad := ids[(ids < 0) | (ids >= stop)]).size:
        raise ValueError(f"{name} holds {bad[0]}, but {what} run from 0 to {stop - 1}")


def id_set(name: str, ids: Any) -> tuple[int, ...]:
    """Token ids from a collection, from one id, or from None."""
    if isinstance(ids, (*_TEXT, Mapping)):
        raise TypeError(f"{name} must hold integers, in a list or a set; got {ids!r}")
    if getattr(ids, "shape", None) == ():  # It has `__iter__`, which raises.
        ids = [ids]
    listed = () if ids is None else ids if isinstance(ids, Iterable) else [ids]
    return tuple(int_array(name, list(listed), 1).tolist())


def first_repeat(values: np.ndarray) -> tuple[int, int] | None:
    """Two indices that hold the same value, ignoring negative values."""
    order = np.argsort(values, kind="stable")
    ordered = values[order]
    repeats = np.flatnonzero((ordered[1:] == ordered[:-1]) & (ordered[1:] >= 0))
    return (int(order[repeats[0]]), int(order[repeats[0] + 1])) if len(repeats) else None
