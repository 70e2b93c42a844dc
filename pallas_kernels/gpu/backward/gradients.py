"""The whole backward pass: the two kernels, and the elementwise work around them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels.gpu.backward.config import BackwardConfig
from pallas_kernels.gpu.backward.dkv import key_gradients
from pallas_kernels.gpu.backward.dq import query_gradients
from pallas_kernels.gpu.backward.launch import Operands
from pallas_kernels.gpu.backward.plan import Side
from pallas_kernels.gpu.config import ROW_TILE
from pallas_kernels.normaliser import Normaliser, is_coarse, sink_weights
from pallas_kernels.pages import pad_to_multiple
from pallas_kernels.tiles import Sequences
from pallas_kernels.variant import Variant


class Keys(NamedTuple):
    """K and V with a row for each key, in which a sequence's keys are consecutive."""

    k: Float[Array, "S k_width"]  # The heads lie side by side, and further columns are ignored.
    v: Float[Array, "S v_width"]
    first_row: Int[Array, " seqs"]  # Ascending.
    heads: int


class Gradients(NamedTuple):
    q: jax.Array
    k: Float[Array, "S Hkv*D"]  # Rows between two sequences are undefined.
    v: Float[Array, "S Hkv*Dv"]
    slopes: Any  # These two are None if their option is off.
    sinks: Any


def backward(
    q: Float[Array, "T Hq D"],
    result: tuple[jax.Array, jax.Array],
    cotangents: tuple[jax.Array, jax.Array],
    keys: Keys,
    seqs: Sequences,
    variant: Variant,
    config: BackwardConfig,
) -> Gradients:
    """`result` is `(out, lse)`. Rows outside `seqs` count for nothing, whatever they hold."""
    (out, lse), (d_out, d_lse), (tokens, heads, _) = result, cotangents, q.shape
    seqs, least = seqs.within(tokens), max(config.dq.tile_rows, config.dq.block)

    def in_row_tiles(x: jax.Array) -> jax.Array:
        return pad_to_multiple(x.reshape(len(x), -1), ROW_TILE if len(x) > least else least)

    # FlashAttention's D. As an einsum it would be a batch of tiny matmuls.
    delta = (out.astype(jnp.float32) * d_out.astype(jnp.float32)).sum(axis=-1) - d_lse
    delta, lse = (in_row_tiles(x).T for x in (delta, lse))
    operands = Operands(
        (in_row_tiles(q), in_row_tiles(d_out.astype(q.dtype))),
        (in_row_tiles(keys.k), in_row_tiles(keys.v)),
        jnp.stack([*Normaliser.from_lse(lse), delta], axis=1),
        variant,
    )
    work = (
        Side(seqs.first_row, seqs.q_len, seqs.kv_len - seqs.q_len, lse.shape[1]),
        Side(keys.first_row, seqs.kv_len, jnp.zeros_like(seqs.kv_len), len(operands.keys[0])),
        _any_in_sequence(is_coarse(lse).any(axis=0), seqs),
        heads // keys.heads,
    )
    d_q, sums = query_gradients(operands, *work, config.dq)
    operands = operands._replace(statistics=jnp.stack([*sums.normaliser, delta], axis=1))
    d_k, d_v = (x[: len(keys.k)] for x in key_gradients(operands, *work, config.dkv))

    def by_head(x: jax.Array) -> jax.Array:
        is_query = jnp.arange(x.shape[1]) < seqs.first_row[-1] + seqs.q_len[-1]
        return jnp.where(is_query, x, 0).sum(axis=1)

    def of_sinks(sink: jax.Array) -> jax.Array:
        return -by_head(sink_weights(sink[:, None], sums.normaliser) * delta)

    d_slopes = jax.tree.map(by_head, sums.d_slope)
    d_sinks = jax.tree.map(of_sinks, variant.per_head.sink)
    return Gradients(d_q[:tokens], d_k, d_v, d_slopes, d_sinks)


def _any_in_sequence(rows: jax.Array, seqs: Sequences) -> jax.Array:
    before = jnp.cumulative_sum(rows, dtype=jnp.int32, include_initial=True)
    return before[seqs.first_row + seqs.q_len] > before[seqs.first_row]
