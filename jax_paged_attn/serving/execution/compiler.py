"""Compiling an engine's steps: side by side, and on a CPU in pieces."""

import concurrent.futures
import os
from collections.abc import Callable, Generator, Hashable, Iterable
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from jax_paged_attn.serving.execution.piecewise import Piecewise, is_worth_cutting

_MOST_THREADS = 4  # Each holds a program's HLO, and on a GPU buffers to autotune with.
_JAX_MIN_SECONDS = 1.0  # Its default for `jax_persistent_cache_min_compile_time_secs`.

Step = Callable[..., Any]


def keep_programs_in(folder: str | os.PathLike[str]) -> None:
    """Turns on JAX's persistent cache, for quick compilations too: most pieces are."""
    compilation_cache.set_cache_dir(os.path.expanduser(folder))
    compilation_cache.reset_cache()
    if jax.config.jax_persistent_cache_min_compile_time_secs == _JAX_MIN_SECONDS:  # type: ignore[attr-defined]
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


class StepCompiler:
    """For one jitted step, whose shapes share the programs of their pieces."""

    def __init__(self, step: Any, replicated: Any) -> None:
        self._step, self._sharding = step, replicated
        self._may_cut = [device.platform for device in replicated.device_set] == ["cpu"]
        self._programs: dict[Hashable, Step] = {}
        # Hosts autotune together, so all must compile the same program at the same time.
        is_alone = replicated.is_fully_addressable
        self._threads = min(os.cpu_count() or 1, _MOST_THREADS) if is_alone else 1
        # XLA would cut each piece's code into 32 modules, and each has a cost of its own.
        self._piece_options = {"xla_cpu_parallel_codegen_split_count": min(os.cpu_count() or 1, 32)}

    def compile(self, calls: Iterable[tuple[Any, ...]]) -> Generator[Step, None, None]:
        """Yields, for each tuple of arguments, what to call in the step's place.

        Tracing depends on the calling thread's contexts, so only XLA runs on others.
        """
        threads = concurrent.futures.ThreadPoolExecutor(self._threads)
        started: dict[Hashable, concurrent.futures.Future[Any]] = {}

        def start(arguments: tuple[Any, ...]) -> tuple[Step, list[Hashable]]:
            if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
                return self._step, []
            traced = self._step.trace(*arguments)
            if not (self._may_cut and is_worth_cutting(traced)):
                key = object()
                started[key] = threads.submit(traced.lower().compile)  # `jit` keeps the result.
                return self._step, [key]
            step = Piecewise(traced, self._programs)
            for part in step.parts:
                if part.key not in self._programs and part.key not in started:
                    lowered = part.lower(self._sharding)
                    started[part.key] = threads.submit(lowered.compile, self._piece_options)
            return step, [part.key for part in step.parts]

        try:
            for step, keys in list(map(start, calls)):
                done = {key: started[key].result() for key in keys if key in started}
                if step is not self._step:
                    self._programs.update(done)
                yield step
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
