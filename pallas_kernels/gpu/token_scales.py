"""A cache's per-token scales, on a block's dot products and on its weights."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.protocol.fetch import Located, Source
from pallas_kernels.gpu.protocol.memory import OPERANDS
from pallas_kernels.gpu.registers import by_column
from pallas_kernels.gpu.scores import Scorer, Totals, Weights


def weigher(
    scorer: Scorer, source: Source, block: jax.Array
) -> Callable[[jax.Array, Totals], Weights]:
    """`scorer.weigh` for one block. Any scales are loaded now, so a later wait hides their latency.

    They are few, and so go from global memory straight to registers.
    """
    config = source.config
    if not config.form.has_token_scales:
        return functools.partial(scorer.weigh, block)
    located = source.locate(block)
    k_scales, v_scales = (_load(source, operand, located) for operand in OPERANDS)

    def weigh(dots: jax.Array, before: Totals) -> Weights:
        weights = scorer.weigh(block, dots * _across_rows(k_scales, dots), before)
        column = plgpu.broadcasted_iota(
            jnp.int32, v_scales.shape, 0, layout=plgpu.Layout.WGMMA.reduce(0)
        )
        factors = source.tile.zero_stale(v_scales, block * config.block_kv + column)
        if (gain := config.form.weight_gain(config.dtype)) != 1:
            factors *= gain
        return weights._replace(p=weights.p * _across_rows(factors, dots))

    return weigh


def _load(source: Source, operand: int, located: Located) -> jax.Array:
    form, scales = source.config.form, source.pages.token_scales
    assert scales is not None
    chunk, first = form.chunk(source.config.block_kv), source.kv_head * form.page_size
    parts = [
        scales.at[page, operand, pl.ds(pl.multiple_of(first + row, chunk), chunk)]
        for page, row in located.chunks
    ]
    return by_column(parts, source.config.interpret)


def _across_rows(vector: jax.Array, like: jax.Array) -> jax.Array:
    return lax.broadcast_in_dim(vector, like.shape, (1,))
