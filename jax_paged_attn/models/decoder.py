"""One decoder for every family, composed of the layer kinds that its config lists."""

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
from jax_paged_attn.cache import KVCache, Scales, StateCache
from jax_paged_attn.common import checks, limits
from jax_paged_attn.common.modes import standard_modes
from jax_paged_attn.common.windows import ByWindow
from jax_paged_attn.models.block import Block, LayerEmbed
from jax_paged_attn.models.config import DecoderConfig, Origin
from jax_paged_attn.models.gated_delta import GatedDelta
from jax_paged_attn.models.kinds import GatedDeltaLayer
from jax_paged_attn.models.parts import Parts
from jax_paged_attn.nn.arguments import check_matrices, check_rngs
from jax_paged_attn.nn.head import vocabulary_logits
from jax_paged_attn.nn.interception import keeps_adapters
from jax_paged_attn.nn.logprobs import chunked_logprobs
from jax_paged_attn.nn.parallel import replicate_the_rest
from jax_paged_attn.nn.pieces import layer_as_piece
from jax_paged_attn.nn.remat import rematerialized
from jax_paged_attn.sharding.axis import Mesh, MeshAxis

_Block = Block  # Its name in older pickles.


def _embedded_rows(x: jax.Array, embeds: jax.Array | None, mask: jax.Array | None) -> Any:
    """Which rows take their input from `embeds`; None without any."""
    if embeds is None:
        if mask is not None:
            raise ValueError("embed_mask chooses rows of embeds, but embeds is None")
        return None
    checks.float_array("embeds", embeds, tokens=len(x), hidden=x.shape[1])
    chosen = np.ones(len(x), bool) if mask is None else checks.bool_array("embed_mask", mask, 1)
    if len(chosen) != len(x):
        raise ValueError(f"embed_mask has {len(chosen)} rows, but the batch has {len(x)}")
    return chosen


def _check_size(config: DecoderConfig, dtype: jnp.dtype) -> None:
    hidden, inner = config.hidden_size, config.intermediate_size
    check_matrices(embed=(config.vocab_size, hidden), gate_up=(hidden, 2 * inner))

    def columns(index: int) -> int:
        """Of a layer's large matrices, whose other side is `hidden`."""
        kind, mlp = config._attention(index), 3 * config._layer(index).intermediate_size
        if isinstance(kind, GatedDeltaLayer):
            return mlp + sum(kind._columns) + kind.num_value_heads * kind.value_dim
        return mlp + 2 * (config.num_heads + kind.num_kv_heads) * kind.head_dim

    tables = config.vocab_size * (1 if config.tie_embeddings else 2)
    weights = hidden * (tables + sum(map(columns, range(config.num_layers))))
    weights += config.vocab_size * config.num_layers * (config.layer_embed_dim or 0)
    limits.check_fits("the model's weights", weights * dtype.itemsize)


def _is_recurrent(layer: Block) -> bool:
    return isinstance(layer.attention, GatedDelta)


def _check_caches(caches: Any, layers: Any) -> None:
    if isinstance(caches, KVCache) and caches.num_layers is not None:
        if caches.num_layers != len(layers):
            raise ValueError(
                f"caches stacks {caches.num_layers} layers, but the model has {len(layers)}"
            )
        _check_stackable(layers)
        return
    if not isinstance(caches, Sequence):
        raise TypeError(
            f"caches must be the list from init_caches, got {type(caches).__name__}; "
            "one KVCache will do only if it is stacked"
        )
    for i, (cache, layer) in enumerate(zip(caches, layers, strict=False)):
        if layer.source is None:
            checks.instance(f"caches[{i}]", cache, StateCache if _is_recurrent(layer) else KVCache)
        elif cache is not None:
            raise TypeError(f"caches[{i}] must be None: that layer reads caches[{layer.source}]")
    if len(caches) != len(layers):
        raise ValueError(f"caches has {len(caches)} entries for {len(layers)} layers")


def _check_stackable(layers: Any) -> None:
    def heads(layer: Block) -> tuple[int, int] | None:
        has_pages = layer.source is None and not _is_recurrent(layer)
        return (layer.attention.num_kv_heads, layer.attention.head_dim) if has_pages else None

    for i, layer in enumerate(layers):
        if heads(layer) is None or heads(layer) != heads(layers[0]):
            raise ValueError(
                "a stacked cache needs K and V of one shape in every layer, but layer "
                f"{i} has {'none of its own' if heads(layer) is None else 'other heads'}; "
                "use the list that init_caches gives by default"
            )


def _layer_scales(name: str, scale: Scales, index: int, layers: Any) -> Any:
    """One layer's row of an 8-bit cache's scales."""
    if scale is None or checks.is_per_token(name, scale):
        return scale
    return checks.scales(name, scale, layers[index].attention.num_kv_heads, len(layers))[index]


def _check_hidden(hidden: Any, config: DecoderConfig) -> None:
    leading = {f"axis{i}": None for i in range(getattr(hidden, "ndim", 1) - 1)}
    checks.float_array("hidden", hidden, **leading, hidden_size=config.hidden_size)


class Decoder(nnx.Module):
    """A pre-norm transformer with a gated MLP in each layer. `from_pretrained` loads weights.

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
        parts = Parts(config, dtype, stored, implementation, mesh_axis, rngs)
        self.embed = parts.table(config.hidden_size)
        self.layers = nnx.List([Block(parts, i) for i in range(config.num_layers)])
        self.norm = parts.norm()
        # As data even if None, so that a tied model can be given a head of its own.
        self.unembed = nnx.data(None if config.tie_embeddings else parts.table(config.hidden_size))
        if config.layer_embed_dim:
            self.layer_embed = LayerEmbed(parts, config.layer_embed_dim)
        if mesh_axis is not None:
            replicate_the_rest(self, mesh_axis)

    @property
    def param_dtype(self) -> jnp.dtype:
        """The dtype of its embedding table, and so of its weights."""
        return jax.tree.leaves(nnx.state(self.embed))[0].dtype

    @property
    def sliding_window(self) -> int | None:
        """How many keys its widest layer sees, or None if that has no window."""
        kinds = map(self.config._attention, range(self.config.num_layers))
        windows: Any = [getattr(kind, "sliding_window", None) for kind in kinds]
        return None if None in windows else max(windows)

    def init_caches(
        self,
        *,
        num_pages: int | ByWindow[int],
        page_size: int,
        dtype: DTypeLike | None = None,
        k_scale: Scales = None,
        v_scale: Scales = None,
        mesh: Mesh | None = None,
        head_axis: str | None = None,
        stacked: bool = False,
        num_states: int | None = None,
    ) -> Any:
        """A list with an empty cache for each layer, in the model's dtype by default.

        A recurrent layer's is a `StateCache` for `num_states` requests, which `dtype` does not
        change. A layer that shares another's K and V has None.
        With `stacked` it is one `KVCache` for all layers, which is fewer arrays for a loop to carry
        and takes one `copy_pages`.
        A scale is a scalar, one for each KV head, `[num_layers, num_kv_heads]` or `"per_token"`.
        `mesh` and `head_axis` are as in `PagedAttention.init_cache`.
        """
        options: Any = {"num_pages": num_pages, "page_size": page_size, "dtype": dtype}
        options |= {"mesh": mesh, "head_axis": head_axis}
        scales = {"k_scale": k_scale, "v_scale": v_scale}
        if num_states is not None:
            checks.integer("num_states", num_states, maximum=limits.MAX_STATES)
        if checks.flag("stacked", stacked):
            _check_stackable(self.layers)
            return self.layers[0].attention.init_cache(
                **options, **scales, num_layers=len(self.layers), sliding_window=self.sliding_window
            )

        def cache(i: int, layer: Block) -> KVCache | StateCache | None:
            if layer.source is not None:
                return None
            if not _is_recurrent(layer):
                own = {name: _layer_scales(name, x, i, self.layers) for name, x in scales.items()}
                return layer.attention.init_cache(**options, **own)
            if num_states is None:
                raise TypeError(
                    f"init_caches needs num_states, since layer {i} is recurrent: how many "
                    "requests' states to hold"
                )
            return layer.attention.init_cache(num_states=num_states)

        return [cache(i, layer) for i, layer in enumerate(self.layers)]

    @keeps_adapters
    @standard_modes()
    def __call__(
        self,
        token_ids: Int[Array, " T"],
        caches: Sequence[KVCache | StateCache | None] | KVCache | None,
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
            _check_caches(caches, self.layers)
        if mask is not None and any(map(_is_recurrent, self.layers)):
            raise ValueError("mask is not for a model with recurrent layers, which see every token")
        x = self.embed(ids).astype(self.dtype)
        if self.config.embed_scale is not None:
            x *= jnp.asarray(self.config.embed_scale, x.dtype)
        if (chosen := _embedded_rows(x, embeds, embed_mask)) is not None:
            x = jnp.where(chosen[:, None], jnp.asarray(embeds, x.dtype), x)
            ids = jnp.where(chosen, 0, ids)  # For per-layer embeddings: Gemma 4's padding token.
        if caches is None:  # Padding's NaN would reach the gradients.
            x, ids = jnp.where(batch.token_mask[:, None], x, 0), jnp.where(batch.token_mask, ids, 0)
        x, caches = self._run_layers(x, ids, caches, batch, mask)
        return self.norm(x), caches

    def _run_layers(self, x: jax.Array, ids: Any, caches: Any, batch: Batch, mask: Any) -> Any:
        # Unstacked at once, so that nothing has to run between the layers.
        has_embeddings = self.config.layer_embed_dim
        embeddings = jnp.unstack(self.layer_embed(ids, x), axis=1) if has_embeddings else None
        sources = {layer.source for layer in self.layers}
        is_stacked = isinstance(caches, KVCache)
        each = [None] * len(self.layers) if caches is None or is_stacked else list(caches)
        for i, layer in enumerate(self.layers):
            options: Any = {} if mask is None else {"mask": mask}
            if embeddings is not None:
                options["embedding"] = embeddings[i]
            if is_stacked:
                x, caches = layer_as_piece(layer, x, caches, batch, layer=np.int32(i), **options)
                continue
            call = rematerialized if self.remat and caches is None else layer_as_piece
            read = each[i if layer.source is None else layer.source]
            x, each[i] = call(layer, x, read, batch, keeps_kv=i in sources, **options)
        return x, caches if caches is None or is_stacked else each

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
            checks.integer("chunk_size", chunk_size, maximum=limits.MAX_TOKENS),
        ).reshape(ids.shape)
