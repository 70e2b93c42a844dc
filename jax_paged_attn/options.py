"""Checks of the options that change what a query sees, or its scores."""

import difflib
import inspect
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_paged_attn.batch import Batch
from jax_paged_attn.common import checks, compat
from jax_paged_attn.common.limits import MAX_KV_LEN
from pallas_kernels import mods
from pallas_kernels.variant import Window

_BY_POSITION = "local_window_size", "alibi_slopes", "score_mod", "mask_mod"


def check_options(
    batch: Batch,
    heads: int,
    *,
    sliding_window: Any = None,
    local_window_size: Any = None,
    logits_soft_cap: Any = None,
    alibi_slopes: Any = None,
    sqrt_alibi: Any = False,
    sinks: Any = None,
    mask: Any = None,
    bias: Any = None,
    score_mod: Any = None,
    mask_mod: Any = None,
    **unknown: Any,
) -> dict[str, Any]:
    """The options as fields of a `Call`."""
    for name in unknown:
        close = difflib.get_close_matches(
            name, inspect.getfullargspec(check_options).kwonlyargs, 1, 0.5
        )
        hint = f"; did you mean {close[0]}?" if close else ""
        raise TypeError(f"{name} is not an option of attention{hint}")
    if checks.flag("sqrt_alibi", sqrt_alibi) and alibi_slopes is None:
        raise ValueError("sqrt_alibi needs alibi_slopes")
    fields = {
        "local_window_size": check_window(sliding_window, local_window_size),
        "logits_soft_cap": check_soft_cap(logits_soft_cap),
        "alibi_slopes": checks.per_head("alibi_slopes", alibi_slopes, heads),
        "sqrt_alibi": bool(sqrt_alibi),
        "sinks": checks.per_head("sinks", sinks, heads, allow=-np.inf),
        "mask": _mask(mask, batch),
        "bias": _bias(bias, batch, heads),
        "score_mod": _mod("score_mod", score_mod, jnp.number),
        "mask_mod": _mod("mask_mod", mask_mod, jnp.bool_),
    }
    for name in _BY_POSITION:
        if batch._custom_positions and fields[name] is not None:
            raise ValueError(
                f"{'sliding_window' if name == _BY_POSITION[0] and sliding_window else name} goes "
                "by the order of the rows, but the batch has positions=; use mask or bias"
            )
    return fields


def check_window(sliding_window: Any, local_window_size: Any) -> Window | None:
    """Either spelling as `(left, right)`, or None if neither side is bounded."""
    if sliding_window is not None:
        if local_window_size is not None:
            raise ValueError("give sliding_window or local_window_size, not both")
        sides = [_not_below("sliding_window", sliding_window, 1) - 1] * 2
    elif isinstance(local_window_size, tuple | list):
        sides = list(local_window_size)
    else:
        sides = [local_window_size] * 2
    if len(sides) != 2:
        raise ValueError(f"local_window_size must be (left, right), got {local_window_size!r}")
    left, right = (
        None
        if side is None or _not_below("local_window_size", side, 0) >= MAX_KV_LEN
        else int(side)
        for side in sides
    )
    return None if left is right is None else (left, right)


def check_soft_cap(cap: Any) -> float | None:
    if isinstance(cap, numbers.Real) and cap <= 0:
        raise ValueError(f"logits_soft_cap must be positive, got {cap}; None switches it off")
    return None if cap is None else checks.positive_number("logits_soft_cap", cap)


def check_dropout_rate(rate: Any) -> float | None:
    if isinstance(rate, bool) or not isinstance(rate, numbers.Real):
        raise TypeError(f"dropout_rate must be a Python number, got {rate!r}")
    if not 0 <= float(rate) < 1:
        raise ValueError(f"dropout_rate must be at least 0 and below 1, got {rate}")
    return float(rate) or None


def _not_below(name: str, value: Any, minimum: int) -> int:
    if isinstance(value, numbers.Integral) and int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}; None switches it off")
    return checks.integer(name, value, minimum)


def _mask(mask: Any, batch: Batch) -> Any:
    if mask is None:
        return None
    if not isinstance(mask, jax.Array | jax.ShapeDtypeStruct):
        mask = checks.as_array("mask", mask, "booleans")
    if mask.dtype != bool:
        raise TypeError(f"mask must hold booleans, got {mask.dtype}; numbers go in bias")
    if mask.ndim != 2 or mask.shape[0] != batch.max_tokens:
        raise ValueError(
            f"mask must have shape [tokens={batch.max_tokens}, keys], got {list(mask.shape)}"
        )
    check_width("mask", mask.shape[1], batch)
    return mask


def _bias(bias: Any, batch: Batch, heads: int) -> Any:
    if bias is None:
        return None
    shared = getattr(bias, "shape", ())[1:2] == (1,)
    checks.float_array(
        "bias", bias, tokens=batch.max_tokens, heads=1 if shared else heads, keys=None
    )
    check_width("bias", bias.shape[2], batch)
    return bias


def check_width(name: str, width: int, batch: Batch) -> None:
    longest = 1
    if checks.is_concrete(batch.cu_q_lens, batch.kv_lens):
        active = np.diff(np.asarray(batch.cu_q_lens)) > 0
        longest = np.asarray(batch.kv_lens)[active].max(initial=0)
    if width < max(longest, 1):
        raise ValueError(f"{name} covers {width} keys, but the batch needs {max(longest, 1)}")


def _mod(name: str, mod: Any, kind: Any) -> Callable[..., Any] | None:
    if mod is None:
        return None
    if not callable(mod):
        raise TypeError(f"{name} must be a function, got {mod!r}")
    traced = mods.trace(mod, takes_scores=name == "score_mod")
    results, block = traced.out_avals, traced.in_avals[0].shape
    if len(results) != 1 or not jnp.issubdtype(results[0].dtype, kind):
        wanted = "booleans" if kind is jnp.bool_ else "scores"
        raise TypeError(f"{name} must return one array of {wanted}, got {results}")
    if results[0].shape not in ((), block):
        raise ValueError(f"{name} must be elementwise, but made {results[0].shape} of {block}")
    if checks.is_concrete(traced.consts):
        return jax.tree_util.Partial(mod)
    with compat.without_vma_checks():  # As where it will run.
        return mods.with_arrays_as_leaves(mod, takes_scores=name == "score_mod")
