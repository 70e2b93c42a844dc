"""A consumer's use of the tensor cores, and the buffer that holds its Q."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import compat
from pallas_kernels.gpu.config import ROWS, GPUConfig
from pallas_kernels.gpu.protocol.memory import SharedMemory, unhoisted
from pallas_kernels.gpu.protocol.team import Team
from pallas_kernels.gpu.registers import RowLayout, as_mma_operand

T = TypeVar("T")
Hook = Callable[[], None]
Use = Callable[[jax.Array], T]
_MMA_KEYS = 16


def _nothing() -> None:
    pass


@dataclasses.dataclass(frozen=True)
class QueryBuffer:
    """What all kinds of matmul share: a consumer's Q, in shared memory."""

    memory: SharedMemory
    consumer: Any  # This warpgroup's index.
    config: GPUConfig

    @property
    def layout(self) -> RowLayout:
        """That of the scores and the output, in registers."""
        return RowLayout.of_matmuls(self.config.interpret)

    def put_q(self, q: jax.Array, first_row: Any, team: Team) -> None:
        """Stores this consumer's part of a tile's queries."""
        shared = self.config.shares_rows
        target = self.memory.q.at[0, pl.ds(first_row, len(q))] if shared else self._own_q()
        team.meet()  # Rule 2: the other one may still be reading the last tile's.
        compat.store_unoptimized(target, q)
        if self.config.async_matmuls:
            plgpu.commit_smem()  # Rule 3.
        team.meet()

    def can_relayout(self, shape: tuple[int, ...], dtype: Any) -> bool:
        if not self.config.arch.tma and shape[1] > 96:
            return False  # Before Hopper's stmatrix, its addresses need registers that are taken.
        fits = (shape, dtype) == (self.memory.q.shape[1:], self.config.dtype)
        return fits and self.config.block_q > ROWS  # A decode's few rows would not repay it.

    def relayout(self, out: jax.Array, layout: RowLayout) -> jax.Array:
        """Passes the output through Q's buffer, after which its stores can fill whole lines."""
        self._own_q()[...] = out
        return plgpu.load(self._own_q(), layout=layout.layout, optimized=False)

    def _own_q(self, block: jax.Array | None = None) -> Any:
        if not self.config.shares_rows:
            return self.memory.q.at[self.consumer]
        return self.memory.q.at[0 if block is None else unhoisted(0, block)]


class MatmulOps(QueryBuffer, abc.ABC):
    """Matmuls into registers. `issued` runs once one is under way."""

    @abc.abstractmethod
    def qk(self, block: jax.Array, keys: list[Any], issued: Hook) -> jax.Array:
        """`q @ k.T`, where `k` is `keys` side by side."""

    @abc.abstractmethod
    def add_pv(self, acc: jax.Array, p: jax.Array, v: Any, issued: Hook = _nothing) -> jax.Array:
        """`acc + p @ v`."""

    def as_operand(self, p: jax.Array) -> jax.Array:
        """Rounds float32 weights for `add_pv`."""
        return p.astype(self.config.value_dtype)


class Wgmma(MatmulOps):
    """Hopper: K, V and Q are multiplied from shared memory, and P from registers."""

    def qk(self, block: jax.Array, keys: list[Any], issued: Hook) -> jax.Array:
        def multiply(dots: Any) -> jax.Array:
            self._issue_qk(dots, block, keys)
            issued()
            return dots[...]  # Awaits the wgmma.

        return pl.run_scoped(multiply, self._dots_type)

    def add_pv(self, acc: jax.Array, p: jax.Array, v: Any, issued: Hook = _nothing) -> jax.Array:
        def multiply(acc: Any) -> None:
            plgpu.wgmma(acc, p, v)
            issued()

        # run_state awaits the wgmma, so P's registers are not reused while it reads them.
        return pl.run_state(multiply)(plgpu.ACC.init(acc))

    def qk_and_pv(
        self, block: jax.Array, k: Any, pv: tuple[Any, Any, Any], issued: Hook, then: Use[T]
    ) -> tuple[T, jax.Array]:
        """`then(qk(...))` and `add_pv(*pv)`. Both are issued first, so `then` runs under PV."""
        acc, p, v = pv

        # Nothing may branch between here and QK, or ptxas would write out its accumulator's zeros.
        def both(dots: Any, total: Any) -> tuple[T, jax.Array]:
            total[...] = acc
            self._issue_qk(dots, block, [k])
            plgpu.wgmma(total, p, v)
            issued()
            return then(plgpu.wgmma_accumulator_load(dots, wait_n=1)), total[...]  # Awaits PV.

        return pl.run_scoped(both, self._dots_type, plgpu.ACC(acc.shape, acc.dtype))

    def computed_by_now(self, values: T) -> T:
        """Keeps the compiler from putting off the arithmetic behind `values`."""
        return lax.optimization_barrier(values)

    @property
    def _dots_type(self) -> Any:
        return plgpu.ACC((ROWS, self.config.block_kv), jnp.float32)

    def _issue_qk(self, dots: Any, block: jax.Array, keys: list[Any]) -> None:
        q, column = self._own_q(block), 0
        for k in keys:
            plgpu.wgmma(dots, q.at[:, pl.ds(column, k.shape[1])], k.T)
            column += k.shape[1]


class Mma(MatmulOps):
    """Every other chip. Each warp loads all of K and V into registers, a slice at a time.

    With 128 rows a warp has 32, so that each such load serves two matmuls.
    """

    def qk(self, block: jax.Array, keys: list[Any], issued: Hook) -> jax.Array:
        (k,), q = keys, self._own_q(block)
        dots = jnp.zeros((q.shape[0], k.shape[0]), jnp.float32)
        lhs = left_operand(q)
        return self._mma(plgpu.layout_cast(dots, plgpu.Layout.WGMMA), lhs, k.T)

    def add_pv(self, acc: jax.Array, p: jax.Array, v: Any, issued: Hook = _nothing) -> jax.Array:
        return add_in_slices(self._mma, acc, p, v, _MMA_KEYS)

    def as_operand(self, p: jax.Array) -> jax.Array:
        return as_mma_operand(p, self.config.value_dtype)

    def _mma(self, acc: jax.Array, a: jax.Array, b: Any) -> jax.Array:
        return mma(acc, a, b)


def left_operand(ref: Any) -> jax.Array:
    return plgpu.load(ref, layout=plgpu.Layout.MMA_LHS(ref.dtype))


def mma(acc: jax.Array, a: jax.Array, b: Any) -> jax.Array:
    """`acc + a @ b`, with `b` in shared memory."""
    return plgpu.mma(acc, a, plgpu.load(b, layout=plgpu.Layout.MMA_RHS(b.dtype)))


def add_in_slices(
    matmul: Callable[..., jax.Array], acc: jax.Array, a: jax.Array, b: Any, rows: int
) -> jax.Array:
    """`matmul(acc, a, b)`, with only `rows` of `b` in registers at once."""
    for row in range(0, b.shape[0], rows):
        acc = matmul(acc, a[:, row : row + rows], b.at[pl.ds(row, rows)])
    return acc


# Stand-ins for what the interpreter lacks. They check values, not waits.


def plain_matmul(acc: jax.Array, a: jax.Array, b: Any) -> jax.Array:
    return acc + jnp.dot(a, b[...], preferred_element_type=jnp.float32)


class _WatchedWgmma(Wgmma):
    """The race detector does not see wgmma's reads, so each operand is also loaded plainly."""

    def qk(self, block: jax.Array, keys: list[Any], issued: Hook) -> jax.Array:
        result = super().qk(block, keys, issued)
        _ = [ref[...] for ref in (self._own_q(block), *keys)]
        plgpu.commit_smem()  # Unlike wgmma's reads, these loads fall under rule 3.
        return result

    def add_pv(self, acc: jax.Array, p: jax.Array, v: Any, issued: Hook = _nothing) -> jax.Array:
        result = plain_matmul(acc, p, v)
        if compat.INTERPRETS_WGMMA_FROM_REGISTERS:
            result = super().add_pv(acc, p, v)
        issued()
        plgpu.commit_smem()  # Likewise.
        return result

    def qk_and_pv(
        self, block: jax.Array, k: Any, pv: tuple[Any, Any, Any], issued: Hook, then: Use[T]
    ) -> tuple[T, jax.Array]:
        return then(self.qk(block, [k], issued)), self.add_pv(*pv)


class _PlainMma(Mma):
    as_operand = MatmulOps.as_operand

    def _mma(self, acc: jax.Array, a: jax.Array, b: Any) -> jax.Array:
        return plain_matmul(acc, a, b)


def matmul_ops_type(config: GPUConfig) -> type[MatmulOps]:
    if not config.arch.wgmma:
        return _PlainMma if config.interpret else Mma
    return _WatchedWgmma if config.interpret else Wgmma
