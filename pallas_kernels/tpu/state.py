"""A tile's running softmax, held in VMEM."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.pages import LANES
from pallas_kernels.softmax import LOWEST, RowStats, Softmax

Index = jax.Array | int


class LaneStats(RowStats):
    """Row statistics as `[rows, LANES]`, which keeps all but one reduction within a lane."""

    def max(self, x: jax.Array) -> jax.Array:
        return jnp.broadcast_to(x.max(axis=1, keepdims=True), (len(x), LANES))

    def partial_sum(self, x: jax.Array) -> jax.Array:
        return functools.reduce(jnp.add, jnp.split(x, x.shape[1] // LANES, axis=1))

    def total(self, partial: jax.Array) -> jax.Array:
        return jnp.broadcast_to(partial.sum(axis=1, keepdims=True), partial.shape)

    def broadcast(self, stat: jax.Array, like: jax.Array) -> jax.Array:
        width = like.shape[1]
        return jnp.concatenate([stat] * pl.cdiv(width, LANES), axis=1)[:, :width]


PER_LANE = LaneStats()


class SoftmaxScratch(NamedTuple):
    """A `Softmax` for each unit.

    The optimistic softmax needs two buffers: it writes a block's sums beside the old ones, so that
    it can discard them.
    """

    max: Any  # [units, rows, LANES]
    sum: Any  # [buffers, units, rows, LANES]
    acc: Any  # [buffers, units, rows, width]

    @classmethod
    def types(cls, buffers: int, units: int, rows: int, width: int) -> "SoftmaxScratch":
        shapes = (units, rows, LANES), (buffers, units, rows, LANES), (buffers, units, rows, width)
        return cls(*(pltpu.VMEM(shape, jnp.float32) for shape in shapes))

    def reset(self, unit: Index) -> None:
        self.max[unit] = jnp.full(self.max.shape[1:], LOWEST, jnp.float32)
        for ref in self.sum, self.acc:
            ref[0, unit] = jnp.zeros(ref.shape[2:], jnp.float32)

    def load(self, buffer: Index, unit: Index) -> Softmax:
        return Softmax(self.max[unit], self.sum[buffer, unit], self.acc[buffer, unit])

    def store(self, buffer: Index, unit: Index, state: Softmax) -> None:
        self.max[unit] = state.max
        self.sum[buffer, unit], self.acc[buffer, unit] = state.sum, state.acc
