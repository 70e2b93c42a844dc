"""How a call is timed and checked."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

_ROUNDS = 5
_ROUND_SECONDS = 0.04


class Unsupported(Exception):
    """A contender has no way to run this workload here."""


class Runnable(NamedTuple):
    run: Callable[[], Any]  # Starts the work, and may return before it is done.
    to_rows: Callable[[Any], np.ndarray]  # From `run`'s result to what the reference holds.
    wait: Callable[[Any], Any] = jax.block_until_ready


def measure(runnable: Runnable) -> tuple[dict[str, float], Any]:
    """The median time of a call, the spread of the rounds, and the last result.

    A round queues many calls and waits once, so launches overlap the device's work.
    """

    def round_of(calls: int) -> tuple[float, Any]:
        started = time.perf_counter()
        for _ in range(calls):
            result = runnable.run()
        runnable.wait(result)
        return (time.perf_counter() - started) / calls, result

    round_of(2)  # Compiles.
    calls = int(np.clip(_ROUND_SECONDS / round_of(2)[0], 1, 200))
    times = []
    for _ in range(_ROUNDS):
        seconds, result = round_of(calls)
        times.append(seconds)
    median = statistics.median(times)
    return {"seconds": median, "spread": (max(times) - min(times)) / median}, result


def worst_row_error(got: np.ndarray, want: np.ndarray) -> float:
    """The largest error of a row, relative to that row's norm. NaN if either array holds NaN."""
    got = got.reshape(len(want), -1)
    want = want.reshape(got.shape)
    return float((np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1)).max())


def timed_and_checked(runnable: Runnable, want: np.ndarray, tolerance: float) -> dict[str, Any]:
    """Times a call and compares its result with `want`. A wrong result gets no time."""
    timing, result = measure(runnable)
    error = worst_row_error(runnable.to_rows(result), want)
    if not error <= tolerance:
        return {"status": "wrong", "note": f"relative error {error:.3g}, above {tolerance}"}
    return {"status": "ok", "error": error, **timing}
