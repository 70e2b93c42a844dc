"""A stateful property test of the pool and the scheduler, with no device.

A stand-in runs each step. In each slot it stores the whole text that led there, and its next token
is a hash of that text, so a wrong page cannot go unnoticed. A state is such a text too.
"""

import collections
import random
import zlib

import pytest

import jax_paged_attn as jpa
from jax_paged_attn.serving.config.limits import HostLimits, Limits, Pool
from jax_paged_attn.serving.scheduling.continuation import Continuation
from jax_paged_attn.serving.scheduling.scheduler import Scheduler

STOP = 3


def next_token(text, index):
    """Mostly 0 to 2, so that drafts are often right."""
    roll = zlib.crc32(repr((text, index)).encode()) % 40
    return STOP if roll == 0 else roll % 3


def solo_run(continuation):
    tokens = continuation.tokens[: continuation.prompt_len]
    while len(tokens) < continuation.max_len and tokens[-1] != STOP:
        tokens.append(next_token((continuation.params.cache_salt, *tokens), continuation.index))
    return tokens


class Machine:
    def __init__(self, rng, windows, drafts, states, host):
        self.rng, size = rng, rng.choice([1, 3, 4])

        def pool(window):
            pages = -(-rng.choice([12, 24] if window else [40, 60]) // size)
            return Pool(window=window, span=window, num_pages=pages, page_size=size)

        limits = Limits(
            pools=tuple(map(pool, windows)),
            host=host and HostLimits(nbytes=host, page_bytes=(1, 2, 1, 3)),
            page_size=size,
            max_seqs=rng.randint(2, 6),
            max_tokens=rng.choice([3, 9, 40]),
            max_len=40,
            num_states=rng.choice([1, 3, 8, 30]) if states else 0,
            max_drafts=drafts,
        )
        self.limits, self.stats = limits, jpa.EngineStats()
        self.table, self.states = {}, {}  # The device's.
        self.scheduler = Scheduler(
            limits, self.stats, prefix_caching=rng.random() < 0.8, can_copy=rng.random() < 0.8
        )
        self.slots, self.draws, self.pending, self.continuations = {}, [], None, []
        self.caught_up = set()
        self.stems = [[rng.randrange(3) for _ in range(20)] for _ in range(2)]

    def add(self):
        rng, siblings = self.rng, []
        prompt = rng.choice(self.stems)[: rng.randint(0, 20)]
        prompt += [rng.randrange(3) for _ in range(rng.randint(1, 5))]
        params = jpa.SamplingParams(cache_salt=rng.choice([None, None, "salt"]))
        max_len = min(len(prompt) + rng.randint(1, 25), self.limits.max_len)
        for index in range(rng.choice([1, 1, 3])):
            continuation = Continuation(0, list(prompt), len(prompt), max_len, params, index=index)
            continuation.stop_ids, continuation.siblings = {STOP}, siblings
            siblings.append(continuation)
            self.scheduler.add(continuation)
        self.continuations += siblings

    def abort(self):
        if live := [c for c in self.continuations if not c.finish_reason]:
            victim = self.rng.choice(live)
            victim.finish_reason = "abort"
            self.scheduler.remove(victim)

    def step(self):
        pending, self.pending = self.pending or self.launch(), None
        if not self.limits.max_drafts and self.rng.random() < 0.7:
            self.check_books()
            self.pending = self.launch()
        if pending:
            scheduled, draws = pending
            self.scheduler.commit(scheduled, draws, [0.0] * len(draws), [0.0] * len(draws))

    def launch(self):
        scheduler, limits = self.scheduler, self.limits
        decoding = [c for c in scheduler.running if c in self.caught_up]
        scheduled = scheduler.schedule()
        self.table |= {(row, i): page for row, i, page in scheduler.kv_manager.take_edits()}
        if not scheduled.tokens:
            assert not scheduler.running and not scheduler.waiting
            return None
        assert (
            len(scheduled.tokens) <= limits.max_tokens
            and len(scheduled.continuations) <= limits.max_seqs
        )
        assert {c for c in decoding if c in scheduler.running} <= set(scheduled.continuations)
        assert [scheduler.running[c].request_slot for c in scheduled.continuations] == list(
            scheduled.request_slots
        )
        self.caught_up = set(scheduled.continuations) - scheduled.partial_prefills
        offsets = range(limits.page_size)
        self.transfer(scheduled)
        self.slots |= {
            (pool, b, i): self.slots.get((pool, a, i))
            for pool, copies in scheduled.copies.items()
            for a, b in copies
            for i in offsets
        }
        tokens = iter(t if t >= 0 else self.draws[~t] for t in scheduled.tokens)
        texts = [self.write(scheduled, i, tokens) for i in range(len(scheduled.continuations))]
        self.draws = [
            draw for i, text in enumerate(texts) for draw in self.read(scheduled, i, text)
        ]
        if limits.num_states:
            self.advance_states(scheduled, texts)
        self.poison()
        return scheduled, self.draws

    def transfer(self, scheduled):
        def places(kind, page):
            if kind == len(self.limits.pools):
                return self.states, [page]
            return self.slots, [(kind, page, i) for i in range(self.limits.page_size)]

        for kind, page, host_page in scheduled.saves:
            memory, keys = places(kind, page)
            host_page.arrays = [memory[key] for key in keys]
        for kind, page, host_page in scheduled.loads:
            memory, keys = places(kind, page)
            memory.update(zip(keys, host_page.arrays, strict=True))
        if host := self.scheduler.kv_manager.host:
            held = sum(self.limits.host.page_bytes[kind] for kind, _ in host._pages)
            assert held == host.nbytes <= self.limits.host.nbytes

    def advance_states(self, scheduled, texts):
        rows, sources = scheduled.state_rows.tolist()
        for i, (source, text) in enumerate(zip(sources, texts, strict=True)):
            if start := scheduled.kv_lens[i] - scheduled.q_lens.get(i, 1):
                assert self.states[source] == text[: start + 1]
        assert len(set(rows)) == len(rows)
        self.states |= zip(rows, texts, strict=True)

    def poison(self):
        manager = self.scheduler.kv_manager
        for pool, table in enumerate(manager.tables):
            for page in table.pool._unused:
                self.slots |= {(pool, page, i): None for i in range(self.limits.page_size)}
        if manager.states:
            self.states |= dict.fromkeys(manager.states.pool._unused)

    def slot(self, pool, request_slot, position):
        column, offset = divmod(position, self.limits.page_size)
        return pool, self.table[pool * self.limits.max_seqs + request_slot, column], offset

    def write(self, scheduled, i, tokens):
        continuation, request_slot, stop = (
            scheduled.continuations[i],
            scheduled.request_slots[i],
            scheduled.kv_lens[i],
        )
        start = stop - scheduled.q_lens.get(i, 1)
        text, size = (
            (continuation.params.cache_salt, *continuation.tokens[:start]),
            self.limits.page_size,
        )
        for position in range(start, stop):
            text += (next(tokens),)
            # Others may already hold a page that this very step fills for the first time.
            fills_it = position // size < stop // size and position // size >= start // size
            for pool, table in enumerate(self.scheduler.kv_manager.tables):
                slot = self.slot(pool, request_slot, position)
                assert table.pool.ref_counts[slot[1]] == 1 or fills_it
                self.slots[slot] = text
        return text

    def read(self, scheduled, i, text):
        request_slot, stop = scheduled.request_slots[i], scheduled.kv_lens[i]
        start = stop - scheduled.q_lens.get(i, 1)
        for pool, sizes in enumerate(self.limits.pools):
            for position in range(max(start - (sizes.window or stop) + 1, 0), stop):
                assert self.slots[self.slot(pool, request_slot, position)] == text[: position + 2]
        ends = range(
            len(text) - len(scheduled.drafts.get(scheduled.continuations[i], ())), len(text) + 1
        )
        return [next_token(text[:end], scheduled.continuations[i].index) for end in ends]

    def check_books(self):
        scheduler, tables = self.scheduler, self.scheduler.kv_manager
        allocations = scheduler.running.values()
        holders = [
            (x.pool, [p for pages in x.pages.values() for p in pages]) for x in tables.tables
        ]
        if states := tables.states:
            holders.append((states.pool, [states._rows[0, a.request_slot] for a in allocations]))
        for pool, pages in holders:
            held = collections.Counter(page for page in pages if page >= 0)
            assert pool.ref_counts == [held[page] for page in range(len(pool.ref_counts))]
            assert sorted([*held, *pool._unused, *pool._evictable]) == [
                *range(len(pool.ref_counts))
            ]
            assert pool.num_free == len(pool.ref_counts) - len(held)
        request_slots = [
            allocation.request_slot for allocation in allocations
        ] + tables.free_request_slots
        assert sorted(request_slots) == list(range(self.limits.max_seqs))
        assert not scheduler.running.keys() & scheduler.waiting.keys()
        assert not any(c.finish_reason for c in (*scheduler.running, *scheduler.waiting))

    def run(self):
        for act in self.rng.choices([self.add, self.abort, self.step], [4, 1, 25], k=300):
            act()
            self.check_books()
        for _ in range(5000):
            if all(continuation.finish_reason for continuation in self.continuations):
                break
            self.step()
        assert not any(any(kind.pool.ref_counts) for kind in self.scheduler.kv_manager.kinds)
        for continuation in self.continuations:
            most = len(continuation.tokens) if continuation.finish_reason == "abort" else None
            assert continuation.tokens == solo_run(continuation)[:most]


@pytest.mark.parametrize("extra", ["plain", "drafts", "states"])
@pytest.mark.parametrize("windows", [(None,), (1,), (6,), (None, 6, 2)], ids=str)
@pytest.mark.parametrize("seeds", [4, pytest.param(100, marks=pytest.mark.exhaustive)])
def test_the_pool_and_the_scheduler_keep_their_invariants(windows, extra, seeds):
    drafts, states = 3 * (extra == "drafts"), extra == "states"
    machines = [
        Machine(random.Random(seed), windows, drafts, states, host=(None, 12, 999)[seed % 3])
        for seed in range(seeds)
    ]
    for machine in machines:
        machine.run()
    exercised = ["prefix_hit_tokens", *["accepted_draft_tokens"] * bool(drafts)]
    exercised += ["preemptions", "restored_pages"] * (1 not in windows)
    for counter in exercised + ["copied_pages"] * (not states):
        assert sum(getattr(machine.stats, counter) for machine in machines), counter
