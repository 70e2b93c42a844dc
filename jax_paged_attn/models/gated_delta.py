"""A `Decoder`'s recurrent layer, and an example of how a layer uses a `StateCache`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from jax_paged_attn.batch import Batch
from jax_paged_attn.cache import StateCache
from jax_paged_attn.models.kinds import GatedDeltaLayer
from jax_paged_attn.models.parts import Parts
from jax_paged_attn.models.recurrence import Tokens, causal_conv, delta_rule, delta_rule_from_zero
from jax_paged_attn.nn.interception import shielded
from jax_paged_attn.nn.linear import apply, column_parallel, row_parallel
from jax_paged_attn.nn.placement import Part

_UNIT_EPSILON = 1e-6


class GatedDelta(nnx.Module):
    """Gated DeltaNet. The columns of `qkv` are Q, K, V, the output gate, beta and the decay.

    On a mesh the two projections are sharded, and each device runs the whole recurrence.
    """

    def __init__(self, parts: Parts, kind: GatedDeltaLayer) -> None:
        self.kind, self.dtype = kind, parts.dtype
        hidden, heads = parts.config.hidden_size, kind.num_value_heads
        (channels, values, *_), width = kind._columns, sum(kind._columns)
        if parts.mesh_axis is not None:
            parts.mesh_axis.check(gated_delta_inputs=width, gated_delta_outputs=values)
        qkv = parts.linear("qkv", hidden, width)
        self.qkv = column_parallel(qkv, parts.mesh_axis, [Part(width, 1)])
        shape = kind.conv_size, 1, channels  # As a depthwise nnx.Conv's kernel.
        normal = nnx.initializers.lecun_normal()
        self.conv = nnx.Param(normal(parts.rngs.params(), shape, parts.param_dtype))
        # A token's decay is exp(-exp(log_rate) * softplus(its projection + rate_bias)).
        self.log_rate = nnx.Param(jnp.zeros(heads, jnp.float32))
        self.rate_bias = nnx.Param(jnp.linspace(-7, -2, heads, dtype=jnp.float32))
        self.out_norm = parts.norm(kind.value_dim)
        self.out = row_parallel(parts.linear("out", values, hidden), parts.mesh_axis)

    def init_cache(self, *, num_states: int) -> StateCache:
        return StateCache.create(num_states=num_states, like=self._one_state())

    def __call__(
        self, x: Float[Array, "T hidden"], cache: StateCache | None, batch: Batch
    ) -> tuple[Float[Array, "T hidden"], StateCache | None]:
        columns = self.kind._columns
        projected = apply("qkv", self.qkv, x, sum(columns)).astype(self.dtype)
        qkv, gate, beta, rate = jnp.split(projected, np.cumsum(columns[:-1]), axis=1)
        y, cache = shielded(self._recur)(qkv, beta, rate, cache, batch)
        gate = jax.nn.silu(gate.astype(jnp.float32)).reshape(y.shape)
        gated = (self.out_norm(y.astype(self.dtype)) * gate).astype(self.dtype)
        return self.out(gated.reshape(len(x), columns[1])), cache

    def _one_state(self) -> dict[str, Any]:
        kind = self.kind
        memory = kind.num_value_heads, kind.key_dim, kind.value_dim
        return {
            "conv": jax.ShapeDtypeStruct((kind.conv_size - 1, kind._columns[0]), self.dtype),
            "memory": jax.ShapeDtypeStruct(memory, jnp.float32),
        }

    def _recur(
        self, qkv: Array, beta: Array, rate: Array, cache: StateCache | None, batch: Batch
    ) -> tuple[Array, StateCache | None]:
        taps = self.conv[...][:, 0].astype(self.dtype).astype(jnp.float32)
        if cache is None:
            past = jnp.zeros((batch.max_seqs, len(taps) - 1, qkv.shape[1]), self.dtype)
            qkv, _ = causal_conv(qkv, taps, past, batch)
            return delta_rule_from_zero(self._tokens(qkv, beta, rate), batch), None
        state = cache.read(batch)
        qkv, conv = causal_conv(qkv, taps, state["conv"], batch)
        y, memory = delta_rule(self._tokens(qkv, beta, rate), state["memory"], batch)
        return y, cache.write({"conv": conv, "memory": memory}, batch)

    def _tokens(self, qkv: Array, beta: Array, rate: Array) -> Tokens:
        kind, keys = self.kind, self.kind.num_key_heads * self.kind.key_dim

        def unit_heads(x: Array) -> Array:
            x = x.reshape(len(x), kind.num_key_heads, kind.key_dim)
            x *= lax.rsqrt((x * x).sum(axis=-1, keepdims=True) + _UNIT_EPSILON)
            return jnp.repeat(x, kind.num_value_heads // kind.num_key_heads, axis=1)

        q, k, v = jnp.split(jax.nn.silu(qkv), [keys, 2 * keys], axis=1)
        rate = jax.nn.softplus(rate.astype(jnp.float32) + self.rate_bias[...])
        return Tokens(
            unit_heads(q) * kind.key_dim**-0.5,
            unit_heads(k),
            v.reshape(len(v), kind.num_value_heads, kind.value_dim),
            jax.nn.sigmoid(beta.astype(jnp.float32)),
            -jnp.exp(self.log_rate[...].astype(jnp.float32)) * rate,
        )
