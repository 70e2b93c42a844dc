"""Attention over padded `[batch, length]` arrays, by way of `ragged_attention`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jax_paged_attn.batch import Batch
from jax_paged_attn.ops.ragged import ragged_attention
from jax_paged_attn.options import KEYWORDS
from jax_paged_attn.sharding.axis import Mesh
from jax_paged_attn.transform.replicas import on_replicas, replicas_of

Attended = tuple[Float[Array, "seqs T Hq Dv"], Float[Array, "seqs T Hq"] | None]


class Operands(NamedTuple):
    q: Float[Array, "seqs T Hq D"]
    k: Float[Array, "seqs S Hkv D"]
    v: Float[Array, "seqs S Hkv Dv"]
    bias: Float[Array, "seqs Hq_or_1 T S"] | None
    mask: Bool[Array, "seqs Hq_or_1 T S"] | None
    q_lens: Int[Array, " seqs"] | None
    kv_lens: Int[Array, " seqs"] | None


def attend_padded(x: Operands, *, mesh: Mesh | None, data_axis: str, **options: Any) -> Attended:
    """The output, and the LSE if `return_lse` is set. `options` are `ragged_attention`'s."""
    rows, replicas = x.q.shape[1], replicas_of(x.q, mesh, data_axis)
    if mesh is not None and options["head_axis"] in mesh.axis_names:
        options["mesh"] = mesh
    attend: Callable[..., Attended] = _attend_packed
    if replicas is not None:
        attend = functools.partial(on_replicas, _attend_packed, replicas)
    is_square = rows == x.k.shape[1] and x.q_lens is x.kv_lens
    if is_square or not _reads_positions(options):
        out, lse = attend(x, options)
    else:
        out, lse = attend(_squared(x), options)
        out, lse = jax.tree.map(lambda y: y[:, :rows], (out, lse))
    if x.q_lens is None:
        return out, lse
    real = _valid(x.q_lens, rows)[..., None]
    lse = None if lse is None else jnp.where(real, lse, -jnp.inf)
    return jnp.where(real[..., None], out, 0), lse


def _reads_positions(options: dict[str, Any]) -> bool:
    by_position = (name for name, option in KEYWORDS.items() if option.by_position)
    return options["is_causal"] or any(options.get(name) is not None for name in by_position)


def _squared(x: Operands) -> Operands:
    """With as many queries as keys: JAX aligns their starts, and a `Batch` their ends."""
    keys = x.k.shape[1]
    size = max(x.q.shape[1], keys)

    def padded(y: Any, *axes: int) -> Any:
        return jnp.pad(y, [(0, (size - n) * (axis in axes)) for axis, n in enumerate(y.shape)])

    q, k, v = (padded(y, 1) for y in (x.q, x.k, x.v))
    bias, mask = jax.tree.map(lambda y: padded(y, 2, 3), (x.bias, x.mask))
    if x.kv_lens is not None or keys < size:
        kv_lens = np.full(len(q), keys) if x.kv_lens is None else jnp.minimum(x.kv_lens, keys)
        real = _valid(kv_lens, size)
        k, v = (jnp.where(real[..., None, None], y, 0) for y in (k, v))  # Padding may hold NaN.
        seen = jnp.broadcast_to(real[:, None, None], (len(q), 1, size, size))
        mask = seen if mask is None else mask & seen
    return Operands(q, k, v, bias, mask, None, None)


def _attend_packed(x: Operands, options: dict[str, Any]) -> Attended:
    queries, keys = _Packing.of(x.q, x.q_lens), _Packing.of(x.k, x.kv_lens)
    bias, mask = x.bias, x.mask
    if mask is not None and mask.shape[1] > 1:  # Only a bias has an axis for the heads.
        if options.get("score_mod") is not None:
            raise ValueError("a mask that differs by head cannot go with score_mod; use mask_mod")
        bias, mask = jnp.where(mask, jnp.float32(0) if bias is None else bias, -jnp.inf), None
    result = ragged_attention(
        queries.pack(x.q),
        keys.pack(x.k),
        keys.pack(x.v),
        Batch.unpaged(queries.lengths, keys.lengths, x.q.shape[0] * x.q.shape[1]),
        bias=None if bias is None else queries.pack(bias.swapaxes(1, 2)),
        mask=None if mask is None else queries.pack(mask[:, 0]),
        **options,
    )
    return jax.tree.map(queries.unpack, result if options["return_lse"] else (result, None))


class _Packing(NamedTuple):
    """Between `[batch, length, ...]` and rows."""

    lengths: Any
    pack: Callable[[jax.Array], jax.Array]
    unpack: Callable[[jax.Array], jax.Array]

    @classmethod
    def of(cls, x: jax.Array, lengths: Any) -> "_Packing":
        seqs, size = x.shape[:2]
        if lengths is not None:
            batch = Batch.from_padded(_valid(lengths, size))
            return cls(lengths.clip(0, size), batch.pack, batch.unpack)
        return cls(
            np.full(seqs, size),
            lambda y: y.reshape(seqs * size, *y.shape[2:]),
            lambda y: y.reshape(seqs, size, *y.shape[1:]),
        )


def _valid(lengths: Any, size: int) -> Bool[Array, "seqs size"]:
    return lengths[:, None] > np.arange(size)
