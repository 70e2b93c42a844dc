"""A causal convolution and the gated delta rule, over the packed rows of a ragged batch.

Both take each sequence's state from before the step, and return its state after it.

The delta rule (Yang, Kautz and Hatamizadeh, "Gated Delta Networks") keeps a matrix S for each head.
A token decays S, moves what S holds for its key towards its value, and reads S with its query:

    S = exp(log_decay) * S;   S += outer(k, beta * (v - k @ S));   out = q @ S
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from jax_paged_attn.batch import Batch

_CHUNK = 64  # Tokens whose updates are solved for at once.
_einsum = functools.partial(jnp.einsum, precision="highest")


class Tokens(NamedTuple):
    """The delta rule's inputs, in float32. A token that is all zeros leaves the state as it is."""

    q: Float[Array, "T H Dk"]
    k: Float[Array, "T H Dk"]
    v: Float[Array, "T H Dv"]
    beta: Float[Array, "T H"]
    log_decay: Float[Array, "T H"]


def causal_conv(
    x: Float[Array, "T C"], taps: Float[Array, "K C"], past: Float[Array, "S K-1 C"], batch: Batch
) -> tuple[Float[Array, "T C"], Float[Array, "S K-1 C"]]:
    """Channel by channel, in float32. `past` has each sequence's last inputs, oldest first."""
    seqs, kept, channels = past.shape
    inputs = jnp.concatenate([x, past.astype(x.dtype).reshape(seqs * kept, channels)])

    def at(seq: jax.Array, offset: jax.Array) -> jax.Array:
        """A sequence's input, counted from its first row of this step."""
        rows = jnp.where(offset < 0, len(x) + (seq + 1) * kept, batch.cu_q_lens[seq]) + offset
        return jnp.take(inputs, rows, axis=0, mode="clip")

    offsets = _offsets(batch)
    seen = [at(batch.seq_ids, offsets - back) for back in range(kept, 0, -1)]
    y = sum(rows.astype(jnp.float32) * tap for rows, tap in zip([*seen, x], taps, strict=True))
    return jnp.asarray(y), at(_range(seqs)[:, None], batch.q_lens[:, None] - kept + _range(kept))


def delta_rule(
    tokens: Tokens, states: Float[Array, "S H Dk Dv"], batch: Batch
) -> tuple[Float[Array, "T H Dv"], Float[Array, "S H Dk Dv"]]:
    """Decoding sequences step together. The others go chunk by chunk, as far as their real rows."""
    decodes = batch.q_lens == 1
    out, states = _step(_rows(tokens, batch.cu_q_lens[:-1], decodes), states)
    out = _rows(out, batch.seq_ids, decodes[batch.seq_ids] & batch.token_mask)
    if batch.mode == "decode" or batch.max_tokens == 1:
        return out, states
    size = min(_CHUNK, batch.max_tokens)
    ends = jnp.cumsum(jnp.where(decodes, 0, _chunks_in(batch.q_lens, size)))

    def run_chunk(index: jax.Array, carry: Any) -> Any:
        out, states = carry
        seq, rows, is_real = _chunk_rows(batch, ends, size, index)
        y, state = _chunk(_rows(tokens, rows, is_real), states[seq])
        return out.at[jnp.where(is_real, rows, len(out))].set(y, mode="drop"), states.at[seq].set(
            state
        )

    return lax.fori_loop(jnp.int32(0), ends[-1], run_chunk, (out, states))


def delta_rule_from_zero(tokens: Tokens, batch: Batch) -> Float[Array, "T H Dv"]:
    """For whole sequences. It has gradients, since its loop is of a fixed length."""
    # Each sequence pads its last chunk. At this size, that at most doubles the rows.
    size = min(_CHUNK, _chunks_in(batch.max_tokens, batch.max_seqs))
    counts = _chunks_in(batch.q_lens, size)
    ends = jnp.cumsum(counts)
    most = (batch.max_tokens + batch.max_seqs * (size - 1)) // size
    seqs, rows, is_real = jax.vmap(functools.partial(_chunk_rows, batch, ends, size))(_range(most))

    @jax.checkpoint
    def run_chunk(state: jax.Array, inputs: Any) -> Any:
        chunk, is_first = inputs
        return _chunk(chunk, jnp.where(is_first, 0, state))[::-1]

    heads, key_dim = tokens.k.shape[1:]
    zero = jnp.zeros_like(tokens.v, shape=(heads, key_dim, tokens.v.shape[-1]))
    is_first = rows[:, 0] == batch.cu_q_lens[seqs]
    _, out = lax.scan(run_chunk, zero, (_rows(tokens, rows, is_real), is_first))
    places = (ends - counts)[batch.seq_ids] * size + _offsets(batch)
    return _rows(out.reshape(most * size, *out.shape[2:]), places, batch.token_mask)


def _step(tokens: Tokens, states: jax.Array) -> tuple[jax.Array, jax.Array]:
    """One token for each state."""
    q, k, v, beta, log_decay = tokens
    states *= jnp.exp(log_decay)[..., None, None]
    change = beta[..., None] * (v - (k[..., None] * states).sum(axis=-2))
    states += k[..., None] * change[..., None, :]
    return (q[..., None] * states).sum(axis=-2), states


def _chunk(tokens: Tokens, state: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Consecutive tokens of one sequence.

    Each token's change to the state depends linearly on the earlier ones, so all of them are the
    solution of one triangular system.
    """
    q, k, v, beta, log_decay = (jnp.swapaxes(x, 0, 1) for x in tokens)  # Heads first.
    total, beta = jnp.cumsum(log_decay, axis=1)[..., None], beta[..., None]
    # How much of token j is left at token i. Above the diagonal the exponent could overflow.
    is_earlier = jnp.tri(total.shape[1], dtype=bool)
    left = jnp.exp(jnp.where(is_earlier, total - total.mT, -jnp.inf))

    def recalled(x: jax.Array) -> jax.Array:
        return jnp.exp(total) * _einsum("hik,hkv->hiv", x, state)

    def overlaps(x: jax.Array) -> jax.Array:
        return left * _einsum("hik,hjk->hij", x, k)

    changes = solve_triangular(
        beta * overlaps(k), beta * (v - recalled(k)), lower=True, unit_diagonal=True
    )
    out = recalled(q) + _einsum("hij,hjv->hiv", overlaps(q), changes)
    added = _einsum("hjk,hjv->hkv", k * left[:, -1, :, None], changes)
    return jnp.swapaxes(out, 0, 1), jnp.exp(total[:, -1:]) * state + added


def _chunks_in(length: Any, size: int) -> Any:
    return -(-length // size)


def _chunk_rows(batch: Batch, ends: jax.Array, size: int, index: jax.Array) -> tuple[Any, Any, Any]:
    """A chunk's sequence, its rows, and which of them are real. `ends` is the chunks' cumsum."""
    seq = jnp.minimum(jnp.sum(ends <= index), len(ends) - 1)
    first_chunk = jnp.where(seq > 0, ends[seq - 1], 0)
    rows = batch.cu_q_lens[seq] + (index - first_chunk) * size + _range(size)
    return seq, rows, rows < batch.cu_q_lens[seq + 1]


def _rows(arrays: Any, rows: jax.Array, is_real: jax.Array) -> Any:
    """Those rows of each array, with zeros where they are not real."""

    def take(x: jax.Array) -> jax.Array:
        return x.at[jnp.where(is_real, rows, len(x))].get(mode="fill", fill_value=0)

    return jax.tree.map(take, arrays)


def _offsets(batch: Batch) -> jax.Array:
    """Of each row, from its sequence's first row of this step."""
    return _range(batch.max_tokens) - batch.cu_q_lens[batch.seq_ids]


def _range(stop: int) -> jax.Array:
    return jnp.arange(stop, dtype=jnp.int32)
