"""The attention layer."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float

from jax_paged_attn.backends.operands import check_same_axis
from jax_paged_attn.backends.selection import Implementation, named_backend
from jax_paged_attn.batch import Batch
from jax_paged_attn.cache import KVCache, Scales
from jax_paged_attn.common import checks
from jax_paged_attn.common.keywords import shows_options, suggests_keywords
from jax_paged_attn.common.modes import standard_modes
from jax_paged_attn.common.windows import ByWindow
from jax_paged_attn.nn.arguments import (
    MAX_FEATURES,
    CallKeywords,
    cache_window,
    check_matrices,
    check_one_result,
    check_rngs,
    compute_dtype,
    size,
)
from jax_paged_attn.nn.interception import keeps_adapters, shielded
from jax_paged_attn.nn.linear import column_parallel, project, project_out, projection, row_parallel
from jax_paged_attn.nn.parallel import replicate_the_rest
from jax_paged_attn.nn.placement import Part
from jax_paged_attn.ops.attention import paged_attention
from jax_paged_attn.ops.kv import write_heads
from jax_paged_attn.ops.ragged import ragged_attention
from jax_paged_attn.ops.rope import apply_rope, check_rotary_dim, check_tables, rope_frequencies
from jax_paged_attn.ops.rope_write import QKV, can_fuse, rope_and_write
from jax_paged_attn.options import (
    LAYER_FIELDS,
    LayerOptions,
    check_dropout_rate,
    check_layer_options,
    overridden,
)
from jax_paged_attn.sharding.axis import Mesh, MeshAxis, cache_mesh
from jax_paged_attn.sharding.transfers import gathered

Packed = tuple[Float[Array, "S Hkv D"], Float[Array, "S Hkv Dv"]]  # K and V, with no cache.
Tables = tuple[ArrayLike, ArrayLike] | None


class PagedAttention(nnx.Module):
    """Attention over a paged cache: a fused QKV projection, RoPE and an output projection.

    With `cache=None` it is the same function with no cache, and has gradients.
    The columns of `qkv.kernel` are all query heads, then all key heads, then all value heads.
    With a mesh that kernel is `[devices, features, columns]`, each device's heads in that order.

    Args:
        features: The width of the input and the output.
        num_heads: Query heads.
        num_kv_heads: A divisor of `num_heads`; all of them by default.
        head_dim: `features // num_heads` by default.
        v_head_dim: `head_dim` by default.
        use_bias: Whether the projections have biases.
        use_out_bias: Overrides `use_bias` for the output projection.
        qk_norm: Whether each query and key head goes through an RMS norm, before RoPE.
        norm_epsilon: Of those norms.
        shares_kv: Whether it only reads another layer's K and V, by `attend`, and so has no
            parameters for them.
        rope_base: As `apply_rope`'s `base`. None turns RoPE off.
        rope_frequencies: As `apply_rope`'s `frequencies`, in place of `rope_base`.
        rope_interleaved: As `apply_rope`'s `interleaved`.
        rotary_dim: As in `apply_rope`.
        scale: As in `paged_attention`.
        use_sinks: Whether it learns `sinks`, which start at 0.
        dropout_rate: Of the attention weights, in an uncached call that is given `dropout_rng`.
        dtype: Of the computation and, by default, the cache. Defaults to `param_dtype`.
        param_dtype: Of the parameters.
        implementation: As in `paged_attention`.
        rngs: For the initial parameters.
        mesh: Shards the heads, the projections and the cache over its `head_axis`. A call then
            makes one all-reduce, and its input and output are replicated on each device.
        head_axis: An axis of `mesh`.
        **options: Those of `paged_attention` that do not depend on the batch, such as `is_causal`,
            `sliding_window` and `score_mod`. Each goes to every call, and is kept as an attribute;
            `sliding_window` as `local_window_size`.
    """

    _mesh_axis: MeshAxis | None = None  # A layer may have been pickled without one.

    if TYPE_CHECKING:  # The options become attributes in a loop, which a type checker cannot read.

        def __getattr__(self, name: str) -> Any: ...

    @suggests_keywords
    @shows_options
    @standard_modes()
    def __init__(
        self,
        features: int,
        *,
        num_heads: int,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        v_head_dim: int | None = None,
        use_bias: bool = False,
        use_out_bias: bool | None = None,
        qk_norm: bool = False,
        norm_epsilon: float = 1e-6,
        shares_kv: bool = False,
        rope_base: float | None = 10000.0,
        rope_frequencies: Sequence[float] | np.ndarray | None = None,
        rope_interleaved: bool = False,
        rotary_dim: int | None = None,
        scale: float | None = None,
        use_sinks: bool = False,
        dropout_rate: float = 0.0,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
        mesh: Mesh | None = None,
        head_axis: str = "model",
        **options: Unpack[LayerOptions],
    ) -> None:
        self.features = checks.integer("features", features, maximum=MAX_FEATURES)
        self.num_heads = size("num_heads", num_heads)
        self.num_kv_heads = size(
            "num_kv_heads", num_heads if num_kv_heads is None else num_kv_heads
        )
        self.head_dim = size("head_dim", features // num_heads if head_dim is None else head_dim)
        self.v_head_dim = size("v_head_dim", self.head_dim if v_head_dim is None else v_head_dim)
        if num_heads % self.num_kv_heads:
            raise ValueError(f"num_kv_heads {num_kv_heads} must divide num_heads {num_heads}")
        self._mesh_axis = mesh_axis = MeshAxis.of(mesh, head_axis)
        if mesh_axis is not None:
            mesh_axis.check(num_heads=num_heads, kv_heads=self.num_kv_heads)
        self.shares_kv = checks.flag("shares_kv", shares_kv)
        width, merged = sum(n * dim for n, dim in self._parts), self.num_heads * self.v_head_dim
        check_matrices(qkv=(self.features, width), out=(merged, self.features))
        use_bias, qk_norm = (
            checks.loose_flag("use_bias", use_bias),
            checks.loose_flag("qk_norm", qk_norm),
        )
        out_bias = (
            use_bias if use_out_bias is None else checks.loose_flag("use_out_bias", use_out_bias)
        )
        use_sinks = checks.loose_flag("use_sinks", use_sinks)
        if not isinstance(norm_epsilon, int | float) or norm_epsilon:  # Flax's norms take 0.
            checks.positive_number("norm_epsilon", norm_epsilon)
        self.rotary_dim = (
            None if rotary_dim is None else check_rotary_dim(rotary_dim, self.head_dim)
        )
        self.rope_frequencies = _frequencies(
            rotary_dim or self.head_dim, rope_base, rope_frequencies
        )
        self.rope_interleaved = checks.flag("rope_interleaved", rope_interleaved)
        self.scale = None if scale is None else checks.positive_number("scale", scale)
        for name, value in check_layer_options(num_heads, options).items():
            setattr(self, name, value)
        self.dropout_rate = check_dropout_rate(dropout_rate) or 0.0
        self.dtype = compute_dtype(dtype, param_dtype)
        check_rngs(rngs)
        self.implementation = named_backend(implementation)

        def linear(inputs: int, outputs: int, bias: bool) -> nnx.Linear:
            return projection(inputs, outputs, bias, self.dtype, param_dtype, rngs)

        def norm() -> nnx.RMSNorm:
            return nnx.RMSNorm(
                self.head_dim,
                epsilon=norm_epsilon,
                dtype=self.dtype,
                param_dtype=param_dtype,
                rngs=rngs,
            )

        self.qkv = column_parallel(linear(features, width, use_bias), mesh_axis, self._parts)
        self.out = row_parallel(linear(merged, features, out_bias), mesh_axis)
        self.q_norm = norm() if qk_norm else None
        self.k_norm = norm() if qk_norm and not shares_kv else None
        self.sinks = nnx.Param(jnp.zeros(num_heads, param_dtype)) if use_sinks else None
        if mesh_axis is not None:
            replicate_the_rest(self, mesh_axis)

    @property
    def _parts(self) -> list[Part]:
        kv = Part(self.num_kv_heads, self.head_dim), Part(self.num_kv_heads, self.v_head_dim)
        return [Part(self.num_heads, self.head_dim), *(() if self.shares_kv else kv)]

    def init_cache(
        self,
        *,
        num_pages: int | ByWindow[int],
        page_size: int,
        dtype: DTypeLike | None = None,
        k_scale: Scales = None,
        v_scale: Scales = None,
        num_layers: int | None = None,
        sliding_window: int | Literal["own"] | None = "own",
        mesh: Mesh | None = None,
        head_axis: str | None = None,
    ) -> KVCache:
        """An empty cache for this layer or, with `num_layers`, for a stack of layers like it.

        It has the layer's own window where pages are freed behind that: in `Engine` and `rollout`,
        or if `num_pages` is a dict by window. Elsewhere it has none. A `sliding_window` that is
        given holds everywhere: give a wider one, or None, if a call or another layer looks further.

        It is on the layer's mesh. A layer without one takes `mesh`, and then shards attention but
        not its weights.
        """
        return KVCache.create(
            num_pages=num_pages,
            page_size=page_size,
            num_kv_heads=self.num_kv_heads,
            head_dim=self.head_dim,
            v_head_dim=self.v_head_dim,
            dtype=self.dtype if dtype is None else dtype,
            k_scale=k_scale,
            v_scale=v_scale,
            num_layers=num_layers,
            sliding_window=cache_window(self, sliding_window, num_pages),
            **cache_mesh(self._mesh_axis, mesh, head_axis),
        )

    @shows_options
    @keeps_adapters
    @standard_modes()
    def __call__(
        self,
        x: Float[Array, "T features"],
        cache: KVCache | None,
        batch: Batch,
        *,
        layer: ArrayLike | None = None,
        rope_tables: Tables = None,
        **options: Unpack[CallKeywords],
    ) -> tuple[Float[Array, "T features"], Any]:
        """Writes this step's K and V, then attends. Returns the output and the new cache.

        `rope_tables` is `apply_rope`'s `tables`, in place of the layer's own frequencies.
        `options`, such as `mask`, `bias` and `dropout_rng`, go to `paged_attention` or
        `ragged_attention`, and override the layer's.
        """
        x = self._checked(x, cache, batch, writes=True)
        queries, *kv = self._project(x)
        qkv = (self._q_heads(queries), *self._kv_heads(*kv))
        implementation = options.get("implementation", self.implementation)
        q, written = self._rope_and_store(qkv, cache, batch, layer, rope_tables, implementation)
        y = self._output(self._read(q, written, batch, layer, dict(options)), queries)
        return y, None if cache is None else written

    @keeps_adapters
    @standard_modes()
    def write(
        self,
        x: Float[Array, "S features"],
        cache: KVCache | None,
        batch: Batch,
        *,
        layer: ArrayLike | None = None,
        rope_tables: Tables = None,
    ) -> Any:
        """The first half of a call: returns the cache with the K and V of `x` written.

        With `cache=None` it returns the packed `(k, v)`, which `attend` also takes.
        """
        x = self._checked(x, cache, batch, writes=True)
        kv = self._kv_heads(*self._project(x, range(1, len(self._parts))))
        return self._store(kv, cache, batch, layer, rope_tables, self.implementation)

    @shows_options
    @keeps_adapters
    @standard_modes()
    def attend(
        self,
        x: Float[Array, "T features"],
        cache: KVCache | Packed,
        batch: Batch,
        *,
        layer: ArrayLike | None = None,
        rope_tables: Tables = None,
        **options: Unpack[CallKeywords],
    ) -> Float[Array, "T features"]:
        """The second half of a call: attends over what `write` returned, and writes nothing.

        That `write` may be this layer's or another's.
        """
        x = self._checked(x, cache, batch, writes=False)
        if not isinstance(cache, KVCache) and not (isinstance(cache, tuple) and len(cache) == 2):
            raise TypeError(f"cache must be a KVCache, or the (k, v) from write; got {cache!r}")
        (queries,) = self._project(x, range(1))
        q = self._rope(self._q_heads(queries), batch, rope_tables)
        return self._output(self._read(q, cache, batch, layer, dict(options)), queries)

    def _checked(self, x: jax.Array, cache: Any, batch: Batch, *, writes: bool) -> jax.Array:
        if writes and self.shares_kv:
            raise ValueError("with shares_kv the layer has no K and V to write; call its attend")
        checks.instance("batch", batch, Batch)
        if isinstance(cache, KVCache):
            check_same_axis(self._mesh_axis, cache.storage)
        checks.float_array("x", x, tokens=batch.max_tokens, features=self.features)
        # In training, a padding row's NaN would reach the weights' gradients.
        return x if isinstance(cache, KVCache) else jnp.where(batch.token_mask[:, None], x, 0)

    def _project(self, x: jax.Array, chosen: range | None = None) -> list[jax.Array]:
        parts = project("qkv", self.qkv, x, self._parts, self._mesh_axis, chosen)
        return [part.astype(self.dtype) for part in parts]  # An adapter may give float32.

    def _rope_and_store(
        self,
        qkv: QKV,
        cache: Any,
        batch: Batch,
        layer: Any,
        tables: Tables,
        implementation: Implementation,
    ) -> tuple[jax.Array, KVCache | Packed]:
        speeds = self.rope_frequencies if tables is None and not self.rope_interleaved else None
        turns_all = self.rotary_dim in (None, self.head_dim)
        if speeds and turns_all and can_fuse(cache, qkv, implementation):
            return rope_and_write(cache, qkv, speeds, batch, layer, implementation)
        written = self._store(qkv[1:], cache, batch, layer, tables, implementation)
        return self._rope(qkv[0], batch, tables), written

    def _store(
        self,
        kv: Sequence[jax.Array],
        cache: KVCache | None,
        batch: Batch,
        layer: Any,
        tables: Tables,
        implementation: Implementation,
    ) -> KVCache | Packed:
        k, v = self._rope(kv[0], batch, tables), kv[1]
        if cache is None:
            return k, v
        checks.instance("cache", cache, KVCache)
        # On a mesh a KV head may be replicated, and `k` then has a head for each replica.
        heads = k.shape[1] if self._mesh_axis else cache.num_kv_heads
        if cache.storage.total_kv_heads != self.num_kv_heads:
            raise ValueError(
                f"the layer has num_kv_heads={self.num_kv_heads}, but cache is {cache}"
            )
        return write_heads(heads, cache, k, v, batch, layer, implementation)

    def _read(
        self,
        q: jax.Array,
        keys: KVCache | Packed,
        batch: Batch,
        layer: Any,
        overrides: dict[str, Any],
    ) -> jax.Array:
        # A layer may have been pickled before an option existed.
        own = {name: getattr(self, name, option.default) for name, option in LAYER_FIELDS.items()}
        own |= {"scale": self.scale, "implementation": self.implementation}
        own["sinks"] = None if self.sinks is None else self.sinks[...]
        check_one_result(overrides)
        own |= self._dropout(overrides, cached=isinstance(keys, KVCache))
        options = overridden(own, overrides)
        if isinstance(keys, KVCache):
            out = shielded(paged_attention)(q, keys, batch, layer=layer, **options)
            is_sharded = keys.storage.mesh_axis is not None
        else:
            mesh = cache_mesh(self._mesh_axis, overrides.get("mesh"), overrides.get("head_axis"))
            out = shielded(ragged_attention)(q, *keys, batch, **options | mesh)
            is_sharded = mesh["mesh"] is not None
        return gathered(out) if is_sharded and self._mesh_axis is None else out

    def _output(self, heads: jax.Array, queries: jax.Array) -> jax.Array:
        """The output projection. `queries` is Q's projection, for a subclass that gates by it."""
        merged = heads.reshape(len(heads), heads.shape[1] * self.v_head_dim)
        return project_out(self.out, merged, self._mesh_axis)

    def _dropout(self, overrides: dict[str, Any], *, cached: bool) -> dict[str, Any]:
        """Pops `dropout_rate` and `dropout_rng` from `overrides`, and returns those to pass on.

        With no PRNG key, there is no dropout.
        """
        lacks_rng = "dropout_rate" in overrides and "dropout_rng" not in overrides
        rate, rng = (
            overrides.pop("dropout_rate", self.dropout_rate),
            overrides.pop("dropout_rng", None),
        )
        rate = None if rate is None else check_dropout_rate(rate)
        if rate and lacks_rng:
            raise ValueError(
                f"dropout_rate is {rate}, so dropout_rng is needed; None is no dropout"
            )
        if rng is not None and not isinstance(rng, jax.Array | np.ndarray):
            raise TypeError(f"dropout_rng must be a PRNG key, got {type(rng).__name__}")
        if rng is None or not rate:
            return {}
        if cached:
            raise ValueError("dropout_rng is only for the uncached form, with cache=None")
        return {"dropout_rate": rate, "dropout_rng": rng}

    def _heads(self, x: jax.Array, norm: Any) -> jax.Array:
        x = _in_heads(x, self.head_dim)
        return x if norm is None else norm(x)

    def _q_heads(self, queries: jax.Array) -> jax.Array:
        return self._heads(queries, self.q_norm)

    def _kv_heads(self, k: jax.Array, v: jax.Array) -> Packed:
        return self._heads(k, self.k_norm), _in_heads(v, self.v_head_dim)

    def _rope(self, x: jax.Array, batch: Batch, tables: Tables) -> jax.Array:
        if tables is not None:
            check_tables("rope_tables", tables)
        elif self.rope_frequencies is None:
            return x
        return apply_rope(
            x,
            batch.positions,
            interleaved=self.rope_interleaved,
            rotary_dim=self.rotary_dim,
            frequencies=self.rope_frequencies if tables is None else None,
            tables=tables,
        )


def _in_heads(x: jax.Array, dim: int) -> jax.Array:
    """Reshapes `[tokens, heads * dim]` to `[tokens, heads, dim]`.

    The number of heads is inferred: on a mesh it counts replicas, or only this device's heads.
    """
    return x.reshape(len(x), x.shape[1] // dim, dim)


def _frequencies(
    head_dim: int, base: float | None, given: Sequence[float] | np.ndarray | None
) -> tuple[float, ...] | None:
    """RoPE's frequencies, as a tuple so that they are static and not part of the layer's state."""
    if given is None and base is None:
        return None
    if head_dim % 2:
        raise ValueError(
            f"RoPE needs an even head_dim, got {head_dim}; rope_base=None turns it off"
        )
    if base is not None:
        base = checks.positive_number("rope_base", base)
    if not checks.is_concrete(given):
        raise TypeError(
            "rope_frequencies is traced, but a layer's are static: make them outside jit"
        )
    if given is None and base is not None:
        given = rope_frequencies(head_dim, base)
    speeds = checks.real_array("rope_frequencies", given)
    checks.float_array("rope_frequencies", speeds, pairs=head_dim // 2)
    if not np.isfinite(speeds).all():
        raise ValueError(f"rope_frequencies must be finite, got {speeds.tolist()}")
    return tuple(speeds.tolist())
