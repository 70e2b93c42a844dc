"""`AsyncLLM`: many callers on one engine, some of which leave."""

import asyncio
import contextlib
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import jax_paged_attn as jpa
from tests.serving.test_threads import PATIENCE, REQUESTS, tokens
from tests.serving.toy import PROMPTS, greedy


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, PATIENCE))


def settle(served):
    if thread := served._worker.thread:
        thread.join(PATIENCE)
    assert served._worker.thread is None


@pytest.fixture
def served(engine):
    """The `engine` fixture then checks that no request and no page is left."""
    served = jpa.AsyncLLM(engine)
    yield served
    settle(served)


async def ask(served, index, streams):
    prompt, params = REQUESTS[index]
    if not streams:
        return tokens(await served.generate([prompt], params))
    return tokens([out async for out in served.stream([prompt], params) if out.finish_reason])


def test_100_callers_get_their_solo_outputs_while_some_are_cancelled(served, engine, monkeypatch):
    solo = [tokens(engine.generate([prompt], params)) for prompt, params in REQUESTS]
    rng = random.Random(0)
    asked = [rng.randrange(len(REQUESTS)) for _ in range(100)]
    sizes, cancelled_while_running = [], set()

    async def main():
        loop = asyncio.get_running_loop()
        tasks = [asyncio.create_task(ask(served, i, rng.random() < 0.5)) for i in asked]
        first_id = engine._core._processor.next_id

        def cancel_some(scheduled, _):
            sizes.append(len({c.request_id for c in scheduled.continuations}))
            if rng.random() < 0.1:
                victim = rng.choice(scheduled.continuations).request_id - first_id
                cancelled_while_running.add(victim)
                loop.call_soon_threadsafe(tasks[victim].cancel)
            if rng.random() < 0.1:  # It may be waiting, running or done.
                loop.call_soon_threadsafe(rng.choice(tasks).cancel)

        monkeypatch.setattr(engine._loop, "watchers", [cancel_some])
        return await asyncio.gather(*tasks, return_exceptions=True)

    results = run(main())
    cancelled = {i for i, x in enumerate(results) if isinstance(x, asyncio.CancelledError)}
    for i in set(range(100)) - cancelled:
        assert results[i] == solo[asked[i]]
    assert cancelled & cancelled_while_running and 10 < len(cancelled) < 90
    assert max(sizes) == 3  # They shared batches.


@pytest.mark.parametrize("how", ["cancel", "close", "close the loop"])
def test_a_caller_that_leaves_costs_no_further_step(served, engine, how, monkeypatch):
    has_left, steps = threading.Event(), []

    def hold_the_fourth(*_):
        steps.append(None)
        assert len(steps) < 4 or has_left.wait(PATIENCE)

    monkeypatch.setattr(engine._loop, "watchers", [hold_the_fourth])
    stream = served.stream([[1]], greedy(50))

    async def main():
        if how == "cancel":
            task = asyncio.create_task(served.generate([[1]], greedy(50)))
            while not steps:
                await asyncio.sleep(0.001)
            task.cancel()
            await asyncio.wait([task])
        else:
            await anext(stream)
        if how == "close":
            await stream.aclose()

    with contextlib.closing(asyncio.new_event_loop()) as loop:
        loop.run_until_complete(main())
    has_left.set()
    settle(served)
    assert len(steps) <= 4


def test_loops_on_several_threads_and_direct_calls_share_it(served, engine):
    def work(index):
        async def both():
            return await asyncio.gather(ask(served, index, True), ask(served, index, False))

        prompt, params = REQUESTS[index]
        assert run(both()) == [tokens(engine.generate([prompt], params))] * 2

    with ThreadPoolExecutor(4) as pool:
        assert len(list(pool.map(work, range(8), timeout=PATIENCE))) == 8


def test_bad_input_fails_only_its_own_call(served, engine):
    async def main():
        calls = [[PROMPTS[1]], [[1], [1000]], []]
        calls = [served.generate(prompts, greedy()) for prompts in calls]
        return await asyncio.gather(*calls, served.chat([]), return_exceptions=True)

    good, bad, empty, chat = run(main())
    assert tokens(good) == tokens(engine.generate([PROMPTS[1]], greedy())) and empty == []
    assert isinstance(bad, ValueError) and "prompts[1] holds 1000" in str(bad)
    assert isinstance(chat, TypeError) and "chat needs an LLM" in str(chat)


def test_a_failed_step_reaches_its_callers_and_the_next_call_works(served, engine, monkeypatch):
    async def main():
        calls = ask(served, 0, False), ask(served, 2, True)
        return await asyncio.gather(*calls, return_exceptions=True)

    with monkeypatch.context() as patch:
        patch.setattr(engine._loop, "watchers", [lambda *_: 1 / 0])
        assert [type(x) for x in run(main())] == [ZeroDivisionError] * 2
    assert run(main()) == [tokens(engine.generate([p], x)) for p, x in REQUESTS[0:3:2]]


def test_text_and_chat_are_the_llms(llm):
    served, options = jpa.AsyncLLM(llm), {"seed": 0, "max_tokens": 5, "ignore_eos": True}
    messages = [{"role": "w3", "content": "w5"}]

    async def joined(stream):
        return "".join([out.new_text async for out in stream])

    async def main():
        (text,), (reply,), *streamed = await asyncio.gather(
            served.generate("w3 w4", **options),
            served.chat(messages, thinking=True, **options),
            joined(served.stream("w3 w4", **options)),
            joined(served.stream_chat(messages, thinking=True, **options)),
        )
        return [text.text, reply.text, *streamed]

    want = llm.generate("w3 w4", **options) + llm.chat(messages, thinking=True, **options)
    assert run(main()) == [out.text for out in want] * 2
