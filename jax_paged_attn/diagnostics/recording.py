"""What an engine ran in each step."""

import contextlib
from collections.abc import Iterator
from typing import Literal, NamedTuple

from jax_paged_attn.serving.engine import Engine
from jax_paged_attn.serving.scheduling.output import SchedulerOutput
from jax_paged_attn.serving.scheduling.scheduler import Scheduler


class RequestRecord(NamedTuple):
    """One continuation's part in a step. Recomputation after a preemption is a prefill."""

    request_id: int
    continuation: int  # Which of the request's `n`.
    state: Literal["prefill", "decode", "waiting", "preempted"]
    q_len: int = 0  # Drafts included.
    kv_len: int = 0
    prefix_hit_tokens: int = 0  # Tokens reused from a prefix, in the step that admits it.


class StepRecord(NamedTuple):
    """One batch, and the pool while it ran."""

    requests: tuple[RequestRecord, ...]  # Those in the batch, in order, then those waiting.
    used_pages: int
    cached_pages: int  # Free, but still holding a prefix.
    num_pages: int


@contextlib.contextmanager
def record_steps(engine: Engine) -> Iterator[list[StepRecord]]:
    """Gives a list that gains a record for each step that `engine` launches within the block.

    It sees `step`, `generate` and `stream` alike, changes no output and waits for no device.
    """
    if not isinstance(engine, Engine):
        raise TypeError(
            f"engine must be an Engine, such as an LLM's .engine; got {type(engine).__name__}"
        )
    steps: list[StepRecord] = []

    def watch(scheduled: SchedulerOutput, scheduler: Scheduler) -> None:
        pool, pages = scheduler.kv_manager.pool, scheduler.limits.num_pages
        requests = (*_running(scheduled), *_queued(scheduled, scheduler))
        steps.append(StepRecord(requests, pages - pool.num_free, pool.num_evictable, pages))

    engine._loop.watchers.append(watch)
    try:
        yield steps
    finally:
        engine._loop.watchers.remove(watch)


def _running(scheduled: SchedulerOutput) -> Iterator[RequestRecord]:
    for i, (continuation, kv_len) in enumerate(
        zip(scheduled.continuations, scheduled.kv_lens, strict=True)
    ):
        q_len = scheduled.q_lens.get(i, 1)
        start = kv_len - q_len
        # Not by q_len: a prompt's last chunk may be one token, and a decode may carry drafts.
        decodes = start >= max(continuation.prompt_len, len(continuation.tokens) - 1)
        yield RequestRecord(
            continuation.request_id,
            continuation.index,
            "decode" if decodes else "prefill",
            q_len,
            kv_len,
            start if i in scheduled.admitted else 0,
        )


def _queued(scheduled: SchedulerOutput, scheduler: Scheduler) -> Iterator[RequestRecord]:
    for continuation in scheduler.waiting:
        preempted = continuation in scheduled.preempted
        yield RequestRecord(
            continuation.request_id, continuation.index, "preempted" if preempted else "waiting"
        )
