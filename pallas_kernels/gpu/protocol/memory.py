"""A thread block's shared memory, and on Blackwell its tensor memory."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.config import ROW_TILE, TMEM_ROWS, GPUConfig

K, V = OPERANDS = 0, 1


class TensorMemory(NamedTuple):
    """Refs with a row for each thread of a consumer, and the barriers that tcgen05 completes."""

    dots: Any  # Whoever's turn it is has them.
    p: Any  # These two have half of their columns for each consumer.
    acc: Any
    qk_done: Any  # And these two a barrier for each.
    pv_done: Any


class SharedMemory(NamedTuple):
    """Refs to a thread block's buffers and barriers. One that it has no use for is None."""

    q: Any  # [block_q / consumer_rows, consumer_rows, q_dim]
    fetched: Any  # For K and for V: [stages, block_kv, dim], as the pool stores it.
    wide: Any = None  # The same in 16 bits, for an 8-bit cache, with `wide_stages`.
    # These barriers are for K and for V too, with one for each stage.
    landed: Any = None  # Completed by TMA.
    widened: Any = None  # Completed by the producer, awaited by the consumers.
    released: Any = None  # The other way round.
    # And these are not.
    stale_landed: Any = None  # Completed by TMA, for a block that the producer must clean.
    turn: Any = None  # One for each consumer, completed by the other.
    meeting: Any = None  # Completed and awaited by both consumers.
    tmem: Any = None  # A `TensorMemory`.


def unhoisted(index: Any, step: jax.Array) -> jax.Array:
    """`index`, seeming to depend on a loop's `step`, which is not negative.

    A latent takes 36 wgmma descriptors. Given a constant address, the compiler would compute them
    all before the loop, and spill them. Also, a literal index does not lower through `run_state`.
    """
    return index + jnp.minimum(step, 0)


def copies_per_stage(config: GPUConfig) -> int:
    return config.block_kv // config.form.chunk(config.block_kv)


def shared_stages(config: GPUConfig) -> int:
    """The stages that a producer hands to its consumers."""
    return config.wide_stages or config.stages


def scratch_types(config: GPUConfig, pool_dtype: Any) -> dict[str, Any]:
    """What to allocate, by the fields of `SharedMemory`."""
    form, rows = config.form, config.consumer_rows

    def ring(stages: int, k_dtype: Any, v_dtype: Any, *, is_fetched: bool) -> list[Any]:
        even_tiles = is_fetched and _has_even_tiles(config)
        return [
            swizzled((stages, config.block_kv, dim), dtype, even_tiles)
            for dim, dtype in ((form.head_dim, k_dtype), (form.v_head_dim, v_dtype))
        ]

    def barriers(stages: int, arrivals: int) -> list[Any]:
        return [plgpu.Barrier(num_arrivals=arrivals, num_barriers=stages) for _ in OPERANDS]

    types: dict[str, Any] = {
        "q": swizzled((config.block_q // rows, rows, form.q_dim), config.dtype),
        "fetched": ring(config.stages, pool_dtype, pool_dtype, is_fetched=True),
    }
    if config.wide_stages:
        types["wide"] = ring(config.wide_stages, config.dtype, config.value_dtype, is_fetched=False)
    if config.arch.tma:
        types["landed"] = barriers(config.stages, copies_per_stage(config))
    if config.has_producer:
        types["released"] = barriers(shared_stages(config), config.consumers)
        types["turn"] = _for_each_consumer(config)
        if config.wide_stages:
            types["widened"] = barriers(config.wide_stages, 1)
        else:
            types["stale_landed"] = plgpu.Barrier(num_arrivals=copies_per_stage(config))
    if config.shares_rows:
        types["meeting"] = plgpu.Barrier(num_arrivals=config.consumers)
    if config.in_tmem:
        types["tmem"] = TensorMemory(
            dots=plgpu.TMEM((TMEM_ROWS, config.block_kv), jnp.float32),
            p=plgpu.TMEM((TMEM_ROWS, 2 * config.block_kv), config.value_dtype, packed=True),
            acc=plgpu.TMEM((TMEM_ROWS, 2 * form.v_head_dim), jnp.float32),
            qk_done=_for_each_consumer(config),
            pv_done=_for_each_consumer(config),
        )
    return types


def _for_each_consumer(config: GPUConfig) -> Any:
    return plgpu.Barrier(num_barriers=config.consumers, orders_tensor_core=config.in_tmem)


def value_tile_columns(config: GPUConfig) -> int:
    """The width of a swizzled tile, in the buffer that V is multiplied from."""
    even_tiles = _has_even_tiles(config) and not config.wide_stages
    return _swizzle(config.form.v_head_dim * 2, even_tiles) // 2


def _has_even_tiles(config: GPUConfig) -> bool:
    """cp.async spreads a copy's tiles over four warps, so 16 rows need an even number across."""
    return not config.arch.tma and config.form.chunk(config.block_kv) % 32 != 0


def _swizzle(row_bytes: int, even_tiles: bool) -> int:
    return math.gcd(128, row_bytes // (2 if even_tiles else 1))


def swizzled(shape: tuple[int, ...], dtype: Any, even_tiles: bool = False) -> Any:
    itemsize = jnp.dtype(dtype).itemsize
    swizzle = _swizzle(shape[-1] * itemsize, even_tiles)
    tiling = plgpu.TilingTransform((ROW_TILE, swizzle // itemsize))  # type: ignore[abstract]
    if swizzle == 16:  # Rows of 16 bytes already fall in different banks.
        return plgpu.SMEM(shape, dtype, transforms=(tiling,))
    swizzling = plgpu.SwizzleTransform(swizzle)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(tiling, swizzling))
