"""Differences between jax versions, and the private jax names that this package needs."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import jax
import jax.numpy as jnp

# In older jax, a `shard_map` over some axes gathered its arguments over the other Explicit ones.
SHARD_MAP_KEEPS_EXPLICIT_AXES = jax.__version_info__ >= (0, 11, 2)

_watching_symbols = threading.RLock()


def storage_dtype(dtype: jnp.dtype) -> jnp.dtype:
    """The dtype in which a pool stores values of `dtype`: for some, their bits as integers.

    XLA:CPU copies a float8 pool to write it, and before jax 0.11 a bfloat16 one too.
    """
    if dtype.itemsize == 1 and dtype != jnp.int8:
        return jnp.dtype(jnp.uint8)
    if dtype == jnp.bfloat16 and jax.__version_info__ < (0, 11):
        return jnp.dtype(jnp.uint16)
    return dtype


def scan_operand_counts(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a `scan` equation's operands are constants, and how many after those a carry."""
    if "num_consts" in params:  # Before jax 0.11.
        return params["num_consts"], params["num_carry"]
    constants, carry, _ = params["ft_in"].unpack()
    return len(constants), len(carry)


def is_tracing() -> bool:
    """Whether this is under a transformation, even if the values at hand are constants."""
    from jax._src import core

    return not core.trace_state_clean()


def without_vma_checks() -> contextlib.AbstractContextManager[Any]:
    """Traces as `shard_map(check_vma=False)` does, so that a kernel need not type its outputs."""
    from jax._src import config

    return config._check_vma(False)


@contextlib.contextmanager
def watching_symbols(report: Callable[[Any, Any, FrameType], None]) -> Iterator[None]:
    """Calls `report(size, other, caller)` when this thread tests a symbolic size for equality.

    jax answers that they differ where it cannot tell, and takes every such size as true. So a
    test of truth is reported too, as one against 0. The answers stay as they are.
    """
    from unittest import mock

    from jax._src.export.shape_poly import _DimExpr

    thread = threading.get_ident()

    def watched(answer: Callable[[Any, Any], bool]) -> Callable[..., bool]:
        def test(size: Any, other: Any = 0) -> bool:
            if threading.get_ident() == thread:
                report(size, other, sys._getframe(1))
            return answer(size, other)

        return test

    with _watching_symbols:
        answers = {
            "__eq__": _DimExpr.__eq__,
            "__ne__": _DimExpr.__ne__,
            "__bool__": lambda *_: True,
        }
        tests: dict[str, Any] = {name: watched(answer) for name, answer in answers.items()}
        with mock.patch.multiple(_DimExpr, create=True, **tests):
            yield


@contextlib.contextmanager
def gpu_launches() -> Iterator[list[tuple[str, int]]]:
    """Lists the Mosaic GPU kernels lowered meanwhile, with their dynamic shared memory in bytes.

    Neither ptxas nor XLA ever sees that figure.
    """
    from unittest import mock

    from jax.experimental.mosaic.gpu import core

    launch, seen = core._gpu_ops_gen.LaunchOp, []
    build = launch.__init__

    def watch(op: Any, *args: Any, **kwargs: Any) -> None:
        build(op, *args, **kwargs)
        size = kwargs["dynamicSharedMemorySize"].owner.attributes["value"].value
        seen.append((op.parent.attributes["sym_name"].value, size))

    with mock.patch.object(launch, "__init__", watch):
        yield seen
