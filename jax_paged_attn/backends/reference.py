"""The definition, spelled out. It shares no arithmetic with the other backends."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from jax_paged_attn.backends.base import Backend, Call, Result


@dataclasses.dataclass(frozen=True)
class Reference(Backend):
    """Gathers each sequence and takes a dense softmax in float32. For checking, not for speed."""

    name: ClassVar[str] = "reference"

    def extend(self, call: Call) -> Result:
        q, batch = call.q.astype(jnp.float32), call.batch
        group = q.shape[1] // call.cache.num_kv_heads
        row = jnp.arange(len(q))

        def attend(
            seq: jax.Array, done: tuple[jax.Array, jax.Array]
        ) -> tuple[jax.Array, jax.Array]:
            k, v = (jnp.repeat(x.astype(jnp.float32), group, axis=1) for x in call.gather(seq))
            first, stop = batch.cu_q_lens[seq], batch.cu_q_lens[seq + 1]
            kv_len = batch.kv_lens[seq]
            q_pos, kv_pos = kv_len - (stop - row), jnp.arange(len(k))

            visible = kv_pos < kv_len
            v = jnp.where(visible[:, None, None], v, 0)
            if call.is_causal:
                visible = visible & (kv_pos <= q_pos[:, None, None])
            scores = call.scale * jnp.einsum("qhd,khd->qhk", q, k, precision="highest")
            lse = jax.nn.logsumexp(jnp.where(visible, scores, -jnp.inf), axis=-1)
            weights = jnp.where(visible, jnp.exp(scores - lse[..., None]), 0)
            out = jnp.einsum("qhk,khd->qhd", weights, v, precision="highest")

            own = ((first <= row) & (row < stop))[:, None]
            return jnp.where(own[..., None], out, done[0]), jnp.where(own, lse, done[1])

        zeros = jnp.zeros((*q.shape[:2], call.cache.v_head_dim), jnp.float32)
        out, lse = lax.fori_loop(0, batch.max_seqs, attend, (zeros, zeros[..., 0]))
        return out.astype(call.q.dtype), lse
