"""The record of an engine's steps."""

import pytest

from jax_paged_attn.diagnostics import record_steps
from tests.serving.toy import PROMPTS, finish, greedy, make_engine


def test_chunks_decodes_the_queue_and_a_prefix_hit(engine):
    with record_steps(engine) as steps:
        first, second = (engine.add_request(list(range(9)), greedy(n)) for n in (3, 1))
        finish(engine)
    assert [step.requests for step in steps] == [
        ((first, 0, "prefill", 8, 8, 0), (second, 0, "waiting", 0, 0, 0)),
        ((first, 0, "prefill", 1, 9, 0), (second, 0, "prefill", 1, 9, 8)),
        ((first, 0, "decode", 1, 10, 0),),
        ((first, 0, "decode", 1, 11, 0),),
    ]
    assert [step[1:] for step in steps] == [(2, 0, 16), (4, 0, 16), (3, 0, 16), (3, 0, 16)]
    with record_steps(engine) as later:
        engine.generate([[30]], greedy(1))
    assert [step[1:] for step in later] == [(1, 2, 16)]
    assert len(steps) == 4


def test_the_records_add_up_to_the_counters_and_change_no_output(engine):
    prompts, params = PROMPTS[1:4], [greedy(24), greedy(24, n=2), greedy(24)]
    want = engine.generate(prompts, params)
    engine.release_pool()
    before = engine.stats
    with record_steps(engine) as steps:
        got = engine.generate(prompts, params)
    assert [out.token_ids for out in got] == [out.token_ids for out in want]

    records = [record for step in steps for record in step.requests]
    counted = {
        "steps": len(steps),
        "computed_tokens": sum(r.q_len for r in records),
        "prefix_hit_tokens": sum(r.prefix_hit_tokens for r in records),
        "preemptions": sum(r.state == "preempted" for r in records),
    }
    assert all(counted.values())
    assert counted == {n: getattr(engine.stats, n) - getattr(before, n) for n in counted}
    assert {r[:2] for r in records} == {(out.request_id, out.index) for out in got}
    assert all(r.q_len == 1 for r in records if r.state == "decode")


def test_a_decode_with_drafts_is_no_prefill(model):
    engine = make_engine(model, num_speculative_tokens=2, max_num_batched_tokens=16)
    with record_steps(engine) as steps:
        engine.generate([[3, 4] * 4], greedy(40))
    first, *rest = (step.requests[0] for step in steps)
    assert first.state == "prefill"
    assert {r.state for r in rest} == {"decode"}
    assert max(r.q_len for r in rest) > 1


def test_an_exception_ends_the_recording(engine):
    with pytest.raises(ValueError, match="empty"), record_steps(engine) as steps:
        engine.add_request([])
    engine.generate([[1]], greedy(1))
    assert steps == []


def test_only_an_engine_is_recorded(model):
    with pytest.raises(TypeError, match="must be an Engine"), record_steps(model):
        pass
