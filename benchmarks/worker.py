"""Running cases in a child process, so that a hang or a crash loses only one of them."""

import multiprocessing
import os
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any


class Worker:
    """One child serves case after case, and is replaced when a case fails.

    The parent never starts a device, since a TPU serves one process at a time.
    """

    def __init__(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds
        self._child: Any = None
        # Peers in torch share the GPU's memory with jax.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def run(self, limit: float, case: Callable[..., dict[str, Any]], *args: Any) -> dict[str, Any]:
        """The case's result, or a `status` and a `note` that say why there is none."""
        limit = min(limit, self.seconds_left)
        if limit <= 0:
            return {"status": "not run", "note": "the run's time was used up"}
        if self._child is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, far_end = context.Pipe()
            self._child = context.Process(target=_serve, args=(far_end,), daemon=True)
            self._child.start()
            far_end.close()
        try:
            self._pipe.send((case, args))
            result = {"status": "timeout", "note": f"no result in {limit:.0f} s"}
            if self._pipe.poll(limit):
                result = self._pipe.recv()
        except (EOFError, ConnectionError):
            result = {"status": "error", "note": "the process died"}
        if result["status"] in ("timeout", "error"):  # A failed kernel can spoil its context.
            self.close()
        return result

    def close(self) -> None:
        if self._child is not None:
            self._child.kill()
            self._child.join()
            self._child = None


def _serve(pipe: Connection) -> None:
    while True:
        case, args = pipe.recv()
        try:
            pipe.send(case(*args))
        except Exception as error:
            note = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
            pipe.send({"status": "error", "note": note, "log": traceback.format_exc()})
