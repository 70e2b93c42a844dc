"""Decode: a grid step takes the sequences of `block_q` rows, and a row's heads are matmul rows.

The time goes into loading K and V as the MXU's weights. So several KV heads are fused into one
matmul, with a block-diagonal Q: each query head is zero outside its own KV head's columns, and
keeps only those columns of the result. Small heads then fill the lanes without padding, and no load
is off a lane boundary.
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
from pallas_kernels.tpu.config import ROW_TILE, SUBLANES, TPUConfig, aligned_head_counts
from pallas_kernels.tpu.launch import GridStep, launch
from pallas_kernels.tpu.plan import plan
from pallas_kernels.tpu.state import PER_LANE, SoftmaxScratch
from pallas_kernels.variant import Variant


class _FusedHeads(NamedTuple):
    """`size` KV heads in one matmul, with `group` query heads each."""

    size: int
    group: int

    @property
    def heads(self) -> int:
        return self.size * self.group

    def of(self, unit: int) -> Any:
        """The query heads of that unit, as a slice."""
        return pl.ds(unit * self.heads, self.heads)

    def block_diagonal(self, q: Float[Array, "heads D"]) -> Float[Array, "rows size*D"]:
        q = pad_to_multiple(q, SUBLANES)
        columns = [jnp.where(self._belongs_to(q, i), q, 0) for i in range(self.size)]
        return jnp.concatenate(columns, axis=1)

    def own_columns(self, out: Float[Array, "rows size*Dv"]) -> Float[Array, "heads Dv"]:
        own, *others = jnp.split(out, self.size, axis=1)
        for i, other in enumerate(others, 1):
            own = jnp.where(self._belongs_to(own, i), other, own)
        return own[: self.heads]

    def _belongs_to(self, like: jax.Array, kv_head: int) -> jax.Array:
        """Which rows of `like` are query heads of the unit's `kv_head`th KV head."""
        head = lax.broadcasted_iota(jnp.int32, like.shape, 0) - kv_head * self.group
        return (head >= 0) & (head < self.group)


class _FlatRows(NamedTuple):
    """Q and the output as projections have them, with a row's heads side by side.

    They pass through float32, since single rows can be picked only from 32-bit values.
    """

    step: GridStep
    q: Any  # [Hq, block_q, dim]
    out: Any

    @staticmethod
    def scratch(heads: int, rows: int, *dims: int) -> list[Any]:
        return [pltpu.VMEM((heads, rows, dim), jnp.float32) for dim in dims]

    def open(self) -> None:
        for own, flat in (self.q, self.step.q), (self.out, self.step.old.out):
            own[...] = jnp.stack(jnp.split(flat[...].astype(jnp.float32), own.shape[0], axis=1))

    def load(self, row: jax.Array, heads: Any) -> jax.Array:
        return self.q[heads, row]

    def store(self, row: jax.Array, heads: Any, out: jax.Array) -> None:
        self.out[heads, row] = out

    def close(self) -> None:
        flat = self.step.new.out
        flat[...] = jnp.concatenate(list(self.out[...]), axis=1).astype(flat.dtype)


class _WholeHeads(NamedTuple):
    """Q and the output as `[rows, Hq, dim]`. A latent's many heads already fill a matmul."""

    step: GridStep

    @staticmethod
    def scratch(*_: int) -> list[Any]:
        return []

    def open(self) -> None:
        self.step.new.out[...] = self.step.old.out[...]

    def load(self, row: jax.Array, heads: Any) -> jax.Array:
        return self.step.q[row, heads].astype(jnp.float32)

    def store(self, row: jax.Array, heads: Any, out: jax.Array) -> None:
        self.step.new.out[row, heads] = out.astype(self.step.new.out.dtype)

    def close(self) -> None:
        pass


def decode(
    q: Float[Array, "T Hq D"],
    old: Attended,
    pages: Pages,
    seqs: Sequences,
    variant: Variant,
    config: TPUConfig,
) -> Attended:
    """Decode without split-KV. Writes the result for each sequence's last row into `old`."""
    (tokens, q_heads, dim), form = q.shape, pages.format
    group, counts = q_heads // form.kv_heads, aligned_head_counts(form)
    fused = _FusedHeads(next((n for n in counts if n * group >= SUBLANES), counts[-1]), group)
    units, rows = form.kv_heads // fused.size, round_up(fused.heads, SUBLANES)
    access = _WholeHeads if form.latent else _FlatRows

    def body(step: GridStep, softmax: SoftmaxScratch, diagonal_q: Any, *scratch: Any) -> None:
        io = access(step, *scratch)
        io.open()
        if step.old.lse is not None:
            step.new.lse[...] = step.old.lse[...]

        @step.for_each_tile
        def _(tile: Tile) -> None:
            row = lax.rem(tile.base_row, jnp.int32(config.block_q))
            for unit in range(units):
                diagonal = fused.block_diagonal(io.load(row, fused.of(unit)))
                diagonal_q[unit] = diagonal.astype(diagonal_q.dtype)
                softmax.reset(unit)
            queries = Queries(diagonal_q, fused.size, fused.heads, 1)
            attention = TileAttention(tile, queries, step.stream, softmax, step.variant, config)
            buffer = attention.run()
            results: list[Any] = [attention.result(buffer, unit) for unit in range(units)]
            for unit, result in enumerate(results):
                io.store(row, fused.of(unit), fused.own_columns(result.out))
            if step.new.lse is not None:
                by_head = jnp.concatenate([result.lse[: fused.heads] for result in results])
                step.new.lse[pl.ds(row, 1)] = _as_row(by_head)

        io.close()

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
            SoftmaxScratch.types(1, units, rows, fused.size * form.v_head_dim),
            pltpu.VMEM(
                (units, rows, fused.size * dim), jnp.float32 if rows % ROW_TILE else config.dtype
            ),
            *access.scratch(q_heads, config.block_q, dim, form.v_head_dim),
        ),
        name="paged_decode",
        by_head=form.latent,
    )


def _as_row(stat: Float[Array, "Hq LANES"]) -> Float[Array, "1 Hq"]:
    """Transposes a per-head statistic into one row, by summing its diagonal."""
    head, lane = (lax.broadcasted_iota(jnp.int32, (len(stat),) * 2, axis) for axis in (0, 1))
    return jnp.where(head == lane, PER_LANE.broadcast(stat, head), 0).sum(axis=0, keepdims=True)
