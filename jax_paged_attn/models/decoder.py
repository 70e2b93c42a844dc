"""One decoder for Llama, SmolLM2, Mistral, Qwen2, Qwen3 and Gemma 3."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jax_paged_attn.backends.selection import Implementation
from jax_paged_attn.batch import Batch
from jax_paged_attn.cache import KVCache, Scales
from jax_paged_attn.common import checks, limits
from jax_paged_attn.common.modes import standard_modes
from jax_paged_attn.models.config import DecoderConfig, Origin
from jax_paged_attn.nn.arguments import check_matrices, check_rngs
from jax_paged_attn.nn.attention import PagedAttention
from jax_paged_attn.nn.head import vocabulary_logits
from jax_paged_attn.nn.interception import keeps_adapters
from jax_paged_attn.nn.linear import column_parallel, project, project_out, projection, row_parallel
from jax_paged_attn.nn.logprobs import chunked_logprobs
from jax_paged_attn.nn.parallel import VocabParallelEmbed, replicate_the_rest
from jax_paged_attn.nn.placement import Part
from jax_paged_attn.nn.remat import rematerialized
from jax_paged_attn.sharding.axis import Mesh, MeshAxis, cache_mesh


def _norm(
    config: DecoderConfig,
    dtype: DTypeLike,
    param_dtype: DTypeLike,
    rngs: nnx.Rngs,
    size: int | None = None,
) -> nnx.RMSNorm:
    options: Any = {"param_dtype": param_dtype}
    if config.float32_norms:
        options = {"param_dtype": jnp.float32, "promote_dtype": _with_float32_factor}
    return nnx.RMSNorm(
        size or config.hidden_size, epsilon=config.norm_epsilon, dtype=dtype, rngs=rngs, **options
    )


def _with_float32_factor(operands: Any, *, dtype: DTypeLike) -> tuple[jax.Array, jax.Array]:
    """Flax would round the factor to `dtype`, and 1 + 7/2048 is 1 in bfloat16."""
    x, factor = operands
    return jnp.asarray(x, dtype), jnp.asarray(factor, jnp.float32)


def _with_embeds(x: jax.Array, embeds: jax.Array | None, mask: jax.Array | None) -> jax.Array:
    if embeds is None:
        if mask is not None:
            raise ValueError("embed_mask chooses rows of embeds, but embeds is None")
        return x
    checks.float_array("embeds", embeds, tokens=len(x), hidden=x.shape[1])
    chosen = np.ones(len(x), bool) if mask is None else checks.bool_array("embed_mask", mask, 1)
    if len(chosen) != len(x):
        raise ValueError(f"embed_mask has {len(chosen)} rows, but the batch has {len(x)}")
    return jnp.where(chosen[:, None], embeds.astype(x.dtype), x)


def _check_size(config: DecoderConfig, dtype: jnp.dtype) -> None:
    hidden, inner = config.hidden_size, config.intermediate_size
    check_matrices(embed=(config.vocab_size, hidden), gate_up=(hidden, 2 * inner))
    tables = config.vocab_size * (1 if config.tie_embeddings else 2)
    layer = 3 * inner + 2 * (config.num_heads + config.num_kv_heads) * config.head_dim
    weights = hidden * (tables + config.num_layers * layer)
    limits.check_fits("the model's weights", weights * dtype.itemsize)


def _check_caches(caches: Any, layers: int) -> None:
    if isinstance(caches, KVCache) and caches.num_layers is not None:
        if caches.num_layers != layers:
            raise ValueError(
                f"caches stacks {caches.num_layers} layers, but the model has {layers}"
            )
        return
    if not isinstance(caches, Sequence):
        raise TypeError(
            f"caches must be the list from init_caches, got {type(caches).__name__}; "
            "one KVCache will do only if it is stacked"
        )
    for i, cache in enumerate(caches):
        checks.instance(f"caches[{i}]", cache, KVCache)
    if len(caches) != layers:
        raise ValueError(f"caches has {len(caches)} entries for {layers} layers")


def _check_hidden(hidden: Any, config: DecoderConfig) -> None:
    leading = {f"axis{i}": None for i in range(getattr(hidden, "ndim", 1) - 1)}
    checks.float_array("hidden", hidden, **leading, hidden_size=config.hidden_size)


class _Block(nnx.Module):
    def __init__(
        self,
        config: DecoderConfig,
        window: int | None,
        dtype: DTypeLike,
        param_dtype: DTypeLike,
        implementation: Implementation,
        mesh_axis: MeshAxis | None,
        rngs: nnx.Rngs,
    ) -> None:
        hidden, inner = config.hidden_size, config.intermediate_size
        norm = functools.partial(_norm, config, dtype, param_dtype, rngs)
        self.attention_norm = norm()
        self.attention = PagedAttention(
            hidden,
            num_heads=config.num_heads,
            num_kv_heads=config.num_kv_heads,
            head_dim=config.head_dim,
            use_bias=config.qkv_bias,
            use_out_bias=config.out_bias,
            qk_norm=config.qk_norm,
            norm_epsilon=config.norm_epsilon,
            rope_base=config.rope_base,
            rope_frequencies=(window and config.window_rope_frequencies) or config.rope_frequencies,  # type: ignore[arg-type]
            scale=config.attention_scale,
            sliding_window=window,
            dtype=dtype,
            param_dtype=param_dtype,
            implementation=implementation,
            rngs=rngs,
            **cache_mesh(mesh_axis, None, None),
        )
        if config.qk_norm and config.float32_norms:
            self.attention.q_norm = norm(config.head_dim)
            self.attention.k_norm = norm(config.head_dim)
        self.mlp_norm = norm()
        gate_up = projection(hidden, 2 * inner, config.mlp_bias, dtype, param_dtype, rngs)
        self._mesh_axis, self._parts = mesh_axis, (Part(inner, 1),) * 2
        self.gate_up = column_parallel(gate_up, mesh_axis, self._parts)
        self.down = row_parallel(
            projection(inner, hidden, config.mlp_bias, dtype, param_dtype, rngs), mesh_axis
        )
        self.activation = jax.nn.gelu if config.activation == "gelu" else jax.nn.silu
        self.attention_out_norm = norm() if config.post_norms else None
        self.mlp_out_norm = norm() if config.post_norms else None

    def __call__(self, x: jax.Array, cache: KVCache | None, batch: Batch, **options: Any) -> Any:
        def add(x: jax.Array, change: jax.Array, norm: nnx.RMSNorm | None) -> jax.Array:
            # An adapter's float32 product would otherwise widen all that follows it.
            return x + (change if norm is None else norm(change)).astype(x.dtype)

        attended, cache = self.attention(self.attention_norm(x), cache, batch, **options)
        x = add(x, attended, self.attention_out_norm)
        gate, up = project("gate_up", self.gate_up, self.mlp_norm(x), self._parts, self._mesh_axis)
        change = project_out(self.down, self.activation(gate) * up, self._mesh_axis)
        return add(x, change, self.mlp_out_norm), cache


class Decoder(nnx.Module):
    """A pre-norm transformer with RoPE and a gated MLP. `from_pretrained` loads weights.

    Args:
        config: The architecture.
        dtype: Of the computation and, by default, the weights and the caches.
        param_dtype: Of the weights, such as float32 master weights under a 16-bit `dtype`.
        remat: Whether a call with no cache saves only each layer's input for the backward pass,
            which computes the rest again. It is an attribute too, and may be set later.
        implementation: As in `paged_attention`.
        rngs: For the initial weights.
        mesh: Shards the heads, the MLP and the vocabulary over its `head_axis`. A vocabulary that
            the axis does not divide is whole on each device.
        head_axis: An axis of `mesh`.
    """

    remat = False  # A model may have been pickled without it.
    origin: Origin | None = None  # Set by `from_pretrained`.

    @standard_modes()
    def __init__(
        self,
        config: DecoderConfig,
        *,
        dtype: DTypeLike = jnp.bfloat16,
        param_dtype: DTypeLike | None = None,
        remat: bool = False,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
        mesh: Mesh | None = None,
        head_axis: str = "model",
    ) -> None:
        checks.instance("config", config, DecoderConfig)
        check_rngs(rngs)
        self.config = config
        self.dtype = dtype = checks.float_dtype("dtype", dtype)
        stored = dtype if param_dtype is None else checks.float_dtype("param_dtype", param_dtype)
        self.remat = checks.flag("remat", remat)
        _check_size(config, stored)
        mesh_axis = MeshAxis.of(mesh, head_axis)
        if mesh_axis is not None:
            mesh_axis.check(**config._sharded_sizes)

        def table() -> nnx.Embed | VocabParallelEmbed:
            embed = nnx.Embed(config.vocab_size, config.hidden_size, param_dtype=stored, rngs=rngs)
            divides = mesh_axis is not None and not config.vocab_size % mesh_axis.size
            return VocabParallelEmbed(embed, mesh_axis) if mesh_axis and divides else embed

        self.embed = table()
        windows = config.sliding_windows or (None,) * config.num_layers
        self.layers = nnx.List(
            [_Block(config, w, dtype, stored, implementation, mesh_axis, rngs) for w in windows]
        )
        self.norm = _norm(config, dtype, stored, rngs)
        # As data even if None, so that a tied model can be given a head of its own.
        self.unembed = nnx.data(None if config.tie_embeddings else table())
        if mesh_axis is not None:
            replicate_the_rest(self, mesh_axis)

    @property
    def param_dtype(self) -> jnp.dtype:
        """The dtype of its embedding table, and so of its weights."""
        return jax.tree.leaves(nnx.state(self.embed))[0].dtype

    @property
    def sliding_window(self) -> int | None:
        """How many keys its widest layer sees, or None if that has no window."""
        windows: Any = self.config.sliding_windows or [None]
        return None if None in windows else max(windows)

    def init_caches(
        self,
        *,
        num_pages: int,
        page_size: int,
        dtype: DTypeLike | None = None,
        k_scale: Scales = None,
        v_scale: Scales = None,
        mesh: Mesh | None = None,
        head_axis: str | None = None,
        stacked: bool = False,
    ) -> Any:
        """A list with an empty cache for each layer, in the model's dtype by default.

        With `stacked` it is one `KVCache` for all layers, which is fewer arrays for a loop to carry
        and takes one `copy_pages`.
        A scale is a scalar, one for each KV head, or `[num_layers, num_kv_heads]`.
        `mesh` and `head_axis` are as in `PagedAttention.init_cache`.
        """
        options: Any = {"num_pages": num_pages, "page_size": page_size, "dtype": dtype}
        options |= {"mesh": mesh, "head_axis": head_axis}
        if checks.flag("stacked", stacked):
            return self.layers[0].attention.init_cache(
                **options, k_scale=k_scale, v_scale=v_scale, num_layers=len(self.layers)
            )
        sizes = self.config.num_kv_heads, len(self.layers)
        k, v = (
            [None] * len(self.layers) if scale is None else checks.scales(name, scale, *sizes)
            for name, scale in (("k_scale", k_scale), ("v_scale", v_scale))
        )
        return [
            layer.attention.init_cache(**options, k_scale=k[i], v_scale=v[i])
            for i, layer in enumerate(self.layers)
        ]

    @keeps_adapters
    @standard_modes()
    def __call__(
        self,
        token_ids: Int[Array, " T"],
        caches: Sequence[KVCache] | KVCache | None,
        batch: Batch,
        *,
        embeds: Float[Array, "T hidden"] | None = None,
        embed_mask: Bool[Array, " T"] | None = None,
        mask: Bool[Array, "T keys"] | None = None,
    ) -> tuple[Float[Array, "T hidden"], Any]:
        """The final hidden state of every row, and the caches with this step written.

        Rows where `embed_mask` is true take their input from `embeds`, not from their token.
        Without `embed_mask`, all rows do. `mask` is `paged_attention`'s, for every layer.
        With `caches=None` there is no cache, and there are gradients.
        """
        checks.instance("batch", batch, Batch)
        ids = checks.int_array("token_ids", token_ids, 1)
        if len(ids) != batch.max_tokens:
            raise ValueError(f"token_ids has {len(ids)} rows, but the batch has {batch.max_tokens}")
        if checks.is_concrete(ids, batch):
            real = ids[: np.asarray(batch.cu_q_lens)[-1]]
            checks.below("token_ids", real, self.config.vocab_size, "the model's tokens")
        if caches is not None:
            _check_caches(caches, len(self.layers))
        x = self.embed(ids).astype(self.dtype)
        if self.config.embed_scale is not None:
            x *= jnp.asarray(self.config.embed_scale, x.dtype)
        x = _with_embeds(x, embeds, embed_mask)
        if caches is None:
            x = jnp.where(
                batch.token_mask[:, None], x, 0
            )  # Padding's NaN would reach the gradients.
            for layer in self.layers:
                call = functools.partial(rematerialized, layer) if self.remat else layer
                x, _ = call(x, None, batch, mask=mask)
        elif isinstance(caches, KVCache):
            for i, layer in enumerate(self.layers):
                x, caches = layer(x, caches, batch, layer=i, mask=mask)
        else:
            caches = list(caches)
            for i, layer in enumerate(self.layers):
                x, caches[i] = layer(x, caches[i], batch, mask=mask)
        return self.norm(x), caches

    @keeps_adapters
    @standard_modes()
    def logits(self, hidden: Float[Array, "*B hidden"]) -> Float[Array, "*B vocab"]:
        """In float32. On a mesh they are sharded as the vocabulary is."""
        _check_hidden(hidden, self.config)
        tied = self.unembed is None
        name, head = ("embed", self.embed) if tied else ("unembed", self.unembed)
        logits = vocabulary_logits(name, head, hidden, self.dtype, tied=tied)
        cap = self.config.final_soft_cap
        return logits if cap is None else cap * jnp.tanh(logits / cap)

    @standard_modes()
    def logprobs(
        self,
        hidden: Float[Array, "*B hidden"],
        targets: ArrayLike,
        *,
        temperature: float = 1.0,
        chunk_size: int = 512,
    ) -> Float[Array, "*B"]:
        """`log_softmax(logits(hidden) / temperature)` at each row's target, in float32.

        It holds the logits of `chunk_size` rows at a time, in the backward pass too. A row's target
        is usually the token after it. Under `jit`, one outside the vocabulary gives NaN.
        """
        _check_hidden(hidden, self.config)
        ids = checks.int_array("targets", targets, hidden.ndim - 1)
        if ids.shape != hidden.shape[:-1]:
            raise ValueError(
                f"targets must be {list(hidden.shape[:-1])}, one for each row of hidden; "
                f"got {list(ids.shape)}"
            )
        checks.below("targets", ids, self.config.vocab_size, "the model's tokens")
        temperature = checks.positive_number("temperature", temperature)
        return chunked_logprobs(
            lambda rows: self.logits(rows) / temperature,
            hidden.reshape(ids.size, self.config.hidden_size),
            ids.reshape(ids.size),
            checks.integer("chunk_size", chunk_size),
        ).reshape(ids.shape)
