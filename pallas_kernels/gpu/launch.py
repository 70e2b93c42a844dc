"""The launch that every GPU kernel shares: a thread block for each tile and slice of the heads.

A lone consumer warpgroup fetches its own KV blocks, and leaves room for a second thread block on
the multiprocessor. With two consumers the kernel is warp-specialised, as in FlashAttention-3: they
share each KV block, and a producer warpgroup fetches it. The two have different rows or, for a
latent, the same rows and half of the output's columns each.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mods
from pallas_kernels.gpu.attend import Consumer
from pallas_kernels.gpu.config import GPUConfig
from pallas_kernels.gpu.protocol import memory
from pallas_kernels.gpu.protocol.matmuls import matmul_ops_type
from pallas_kernels.gpu.protocol.rings import SharedRing, ring_type
from pallas_kernels.pages import Pages
from pallas_kernels.tiles import Tiles
from pallas_kernels.variant import Variant

# Three warpgroups start with 168 registers a thread. The producer hands most of its own over.
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 40, 232


def launch(
    body: Callable[..., None],
    q: jax.Array,
    out_types: Sequence[jax.ShapeDtypeStruct],
    pages: Pages,
    tiles: Tiles,
    variant: Variant,
    config: GPUConfig,
    *,
    slices_per_kv_head: int,
    by_kv_head: bool,
    name: str,
) -> Sequence[jax.Array]:
    """Calls `body(consumer, q, variant, *outs)`, on refs, in each consumer of each real tile.

    Thread blocks start in the order of the tiles: for one KV head after another with `by_kv_head`,
    and else for all heads together.
    """
    passes = pages.format.kv_heads if by_kv_head else 1
    slices_per_pass = pages.format.kv_heads * slices_per_kv_head // passes
    variant = dataclasses.replace(
        variant,
        score_mod=variant.score_mod and mods.for_gpu(variant.score_mod),
        mask_mod=variant.mask_mod and mods.for_gpu(variant.mask_mod),
    )
    options, structure = jax.tree.flatten(variant)

    def kernel(
        q_ref: Any, k_pool: Any, v_pool: Any, table: Any, packed: Any, *refs: Any, **scratch: Any
    ) -> None:
        index, warpgroup = lax.axis_index("tile"), lax.axis_index("warpgroup")
        head_slice = lax.axis_index("pass") * slices_per_pass + lax.axis_index("part")
        smem, outs = memory.unpack(scratch), refs[len(options) :]

        @pl.when(index < Tiles(packed).count)  # Thread blocks of padding tiles exit at once.
        def _() -> None:
            in_gmem = dataclasses.replace(pages, k=k_pool, v=v_pool, table=table)
            kv_head = lax.div(head_slice, jnp.int32(slices_per_kv_head))
            ring = ring_type(config, pages.format)(
                in_gmem, Tiles(packed)[index], kv_head, warpgroup, smem, config
            )
            matmuls = matmul_ops_type(config)(smem, warpgroup)

            def consume() -> None:
                body(
                    Consumer(index, head_slice, ring, matmuls),
                    q_ref,
                    jax.tree.unflatten(structure, refs[: len(options)]),
                    *outs,
                )
                matmuls.finish()

            if isinstance(ring, SharedRing):
                _specialise(warpgroup < config.consumers, consume, ring.produce)
            else:
                consume()

    return plgpu.kernel(
        kernel,
        out_type=out_types,
        scratch_types=memory.scratch_types(pages, out_types[0].dtype, config),
        grid=(passes, tiles.capacity, slices_per_pass),
        grid_names=("pass", "tile", "part"),
        num_threads=config.consumers + config.has_producer,
        thread_name="warpgroup",
        compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if config.interpret else None,
        kernel_name=name,
    )(q, pages.k, pages.v, pages.table, tiles.packed, *options)


def _specialise(
    is_consumer: jax.Array, consume: Callable[[], None], produce: Callable[[], None]
) -> None:
    # ptxas honours the new register counts only if the roles are the two arms of one branch.
    def consumer() -> None:
        plgpu.set_max_registers(_CONSUMER_REGISTERS, action="increase")
        consume()

    def producer() -> None:
        plgpu.set_max_registers(_PRODUCER_REGISTERS, action="decrease")
        produce()

    lax.cond(is_consumer, consumer, producer)
