"""The lock that gives an engine to one thread at a time."""

import collections
import contextlib
import threading
from collections.abc import Callable
from typing import Any, TypeVar

_Result = TypeVar("_Result")


class EngineLock:
    """A lock that a stepping thread cannot keep to itself, and that Ctrl-C cannot leave held."""

    def __init__(self) -> None:
        # A thread waits for the lock with the turnstile held, so the one that has just released
        # the lock cannot take it straight back. Unlike a Lock, an RLock knows its owner.
        self._turnstile, self._lock = threading.RLock(), threading.RLock()
        self._inside: set[int] = set()  # Threads that hold the lock, or are waiting for it.
        self._deferred: collections.deque[Callable[[], None]] = collections.deque()

    def run(self, call: Callable[..., _Result], *args: Any) -> _Result:
        """`call(*args)`, with the lock held."""
        if threading.get_ident() in self._inside:
            raise RuntimeError(
                "the engine was called from inside one of its own calls, as by a signal handler; "
                "set a flag there, and call it afterwards"
            )
        try:
            self._inside.add(threading.get_ident())
            with self._turnstile:
                self._lock.acquire()
            while self._deferred:
                self._deferred[0]()
                self._deferred.popleft()
            result = call(*args)
            self._lock.release()
            self._inside.discard(threading.get_ident())
        except BaseException:
            for lock in self._turnstile, self._lock:
                with contextlib.suppress(RuntimeError):  # This thread did not hold it.
                    lock.release()
            self._inside.discard(threading.get_ident())
            raise
        self._run_deferred()
        return result

    def run_soon(self, call: Callable[[], None]) -> None:
        """Now, or else before the next `run`. It must do no harm if it is run twice.

        This is for a finalizer, which may run in any thread, even in the middle of a `run`.
        """
        self._deferred.append(call)
        self._run_deferred()

    def _run_deferred(self) -> None:
        if self._deferred and not self._inside:
            self.run(lambda: None)
