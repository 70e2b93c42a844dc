"""The attention kernel: a persistent grid, whose thread blocks take their work from a plan.

A lone consumer warpgroup fetches its own KV blocks, and leaves room for a second thread block on
the multiprocessor. With two consumers the kernel is warp-specialised, as in FlashAttention-3: they
share each KV block, and a producer warpgroup fetches it, running ahead into the next work item.
The two have different rows or, for wide heads, the same rows and half of the output's columns each.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.attend import RegisterConsumer
from pallas_kernels.gpu.attend_tmem import TmemConsumer
from pallas_kernels.gpu.config import GPUConfig
from pallas_kernels.gpu.plan import Plan, Split
from pallas_kernels.gpu.protocol import memory, rings
from pallas_kernels.gpu.protocol.fetch import Source
from pallas_kernels.gpu.protocol.matmuls import matmul_ops_type
from pallas_kernels.gpu.protocol.tcgen05 import Tcgen05
from pallas_kernels.gpu.protocol.team import Pair, Team
from pallas_kernels.gpu.rows import QuerySizes, Results
from pallas_kernels.pages import Pages
from pallas_kernels.variant import Variant

T = TypeVar("T")
_REGISTERS = 3 * 168  # For a thread of each of three warpgroups, which start with equal shares.
_COPYING_REGISTERS, _WIDENING_REGISTERS = 40, 72  # What a producer keeps of its share.


def launch(
    q: jax.Array,
    results: Results,
    pages: Pages,
    plan: Plan,
    variant: Variant,
    sizes: QuerySizes,
    config: GPUConfig,
    name: str,
) -> Results:
    """Writes the plan's rows into `results`, and leaves the other rows as they are."""
    thread_blocks = plan.thread_blocks(config)
    consumer_type, matmuls_type = _consumer_types(config)

    def kernel(results: Results, inputs: Any, **scratch: Any) -> None:
        q, pages, plan, variant = inputs
        smem, warpgroup = memory.SharedMemory(**scratch), lax.axis_index("warpgroup")
        share = lax.axis_index("block"), thread_blocks, sizes.kv_heads

        def for_each_item(work: Callable[[Split, Source], None]) -> None:
            def item(nth: jax.Array, blocks_done: jax.Array) -> jax.Array:
                split, kv_head = plan.item(nth, *share)
                source = Source(pages, split.tile, kv_head, blocks_done, smem, config)
                work(split, source)
                first, stop = source.blocks
                return blocks_done + (stop - first)

            lax.fori_loop(0, plan.items_of(*share), item, 0)

        def consume(team: Team, make_ring: Callable[[Source], rings.Ring]) -> None:
            matmuls = matmuls_type(smem, team.member, config)

            def attend(split: Split, source: Source) -> None:
                ring = make_ring(source)
                consumer = consumer_type(split, source.kv_head, sizes, ring, matmuls, team, config)
                consumer.attend(q, variant, results)

            for_each_item(attend)

        if not config.has_producer:
            return consume(Team(), rings.OwnRing)

        def consumer() -> None:
            rings.release_all(smem, config)
            with Pair(warpgroup, smem).taking_turns() as team:
                consume(team, rings.SharedRing)

        def producer() -> None:
            for_each_item(lambda _, source: rings.produce(source))
            rings.await_all_released(smem, config)

        kept = _WIDENING_REGISTERS if config.wide_stages else _COPYING_REGISTERS
        specialise(warpgroup < config.consumers, consumer, producer, kept)

    return update_in_place(
        kernel,
        results,
        (q, pages, plan, variant),
        scratch_types=memory.scratch_types(config, pages.k.dtype),
        grid=(thread_blocks,),
        grid_names=("block",),
        num_threads=config.consumers + config.has_producer,
        thread_name="warpgroup",
        interpret=config.interpret,
        kernel_name=name,
    )


def _consumer_types(config: GPUConfig) -> tuple[Any, Any]:
    if config.in_tmem:
        return TmemConsumer, Tcgen05
    return RegisterConsumer, matmul_ops_type(config)


def update_in_place(
    kernel: Callable[..., None], results: T, inputs: Any, *, interpret: bool, **options: Any
) -> T:
    """Launches `kernel(results, inputs, **scratch)` on refs. Shapes stand for new arrays."""
    outputs, result_structure = jax.tree.flatten(results)
    is_new = isinstance(outputs[0], jax.ShapeDtypeStruct)
    operands, input_structure = jax.tree.flatten(inputs)

    def on_leaves(*refs: Any, **scratch: Any) -> None:
        kernel(
            jax.tree.unflatten(result_structure, refs[len(operands) :]),
            jax.tree.unflatten(input_structure, refs[: len(operands)]),
            **scratch,
        )

    run = plgpu.kernel(
        on_leaves,
        out_type=outputs if is_new else [],
        compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if interpret else None,
        **options,
    )

    def in_place(refs: list[Any]) -> None:
        run(*operands, *refs)

    outputs = run(*operands) if is_new else pl.run_state(in_place)(outputs)
    return jax.tree.unflatten(result_structure, outputs)


def specialise(
    is_consumer: jax.Array, consume: Callable[[], None], produce: Callable[[], None], kept: int
) -> None:
    """The producer keeps `kept` registers a thread, and the two consumers share the rest."""

    # ptxas honours the new register counts only if the roles are the two arms of one branch.
    def consumer() -> None:
        plgpu.set_max_registers((_REGISTERS - kept) // 2, action="increase")
        consume()

    def producer() -> None:
        plgpu.set_max_registers(kept, action="decrease")
        produce()

    lax.cond(is_consumer, consumer, producer)
