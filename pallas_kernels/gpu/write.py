"""The write: one launch puts a step's K and V in their slots, and can apply RoPE on the way.

A thread block moves one token's rows through its registers, so nothing is asynchronous.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from pallas_kernels.pages import LANES, Pair
from pallas_kernels.rope import rotate_pairs

_VECTOR_BYTES = 16  # The most that a thread loads or stores at once.


def write(pools: Pair, rows: Pair, slots: Int[Array, " T"], *, interpret: bool) -> Pair:
    """The pools with each of `rows` in its slot, in place. A negative slot is skipped."""
    k_width, v_width = (pool.shape[-1] for pool in pools)
    parts = pl.ds(0, k_width), pl.ds(k_width, v_width)

    def kernel(k_pool: Any, v_pool: Any, slots: Any, joined: Any) -> None:
        token = lax.axis_index("token")

        @_in_slot(slots[token], k_pool)
        def _(page: jax.Array, offset: jax.Array) -> None:
            k, v = (_load(joined.at[token, part], joined.dtype.itemsize) for part in parts)
            k_pool[page, offset], v_pool[page, offset] = k, v

    # The rows are seldom in memory yet. As one operand, XLA computes both in one launch.
    return _launch(kernel, pools, slots, jnp.concatenate(rows, axis=1), interpret=interpret)[0]


def rope_and_write(
    pools: Pair,
    qkv: tuple[Float[Array, "T Hq D"], Float[Array, "T Hkv D"], Float[Array, "T Hkv D"]],
    angles: tuple[Float[Array, "T 1 D/2"], Float[Array, "T 1 D/2"]],
    slots: Int[Array, " T"],
    *,
    interpret: bool,
) -> tuple[Float[Array, "T Hq D"], Pair]:
    """Q rotated, and the pools with the rotated K and with V. `angles` is their cosine and sine.

    A token is taken in slabs of `Hkv` heads: Q's, then K, then V. Half a slab must be a multiple
    of `LANES` values, so that each thread holds both values of its pairs.
    """
    q, (tokens, kv_heads, dim) = qkv[0], qkv[1].shape
    slab, q_slabs = (kv_heads, 2, dim // 2), q.shape[1] // kv_heads

    def kernel(k_pool: Any, v_pool: Any, slots: Any, rows: Any, *refs: Any) -> None:
        token, (*tables, q_out) = lax.axis_index("token"), refs
        slot = slots[token]
        cos, sin = (_load(table.at[token], 4) for table in tables)
        *qs, k, v = (
            [_load(rows.at[token, index, :, half], 4) for half in range(2)]
            for index in range(q_slabs + 2)
        )

        def store(ref: Any, halves: list[jax.Array]) -> None:
            ref[:, 0], ref[:, 1] = (half.astype(ref.dtype) for half in halves)

        for index, (a, b) in enumerate(qs):
            store(q_out.at[token, index], rotate_pairs(a, b, cos, sin))

        @_in_slot(slot, k_pool)
        def _(page: jax.Array, offset: jax.Array) -> None:
            store(k_pool.at[page, offset], rotate_pairs(k[0], k[1], cos, sin))
            store(v_pool.at[page, offset], v)

    # Where the three were cut from one projection's output, XLA passes that, and copies nothing.
    joined = jnp.concatenate([x.reshape(tokens, -1) for x in qkv], axis=1)
    written, (rotated,) = _launch(
        kernel,
        jax.tree.map(lambda pool: pool.reshape(*pool.shape[:2], *slab), pools),
        slots,
        joined.reshape(tokens, -1, *slab),
        # Mosaic cannot broadcast in this layout. A model's layers share the broadcast tables.
        *(jnp.broadcast_to(x, (tokens, kv_heads, dim // 2)) for x in angles),
        out_type=[jax.ShapeDtypeStruct((tokens, q_slabs, *slab), q.dtype)],
        interpret=interpret,
    )
    return rotated.reshape(q.shape), jax.tree.map(lambda x: x.reshape(pools[0].shape), written)


def _load(ref: Any, itemsize: int) -> jax.Array:
    """Neighbouring threads take neighbouring vectors, as long as the shape and `itemsize` allow."""
    vector = math.gcd(math.prod(ref.shape) // LANES, ref.shape[-1], _VECTOR_BYTES // itemsize)
    layout = plgpu.Layout.WG_STRIDED(ref.shape, vec_size=vector)
    return plgpu.load(ref, layout=layout, optimized=False)


def _in_slot(slot: jax.Array, pool: Any) -> Callable[[Callable[..., None]], None]:
    """As `pl.when`: calls the function with the slot's page and offset, if it is in the pool."""
    pages, page_size = pool.shape[0], jnp.int32(pool.shape[1])
    page, offset = lax.div(slot, page_size), lax.rem(slot, page_size)
    return lambda store: pl.when((slot >= 0) & (page < pages))(lambda: store(page, offset))


def _launch(
    kernel: Callable[..., None],
    pools: Pair,
    slots: jax.Array,
    *inputs: jax.Array,
    out_type: Any = (),
    interpret: bool,
) -> tuple[Pair, Any]:
    """Calls `kernel(*pools, slots, *inputs, *outs)` on refs. Returns the new pools, and `outs`."""
    launch = plgpu.kernel(
        kernel,
        out_type=out_type,
        grid=(len(slots),),
        grid_names=("token",),
        # No thread reads what another has stored, so none need wait.
        compiler_params=plgpu.CompilerParams(
            unsafe_no_auto_barriers=True, reduction_scratch_bytes=0
        ),
        # With no race detection, since under `jit` two tokens may have the same slot.
        interpret=plgpu.InterpretGPUParams() if interpret else None,
        kernel_name="paged_write",
    )

    # `jax.new_ref` would give the caller's whole program an effect, which `custom_jvp` cannot take.
    @pl.run_state
    def in_place(refs: Any) -> None:
        pool_refs, out_refs = refs
        for ref, out in zip(out_refs, launch(*pool_refs, slots, *inputs), strict=True):
            ref[...] = out

    return in_place((pools, [jnp.zeros(x.shape, x.dtype) for x in out_type]))
