"""A call of attention, checked and with its defaults filled in."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree import static
from jaxtyping import Array, Bool, Float, Int

from jax_paged_attn.backends.operands import check_operands
from jax_paged_attn.backends.target import Target, target_of
from jax_paged_attn.batch import Batch
from jax_paged_attn.cache import KVCache
from jax_paged_attn.common import checks
from jax_paged_attn.options import check_options
from jax_paged_attn.sharding.axis import MeshAxis
from pallas_kernels.variant import At, Window


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """What a backend is given. An option that is off is None. Fields may be added.

    On a mesh, a backend is given one device's heads, with a cache that holds only those.
    """

    q: Float[Array, "T Hq D"]  # 8-bit queries have been widened.
    cache: KVCache
    batch: Batch
    layer: Int[Array, ""] | None
    scale: float = static()
    is_causal: bool = static()
    precision: lax.Precision = static()
    return_lse: bool = static()
    target: Target = static()

    local_window_size: Window | None = static(default=None)  # `sliding_window` comes as this too.
    logits_soft_cap: float | None = static(default=None)
    alibi_slopes: Float[Array, " Hq"] | None = None
    sqrt_alibi: bool = static(default=False)
    sinks: Float[Array, " Hq"] | None = None
    mask: Bool[Array, "T keys"] | None = None
    bias: Float[Array, "T H keys"] | None = None
    score_mod: Callable[[jax.Array, At], jax.Array] | None = None
    mask_mod: Callable[[At], jax.Array] | None = None
    q_scale: Float[Array, " Hq"] | None = None
    output_scale: Float[Array, " Hq"] | None = None
    out_dtype: jnp.dtype | None = static(default=None)
    dropout_rate: float | None = static(default=None)
    dropout_seeds: Int[Array, " Hq"] | None = None
    head_ids: Int[Array, " Hq"] | None = None  # What mods see as `at.head`, if not 0, 1, 2, ...
    indices: Int[Array, "T top_k"] | None = None  # The only positions that each row may see.

    # Facts that a backend may use to go faster. They do not change the result.
    prefix_len: Int[Array, ""] | None = None  # Keys that are in the same pages in every sequence.
    consecutive_pages: bool = static(default=False)

    @property
    def latent(self) -> bool | None:
        """True for `mla_attention`, whose `q` and keys are a latent and then a rotated part."""
        return self.cache.storage.format.latent or None

    @property
    def options(self) -> frozenset[str]:
        """The names of the options in use."""
        return frozenset(name for name in OPTIONS if getattr(self, name) is not None)

    @property
    def result_dtype(self) -> jnp.dtype:
        """What a backend returns. The caller rounds that to `out_dtype`."""
        is_final = self.output_scale is None and self.out_dtype is None
        return self.q.dtype if is_final else jnp.dtype(jnp.float32)

    @property
    def page_table(self) -> Int[Array, "seqs max_pages"]:
        assert self.batch.page_table is not None
        return self.batch.page_table

    def gather(self, seq: jax.Array | int) -> tuple[jax.Array, jax.Array]:
        """A sequence's K and V as `[max_pages * page_size, Hkv, dim]`; junk past its `kv_len`.

        They are dequantised.
        """
        pages = self.page_table[checks.int_array("seq", seq, 0)]
        k, v = self.cache.storage.gather(pages, self.layer)
        return (jnp.concatenate([v, k], axis=-1) if self.latent else k), v


OPTIONS = frozenset(
    {"local_window_size", "logits_soft_cap", "alibi_slopes", "sinks", "mask", "bias"}
    | {"score_mod", "mask_mod", "q_scale", "output_scale", "dropout_rate", "latent", "indices"}
)
_HEAD_DIMS = {"alibi_slopes": 0, "sinks": 0, "bias": 1}


def describe_call(
    q: jax.Array,
    cache: KVCache,
    batch: Batch,
    *,
    scale: float | None = None,
    is_causal: bool = True,
    q_scale: Any = None,
    output_scale: Any = None,
    out_dtype: Any = None,
    precision: lax.Precision | str | None = None,
    return_lse: bool = False,
    layer: Any = None,
    **options: Any,
) -> Call:
    """Checks all that shapes and static options can show, and the values that are concrete."""
    layer = check_operands(cache, batch, layer)
    checks.stored_array(
        "q", q, tokens=batch.max_tokens, heads=None, head_dim=cache.storage.format.q_dim
    )
    heads, target = q.shape[1], target_of(cache, q)
    if not heads or heads % cache.num_kv_heads:
        raise ValueError(
            f"q has {heads} heads, which is not a multiple of the cache's "
            f"{cache.num_kv_heads} KV heads"
        )
    if (mesh_axis := cache.storage.mesh_axis) is not None:
        mesh_axis.check(
            num_heads=heads * mesh_axis.size // mesh_axis.in_view,
            kv_heads=cache.storage.total_kv_heads,
        )
    if mesh_axis is not None and mesh_axis.is_local:
        q_scale, output_scale = (_own(mesh_axis, x, heads) for x in (q_scale, output_scale))
        for name in [name for name in _HEAD_DIMS if name in options]:
            options[name] = _own(mesh_axis, options[name], heads, _HEAD_DIMS[name])
    if q.dtype == jnp.int8 and q_scale is None:
        raise TypeError("q must be bfloat16, float16 or float32, or else int8 with a q_scale")
    q = _widened(q, cache)
    out_dtype = q.dtype if out_dtype is None else checks.stored_dtype("out_dtype", out_dtype)
    if out_dtype == jnp.int8 and output_scale is None:
        raise ValueError("out_dtype int8 needs an output_scale")
    return Call(
        q,
        cache,
        batch,
        layer,
        cache.head_dim**-0.5 if scale is None else checks.positive_number("scale", scale),
        checks.flag("is_causal", is_causal),
        _precision(precision, cache.storage.format.matmul_dtype(q.dtype)),
        checks.flag("return_lse", return_lse),
        target,
        q_scale=checks.scales("q_scale", q_scale, heads),
        output_scale=checks.scales("output_scale", output_scale, heads),
        out_dtype=None if out_dtype == q.dtype else out_dtype,
        **check_options(batch, heads, **options),
    )


def _own(mesh_axis: MeshAxis, x: Any, heads: int, dim: int = 0) -> Any:
    """Inside a `shard_map`, an option may be given for all heads, or for this device's."""
    shape = (len(x),) if isinstance(x, list | tuple) else np.shape(x)
    is_whole = mesh_axis.size > 1 and shape[dim : dim + 1] == (heads * mesh_axis.size,)
    return mesh_axis.own(jnp.asarray(x), dim) if is_whole else x


def _widened(q: Any, cache: KVCache) -> Any:
    """Every 8-bit value is also a bfloat16 and a float16."""
    if checks.is_concrete(q) and not isinstance(q, jax.Array):
        q = jnp.asarray(q)
    if q.dtype.itemsize > 1:
        return q
    dtype = cache.dtype if cache.dtype.itemsize > 1 else jnp.bfloat16
    return q.update(dtype=dtype) if isinstance(q, jax.ShapeDtypeStruct) else q.astype(dtype)


def _precision(asked: Any, dtype: jnp.dtype) -> lax.Precision:
    try:
        precision = lax.Precision.HIGHEST if asked is None else lax.Precision(asked)
    except (TypeError, ValueError):
        raise ValueError(f"precision must be a lax.Precision or its name, got {asked!r}") from None
    return precision if dtype == jnp.float32 else lax.Precision.DEFAULT
