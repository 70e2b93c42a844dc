"""`dot_product_attention`: JAX's and Flax's attention function, on this package's kernels."""

import math
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float

from jax_paged_attn.backends.selection import Implementation
from jax_paged_attn.common import checks
from jax_paged_attn.common.keywords import shows_options
from jax_paged_attn.common.modes import standard_modes
from jax_paged_attn.options import Options, check_dropout_rate
from jax_paged_attn.sharding.axis import Mesh, MeshAxis
from jax_paged_attn.transform import sites
from jax_paged_attn.transform.padded import Operands, attend_padded


@shows_options
@standard_modes()
def dot_product_attention(  # type: ignore[misc]  # Three of `Options` are named, as JAX has them.
    query: Float[Array, "*B T Hq D"],
    key: Float[Array, "*B S Hkv D"],
    value: Float[Array, "*B S Hkv Dv"],
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    implementation: Implementation = None,
    return_residual: bool = False,
    mesh: Mesh | None = None,
    head_axis: str = "model",
    data_axis: str = "data",
    dtype: DTypeLike | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: jax.Array | None = None,
    deterministic: bool = False,
    broadcast_dropout: bool = False,
    force_fp32_for_softmax: bool = True,
    module: None = None,
    qk_attn_weights_einsum: None = None,
    attn_weights_value_einsum: None = None,
    **options: Unpack[Options],
) -> Any:
    """A drop-in for `jax.nn.dot_product_attention`, and an `attention_fn` for Flax's layers.

    By itself it is `ragged_attention` on padded arrays, with gradients. In a model given to
    `paged`, each call gets a paged cache. As in JAX, query `i` is at the position of key `i`.
    Unlike in JAX, a query that sees no key gives 0.

    Args:
        query: With any number of batch axes, or none.
        key: Query head `h` reads KV head `h // (Hq / Hkv)`.
        value: Its heads may be of another size.
        bias: Added to the scores. It broadcasts to `[*B, Hq, T, S]`.
        mask: True, or 1, where a query sees a key. It broadcasts likewise.
        scale: A factor on the scores; `head_dim ** -0.5` by default.
        is_causal: Whether a query sees only the keys up to its own position.
        query_seq_lengths: `[*B]`. Later queries are padding, and give 0.
        key_value_seq_lengths: `[*B]`. Later keys are padding.
        implementation: A backend or its name. None takes the fastest that supports the call.
        return_residual: Also return each softmax's LSE, as `[*B, T, Hq]` and with no gradient.
        mesh: Has each device attend over its own heads and sequences. It is not needed where
            those are sharded over Explicit axes.
        head_axis: The axis of `mesh` for the heads.
        data_axis: The axis for the sequences. A mesh need not have both.
        dtype: What the three arrays are cast to; by default their common dtype.
        dropout_rate: The share of attention weights that are zeroed; the rest are scaled up.
        dropout_rng: A PRNG key, for dropout.
        deterministic: Switches dropout off.
        broadcast_dropout: Flax's. It must be False while dropout is on.
        force_fp32_for_softmax: Flax's. The softmax is in float32 either way.
        module: Flax's, for `sow_weights`. It must be None, since the weights are never formed.
        qk_attn_weights_einsum: Flax's. It must be None.
        attn_weights_value_einsum: Likewise.
        **options: Windows, a soft cap, ALiBi, sinks and mods.

    Returns:
        The output as `[*B, T, Hq, Dv]`, or `(output, lse)`.
    """
    _check_unset(
        module=module,
        qk_attn_weights_einsum=qk_attn_weights_einsum,
        attn_weights_value_einsum=attn_weights_value_einsum,
    )
    checks.flag("force_fp32_for_softmax", force_fp32_for_softmax)
    _check_mesh(mesh, head_axis, data_axis)
    q, k, v = _promoted(dtype, query=query, key=key, value=value)
    batch, (rows, heads, _), keys = q.shape[:-3], q.shape[-3:], k.shape[-3]
    q_lens = _lengths("query_seq_lengths", query_seq_lengths, batch, rows)
    kv_lens = _lengths("key_value_seq_lengths", key_value_seq_lengths, batch, keys)
    scores = *(batch or (1,)), heads, rows, keys
    operands = Operands(
        q=_one_batch_axis(q),
        k=_one_batch_axis(k),
        v=_one_batch_axis(v),
        bias=None if bias is None else _per_score("bias", _bias(bias), scores),
        mask=None if mask is None else _per_score("mask", _mask(mask), scores),
        q_lens=q_lens,
        kv_lens=q_lens if key_value_seq_lengths is query_seq_lengths and rows == keys else kv_lens,
    )
    attend = sites.mark if sites.is_marking() and sites.has_tokens(operands) else attend_padded
    out, lse = attend(
        operands,
        scale=scale,
        is_causal=checks.flag("is_causal", is_causal),
        return_lse=checks.flag("return_residual", return_residual),
        implementation=implementation,
        mesh=mesh,
        head_axis=head_axis,
        data_axis=data_axis,
        dropout_rate=_dropout_rate(dropout_rate, deterministic, broadcast_dropout),
        dropout_rng=dropout_rng,
        **options,
    )
    out = out.reshape(*batch, *out.shape[1:])
    if lse is None:
        return out
    return out, lax.stop_gradient(lse.reshape(out.shape[:-1]).astype(out.dtype))


def _check_unset(**keywords: Any) -> None:
    for name, value in keywords.items():
        if value is not None:
            raise ValueError(
                f"{name} must be None, since the kernels never form the attention weights; "
                "attention_weights computes them for inspection"
            )


def _check_mesh(mesh: Any, head_axis: Any, data_axis: Any) -> None:
    checks.instance("head_axis", head_axis, str)
    checks.instance("data_axis", data_axis, str)
    if data_axis not in getattr(mesh, "axis_names", ()):
        MeshAxis.of(mesh, head_axis)
    elif head_axis == data_axis:
        raise ValueError(f"head_axis and data_axis must differ, but both are {head_axis!r}")


def _dropout_rate(rate: Any, deterministic: Any, broadcast: Any) -> float:
    rate, broadcast = check_dropout_rate(rate), checks.flag("broadcast_dropout", broadcast)
    if checks.flag("deterministic", deterministic) or rate is None:
        return 0.0
    if broadcast:
        raise ValueError(
            "broadcast_dropout is True, but the kernels draw dropout for each sequence and head; "
            "give the layer broadcast_dropout=False"
        )
    return rate


def _promoted(dtype: Any, **arrays: Any) -> list[jax.Array]:
    """The query, key and value, checked against each other and in one dtype."""
    query, key, value = arrays.values()
    batch = {f"batch{i}": size for i, size in enumerate(getattr(query, "shape", ())[:-3])}
    checks.float_array("query", query, **batch, queries=None, heads=None, head_dim=None)
    checks.float_array("key", key, **batch, keys=None, kv_heads=None, head_dim=query.shape[-1])
    keys, kv_heads = key.shape[-3:-1]
    checks.float_array("value", value, **batch, keys=keys, kv_heads=kv_heads, v_head_dim=None)
    if not kv_heads or query.shape[-2] % kv_heads:
        raise ValueError(
            f"query has {query.shape[-2]} heads, which is not a multiple of key's {kv_heads}"
        )
    common = jnp.result_type(query, key, value)
    dtype = common if dtype is None else checks.float_dtype("dtype", dtype)
    return [jnp.asarray(x, dtype) for x in arrays.values()]


def _one_batch_axis(x: jax.Array) -> jax.Array:
    return x.reshape(math.prod(x.shape[:-3]), *x.shape[-3:])


def _lengths(name: str, lengths: Any, batch: tuple[int, ...], most: int) -> Any:
    if lengths is None:
        return None
    lengths = checks.as_array(name, lengths, "integers")
    if lengths.shape not in (batch, batch or (1,)):
        raise ValueError(f"{name} must have shape {list(batch)}, got {list(lengths.shape)}")
    lengths = checks.int_array(name, lengths.ravel(), 1)
    if isinstance(most, int):
        checks.below(name, lengths, most + 1, "the lengths")
    return lengths


def _bias(bias: Any) -> Any:
    is_float = isinstance(bias, jax.Array) and jnp.issubdtype(bias.dtype, jnp.floating)
    return bias if is_float and bias.dtype.itemsize <= 4 else checks.real_array("bias", bias)


def _mask(mask: Any) -> Any:
    """Flax's masks are floats."""
    if not isinstance(mask, jax.Array) or mask.dtype != bool:
        mask = checks.as_array("mask", mask, "booleans")
    if isinstance(mask, np.ndarray) and (other := mask[(mask != 0) & (mask != 1)]).size:
        raise ValueError(f"mask must hold booleans, or 0 and 1; got {other[0]}, which goes in bias")
    return mask.astype(bool)


def _per_score(name: str, x: Any, scores: tuple[int, ...]) -> jax.Array:
    """As `[B, Hq or 1, T, S]`."""
    shape = (1,) * (len(scores) - x.ndim) + x.shape
    if len(shape) > len(scores) or any(a not in (1, b) for a, b in zip(shape, scores, strict=True)):
        raise ValueError(f"{name} must broadcast to {list(scores)}, got {list(x.shape)}")
    return _one_batch_axis(jnp.broadcast_to(x, (*scores[:-3], shape[-3], *scores[-2:])))
