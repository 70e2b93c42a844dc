"""Attention on a GPU: a kernel for long queries, one for short ones, and one to merge splits.

The first two are the same code with other sizes. All three read Q and write the output where the
rows lie, so nothing runs between them, and the plans are the same for every layer of a step.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels import mods
from pallas_kernels.gpu.config import GPUConfig
from pallas_kernels.gpu.launch import launch
from pallas_kernels.gpu.merge import merge
from pallas_kernels.gpu.plan import Kernel, plan_work
from pallas_kernels.gpu.rows import QuerySizes, Results
from pallas_kernels.pages import Pages, pad_to_multiple
from pallas_kernels.softmax import Attended
from pallas_kernels.variant import Variant


def forward(
    q: Float[Array, "T Hq D"], pages: Pages, variant: Variant, kernels: Sequence[Kernel]
) -> Attended:
    """Every row must be in the sequences of one kernel."""
    (tokens, q_heads, dim), form, config = q.shape, pages.format, kernels[0].config
    sizes = QuerySizes(tokens, form.kv_heads, q_heads // form.kv_heads)
    plans, partials, room = [], [], 0
    for kernel in kernels:
        plan, partial = plan_work(kernel, variant, room)
        plans.append(plan)
        partials.append(partial)
        room += kernel.limits.partial_rows(kernel.config)

    variant = _for_kernels(variant, max(kernel.config.block_kv for kernel in kernels))
    results = _result_types(tokens * q_heads, room * form.kv_heads, config)
    for kernel, plan in zip(kernels, plans, strict=True):
        operands = q.reshape(-1, dim), results, pages, plan, variant
        results = launch(*operands, sizes, kernel.config, kernel.name)
    if room:
        every = jax.tree.map(lambda *parts: jnp.concatenate(parts), *partials)
        results = merge(results, every, variant, sizes, config)
    lse = None if results.lse is None else results.lse.reshape(tokens, q_heads)
    return Attended(results.out.reshape(tokens, q_heads, -1), lse)


def _result_types(rows: int, partial_rows: int, config: GPUConfig) -> Results:
    width, of = config.form.v_head_dim, jax.ShapeDtypeStruct
    return Results(
        out=of((rows, width), config.out_dtype),
        lse=of((rows,), jnp.float32) if config.with_lse else None,
        partial_out=of((partial_rows, width), jnp.float32) if partial_rows else None,
        partial_lse=of((partial_rows,), jnp.float32) if partial_rows else None,
    )


def _for_kernels(variant: Variant, block_kv: int) -> Variant:
    """With mods that Mosaic can lower, and a bias or a mask as rows of whole blocks of 32 bits."""

    def as_rows(x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.int32 if x.dtype == bool else jnp.float32)
        return pad_to_multiple(wide.reshape(-1, x.shape[2]), block_kv, axis=1)

    return dataclasses.replace(
        variant.map_arrays(per_score=as_rows),
        score_mod=variant.score_mod and mods.for_gpu(variant.score_mod),
        mask_mod=variant.mask_mod and mods.for_gpu(variant.mask_mod),
    )
