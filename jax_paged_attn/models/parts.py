"""What makes the norms, projections and tables that all parts of a `Decoder` are built from."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jax_paged_attn.backends.selection import Implementation
from jax_paged_attn.models.config import DecoderConfig
from jax_paged_attn.nn.arguments import check_matrices
from jax_paged_attn.nn.linear import projection
from jax_paged_attn.nn.parallel import VocabParallelEmbed
from jax_paged_attn.sharding.axis import MeshAxis


@dataclasses.dataclass(frozen=True)
class Parts:
    """A `Decoder`'s arguments, while it is being built."""

    config: DecoderConfig
    dtype: DTypeLike
    param_dtype: DTypeLike
    implementation: Implementation
    mesh_axis: MeshAxis | None
    rngs: nnx.Rngs

    def norm(self, size: int | None = None) -> nnx.RMSNorm:
        config, options = self.config, dict[str, Any](param_dtype=self.param_dtype)
        if config.float32_norms:
            options = {"param_dtype": jnp.float32, "promote_dtype": _with_float32_factor}
        options |= {"epsilon": config.norm_epsilon, "dtype": self.dtype, "rngs": self.rngs}
        return nnx.RMSNorm(size or config.hidden_size, **options)

    def linear(self, name: str, inputs: int, outputs: int, bias: bool = False) -> nnx.Linear:
        check_matrices(**{name: (inputs, outputs)})
        return projection(inputs, outputs, bias, self.dtype, self.param_dtype, self.rngs)

    def table(self, width: int) -> nnx.Embed | VocabParallelEmbed:
        """A row for each token. On a mesh the rows are sharded, if the axis divides them."""
        tokens, mesh_axis = self.config.vocab_size, self.mesh_axis
        check_matrices(embed=(tokens, width))
        embed = nnx.Embed(tokens, width, param_dtype=self.param_dtype, rngs=self.rngs)
        if mesh_axis is None or tokens % mesh_axis.size:
            return embed
        return VocabParallelEmbed(embed, mesh_axis)


def _with_float32_factor(operands: Any, *, dtype: DTypeLike) -> tuple[jax.Array, jax.Array]:
    """Flax would round the factor to `dtype`, and 1 + 7/2048 is 1 in bfloat16."""
    x, factor = operands
    return jnp.asarray(x, dtype), jnp.asarray(factor, jnp.float32)
