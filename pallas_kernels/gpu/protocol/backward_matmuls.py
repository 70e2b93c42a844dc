"""A backward consumer's `ROWS` rows: their matmuls, and their gradients going out.

Arrays come in pairs, numbered 0 and 1: Q and dO, or K and V.
"""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import compat
from pallas_kernels.gpu.backward.config import KernelConfig
from pallas_kernels.gpu.backward.plan import Block, HeldTile
from pallas_kernels.gpu.config import ROWS
from pallas_kernels.gpu.protocol.backward_rings import BackwardMemory
from pallas_kernels.gpu.protocol.blocks import zero_outside
from pallas_kernels.gpu.protocol.matmuls import add_in_slices, left_operand, mma, plain_matmul
from pallas_kernels.gpu.protocol.memory import unhoisted
from pallas_kernels.gpu.registers import RowLayout, as_mma_operand

T = TypeVar("T")
# From a block, and whether it is masked, to the tile's two arrays as the matmuls take them.
Held = Callable[[Block, bool], list[Any]]
_SLICE = 32  # The rows of a block that are in registers at once.


@dataclasses.dataclass(frozen=True)
class BackwardMatmuls(abc.ABC):
    """A consumer's use of the tensor cores, with a subclass for each matmul instruction."""

    memory: BackwardMemory
    consumer: jax.Array  # This warpgroup's index.
    tile: HeldTile
    config: KernelConfig

    def hold(self, *, has_room: bool) -> Held:
        """`has_room` says whether the tile's two arrays would fit in registers."""

        def in_shared_memory(block: Block, masked: bool) -> list[Any]:
            # Other loops have no registers for addresses that are computed before them.
            hoists = self.config.arch.wgmma and self.config.plain and not masked
            index = unhoisted(self.consumer, self.tile.unmasked if hoists else block.row)
            return [x.at[index] for x in self.memory.held]

        return in_shared_memory

    def zero_stale(self, streamed: list[Any], block: Block) -> None:
        """Before a block is summed over: a zero weight does not stop NaN."""

        @pl.when(block.has_stale_rows)
        def _() -> None:
            pl.when(self.consumer == 0)(lambda: self._zero_stale(streamed, block))
            if self.config.has_producer:
                plgpu.barrier_arrive(self.memory.meeting)
                plgpu.barrier_wait(self.memory.meeting)

    @abc.abstractmethod
    def product(self, held: Any, streamed: Any) -> jax.Array:
        """`held @ streamed.T`."""

    def products(
        self, held: list[Any], streamed: list[Any], use_first: Callable[[jax.Array], T]
    ) -> tuple[T, jax.Array]:
        """`use_first` of the first arrays' `product`, and that of the second."""
        return use_first(self.product(held[0], streamed[0])), self.product(held[1], streamed[1])

    @abc.abstractmethod
    def accumulate(
        self, sums: list[jax.Array], lefts: list[jax.Array], streamed: list[Any]
    ) -> list[jax.Array]:
        """Each `sum + left @ streamed`, with `left` rounded to 16 bits."""

    def relayout(self, which: int, gradient: jax.Array, layout: RowLayout) -> jax.Array:
        """Passes a gradient through its array's buffer, after which its stores fill whole lines."""
        buffer = self.memory.held[which].at[unhoisted(self.consumer, self.tile.blocks)]
        buffer[...] = gradient.astype(self.config.dtype)
        return plgpu.load(buffer, layout=layout.layout, optimized=False)

    def _zero_stale(self, streamed: list[Any], block: Block) -> None:
        live = block.start - block.position, block.stop - block.position
        for ref in streamed:
            zero_outside(ref, *live, math.gcd(ref.shape[1], 64), self.config.interpret)
        if self.config.arch.wgmma:
            plgpu.commit_smem()  # Rule 3.


class BackwardWgmma(BackwardMatmuls):
    """Hopper: the tile stays in shared memory, and P and dS stay in registers."""

    def product(self, held: Any, streamed: Any) -> jax.Array:
        def multiply(acc: Any) -> jax.Array:
            plgpu.wgmma(acc, held, streamed.T)
            return acc[...]  # Awaits the wgmma.

        return pl.run_scoped(multiply, self._scores())

    def products(
        self, held: list[Any], streamed: list[Any], use_first: Callable[[jax.Array], T]
    ) -> tuple[T, jax.Array]:
        """`use_first` runs while the tensor cores work on the second."""

        def multiply(first: Any, second: Any, _: Any) -> tuple[T, jax.Array]:
            plgpu.wgmma(first, held[0], streamed[0].T)
            plgpu.wgmma(second, held[1], streamed[1].T)
            return use_first(plgpu.wgmma_accumulator_load(first, wait_n=1)), second[...]

        # The last accumulator is zeroed register by register, and the others by their wgmma.
        unused = plgpu.ACC((ROWS, 8), jnp.float32)
        return pl.run_scoped(multiply, self._scores(), self._scores(), unused)

    def _scores(self) -> Any:
        return plgpu.ACC((ROWS, self.config.block), jnp.float32)

    def accumulate(
        self, sums: list[jax.Array], lefts: list[jax.Array], streamed: list[Any]
    ) -> list[jax.Array]:
        rounded = [x.astype(self.config.dtype) for x in lefts]

        def multiply(accs: list[Any]) -> None:
            for operands in zip(accs, rounded, streamed, strict=True):
                plgpu.wgmma(*operands)

        # run_state awaits the wgmmas, so their operands' registers are not reused meanwhile.
        return pl.run_state(multiply)([plgpu.ACC.init(x) for x in sums])


class BackwardMma(BackwardMatmuls):
    """Every other chip. Each warp needs all of a block in registers, so it comes in slices."""

    def hold(self, *, has_room: bool) -> Held:
        if not has_room:
            return super().hold(has_room=False)
        operands = [left_operand(x.at[self.consumer]) for x in self.memory.held]
        return lambda *_: operands

    def product(self, held: Any, streamed: Any) -> jax.Array:
        left = held if isinstance(held, jax.Array) else left_operand(held)
        parts = (streamed.at[pl.ds(row, _SLICE)] for row in range(0, streamed.shape[0], _SLICE))
        zeros = RowLayout.of_matmuls(self.config.interpret).full((ROWS, _SLICE), 0)
        products = [self._mma(zeros, left, x.T) for x in parts]
        return jnp.concatenate(products, axis=1)

    def accumulate(
        self, sums: list[jax.Array], lefts: list[jax.Array], streamed: list[Any]
    ) -> list[jax.Array]:
        return [self._accumulate(*x) for x in zip(sums, lefts, streamed, strict=True)]

    def _accumulate(self, total: jax.Array, left: jax.Array, streamed: Any) -> jax.Array:
        return add_in_slices(self._mma, total, self._as_operand(left), streamed, _SLICE)

    def _as_operand(self, x: jax.Array) -> jax.Array:
        return as_mma_operand(x, self.config.dtype)

    def _mma(self, acc: jax.Array, left: jax.Array, right: Any) -> jax.Array:
        return mma(acc, left, right)


# Stand-ins for what the interpreter lacks. They check values, not waits.


class _WatchedWgmma(BackwardWgmma):
    """The race detector does not see wgmma's reads, so the streamed operands are loaded plainly."""

    def accumulate(
        self, sums: list[jax.Array], lefts: list[jax.Array], streamed: list[Any]
    ) -> list[jax.Array]:
        rounded = [x.astype(self.config.dtype) for x in lefts]
        result = list(map(plain_matmul, sums, rounded, streamed))
        if compat.INTERPRETS_WGMMA_FROM_REGISTERS:
            result = super().accumulate(sums, lefts, streamed)
        plgpu.commit_smem()  # Unlike wgmma's reads, these loads fall under rule 3.
        return result


class _PlainMma(BackwardMma):
    def _as_operand(self, x: jax.Array) -> jax.Array:
        return x.astype(self.config.dtype)

    def _mma(self, acc: jax.Array, left: jax.Array, right: Any) -> jax.Array:
        return plain_matmul(acc, left, right)


def matmuls_type(config: KernelConfig) -> type[BackwardMatmuls]:
    if not config.arch.wgmma:
        return _PlainMma if config.interpret else BackwardMma
    return _WatchedWgmma if config.interpret else BackwardWgmma
