"""The interface that every backend implements."""

import abc
import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jax_paged_attn import _checks
from jax_paged_attn._operands import check_operands
from jax_paged_attn.backends.target import Target, find_target
from jax_paged_attn.batch import Batch
from jax_paged_attn.cache import KVCache
from pallas_kernels.pages import PageFormat, Pair, scatter

Result = tuple[Float[Array, "T Hq Dv"], Float[Array, "T Hq"] | None]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """A checked call of `paged_attention`, with its defaults filled in. Fields may be added."""

    q: Float[Array, "T Hq D"]
    cache: KVCache
    batch: Batch
    layer: Int[Array, ""] | None
    scale: float = dataclasses.field(metadata={"static": True})
    is_causal: bool = dataclasses.field(metadata={"static": True})
    precision: lax.Precision = dataclasses.field(metadata={"static": True})
    return_lse: bool = dataclasses.field(metadata={"static": True})
    target: Target = dataclasses.field(metadata={"static": True})

    @property
    def page_table(self) -> Int[Array, "seqs max_pages"]:
        assert self.batch.page_table is not None
        return self.batch.page_table

    def gather(self, seq: jax.Array | int) -> tuple[jax.Array, jax.Array]:
        """A sequence's K and V as `[max_pages * page_size, Hkv, dim]`; junk past its `kv_len`."""
        return self.cache._gather(self.page_table[seq], self.layer)


def describe_call(
    q: jax.Array,
    cache: KVCache,
    batch: Batch,
    *,
    scale: float | None = None,
    is_causal: bool = True,
    precision: lax.Precision | str | None = None,
    return_lse: bool = False,
    layer: Any = None,
) -> Call:
    """Checks all that shapes and static options can show."""
    layer = check_operands(cache, batch, layer)
    _checks.float_array("q", q, tokens=batch.max_tokens, heads=None, head_dim=cache.head_dim)
    if not q.shape[1] or q.shape[1] % cache.num_kv_heads:
        raise ValueError(
            f"q has {q.shape[1]} heads, which is not a multiple of the cache's "
            f"{cache.num_kv_heads} KV heads"
        )
    is_causal = _checks.flag("is_causal", is_causal)
    return_lse = _checks.flag("return_lse", return_lse)
    if _checks.is_concrete(q) and not isinstance(q, jax.Array):
        q = jnp.asarray(q)
    scale = cache.head_dim**-0.5 if scale is None else _checks.positive_number("scale", scale)
    precision = _precision(precision, jnp.promote_types(q.dtype, cache.dtype))
    return Call(
        q, cache, batch, layer, scale, is_causal, precision, return_lse, find_target(q, cache)
    )


def _precision(asked: Any, dtype: jnp.dtype) -> lax.Precision:
    try:
        precision = lax.Precision.HIGHEST if asked is None else lax.Precision(asked)
    except (TypeError, ValueError):
        raise ValueError(f"precision must be a lax.Precision or its name, got {asked!r}") from None
    return precision if dtype == jnp.float32 else lax.Precision.DEFAULT


class Backend(abc.ABC):
    """An implementation of `paged_attention`.

    `batch.mode` chooses among `mixed`, `decode` and `extend`; only `extend`, which takes any
    batch, is required. Each is traced under `jit` and returns `(out, lse)`, with `out` in `q`'s
    dtype. `lse` may be None unless `call.return_lse`. Padding rows may hold anything.

    An instance is a static argument of `jit`, so make subclasses frozen dataclasses.
    """

    name: ClassVar[str] = "custom"

    def unsupported(self, call: Call) -> str | None:
        """Why this backend cannot serve the call, or None if it can."""
        return None

    @abc.abstractmethod
    def extend(self, call: Call) -> Result:
        """Attention for any batch, without setting one-query sequences apart."""

    def decode(self, call: Call) -> Result:
        """Attention for a batch in which no sequence has more than one query."""
        return self.extend(call)

    def mixed(self, call: Call) -> Result:
        """Attention for any batch, with each sequence on the kernel that suits it."""
        return self.extend(call)

    def _write(
        self, pools: Pair, rows: Pair, slots: jax.Array, form: PageFormat, target: Target
    ) -> Pair:
        return scatter(pools, rows, slots)
