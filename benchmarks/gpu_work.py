"""How the GPU kernels share a workload out among thread blocks, from their real plans."""

from typing import Any, NamedTuple

import jax
import numpy as np

import jax_paged_attn as jpa
from benchmarks.workloads import Workload
from jax_paged_attn.backends.call import Call, describe_call
from jax_paged_attn.backends.target import find_target
from jax_paged_attn.backends.tiled import sequences_of, variant_of
from jax_paged_attn.diagnostics import chips
from pallas_kernels.gpu.config import GPUConfig
from pallas_kernels.gpu.plan import Plan, plan_work


class Work(NamedTuple):
    launched: dict[str, int]  # Each kernel's thread blocks.
    busy: int  # Those of the attention kernels that get any key.
    imbalance: float  # The busiest one's keys over an even share. Kernels run in turn, so they add.
    reads: float  # The keys fetched, in whole blocks, over those that the sequences have.


def shared_out(chip: str, workload: Workload, max_seqs: int) -> Work:
    operands = _operands(workload, max_seqs)
    with chips.targeting(chip) as place:
        target = find_target()
        launched = grids(jax.jit(jpa.paged_attention).trace(*place(operands)).jaxpr)
    keys = _keys_by_kernel(describe_call(*operands).replace(target=target))
    return Work(
        launched,
        busy=sum(int(np.count_nonzero(x)) for x in keys),
        imbalance=sum(x.max() for x in keys) / sum(x.mean() for x in keys),
        reads=sum(x.sum() for x in keys)
        / sum(kv for _, kv in workload.lengths)
        / workload.kv_heads,
    )


def grids(jaxpr: Any) -> dict[str, int]:
    """The thread blocks of each Mosaic GPU kernel that a traced program launches."""
    found = {}
    for equation in jaxpr.eqns:
        for mesh in equation.params.get("meshes", ()):
            found[mesh.kernel_name] = int(np.prod(mesh.grid))
        for inner in equation.params.values():
            found |= grids(inner) if hasattr(inner, "eqns") else {}
    return found


def keys_by_thread_block(plan: Plan, config: GPUConfig) -> np.ndarray:
    """Walks the plan as each thread block does. One that is not launched gets none."""
    launched, kv_heads = plan.thread_blocks(config), config.form.kv_heads

    def keys_of(thread_block: jax.Array) -> jax.Array:
        def add(nth: jax.Array, keys: jax.Array) -> jax.Array:
            split, _ = plan.item(nth, thread_block, launched, kv_heads)
            first, stop = split.tile.blocks(config.block_kv)
            return keys + (stop - first) * config.block_kv

        return jax.lax.fori_loop(0, plan.items_of(thread_block, launched, kv_heads), add, 0)

    keys = jax.vmap(keys_of)(jax.lax.iota(np.int32, launched))
    return np.pad(np.asarray(keys, np.int64), (0, config.thread_blocks - launched))


def _keys_by_kernel(call: Call) -> list[np.ndarray]:
    backend, variant = jpa.backends.MosaicGPU(), variant_of(call)
    names = backend._kernels(call, call.batch.mode)
    return [
        keys_by_thread_block(jax.jit(lambda k=kernel: plan_work(k, variant)[0])(), kernel.config)
        for kernel in backend._share_out(call, names, sequences_of(call))
    ]


def _operands(w: Workload, max_seqs: int) -> tuple[Any, ...]:
    """Only the batch's lengths are real."""
    q_lens, kv_lens = zip(*w.lengths, strict=True)
    pages = -(-max(kv_lens) // w.page_size)
    table = np.arange(len(q_lens) * pages).reshape(-1, pages)
    mode: Any = "decode" if max(q_lens) == 1 else "mixed"
    batch = jpa.Batch.create(
        q_lens, kv_lens, table, page_size=w.page_size, max_seqs=max_seqs, mode=mode
    )
    sizes: Any = {"page_size": w.page_size, "num_kv_heads": w.kv_heads, "head_dim": w.head_dim}
    cache = jax.eval_shape(lambda: jpa.KVCache.create(num_pages=table.size, **sizes))
    return jax.ShapeDtypeStruct((batch.max_tokens, w.q_heads, w.head_dim), "bfloat16"), cache, batch
