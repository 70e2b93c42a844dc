"""What an engine ran in each step."""

import contextlib
from collections.abc import Iterator
from typing import Literal, NamedTuple

from jax_paged_attn.serving.engine import Engine
from jax_paged_attn.serving.scheduling.plan import Plan
from jax_paged_attn.serving.scheduling.scheduler import Scheduler


class RequestRecord(NamedTuple):
    """One continuation's part in a step. Recomputation after a preemption is a prefill."""

    request_id: int
    continuation: int  # Which of the request's `n`.
    state: Literal["prefill", "decode", "waiting", "preempted"]
    q_len: int = 0  # Drafts included.
    kv_len: int = 0
    prefix_hit_tokens: int = 0  # Those that it did not compute, in a step that starts it.


class StepRecord(NamedTuple):
    """One batch, and the pool while it ran."""

    requests: tuple[RequestRecord, ...]  # The batch's in its order, and then the queue's.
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

    def watch(plan: Plan, scheduler: Scheduler) -> None:
        pool, pages = scheduler.tables.pool, scheduler.limits.num_pages
        requests = (*_running(plan), *_queued(plan, scheduler))
        steps.append(StepRecord(requests, pages - pool.num_free, pool.num_idle, pages))

    engine._loop.watchers.append(watch)
    try:
        yield steps
    finally:
        engine._loop.watchers.remove(watch)


def _running(plan: Plan) -> Iterator[RequestRecord]:
    for i, (generation, kv_len) in enumerate(zip(plan.generations, plan.kv_lens, strict=True)):
        q_len = plan.q_lens.get(i, 1)
        start = kv_len - q_len
        # Not by q_len: a prompt's last chunk may be one token, and a decode may carry drafts.
        decodes = start >= max(generation.prompt_len, len(generation.tokens) - 1)
        yield RequestRecord(
            generation.request_id,
            generation.index,
            "decode" if decodes else "prefill",
            q_len,
            kv_len,
            start if i in plan.admitted else 0,
        )


def _queued(plan: Plan, scheduler: Scheduler) -> Iterator[RequestRecord]:
    for generation in scheduler.waiting:
        preempted = generation in plan.preempted
        yield RequestRecord(
            generation.request_id, generation.index, "preempted" if preempted else "waiting"
        )
