"""Moves of registers that Pallas has no words for, written in Mosaic GPU's lower-level dialect.

The interpreter cannot run those, so each has a stand-in there that gives the same values.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.experimental.mosaic.gpu as mgpu
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, vector

from pallas_kernels import compat
from pallas_kernels.softmax import PER_ROW, RowStats

_WARPS, _LANES = 4, 32


@dataclasses.dataclass(frozen=True)
class RowLayout:
    """How a matrix lies in a warpgroup's registers, and how its rows come and go one by one.

    The rows are at any places in global memory. A vector with a value for each row has the layout
    `per_row`, in which a thread holds the values of its own rows.
    """

    layout: Any
    fewest_rows: int
    interpret: bool

    @classmethod
    def of_matmuls(cls, interpret: bool) -> "RowLayout":
        """That of a matmul's result, which wgmma and mma share."""
        return cls(plgpu.Layout.WGMMA, 64, interpret)

    @classmethod
    def of_tensor_memory(cls, interpret: bool) -> "RowLayout":
        """Each thread has one whole row."""
        return cls(plgpu.Layout.TCGEN05_TMEM_NATIVE, _WARPS * _LANES, interpret)

    @classmethod
    def contiguous(cls, width: int, per_lane: int, interpret: bool) -> "RowLayout":
        """Neighbouring lanes take up to `per_lane` neighbouring values, so accesses coalesce."""
        per_lane = math.gcd(per_lane, width // 4)
        lanes = math.gcd(width, 128) // per_lane
        columns, rows = lanes * per_lane, _LANES // lanes
        if rows == 1:
            tiles, warp_dims, lane_dims = [(_WARPS, columns)], (-3,), [-2]
        else:
            tiles, warp_dims, lane_dims = (
                [(_WARPS * rows, columns), (rows, columns)],
                (-5,),
                [-3, -2],
            )
        tiling = plgpu.Tiling((*tiles, (per_lane,)))
        layout = plgpu.Layout.TILED(tiling, warp_dims, tuple(lane_dims), vector_dim=-1)
        return cls(layout, _WARPS * rows, interpret)

    @property
    def per_row(self) -> Any:
        return self.layout.reduce(1)

    @property
    def stats(self) -> RowStats:
        is_shared_out = self.layout == plgpu.Layout.WGMMA and not self.interpret
        return ThreadSums() if is_shared_out else PER_ROW

    def iota(self, shape: tuple[int, ...], axis: int = 0) -> jax.Array:
        return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=self._for(shape))

    def arange(self, start: jax.Array, count: int) -> jax.Array:
        """`start + iota`, as constant steps from each thread's first row.

        The compiler would keep an iota's every value in a register of its own, through all loops.
        """
        if self.interpret:
            return start + jnp.arange(count)
        result = plgpu.ShapeDtypeStruct((count,), np.dtype(np.int32), self.per_row)

        @plgpu.inline_mgpu(arg_types=(self.per_row,), return_type=result)
        def from_first(_: Any, rows: Any) -> Any:
            first, tiled = rows.registers.flat[0], rows.layout.tiling.tile_shape(rows.shape)
            steps = (np.ravel_multi_index(at, tiled) for at in np.ndindex(rows.registers.shape))
            sums = [arith.addi(first, mgpu.c(int(step), first.type)) for step in steps]
            return _array_of(sums, rows.shape, rows.layout, True)

        return from_first(start + self.iota((count,)))

    def full(self, shape: tuple[int, ...], value: float) -> jax.Array:
        return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), self._for(shape))

    def any(self, rows: jax.Array) -> jax.Array:
        """Whether any row is true, by a vote at the warpgroup's own barrier.

        Mosaic's reductions go through one scratch buffer, on which two warpgroups would race.
        """
        if self.interpret:
            return rows.any()
        result = plgpu.ShapeDtypeStruct((), np.dtype(np.int32), plgpu.Layout.WG_SPLAT)

        @plgpu.inline_mgpu(arg_types=(self.per_row,), return_type=result)
        def vote(_: Any, rows: Any) -> Any:
            own = functools.reduce(
                arith.ori, (vector.extract(x, [], [0]) for x in rows.registers.flat)
            )
            agreed = mgpu.utils.inline_ptx(
                f"bar.red.or.pred $0, $1, {_WARPS * _LANES}, $2;",
                mgpu.utils.warpgroup_barrier_idx(sync=False),
                arith.cmpi(arith.CmpIPredicate.ne, own, mgpu.c(0, own.type)),
                result_types=ir.IntegerType.get_signless(1),
                **compat.BARRIER_PTX,
            )
            return mgpu.FragmentedArray.splat(arith.extui(own.type, agreed), (), is_signed=True)

        return vote(rows.astype(jnp.int32)) != 0

    def gather(self, ref: Any, rows: jax.Array) -> jax.Array:
        """`ref[rows]`, of a vector or a matrix in global memory."""
        if self.interpret:
            return ref[...].at[rows].get(mode="fill", wrap_negative_indices=False)
        shape = len(rows), *ref.shape[1:]
        result = plgpu.ShapeDtypeStruct(shape, ref.dtype, self._for(shape))
        is_signed = True if jnp.issubdtype(ref.dtype, jnp.integer) else None

        @plgpu.inline_mgpu(
            arg_types=(compat.read_only_ref_type(), self.per_row), return_type=result
        )
        def load(_: Any, ref: Any, rows: Any) -> Any:
            layout = result.layout.to_mgpu()
            kind = layout.registers_element_type(ref.type.element_type)
            loaded = [
                vector.load(kind, ref, [_index(row), *column], alignment=mgpu.bytewidth(kind))
                for row, column in _places(rows, shape, layout)
            ]
            return _array_of(loaded, shape, layout, is_signed)

        return load(ref, rows)

    def scatter(self, ref: Any, rows: jax.Array, values: jax.Array) -> None:
        """`ref[rows] = values`, but a negative row is skipped."""
        values = values.astype(ref.dtype)
        if self.interpret:
            return _scatter_one_by_one(ref, rows, values)

        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), self.per_row, self._for(values.shape)))
        def store(_: Any, ref: Any, rows: Any, values: Any) -> None:
            by_row: dict[Any, list[Any]] = {}
            places = _places(rows, values.shape, values.layout)
            for (row, column), value in zip(places, values.registers.flat, strict=True):
                by_row.setdefault(row, []).append((value, column))
            for row, stores in zip(map(_index, by_row), by_row.values(), strict=True):
                with mgpu.when(arith.cmpi(arith.CmpIPredicate.sge, row, mgpu.c(0, row.type))):
                    for value, column in stores:
                        size = mgpu.bytewidth(value.type)
                        vector.store(value, ref, [row, *column], alignment=size)

        store(ref, rows, values)

    def _for(self, shape: tuple[int, ...]) -> Any:
        return self.per_row if len(shape) == 1 else self.layout


def as_mma_operand(result: jax.Array, dtype: Any) -> jax.Array:
    """Rounds a result of mma to 16 bits, as its left operand. No value leaves its thread."""
    operand = plgpu.ShapeDtypeStruct(result.shape, dtype, plgpu.Layout.MMA_LHS(dtype))

    @plgpu.inline_mgpu(arg_types=(plgpu.Layout.WGMMA,), return_type=operand)
    def relabel(_: Any, x: Any) -> Any:
        rounded = x.astype(mgpu.utils.dtype_to_ir_type(dtype))
        return _array_of(list(rounded.registers.flat), x.shape, operand.layout.to_mgpu(), None)

    return relabel(result)


def by_column(refs: list[Any], interpret: bool) -> jax.Array:
    """Vectors in global memory end to end, laid out as the columns of a matmul's result."""
    if interpret:
        return jnp.concatenate([ref[...] for ref in refs])
    layout, size = plgpu.Layout.WGMMA.reduce(0), sum(ref.shape[0] for ref in refs)
    result = plgpu.ShapeDtypeStruct((size,), refs[0].dtype, layout)

    @plgpu.inline_mgpu(arg_types=(layout,) * len(refs), return_type=result)
    def join(_: Any, *parts: Any) -> Any:
        registers = [register for part in parts for register in part.registers.flat]
        return _array_of(registers, (size,), parts[0].layout, None)

    return join(*(plgpu.load(ref, layout=layout, optimized=False) for ref in refs))


class ThreadSums(RowStats):
    """For a matmul's result: each of a row's four threads sums its own columns until `total`.

    A partial sum is laid out as a whole one is, but differs between those threads.
    """

    def partial_sum(self, x: jax.Array) -> jax.Array:
        @plgpu.inline_mgpu(arg_types=(plgpu.Layout.WGMMA,), return_type=_per_row_type(len(x)))
        def add_columns(_: Any, x: Any) -> Any:
            columns = np.moveaxis(x.registers, 1, -1).reshape(-1, x.registers.shape[1])
            values = (
                [vector.extract(pair, [], [i]) for pair in row for i in (0, 1)] for row in columns
            )
            return _per_row_array([_tree_sum(row) for row in values], x.shape[0])

        return add_columns(x)

    def total(self, partial: jax.Array) -> jax.Array:
        result = _per_row_type(len(partial))

        @plgpu.inline_mgpu(arg_types=(result.layout,), return_type=result)
        def add_threads(_: Any, x: Any) -> Any:
            sums = [vector.extract(register, [], [0]) for register in x.registers.flat]
            for distance in 1, 2:
                sums = [arith.addf(own, mgpu.utils.shfl_bfly(own, distance)) for own in sums]
            return _per_row_array(sums, x.shape[0])

        return add_threads(partial)


def _per_row_type(rows: int) -> Any:
    return plgpu.ShapeDtypeStruct((rows,), np.dtype(np.float32), plgpu.Layout.WGMMA.reduce(1))


def _per_row_array(values: list[Any], rows: int) -> Any:
    registers = [vector.broadcast(ir.VectorType.get((1,), x.type), x) for x in values]
    return _array_of(registers, (rows,), mgpu.WGMMA_ROW_LAYOUT, None)


def _tree_sum(values: list[Any]) -> Any:
    half = len(values) // 2
    return arith.addf(_tree_sum(values[:half]), _tree_sum(values[half:])) if half else values[0]


def _places(rows: Any, shape: tuple[int, ...], layout: Any) -> Iterator[tuple[Any, list[Any]]]:
    """For each register of an array: its register of `rows`, and the column of its first value."""
    if len(shape) == 1:
        yield from ((row, []) for row in rows.registers.flat)
        return
    _, first_column = next(iter(layout.thread_idxs(shape)))
    spread = rows.broadcast_in_dim(shape, (0,), layout)
    for (_, column_tile, *_), row in np.ndenumerate(spread.registers):
        offset = mgpu.c(column_tile * layout.base_tile_shape[1], first_column.type)
        yield row, [arith.addi(first_column, offset)]


def _index(register: Any) -> Any:
    return arith.index_cast(ir.IndexType.get(), vector.extract(register, [], [0]))


def _array_of(registers: list[Any], shape: Any, layout: Any, is_signed: bool | None) -> Any:
    arranged = np.array(registers, dtype=object).reshape(layout.registers_shape(shape))
    return mgpu.FragmentedArray(_registers=arranged, _layout=layout, _is_signed=is_signed)


def _scatter_one_by_one(ref: Any, rows: jax.Array, values: jax.Array) -> None:
    @pl.loop(0, len(rows))
    def _(i: jax.Array) -> None:
        @pl.when(rows[i] >= 0)
        def _() -> None:
            ref[rows[i]] = values[i]
