"""`sample`: the engine's sampler, for a loop of the caller's own."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jax_paged_attn.common import checks
from jax_paged_attn.common.modes import standard_modes
from jax_paged_attn.serving import sampling
from jax_paged_attn.serving.request import SamplingParams
from jax_paged_attn.serving.sampling import Draws, SamplingTensors
from jax_paged_attn.sharding.varying import as_on_one_device

PerRow = ArrayLike | Sequence[float]

_RANGES = {
    "temperature": ("0 or more, and finite in float32", lambda x: (x >= 0) & (x < np.inf)),
    "top_k": ("at least 1", lambda x: x >= 1),
    "top_p": ("above 0 in float32, and at most 1", lambda x: (x > 0) & (x <= 1)),
    "min_p": ("from 0 to 1", lambda x: (x >= 0) & (x <= 1)),
}
_FOR_THE_LOOP = "max_tokens", "stop", "stop_token_ids", "ignore_eos"
_INSTEAD = {"seed": "it draws from key", "n": "repeat the rows of logits to draw several tokens"}


@standard_modes()
def sample(
    logits: Float[Array | np.ndarray, "rows vocab"],
    key: jax.Array,
    params: SamplingParams | Sequence[SamplingParams] | None = None,
    *,
    temperature: PerRow | None = None,
    top_k: PerRow | None = None,
    top_p: PerRow | None = None,
    min_p: PerRow | None = None,
) -> Draws:
    """Draws a token from each row of `logits`, as the engine does. It may be called under `jit`.

    The four keywords take the place of those fields of `params`. Each is a number or has one for
    each row, and may be traced. A `top_k` of the vocabulary's size keeps every token.

    Nothing can be raised for a traced value. So a row whose options are out of range, whose logits
    hold NaN or +inf, or whose logits are all -inf, gets NaN for its `logprobs`.

    Args:
        logits: `[rows, vocab]`. A token whose logit is -inf is never drawn.
        key: A JAX random key, new for each call. With one for each row, a row's token does not
            depend on its place in the batch.
        params: Static: one for all rows, or one for each. The fields that say when to stop are
            for the caller's loop to read. `seed`, `n` and `cache_salt` are refused.
    """
    checks.float_array("logits", logits, rows=None, vocab=None)
    rows, vocab = logits.shape
    if not vocab:
        raise ValueError(f"logits must have at least one token, got shape {[rows, vocab]}")
    given = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    options = _options_of(params, rows)
    options |= {name: _per_row(name, x, rows) for name, x in given.items() if x is not None}
    return _sample(logits, _checked_key(key, rows), options)


@jax.jit
def _sample(logits: jax.Array, key: jax.Array, options: dict[str, jax.Array]) -> Draws:
    return as_on_one_device(_draw, logits, _seeds(key, len(logits)), options)


def _draw(logits: jax.Array, seeds: jax.Array, options: dict[str, jax.Array]) -> Draws:
    options = {name: jnp.broadcast_to(x, len(logits)) for name, x in options.items()}
    tensors = SamplingTensors.of_arrays(seeds, **options)
    draws = sampling.sample(logits, tensors, jnp.zeros(len(logits), jnp.int32))
    valid = jnp.stack([allows(options[name]) for name, (_, allows) in _RANGES.items()]).all(axis=0)
    return draws._replace(
        logprobs=jnp.where(valid, draws.logprobs, jnp.nan),
        sampling_logprobs=jnp.where(valid, draws.sampling_logprobs, jnp.nan),
    )


def _seeds(key: jax.Array, rows: int) -> jax.Array:
    if key.ndim:
        return jax.vmap(lambda key: jax.random.bits(key, (2,), jnp.uint32))(key)
    return jax.random.bits(key, (rows, 2), jnp.uint32)


def _checked_key(key: Any, rows: int) -> jax.Array:
    dtype = getattr(key, "dtype", None)
    if dtype is not None and dtype == jnp.uint32 and key.ndim:  # From `jax.random.PRNGKey`.
        key = jax.random.wrap_key_data(key)
    elif dtype is None or not jnp.issubdtype(dtype, jax.dtypes.prng_key):
        raise TypeError(f"key must be a random key, such as jax.random.key(0); got {key!r:.80}")
    if key.shape not in ((), (rows,)):
        raise ValueError(
            f"key must be one key, or one for each of {rows} rows; got shape {list(key.shape)}"
        )
    return key


def _options_of(params: Any, rows: int) -> dict[str, Any]:
    if not isinstance(params, list | tuple):
        return _one_row("params", SamplingParams() if params is None else params)
    if len(params) != rows:
        raise ValueError(f"params has {len(params)} entries, but logits has {rows} rows")
    each = [_one_row(f"params[{i}]", one) for i, one in enumerate(params)]
    return {
        name: np.array([row[name] for row in each], default.dtype)
        for name, default in _options_of(None, rows).items()
    }


def _one_row(name: str, params: Any) -> dict[str, Any]:
    checks.instance(name, params, SamplingParams)
    for field in dataclasses.fields(params):
        value = getattr(params, field.name)
        if field.name not in (*_RANGES, *_FOR_THE_LOOP) and value != field.default:
            instead = _INSTEAD.get(field.name, "only an Engine does")
            raise ValueError(f"sample does not take {name}.{field.name}={value!r:.80}: {instead}")
    return sampling.options_of(params)


def _per_row(name: str, given: Any, rows: int) -> Any:
    array = checks.as_array(name, given, "numbers")
    if array.shape not in ((), (rows,)):
        raise ValueError(
            f"{name} must be a number, or have one for each of {rows} rows; "
            f"got shape {list(array.shape)}"
        )
    x = (
        checks.int_array(name, array, array.ndim)
        if name == "top_k"
        else checks.real_array(name, array)
    )
    wanted, allows = _RANGES[name]
    if checks.is_concrete(x) and (bad := array[~allows(x)]).size:
        raise ValueError(f"{name} must be {wanted}, got {bad[0]}")
    return x
