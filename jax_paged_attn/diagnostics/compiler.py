"""The process behind `compile_report`: a request as JSON in, a report as JSON out."""

import contextlib
import dataclasses
import json
import re
import sys
import warnings
from types import SimpleNamespace
from typing import Any

import jax

from jax_paged_attn.backends.selection import KERNELS_FOR, explain
from jax_paged_attn.batch import Batch
from jax_paged_attn.cache import KVCache
from jax_paged_attn.common import compat
from jax_paged_attn.diagnostics import chips
from jax_paged_attn.diagnostics.report import RESULT_PREFIX, CompileReport, KernelReport
from jax_paged_attn.ops.attention import paged_attention
from jax_paged_attn.ops.kv import write_kv

# The layer is compiled at two pool sizes: a copy of the pool shows as temporary memory that grows
# with it. Both are too large for a TPU to move into VMEM.
_POOL_BYTES = 1 << 28, 1 << 29


def _operands(r: SimpleNamespace, pool_bytes: int) -> tuple[Any, ...]:
    pages = pool_bytes // (r.page_size * r.num_kv_heads * min(r.head_dim, r.v_head_dim)) + 1
    sizes = {"num_kv_heads": r.num_kv_heads, "head_dim": r.head_dim, "v_head_dim": r.v_head_dim}
    if r.cache_dtype == "int8":
        sizes |= {"k_scale": 1, "v_scale": 1}
    cache = jax.eval_shape(
        lambda: KVCache.create(num_pages=pages, page_size=r.page_size, dtype=r.cache_dtype, **sizes)
    )
    padding = {"max_tokens": r.max_tokens, "max_seqs": r.max_seqs, "mode": r.mode}
    max_pages = -(-r.max_kv_len // r.page_size)
    batch = Batch.create([], [], [], page_size=r.page_size, max_pages=max_pages, **padding)
    heads = (r.num_heads, r.head_dim), (r.num_kv_heads, r.head_dim), (r.num_kv_heads, r.v_head_dim)
    return cache, batch, *(jax.ShapeDtypeStruct((r.max_tokens, *x), r.dtype) for x in heads)


def report(r: SimpleNamespace) -> CompileReport:
    def layer(cache: KVCache, batch: Batch, q: Any, k: Any, v: Any) -> Any:
        cache = write_kv(cache, k, v, batch, implementation=r.implementation)
        return paged_attention(q, cache, batch, implementation=r.implementation), cache

    small, large = (_operands(r, size) for size in _POOL_BYTES)
    with chips.targeting(r.target) as place:
        cache, batch, q, *_ = place(small)
        refusals = explain(q, cache, batch)
    backend = r.implementation or next(name for name, why in refusals.items() if why is None)
    kernels = KERNELS_FOR.get(chips.device(r.target).platform)
    fallback = refusals[kernels.name] if kernels and not r.implementation else None

    step, on_gpu = jax.jit(layer, donate_argnums=0), backend == "mosaic_gpu"
    watching: Any = compat.gpu_launches() if on_gpu else contextlib.nullcontext([])
    try:
        with watching as launches:
            compiled = chips.compile_for(r.target, step, *small)
        memory, more = (
            x.memory_analysis() for x in (compiled, chips.compile_for(r.target, step, *large))
        )
    except Exception as error:
        return CompileReport(r.target, backend, fallback, " ".join(str(error).split())[:1000])
    grown = more.temp_size_in_bytes - memory.temp_size_in_bytes
    copied = grown >= _POOL_BYTES[0] // 2 or memory.alias_size_in_bytes < small[0].nbytes
    found = _gpu_kernels(launches) if on_gpu else _tpu_kernels(compiled)
    return CompileReport(
        r.target, backend, fallback, None, found, memory.temp_size_in_bytes, copied
    )


def _tpu_kernels(compiled: Any) -> tuple[KernelReport, ...]:
    pattern = r'"used_scoped_memory_configs":\[\{"memory_space":"1","offset":"\d+","size":"(\d+)"'
    return tuple(
        KernelReport(name, int(re.findall(pattern, line)[0]))
        for name, line in chips.kernel_calls(compiled)
    )


def _gpu_kernels(launches: list[tuple[str, int]]) -> tuple[KernelReport, ...]:
    return tuple(KernelReport(name.split("_")[1], size) for name, size in launches)


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # The report gives the reason for a fallback.
    result = report(SimpleNamespace(**json.loads(sys.argv[1])))
    print(RESULT_PREFIX + json.dumps(dataclasses.asdict(result)))
