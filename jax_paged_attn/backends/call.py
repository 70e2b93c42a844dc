"""What a backend is given: a call of attention or a write, checked and with its defaults."""

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree import static
from jaxtyping import Array, Float, Int, Shaped

from jax_paged_attn.backends.operands import check_operands, check_within_window, for_backends
from jax_paged_attn.backends.target import Target, target_of
from jax_paged_attn.batch import Batch
from jax_paged_attn.cache import KVCache
from jax_paged_attn.common import checks
from jax_paged_attn.options import FIELDS, Axis, Sizes, check_options, having_axis
from jax_paged_attn.sharding.axis import MeshAxis
from pallas_kernels.pages import PageFormat, Pair

# The names that `supported_options` may hold. The last two are properties of the cache.
OPTIONS = frozenset(
    {name for name, x in FIELDS.items() if x.needs_support} | {"latent", "token_scales"}
)

# A base class with a field for each declared option. A type checker sees each of them as `Any`.
if TYPE_CHECKING:

    class _OptionFields:
        def __getattr__(self, name: str) -> Any: ...

else:
    _OptionFields = dataclasses.make_dataclass(
        "_OptionFields",
        [
            (name, Any, dataclasses.field(default=x.default, metadata={"static": x.is_static}))
            for name, x in FIELDS.items()
        ],
        frozen=True,
        eq=False,
        kw_only=True,
    )


class RawPages(NamedTuple):
    """The cache as it lies in memory, for a kernel that fetches its own pages.

    A pool has a row for each token. Head `h` is its columns `h * dim` to `(h + 1) * dim`, and zeros
    may follow the last head. The pool holds `cache.dtype`, or the same bits as unsigned integers.
    Rows past a sequence's `kv_len` may hold anything, NaN included. For a latent cache, `v` holds
    the latents and `k` their rotated parts.
    """

    k: Shaped[Array, "pages page_size k_width"]  # Of all layers, if the cache is stacked.
    v: Shaped[Array, "pages page_size v_width"]
    page_table: Int[Array, "seqs max_pages"]  # Into the pools, for this layer. All are in range.
    # A value is what is stored times its scale. These are this layer's `[Hkv]`; or with
    # `call.token_scales`, `[pages, Hkv, page_size]` for all of the pools' pages.
    k_scale: Float[Array, "..."] | None
    v_scale: Float[Array, "..."] | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Call(_OptionFields):
    """One call of attention. Fields may be added.

    Besides those below it has a field for each option, such as `is_causal`, `precision` and
    `sinks`. One that is off is None, or for a flag False. `sliding_window` comes as
    `local_window_size`. On a mesh, a backend is given one device's heads, with a cache that holds
    only those.
    """

    q: Float[Array, "T Hq D"]  # 8-bit queries have been widened.
    cache: KVCache
    batch: Batch
    layer: Int[Array, ""] | None
    scale: float = static()
    return_lse: bool = static()
    target: Target = static()
    # Whether it comes from `ragged_attention`, and no `Backend.backward` is attached to it yet.
    needs_backward: bool = static(default=False)
    # For `output_scale="per_token"`: what dispatch rounds the backend's float32 output to.
    per_token_out_dtype: Any = static(default=None)

    # Only for a backend that `_reads_packed`: each sequence's first row, in a page that all share.
    first_keys: Int[Array, " seqs"] | None = None

    # Facts that a backend may use to go faster. They do not change the result.
    prefix_len: Int[Array, ""] | None = None  # Keys that are in the same pages in every sequence.
    consecutive_pages: bool = static(default=False)  # Whether each row of the table counts up by 1.

    @property
    def latent(self) -> bool | None:
        """True for `mla_attention`, whose `q` and keys are a latent and then a rotated part."""
        return self.cache.storage.format.latent or None

    @property
    def token_scales(self) -> bool | None:
        """True for a cache with a scale for each token and head."""
        return self.cache.storage.format.has_token_scales or None

    @property
    def options(self) -> frozenset[str]:
        """The names of the options in use, which `supported_options` must hold."""
        off = {name: option.default for name, option in FIELDS.items()}
        return frozenset(name for name in OPTIONS if getattr(self, name) is not off.get(name))

    @property
    def result_dtype(self) -> jnp.dtype:
        """What a backend returns. The caller rounds that to `out_dtype`."""
        is_final = self.output_scale is None and self.out_dtype is None
        return self.q.dtype if is_final else jnp.dtype(jnp.float32)

    @property
    def page_table(self) -> Int[Array, "seqs max_pages"]:
        """The batch's own, whose unused entries may hold anything."""
        assert self.batch.page_table is not None
        return self.batch.page_table

    def gather(self, seq: jax.Array | int) -> tuple[jax.Array, jax.Array]:
        """A sequence's dequantised K and V, as `[max_pages * page_size, Hkv, dim]`.

        Rows past its `kv_len` may hold anything.
        """
        pages = self.page_table[checks.int_array("seq", seq, 0)]
        k, v = self.cache.storage.gather(pages, self.layer)
        return (jnp.concatenate([v, k], axis=-1) if self.latent else k), v

    def raw_pages(self) -> RawPages:
        """The pools themselves, with no copy, and the table into them."""
        storage = self.cache.storage
        table = storage.pool_pages(self.page_table, self.layer)
        scales: Any = storage.scales(self.layer)
        if storage.token_scales is not None:
            scales = storage.by_head(storage.token_scales).swapaxes(0, 1)
        return RawPages(storage.k, storage.v, table, *scales)

    def replace(self, **fields: Any) -> Self:
        """A copy with these fields changed. They are not checked again."""
        return dataclasses.replace(self, **fields)


@dataclasses.dataclass(frozen=True, eq=False)
class WriteCall:
    """One device's part of a `write_kv`. Fields may be added."""

    pools: Pair  # K's and V's, laid out as in `RawPages`.
    rows: Pair  # Each is `[T, width]` in its pool's dtype: already scaled, rounded and padded.
    slots: Int[Array, " T"]  # `page * page_size + offset` in the pools, or -1 to skip the row.
    target: Target
    format: PageFormat  # For this package's own kernels.


def arrays_with_axis(call: Call, axis: Axis) -> dict[str, int]:
    """The options in use that have this axis, and where. One for all heads has no "heads"."""
    found = {
        name: dim for name, dim in having_axis(axis).items() if getattr(call, name) is not None
    }
    if axis != "heads":
        return found
    heads = call.q.shape[1]
    return {name: dim for name, dim in found.items() if getattr(call, name).shape[dim] == heads}


def max_kv_len(call: Call) -> int:
    """The most keys that a row of the page table can hold."""
    return call.page_table.shape[1] * call.cache.page_size


def describe_call(
    q: Any,
    cache: KVCache,
    batch: Batch,
    *,
    scale: float | None = None,
    return_lse: bool = False,
    layer: Any = None,
    **options: Any,
) -> Call:
    """Checks all that shapes and static options can show, and the values that are concrete."""
    layer = check_operands(cache, batch, layer)
    form, mesh_axis = cache.storage.format, cache.storage.mesh_axis
    checks.stored_array("q", q, tokens=batch.max_tokens, heads=None, head_dim=form.q_dim)
    heads, target = q.shape[1], target_of(cache, q)
    if not heads or heads % cache.num_kv_heads:
        raise ValueError(
            f"q has {heads} heads, which is not a multiple of the cache's "
            f"{cache.num_kv_heads} KV heads"
        )
    if mesh_axis is not None:
        all_heads = heads * mesh_axis.size // mesh_axis.visible_shards
        mesh_axis.check(num_heads=all_heads, kv_heads=cache.storage.total_kv_heads)
    if mesh_axis is not None and mesh_axis.is_local:
        for name, dim in having_axis("heads").items():
            if name in options:
                options[name] = _for_this_device(mesh_axis, options[name], heads, dim)

    plain_cache, batch = for_backends(cache, batch)
    per_token = _per_token_output(options)
    fields = check_options(Sizes(heads, batch), options | per_token)
    if per_token:
        fields["per_token_out_dtype"] = jnp.dtype(options["out_dtype"])
    check_within_window(cache, fields.get("local_window_size"))
    if q.dtype == jnp.int8 and "q_scale" not in fields:
        raise TypeError("q must be bfloat16, float16 or float32, or else int8 with a q_scale")
    q = _widened(q, cache)
    if (out_dtype := fields.pop("out_dtype", q.dtype)) != q.dtype:
        fields["out_dtype"] = out_dtype
    if out_dtype == jnp.int8 and "output_scale" not in fields:
        raise ValueError("out_dtype int8 needs an output_scale")
    if form.matmul_dtype(q.dtype) == jnp.float32:
        fields.setdefault("precision", lax.Precision.HIGHEST)
    else:
        fields["precision"] = lax.Precision.DEFAULT
    scale = cache.head_dim**-0.5 if scale is None else checks.positive_number("scale", scale)
    return_lse = checks.flag("return_lse", return_lse)
    return Call(q, plain_cache, batch, layer, scale, return_lse, target, **fields)


def _per_token_output(options: dict[str, Any]) -> dict[str, Any]:
    """What a backend is asked for in place of `output_scale="per_token"`; or else nothing."""
    if not checks.is_per_token("output_scale", options.get("output_scale")):
        return {}
    dtype = options.get("out_dtype")
    if dtype is None or checks.stored_dtype("out_dtype", dtype).itemsize > 1:
        raise ValueError(f'output_scale="per_token" needs an 8-bit out_dtype, got {dtype}')
    return {"output_scale": None, "out_dtype": jnp.float32}


def _for_this_device(mesh_axis: MeshAxis, x: Any, heads: int, dim: int) -> Any:
    """Inside a `shard_map`, an option may be given for all heads, or for this device's."""
    shape = (len(x),) if isinstance(x, list | tuple) else np.shape(x)
    has_all_heads = mesh_axis.size > 1 and shape[dim : dim + 1] == (heads * mesh_axis.size,)
    return mesh_axis.local_slice(jnp.asarray(x), dim) if has_all_heads else x


def _widened(q: Any, cache: KVCache) -> Any:
    """8-bit queries in 16 bits or more. That is exact: bfloat16 and float16 hold every value."""
    if checks.is_concrete(q) and not isinstance(q, jax.Array):
        q = jnp.asarray(q)
    if q.dtype.itemsize > 1:
        return q
    dtype = cache.dtype if cache.dtype.itemsize > 1 else jnp.bfloat16
    return q.update(dtype=dtype) if isinstance(q, jax.ShapeDtypeStruct) else q.astype(dtype)
