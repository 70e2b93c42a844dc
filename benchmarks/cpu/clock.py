"""Timing of contenders that take turns."""

import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class Timing(NamedTuple):
    wall: float
    cpu: float  # Summed over threads. It suffers less than `wall` from a busy machine.


def timed(run: Callable[[], Any]) -> tuple[Timing, Any]:
    wall, cpu = time.perf_counter(), time.process_time()
    result = run()
    return Timing(time.perf_counter() - wall, time.process_time() - cpu), result


def best_in_turn(runs: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, Timing]:
    """Each contender's fastest round. Taking turns spreads the machine's noise over all."""
    timings = [{name: timed(run)[0] for name, run in runs.items()} for _ in range(rounds)]
    return {name: min(timing[name] for timing in timings) for name in runs}
