"""A thread block's shared memory."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.config import ROW_TILE, ROWS, GPUConfig
from pallas_kernels.pages import Pages


class SharedMemory(NamedTuple):
    """Refs to a thread block's buffers and barriers. One that it has no use for is None."""

    k: Any  # [stages, block_kv, head_dim]
    v: Any
    wide_k: Any  # [1, block_kv, head_dim], for an 8-bit cache only.
    wide_v: Any
    q: Any  # [block_q / ROWS, ROWS, q_dim], for wgmma only.
    out: Any  # [consumers, ROWS, out_dim]
    p: Any  # [ROWS, block_kv], for mma only.
    # The rest are barriers.
    kv_landed: Any  # Per stage: completed by TMA, awaited by the consumers.
    q_landed: Any  # Per buffer of Q: likewise.
    released: Any  # Per stage: completed by the consumers, awaited by the producer.
    turn: Any  # For the ping-pong: completed and awaited by the consumers.


def first_without_hoisting(ref: Any, step: jax.Array) -> Any:
    """`ref.at[0]`, at an address that seems to depend on a loop's `step`, which is not negative.

    A latent takes 36 wgmma descriptors. Given a constant address, the compiler would compute them
    all before the loop, and spill them. Also, a literal index does not lower through `run_state`.
    """
    return ref.at[jnp.minimum(step, 0)]


def copies_per_block(pages: Pages, config: GPUConfig) -> int:
    return 2 * config.block_kv // pages.format.chunk(config.block_kv)


def scratch_types(pages: Pages, out_dtype: Any, config: GPUConfig) -> dict[str, Any]:
    """What to allocate. `unpack` names the refs that come of it."""
    arch, stages, consumers = config.arch, config.stages, config.consumers
    form = pages.format
    chunk = form.chunk(config.block_kv)
    # cp.async spreads a copy's tiles over four warps, so 16 rows need an even number across.
    even_tiles = not arch.tma and chunk % 32 != 0
    k, v = (
        _swizzled((stages, config.block_kv, dim), pages.k.dtype, even_tiles)
        for dim in (form.head_dim, form.v_head_dim)
    )
    q = _swizzled((config.block_q // ROWS, ROWS, form.q_dim), config.dtype)
    out_shape = consumers, ROWS, config.out_dim(form)
    out = (_swizzled if arch.wgmma else plgpu.SMEM)(out_shape, out_dtype)

    types: dict[str, Any]
    if config.block_q > ROWS:
        types = {"k": k, "v": v, "q": q}
        if form.head_dim != form.v_head_dim:  # Else the output leaves through Q's buffer.
            types["out"] = out
    else:  # The output can reuse the KV ring's memory, since it comes after the last block.
        ring = {"k": k, "v": v}
        if form.dtype.itemsize == 1:
            ring["wide_k"] = _swizzled((1, config.block_kv, form.head_dim), config.dtype)
            ring["wide_v"] = _swizzled((1, config.block_kv, form.v_head_dim), config.dtype)
        types = {"shared": plgpu.RefUnion(ring, {"out": out})}
        types |= {"q": q} if arch.wgmma else {"p": _swizzled((ROWS, config.block_kv), config.dtype)}
    if config.has_producer:
        types["released"] = plgpu.Barrier(num_arrivals=consumers, num_barriers=stages)
        types["turn"] = plgpu.Barrier(num_arrivals=consumers)
    if arch.tma:
        types["kv_landed"] = plgpu.Barrier(
            num_arrivals=copies_per_block(pages, config), num_barriers=stages
        )
    if arch.wgmma:
        types["q_landed"] = plgpu.Barrier(num_barriers=config.block_q // ROWS)
    return types


def unpack(scratch: dict[str, Any]) -> SharedMemory:
    refs = dict(scratch)
    for members in refs.pop("shared", ()):
        refs |= members
    refs.setdefault("out", refs.get("q"))
    return SharedMemory(*(refs.get(name) for name in SharedMemory._fields))


def _swizzled(shape: tuple[int, ...], dtype: Any, even_tiles: bool = False) -> Any:
    itemsize = jnp.dtype(dtype).itemsize
    swizzle = math.gcd(128, shape[-1] * itemsize // (2 if even_tiles else 1))
    tiling = plgpu.TilingTransform((ROW_TILE, swizzle // itemsize))  # type: ignore[abstract]
    if swizzle == 16:  # Rows of 16 bytes already fall in different banks.
        return plgpu.SMEM(shape, dtype, transforms=(tiling,))
    swizzling = plgpu.SwizzleTransform(swizzle)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(tiling, swizzling))
