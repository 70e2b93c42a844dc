"""The definition, spelled out. Of the other backends' arithmetic it shares only dropout's hash."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from jax_paged_attn.backends.call import OPTIONS, Call
from jax_paged_attn.backends.gradients import Result
from jax_paged_attn.backends.interface import Backend, Capabilities
from jax_paged_attn.common import checks
from pallas_kernels import dropout
from pallas_kernels.variant import At


@dataclasses.dataclass(frozen=True)
class Reference(Backend):
    """Gathers each sequence and takes a dense softmax in float32. For checking, not for speed."""

    name: ClassVar[str] = "reference"
    supported_options: ClassVar[frozenset[str]] = OPTIONS
    capabilities: ClassVar[Capabilities] = Capabilities(no_collectives=True, refuses_up_front=True)

    def extend(self, call: Call) -> Result:
        checks.instance("call", call, Call)
        out, lse, _ = dense_attention(call)
        return out.astype(call.result_dtype), lse


def dense_attention(call: Call) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The output, the LSE and the weights `[T, Hq, keys]`."""

    def add(seq: jax.Array, done: Any) -> Any:
        own, new = _attend(call, seq)
        return jax.tree.map(lambda x, old: jnp.where(own, x, old), new, done)

    shapes = jax.eval_shape(lambda: _attend(call, jnp.int32(0))[1])
    out, lse, weights = lax.fori_loop(
        0, call.batch.max_seqs, add, jax.tree.map(jnp.zeros_like, shapes)
    )
    return out, lse[..., 0], weights


def _attend(call: Call, seq: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    """Which rows are the sequence's, and results for every row as if it were."""
    batch, (tokens, heads, _) = call.batch, call.q.shape
    group = heads // call.cache.num_kv_heads
    k, v = (jnp.repeat(x.astype(jnp.float32), group, axis=1) for x in call.gather(seq))
    row, head, kv_pos = jnp.indices((tokens, heads, len(k)), jnp.int32, sparse=True)
    first, stop = batch.cu_q_lens[seq], batch.cu_q_lens[seq + 1]
    own = (first <= row) & (row < stop)
    at = At(seq, head, batch.kv_lens[seq] - (stop - row), kv_pos)
    visible = jnp.broadcast_to(own & _visible(call, at), (tokens, heads, len(k)))

    # Whatever is not seen may be NaN, which a zero weight or a zero gradient would not stop.
    q = jnp.where(own, call.q.astype(jnp.float32), 0)
    k, v = (jnp.where(visible.any(axis=0).T[..., None], x, 0) for x in (k, v))
    scores = _scores(call, jnp.einsum("qhd,khd->qhk", q, k, precision="highest"), at, visible)
    terms = jnp.where(visible, scores, -jnp.inf)
    if call.sinks is not None:
        terms = jnp.append(terms, jnp.broadcast_to(call.sinks[head], (tokens, heads, 1)), axis=-1)

    empty = (terms == -jnp.inf).all(axis=-1, keepdims=True)
    terms = jnp.where(empty, 0, terms)
    lse = jax.nn.logsumexp(terms, axis=-1, keepdims=True)
    weights = jnp.where(empty, 0, jax.nn.softmax(terms)[..., : len(k)])
    if call.dropout_rate is not None and call.dropout_seeds is not None:
        kept = dropout.keeps(call.dropout_seeds[head], seq, at.q_pos, kv_pos, call.dropout_rate)
        weights = weights * kept / (1 - call.dropout_rate)
    out = jnp.einsum("qhk,khd->qhd", weights, v, precision="highest")
    if call.output_scale is not None:
        out /= call.output_scale[head]
    return own, (out, jnp.where(empty, -jnp.inf, lse), weights)


def _visible(call: Call, at: At) -> jax.Array:
    p, j = at.q_pos, at.kv_pos
    left, right = call.local_window_size or (None, None)
    visible = j < call.batch.kv_lens[at.seq]
    if call.is_causal:
        visible &= j <= p
    if left is not None:
        visible &= p - left <= j
    if right is not None:
        visible &= j <= p + right
    if call.mask is not None:
        visible &= _as_wide_as(j, call.mask)[:, None]
    if call.bias is not None:
        visible &= j < call.bias.shape[-1]
    if call.mask_mod is not None:
        visible &= call.mask_mod(_for_mods(call, at))
    if call.indices is not None:
        visible &= (call.indices[..., None] == j).any(axis=1, keepdims=True)
    return visible


def _for_mods(call: Call, at: At) -> At:
    return at if call.head_ids is None else at._replace(head=call.head_ids[at.head])


def _scores(call: Call, dots: jax.Array, at: At, visible: jax.Array) -> jax.Array:
    scores = call.scale * jnp.where(visible, dots, 0)
    if call.q_scale is not None:
        scores *= call.q_scale[at.head]
    if call.logits_soft_cap is not None:
        scores = call.logits_soft_cap * jnp.tanh(scores / call.logits_soft_cap)
    if call.alibi_slopes is not None:
        distance = abs(at.q_pos - at.kv_pos)
        scores -= call.alibi_slopes[at.head] * (jnp.sqrt(distance) if call.sqrt_alibi else distance)
    if call.bias is not None:
        scores += jnp.where(visible, _as_wide_as(at.kv_pos, call.bias), 0)
    if call.score_mod is not None:
        scores = call.score_mod(scores, _for_mods(call, at)).astype(jnp.float32)
    return scores


def _as_wide_as(kv_pos: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.take(x, kv_pos.ravel(), axis=-1, mode="fill", fill_value=0)
