"""A consumer's `ROWS` rows: Q coming in, the two matmuls, and the output going out."""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import compat
from pallas_kernels.gpu.config import ROW_TILE, ROWS, GPUConfig
from pallas_kernels.gpu.protocol.memory import SharedMemory, first_without_hoisting

_MMA_KEYS = 32


@dataclasses.dataclass(frozen=True)
class MatmulOps(abc.ABC):
    """A consumer's use of the tensor cores, with a subclass for each matmul instruction."""

    memory: SharedMemory
    consumer: jax.Array  # This warpgroup's index.

    @abc.abstractmethod
    def load_q(self, source: Any, meanwhile: Callable[[], None]) -> Callable[[jax.Array], Any]:
        """Loads `ROWS` rows of Q, or with wgmma fewer. `meanwhile` runs before the wait for them.

        Returns a function from a KV block's index to the `q` argument of `qk`.
        """

    @abc.abstractmethod
    def qk(self, q: Any, keys: list[Any], meanwhile: Callable[[], None]) -> jax.Array:
        """`q @ k.T`, where `k` is `keys` side by side. `meanwhile` runs once it is issued."""

    @abc.abstractmethod
    def add_pv(self, acc: jax.Array, p: jax.Array, v: Any) -> jax.Array:
        """`acc + p @ v`."""

    @abc.abstractmethod
    def stage_out(self, out: jax.Array) -> None:
        """Puts the output in shared memory, for `store_out`. It may overwrite the KV ring."""

    @abc.abstractmethod
    def store_out(self, row_tile: jax.Array | int, target: Any) -> None:
        """Stores one tile of `ROW_TILE` rows."""

    def finish(self) -> None:  # noqa: B027
        """Called after the last `store_out`."""

    def _staged(self, index: jax.Array | int) -> Any:
        return self.memory.out.at[self.consumer, pl.ds(index * ROW_TILE, ROW_TILE)]


def rows_from(first_row: jax.Array, count: int) -> Any:
    return pl.ds(pl.multiple_of(first_row, ROW_TILE), count)  # Rule 4.


class Wgmma(MatmulOps):
    """Hopper: TMA moves the rows, Q stays in shared memory, and P stays in registers."""

    def load_q(self, source: Any, meanwhile: Callable[[], None]) -> Callable[[jax.Array], Any]:
        shared = self.memory.q.shape[0] < self.memory.out.shape[0]
        own = 0 if shared else self.consumer
        landed = self.memory.q_landed.at[own]
        # Rows past the end of a shorter source keep what they held, which is safe: rows never mix.
        target = self.memory.q.at[own, pl.ds(0, source.shape[0])]
        pl.when(not shared or self.consumer == 0)(
            lambda: plgpu.copy_gmem_to_smem(source, target, landed)
        )
        meanwhile()
        plgpu.barrier_wait(landed)
        return lambda block: (
            first_without_hoisting(self.memory.q, block) if shared else self.memory.q.at[own]
        )

    def qk(self, q: Any, keys: list[Any], meanwhile: Callable[[], None]) -> jax.Array:
        def multiply(acc: Any) -> jax.Array:
            column = 0
            for k in keys:
                plgpu.wgmma(acc, q.at[:, pl.ds(column, k.shape[1])], k.T)
                column += k.shape[1]
            meanwhile()
            return acc[...]  # Awaits the wgmma.

        return pl.run_scoped(multiply, plgpu.ACC((ROWS, keys[0].shape[0]), jnp.float32))

    def add_pv(self, acc: jax.Array, p: jax.Array, v: Any) -> jax.Array:
        # run_state awaits the wgmma, so P's registers are not reused while it reads them.
        return pl.run_state(lambda ref: plgpu.wgmma(ref, p, v))(plgpu.ACC.init(acc))

    def stage_out(self, out: jax.Array) -> None:
        self.memory.out[self.consumer] = out.astype(self.memory.out.dtype)
        plgpu.commit_smem()  # Rule 3.

    def store_out(self, row_tile: jax.Array | int, target: Any) -> None:
        plgpu.copy_smem_to_gmem(self._staged(row_tile), target)

    def finish(self) -> None:
        plgpu.wait_smem_to_gmem(0)  # Rule 5.


class Mma(MatmulOps):
    """Every other chip: ordinary loads and stores, and Q in registers.

    Each warp needs all of K and V in registers, so they are loaded a slice at a time.
    """

    def load_q(self, source: Any, meanwhile: Callable[[], None]) -> Callable[[jax.Array], Any]:
        meanwhile()
        q = plgpu.load(source, layout=plgpu.Layout.MMA_LHS(source.dtype), optimized=False)
        return lambda _: q

    def qk(self, q: Any, keys: list[Any], meanwhile: Callable[[], None]) -> jax.Array:
        (k,) = keys
        meanwhile()
        zeros = plgpu.layout_cast(jnp.zeros((ROWS, _MMA_KEYS), jnp.float32), plgpu.Layout.WGMMA)
        slices = (k.at[pl.ds(key, _MMA_KEYS)] for key in range(0, k.shape[0], _MMA_KEYS))
        return jnp.concatenate([self._mma(zeros, q, part.T) for part in slices], axis=1)

    def add_pv(self, acc: jax.Array, p: jax.Array, v: Any) -> jax.Array:
        self.memory.p[...] = p  # Mosaic cannot turn a result's layout into an operand's.
        p = plgpu.load(self.memory.p, layout=plgpu.Layout.MMA_LHS(p.dtype))
        for key in range(0, v.shape[0], _MMA_KEYS):
            acc = self._mma(acc, p[:, key : key + _MMA_KEYS], v.at[pl.ds(key, _MMA_KEYS)])
        return acc

    def stage_out(self, out: jax.Array) -> None:
        # A swizzled buffer would spare these stores their bank conflicts, but costs registers.
        staged = self.memory.out.at[self.consumer]
        compat.store_unoptimized(staged, out.astype(staged.dtype))

    def store_out(self, row_tile: jax.Array | int, target: Any) -> None:
        rows = self._staged(row_tile)
        per_thread = ROW_TILE * rows.shape[1] // 128
        vector = math.gcd(per_thread, 16 // rows.dtype.itemsize)
        values = plgpu.load(rows, layout=plgpu.Layout.WG_STRIDED(rows.shape, vector))
        compat.store_unoptimized(target, values)  # Narrow heads do not fill whole cache lines.

    def _mma(self, acc: jax.Array, a: jax.Array, b: Any) -> jax.Array:
        return plgpu.mma(acc, a, plgpu.load(b, layout=plgpu.Layout.MMA_RHS(b.dtype)))


# Stand-ins for what the interpreter lacks. They check values, not waits.


def _plain_matmul(acc: jax.Array, a: jax.Array, b: Any) -> jax.Array:
    return acc + jnp.dot(a, b[...], preferred_element_type=jnp.float32)


class _WatchedWgmma(Wgmma):
    """The race detector does not see wgmma's reads, so each operand is also loaded plainly."""

    def qk(self, q: Any, keys: list[Any], meanwhile: Callable[[], None]) -> jax.Array:
        result = super().qk(q, keys, meanwhile)
        _ = [ref[...] for ref in (q, *keys)]
        return result

    def add_pv(self, acc: jax.Array, p: jax.Array, v: Any) -> jax.Array:
        result = _plain_matmul(acc, p, v)
        if compat.INTERPRETS_WGMMA_FROM_REGISTERS:
            result = super().add_pv(acc, p, v)
        plgpu.commit_smem()  # Unlike wgmma's reads, these loads fall under rule 3.
        return result


class _PlainMma(Mma):
    def _mma(self, acc: jax.Array, a: jax.Array, b: Any) -> jax.Array:
        return _plain_matmul(acc, a, b)


def matmul_ops_type(config: GPUConfig) -> type[MatmulOps]:
    if not config.arch.wgmma:
        return _PlainMma if config.interpret else Mma
    return _WatchedWgmma if config.interpret else Wgmma
