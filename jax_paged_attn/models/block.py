"""One layer of a `Decoder`, of any kind."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jax_paged_attn.batch import Batch
from jax_paged_attn.models.attention import DecoderAttention
from jax_paged_attn.models.gated_delta import GatedDelta
from jax_paged_attn.models.kinds import GatedDeltaLayer, SharedKVLayer
from jax_paged_attn.models.parts import Parts
from jax_paged_attn.nn.linear import column_parallel, project, project_out, row_parallel
from jax_paged_attn.nn.placement import Part


class Block(nnx.Module):
    """Attention and a gated MLP, each behind a norm and added to its input.

    Attributes:
        source: The layer whose K and V it reads, if it has none of its own.
    """

    source: int | None = None  # A model may have been pickled without these.
    output_scale: Any = None

    def __init__(self, parts: Parts, index: int) -> None:
        config, mesh_axis = parts.config, parts.mesh_axis
        kind, hidden = config._layer(index), config.hidden_size
        self.source = kind.source if isinstance(kind, SharedKVLayer) else None
        self.attention_norm = parts.norm()
        self.attention: Any = (
            GatedDelta(parts, kind)
            if isinstance(kind, GatedDeltaLayer)
            else DecoderAttention(
                parts, config._attention(index), shares_kv=self.source is not None
            )
        )
        self.mlp_norm = parts.norm()
        inner = kind.intermediate_size
        if mesh_axis is not None:
            mesh_axis.check(intermediate_size=inner)
        self._mesh_axis, self._parts = mesh_axis, (Part(inner, 1),) * 2
        gate_up = parts.linear("gate_up", hidden, 2 * inner, config.mlp_bias)
        self.gate_up = column_parallel(gate_up, mesh_axis, self._parts)
        self.down = row_parallel(parts.linear("down", inner, hidden, config.mlp_bias), mesh_axis)
        self.activation = jax.nn.gelu if config.activation == "gelu" else jax.nn.silu
        self.attention_out_norm = parts.norm() if config.post_norms else None
        self.mlp_out_norm = parts.norm() if config.post_norms else None
        if dim := config.layer_embed_dim:
            self.embed_gate = parts.linear("embed_gate", hidden, dim)
            self.embed_up = parts.linear("embed_up", dim, hidden)
            self.embed_out_norm = parts.norm()
        scale = config.layer_scales
        self.output_scale = nnx.Param(jnp.ones(1, parts.param_dtype)) if scale else None

    def __call__(
        self,
        x: Float[Array, "T hidden"],
        cache: Any,
        batch: Batch,
        *,
        embedding: Float[Array, "T dim"] | None = None,
        keeps_kv: bool = False,
        **options: Any,
    ) -> tuple[Float[Array, "T hidden"], Any]:
        """A layer that shares K and V takes its source's `cache`, and returns None.

        With `keeps_kv` and no cache, it returns the packed K and V in a cache's place.
        """

        def add(x: jax.Array, change: jax.Array, norm: nnx.RMSNorm | None) -> jax.Array:
            # An adapter's float32 product would otherwise widen all that follows it.
            return x + (change if norm is None else norm(change)).astype(x.dtype)

        attended, cache = self._attend(self.attention_norm(x), cache, batch, keeps_kv, options)
        x = add(x, attended, self.attention_out_norm)
        gate, up = project("gate_up", self.gate_up, self.mlp_norm(x), self._parts, self._mesh_axis)
        change = project_out(self.down, self.activation(gate) * up, self._mesh_axis)
        x = add(x, change, self.mlp_out_norm)
        if embedding is not None:
            change = self.embed_up(self.activation(self.embed_gate(x)) * embedding)
            x = add(x, change, self.embed_out_norm)
        if self.output_scale is not None:
            x *= self.output_scale[...].astype(x.dtype)
        return x, cache

    def _attend(self, x: jax.Array, cache: Any, batch: Batch, keeps_kv: bool, options: Any) -> Any:
        if self.source is not None:
            return self.attention.attend(x, cache, batch, **options), None
        if keeps_kv and cache is None:
            kv = self.attention.write(x, None, batch)
            return self.attention.attend(x, kv, batch, **options), kv
        return self.attention(x, cache, batch, **options)


class LayerEmbed(nnx.Module):
    """Per-layer embeddings: a table's row for the token, mixed with a projection of the input."""

    def __init__(self, parts: Parts, dim: int) -> None:
        config, self.dim = parts.config, dim
        self.table = parts.table(config.num_layers * dim)
        self.projection = parts.linear("projection", config.hidden_size, config.num_layers * dim)
        self.norm = parts.norm(dim)

    def __call__(
        self, ids: Int[Array, " T"], x: Float[Array, "T hidden"]
    ) -> Float[Array, "T layers dim"]:
        of_token = self.table(ids).astype(x.dtype) * self.dim**0.5
        of_input = self.projection(x).astype(x.dtype) * x.shape[1] ** -0.5
        shape = len(x), of_token.shape[1] // self.dim, self.dim
        return (self.norm(of_input.reshape(shape)) + of_token.reshape(shape)) * 0.5**0.5
