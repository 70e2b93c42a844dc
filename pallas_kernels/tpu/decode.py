"""Decode: a grid step takes the sequences of `block_q` rows, and a row's heads are matmul rows.

The time goes into loading K and V as the MXU's weights. So several KV heads share one matmul:
each query head is zero outside its own KV head's columns, and keeps only those of the result.
Small heads then fill the lanes without padding, and no load is off a lane boundary.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float

from pallas_kernels.pages import Pages, pad_to_multiple, round_up
from pallas_kernels.softmax import Attended
from pallas_kernels.tiles import Sequences, Tile
from pallas_kernels.tpu.attend import Queries, TileAttention
from pallas_kernels.tpu.config import SUBLANES, Config, aligned_counts
from pallas_kernels.tpu.launch import Step, launch
from pallas_kernels.tpu.plan import plan
from pallas_kernels.tpu.state import PER_LANE, SoftmaxScratch
from pallas_kernels.variant import Variant


class _Bundles(NamedTuple):
    """How KV heads share matmuls: `size` to each."""

    size: int
    group: int

    @property
    def heads(self) -> int:
        return self.size * self.group

    def widen(self, q: Float[Array, "heads D"]) -> Float[Array, "rows size*D"]:
        q = pad_to_multiple(q, SUBLANES)
        return jnp.concatenate([jnp.where(self._reads(q, i), q, 0) for i in range(self.size)], 1)

    def narrow(self, out: Float[Array, "rows size*Dv"]) -> Float[Array, "heads Dv"]:
        own, *others = jnp.split(out, self.size, axis=1)
        for i, other in enumerate(others, 1):
            own = jnp.where(self._reads(own, i), other, own)
        return own[: self.heads]

    def _reads(self, like: jax.Array, kv_head: int) -> jax.Array:
        head = lax.broadcasted_iota(jnp.int32, like.shape, 0) - kv_head * self.group
        return (head >= 0) & (head < self.group)


def decode(
    q: Float[Array, "T Hq D"],
    old: Attended,
    pages: Pages,
    seqs: Sequences,
    variant: Variant,
    config: Config,
) -> Attended:
    """`old`, with the result for the last row of each of `seqs` filled in."""
    (tokens, q_heads, dim), form = q.shape, pages.format
    group, counts = q_heads // form.kv_heads, aligned_counts(form)
    bundles = _Bundles(next((n for n in counts if n * group >= SUBLANES), counts[-1]), group)
    units, rows = form.kv_heads // bundles.size, round_up(bundles.heads, SUBLANES)

    def body(step: Step, softmax: SoftmaxScratch, wide_q: Any, q: Any, out: Any) -> None:
        # Single rows can be picked only from 32-bit values.
        q[...], out[...] = (_by_head(ref[...], q_heads) for ref in (step.q, step.old.out))
        if step.old.lse is not None:
            step.new.lse[...] = step.old.lse[...]

        @step.for_each_tile
        def _(tile: Tile) -> None:
            row = lax.rem(tile.window, jnp.int32(config.block_q))
            for unit in range(units):
                wide_q[unit] = bundles.widen(q[pl.ds(unit * bundles.heads, bundles.heads), row])
                softmax.reset(unit)
            queries = Queries(wide_q, bundles.size, bundles.heads, 1)
            attention = TileAttention(tile, queries, step.stream, softmax, step.variant, config)
            side = attention.run()
            results: list[Any] = [attention.result(side, unit) for unit in range(units)]
            for unit, result in enumerate(results):
                out[pl.ds(unit * bundles.heads, bundles.heads), row] = bundles.narrow(result.out)
            if step.new.lse is not None:
                by_head = jnp.concatenate([result.lse[: bundles.heads] for result in results])
                step.new.lse[pl.ds(row, 1)] = _as_row(by_head)

        step.new.out[...] = jnp.concatenate(list(out[...]), axis=1).astype(step.new.out.dtype)

    return launch(
        body,
        q,
        old,
        pages,
        plan(seqs.last_rows(), variant, config, tokens=tokens, tile_rows=1),
        variant,
        config,
        units=units,
        scratch=(
            SoftmaxScratch.types(1, units, rows, bundles.size * form.v_head_dim),
            pltpu.VMEM((units, rows, bundles.size * dim), jnp.float32),
            *(
                pltpu.VMEM((q_heads, config.block_q, d), jnp.float32)
                for d in (dim, form.v_head_dim)
            ),
        ),
        name="paged_decode",
    )


def _by_head(x: Float[Array, "rows Hq*D"], heads: int) -> Float[Array, "Hq rows D"]:
    return jnp.stack(jnp.split(x.astype(jnp.float32), heads, axis=1))


def _as_row(stat: Float[Array, "Hq LANES"]) -> Float[Array, "1 Hq"]:
    head, lane = (lax.broadcasted_iota(jnp.int32, (len(stat),) * 2, axis) for axis in (0, 1))
    return jnp.where(head == lane, PER_LANE.spread(stat, head), 0).sum(axis=0, keepdims=True)
