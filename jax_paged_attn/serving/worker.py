"""The thread that steps an engine for callers that are on event loops."""

import asyncio
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from jax_paged_attn.serving.core import Submission
from jax_paged_attn.serving.engine import Engine


class Job:
    """One call. It is made on the caller's event loop, and the worker sends its results there.

    Attributes:
        prepare: Checks and encodes the prompts, which may take too long for an event loop.
        finish: Makes the call's one result. Without it, each output is sent, and then None.
    """

    def __init__(
        self, prepare: Callable[[], Submission], finish: Callable[[Submission], Any] | None
    ) -> None:
        self.prepare, self.finish = prepare, finish
        self.has_left = False
        self._loop, self._queue = asyncio.get_running_loop(), asyncio.Queue[Any]()

    @property
    def is_wanted(self) -> bool:
        return not (self.has_left or self._loop.is_closed())

    def send(self, item: Any) -> None:
        with contextlib.suppress(RuntimeError):  # The event loop has closed.
            self._loop.call_soon_threadsafe(self._queue.put_nowait, item)

    async def receive(self) -> Any:
        item = await self._queue.get()
        if isinstance(item, BaseException):
            raise item
        return item


class Worker:
    """Its thread lives only while there are jobs."""

    def __init__(self, engine: Engine) -> None:
        self._core, self._lock = engine._core, engine._lock
        if not self._core.loop.runner.weights.replicated.is_fully_addressable:
            raise NotImplementedError(
                "AsyncLLM cannot serve an engine on several hosts, which must all make the same "
                "calls between the same steps"
            )
        self._guard = threading.Lock()  # Of the next two.
        self._arrived: list[Job] = []
        self.thread: threading.Thread | None = None

    @contextlib.contextmanager
    def running(self, job: Job) -> Iterator[Job]:
        try:
            with self._guard:
                self._arrived.append(job)
                if self.thread is None:
                    thread = threading.Thread(target=self._work, name="AsyncLLM")
                    thread.start()
                    self.thread = thread
            yield job
        finally:
            job.has_left = True

    def _work(self) -> None:
        started: dict[Job, Submission] = {}
        while True:
            with self._guard:
                arrived, self._arrived = self._arrived, []
                if not (arrived or started):
                    self.thread = None
                    return
            for job in arrived:
                with self._failing([job], started):
                    if job.is_wanted:
                        started[job] = job.prepare()
                        self._lock.run(self._core.start, started[job])
            with self._failing(list(started), started):
                self._lock.run(self._step, started)

    @contextlib.contextmanager
    def _failing(self, jobs: list[Job], started: dict[Job, Submission]) -> Iterator[None]:
        """An exception ends those jobs, and is raised to each of their callers."""
        try:
            yield
        except BaseException as error:  # Whatever it is, or the callers would wait for ever.
            for job in jobs:
                if submission := started.pop(job, None):
                    with contextlib.suppress(Exception):  # It stays queued, for the next call.
                        self._lock.run_soon(functools.partial(self._core.abandon, submission))
                job.send(error)

    def _step(self, started: dict[Job, Submission]) -> None:
        for job in [job for job in started if not job.is_wanted]:
            self._core.abandon(started[job])
            del started[job]
        self._core.advance_for([x for x in started.values() if x.unfinished])
        for job, submission in list(started.items()):
            updated = submission.take_updated() if submission.inbox else []
            if not job.finish:
                for continuation in updated:
                    job.send(continuation.output())
            if not submission.unfinished:
                del started[job]
                with self._failing([job], started):
                    job.send(job.finish(submission) if job.finish else None)
