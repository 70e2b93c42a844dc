"""The latent attention layer."""

from collections.abc import Mapping
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float

from jax_paged_attn.backends.operands import check_same_axis
from jax_paged_attn.backends.selection import Implementation, named_backend
from jax_paged_attn.batch import Batch
from jax_paged_attn.cache import LatentCache
from jax_paged_attn.common import checks
from jax_paged_attn.common.keywords import shows_options, suggests_keywords
from jax_paged_attn.common.modes import standard_modes
from jax_paged_attn.nn.arguments import (
    MAX_FEATURES,
    CallKeywords,
    check_matrices,
    check_one_result,
    check_rngs,
    compute_dtype,
    size,
)
from jax_paged_attn.nn.indexer import Indexer
from jax_paged_attn.nn.interception import has_rule, keeps_adapters, shielded
from jax_paged_attn.nn.linear import (
    apply,
    column_parallel,
    matmul_precision,
    project,
    project_out,
    projection,
    row_parallel,
)
from jax_paged_attn.nn.parallel import HeadParallelModule, replicate_the_rest
from jax_paged_attn.nn.placement import Part
from jax_paged_attn.nn.yarn import Rope
from jax_paged_attn.ops.latent import mla_attention, write_latent
from jax_paged_attn.ops.ragged import ragged_attention
from jax_paged_attn.options import Sizes, check_options
from jax_paged_attn.sharding.axis import Mesh, MeshAxis, cache_mesh
from jax_paged_attn.sharding.transfers import gathered

Caches = LatentCache | tuple[LatentCache, LatentCache]  # With an indexer, its keys come second.
_FOR_THE_INDEXER = "is_causal", "sliding_window", "local_window_size", "implementation"


class LatentAttention(HeadParallelModule):
    """DeepSeek's multi-head latent attention (MLA), dense or with a lightning indexer.

    With a cache it folds `k_up` into the queries, attends to the latents and applies `v_up` after.
    That is the absorbed form. With `cache=None` it is the same function, on expanded keys and
    values, and has gradients. Names such as `kv_lora_rank` below are those of DeepSeek's config.

    Args:
        features: The width of the input and the output.
        num_heads: Query heads.
        latent_dim: What is cached of a token besides its rotated key: `kv_lora_rank`.
        rope_dim: The rotated part of a head: `qk_rope_head_dim`.
        nope_dim: The rest of a head: `qk_nope_head_dim`.
        v_head_dim: Of a head's value.
        q_latent_dim: Compresses the queries to this width first: `q_lora_rank`.
        use_bias: Whether the two down-projections and the output projection have biases.
        norm_epsilon: Of the RMS norms after the down-projections.
        rope_base: As `apply_rope`'s `base`.
        rope_scaling: YaRN's settings, as in a checkpoint's config.json: `factor`,
            `original_max_position_embeddings`, and optionally `beta_fast`, `beta_slow`, `mscale`
            and `mscale_all_dim`.
        rope_interleaved: As `apply_rope`'s `interleaved`.
        scale: By default `(nope_dim + rope_dim) ** -0.5`, with YaRN's correction.
        top_k: Adds an indexer, and each token attends to that many keys.
        index_heads: The indexer's heads.
        index_dim: Their width, of which the first `rope_dim` are rotated.
        index_rope_interleaved: As `rope_interleaved`, for the indexer.
        dtype: Of the computation and, by default, the cache. Defaults to `param_dtype`.
        param_dtype: Of the parameters.
        implementation: As in `mla_attention`.
        rngs: For the initial parameters.
        mesh: Shards the heads over its `head_axis`, as in `PagedAttention`. The down-projections,
            the indexer and the cache are replicated on each device.
        head_axis: An axis of `mesh`.
    """

    @suggests_keywords
    @standard_modes()
    def __init__(
        self,
        features: int,
        *,
        num_heads: int,
        latent_dim: int = 512,
        rope_dim: int = 64,
        nope_dim: int = 128,
        v_head_dim: int = 128,
        q_latent_dim: int | None = None,
        use_bias: bool = False,
        norm_epsilon: float = 1e-6,
        rope_base: float = 10000.0,
        rope_scaling: Mapping[str, Any] | None = None,
        rope_interleaved: bool = True,
        scale: float | None = None,
        top_k: int | None = None,
        index_heads: int = 64,
        index_dim: int = 128,
        index_rope_interleaved: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
        mesh: Mesh | None = None,
        head_axis: str = "model",
    ) -> None:
        self.features = checks.integer("features", features, maximum=MAX_FEATURES)
        self.num_heads = size("num_heads", num_heads)
        self._mesh_axis = mesh_axis = MeshAxis.of(mesh, head_axis)
        if mesh_axis is not None:
            mesh_axis.check(num_heads=num_heads)
        self.latent_dim = size("latent_dim", latent_dim)
        self.rope_dim = size("rope_dim", rope_dim)
        self.nope_dim = size("nope_dim", nope_dim)
        self.v_head_dim = size("v_head_dim", v_head_dim)
        if rope_dim % 2:
            raise ValueError(f"rope_dim must be even, got {rope_dim}")
        compresses = q_latent_dim is not None
        q_in = size("q_latent_dim", q_latent_dim) if compresses else self.features
        use_bias = checks.loose_flag("use_bias", use_bias)
        check_matrices(
            q_down=(self.features, q_in if compresses else 0),
            q=(q_in, self.num_heads * (self.nope_dim + self.rope_dim)),
            kv_down=(self.features, self.latent_dim + self.rope_dim),
            k_up=(self.latent_dim, self.num_heads * self.nope_dim),
            v_up=(self.latent_dim, self.num_heads * self.v_head_dim),
            out=(self.num_heads * self.v_head_dim, self.features),
        )
        # A checkpoint with no indexer may give None for its sizes.
        if top_k is not None or index_heads is not None:
            index_heads = size("index_heads", index_heads)
        if top_k is not None or index_dim is not None:
            index_dim = size("index_dim", index_dim, 1 if top_k is None else rope_dim)
        if top_k is not None:
            top_k = checks.integer("top_k", top_k, maximum=checks.INT32_MAX)
            check_matrices(indexer=(max(q_in, self.features), index_heads * index_dim))
        interleaves_index = checks.flag("index_rope_interleaved", index_rope_interleaved)
        checks.positive_number("norm_epsilon", norm_epsilon)
        rope = Rope.create(rope_dim, rope_base, rope_scaling)
        self.rope = nnx.static(rope)
        self.rope_interleaved = checks.flag("rope_interleaved", rope_interleaved)
        default = (nope_dim + rope_dim) ** -0.5 * rope.score_gain
        self.scale = checks.positive_number("scale", default if scale is None else scale)
        self.dtype = compute_dtype(dtype, param_dtype)
        check_rngs(rngs)
        self.implementation = named_backend(implementation)
        common: dict[str, Any] = {"dtype": self.dtype, "param_dtype": param_dtype, "rngs": rngs}

        def up(dim: int) -> nnx.Param:
            init = nnx.initializers.lecun_normal(batch_axis=0)
            return nnx.Param(init(rngs.params(), (num_heads, latent_dim, dim), param_dtype))

        self.q_down = projection(features, q_in, use_bias, **common) if compresses else None
        self.q_norm = nnx.RMSNorm(q_in, epsilon=norm_epsilon, **common) if compresses else None
        self._q_parts = (Part(num_heads, nope_dim + rope_dim),)
        q = projection(q_in, num_heads * (nope_dim + rope_dim), False, **common)
        self.q = column_parallel(q, mesh_axis, self._q_parts)
        self.kv_down = projection(features, latent_dim + rope_dim, use_bias, **common)
        self.kv_norm = nnx.RMSNorm(latent_dim, epsilon=norm_epsilon, **common)
        self.k_up = self._by_head(mesh_axis, "k_up", up(nope_dim))
        self.v_up = self._by_head(mesh_axis, "v_up", up(v_head_dim))
        self.out = row_parallel(
            projection(num_heads * v_head_dim, features, use_bias, **common), mesh_axis
        )
        self.indexer = (
            None
            if top_k is None
            else Indexer(
                features,
                q_in,
                heads=index_heads,
                dim=index_dim,
                top_k=top_k,
                rope=rope,
                interleaved=interleaves_index,
                **common,
            )
        )
        if mesh_axis is not None:
            replicate_the_rest(self, mesh_axis)

    def init_cache(
        self, *, num_pages: int, page_size: int, dtype: DTypeLike | None = None, **options: Any
    ) -> Caches:
        """An empty cache; with an indexer, a pair. `options` go to `LatentCache.create`.

        The indexer's keys stay in the layer's dtype, since rounding them changes what is chosen.
        """
        options |= cache_mesh(self._mesh_axis, options.get("mesh"), options.get("head_axis"))
        sizes = {"num_pages": num_pages, "page_size": page_size, **options}
        stored = self.dtype if dtype is None else dtype
        cache = LatentCache.create(
            latent_dim=self.latent_dim, rope_dim=self.rope_dim, dtype=stored, **sizes
        )
        if self.indexer is None:
            return cache
        sizes |= {"k_scale": None, "v_scale": None, "dtype": self.dtype}
        return cache, LatentCache.create(latent_dim=self.indexer.dim, rope_dim=0, **sizes)

    @shows_options
    @keeps_adapters
    @standard_modes()
    def __call__(
        self,
        x: Float[Array, "T features"],
        cache: Caches | None,
        batch: Batch,
        *,
        layer: ArrayLike | None = None,
        **options: Unpack[CallKeywords],
    ) -> tuple[Float[Array, "T features"], Any]:
        """Writes this step's latents, then attends. Returns the output and the new cache.

        `options`, such as `mask`, go to `mla_attention` or, with no cache, `ragged_attention`.
        """
        latents, keys = self._parts(cache)
        checks.instance("batch", batch, Batch)
        checks.float_array("x", x, tokens=batch.max_tokens, features=self.features)
        check_one_result(options)
        if "indices" in options:
            raise TypeError("indices is not for a layer, whose indexer chooses them; give it top_k")
        if cache is None:  # A padding row's NaN would reach the weights' gradients.
            x = jnp.where(batch.token_mask[:, None], x, 0)
        given: dict[str, Any] = {
            "scale": self.scale,
            "implementation": self.implementation,
            **options,
        }

        q_input = x if self.q_down is None else self.q_down(x)
        q_input = q_input if self.q_norm is None else self.q_norm(q_input)
        (q,) = project("q", self.q, q_input, self._q_parts, self._mesh_axis)
        count = self._heads_here()
        q = q.reshape(len(x), count, self.nope_dim + self.rope_dim)
        q_nope, q_rope = jnp.split(q, [self.nope_dim], axis=-1)
        both = apply("kv_down", self.kv_down, x, self.latent_dim + self.rope_dim)
        latent, k_rope = jnp.split(both, [self.latent_dim], axis=-1)
        latent = self.kv_norm(latent)
        q_rope, k_rope = (
            self.rope(part, batch.positions, interleaved=self.rope_interleaved)
            for part in (q_rope, k_rope[:, None])
        )
        indices = None
        if self.indexer is not None and len(x):
            shared = {name: given[name] for name in _FOR_THE_INDEXER if name in given}
            indices, keys = self.indexer(x, q_input, keys, batch, layer=layer, **shared)

        if latents is None:
            heads = self._expanded((q_nope, q_rope), latent, k_rope, batch, indices, given)
        else:
            check_same_axis(self._mesh_axis, latents.storage)
            implementation = given["implementation"]
            latents = write_latent(latents, latent, k_rope[:, 0], batch, layer, implementation)
            q_latent = self._absorbed("thd,hcd->thc", q_nope, "k_up")
            mean = shielded(mla_attention)(
                q_latent, q_rope, latents, batch, indices=indices, layer=layer, **given
            )
            if self._mesh_axis is None and latents.storage.mesh_axis:
                mean = gathered(mean)
            heads = self._absorbed("thc,hcd->thd", mean, "v_up")
        y = project_out(self.out, heads.reshape(len(x), count * self.v_head_dim), self._mesh_axis)
        return y, latents if keys is None else (latents, keys)

    def _heads_here(self) -> int:
        """The number of heads; inside a `shard_map`, only this device's."""
        for name in "k_up", "v_up":
            if isinstance(up := getattr(self, name), nnx.Module):
                raise TypeError(
                    f"{name} must be a parameter of [heads, latent_dim, dim], since a cached call "
                    f"folds it into each head, but it is a {type(up).__name__}; add an adapter's "
                    "product to it, or use qwix"
                )
        return self.k_up.shape[0]

    def _parts(self, cache: Any) -> tuple[Any, Any]:
        """The latents and the indexer's keys, each of which may be None."""
        if cache is None:
            return None, None
        if self.indexer is None:
            checks.instance("cache", cache, LatentCache)
            return cache, None
        parts = cache if isinstance(cache, tuple | list) else []
        if [getattr(part, "rope_dim", None) for part in parts] != [self.rope_dim, 0]:
            raise TypeError(f"with top_k, cache must be the pair from init_cache; got {cache!r}")
        return cache[0], cache[1]

    def _expanded(
        self,
        q: tuple[jax.Array, jax.Array],
        latent: jax.Array,
        k_rope: jax.Array,
        batch: Batch,
        indices: jax.Array | None,
        options: dict[str, Any],
    ) -> jax.Array:
        """The uncached form: ordinary attention, on keys and values made from the latents."""
        k_nope, v = self._up(latent, "k_up"), self._up(latent, "v_up")
        # A sum, not a concatenation, so that the one rotated key follows heads that are sharded.
        k = jnp.pad(k_nope, ((0, 0), (0, 0), (0, self.rope_dim)))
        k += jnp.pad(k_rope, ((0, 0), (0, 0), (self.nope_dim, 0)))
        if indices is not None:
            rows = len(indices)
            chosen = jnp.zeros((rows, rows), bool).at[jnp.arange(rows)[:, None], indices]
            mask = chosen.set(True, mode="drop", wrap_negative_indices=False)
            checked = check_options(Sizes(1, batch), {"mask": options.get("mask")})
            if (given := checked.get("mask")) is not None:
                mask = mask[:, : given.shape[1]] & given[:, :rows]
            options = options | {"mask": mask}
        mesh = cache_mesh(self._mesh_axis, options.get("mesh"), options.get("head_axis"))
        out = shielded(ragged_attention)(jnp.concatenate(q, axis=-1), k, v, batch, **options | mesh)
        return gathered(out) if self._mesh_axis is None and mesh["mesh"] is not None else out

    def _up(self, latent: jax.Array, name: str) -> jax.Array:
        """Up-projects latents to each head's key or value. qwix adapts `name` only here."""
        kernel = getattr(self, name)[...]
        # After a cast qwix could find the weight only by shape, which `k_up` and `v_up` may share.
        if not has_rule("einsum"):
            kernel = kernel.astype(self.dtype)
        precision = matmul_precision(self.dtype)
        heads = jnp.einsum("tc,hcd->thd", latent, kernel, precision=precision)
        return heads.astype(latent.dtype)

    def _absorbed(self, spec: str, x: jax.Array, name: str) -> jax.Array:
        """Applies an up-projection to the queries or the output, and not to the cached latents."""
        if has_rule("einsum"):
            # `_up` is linear, so on the identity it gives the kernel, adapter included.
            kernel = self._up(jnp.eye(self.latent_dim, dtype=self.dtype), name).swapaxes(0, 1)
        else:
            kernel = getattr(self, name)[...].astype(self.dtype)
        return shielded(jnp.einsum)(spec, x, kernel, precision=matmul_precision(self.dtype))
