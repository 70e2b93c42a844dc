"""A stateful property test of the pool and the scheduler, with no device.

A stand-in runs each plan. In each slot it stores the whole text that led there, and its next token
is a hash of that text, so a wrong page cannot go unnoticed.
"""

import collections
import random
import zlib

import pytest

import jax_paged_attn as jpa
from jax_paged_attn.serving.config.limits import Limits
from jax_paged_attn.serving.scheduling.generation import Generation
from jax_paged_attn.serving.scheduling.scheduler import Scheduler

STOP = 3


def next_token(text, index):
    """Mostly 0 to 2, so that drafts are often right."""
    roll = zlib.crc32(repr((text, index)).encode()) % 40
    return STOP if roll == 0 else roll % 3


def solo_run(generation):
    tokens = generation.tokens[: generation.prompt_len]
    while len(tokens) < generation.max_len and tokens[-1] != STOP:
        tokens.append(next_token((generation.params.cache_salt, *tokens), generation.index))
    return tokens


class Machine:
    def __init__(self, rng, window, drafts):
        self.rng, size = rng, rng.choice([1, 3, 4])
        limits = Limits(
            num_pages=-(-rng.choice([12, 24] if window else [40, 60]) // size),
            page_size=size,
            max_seqs=rng.randint(2, 6),
            max_tokens=rng.choice([3, 9, 40]),
            max_len=40,
            window=window,
            max_drafts=drafts,
        )
        self.limits, self.stats = limits, jpa.EngineStats()
        self.table = {}  # The device's.
        self.scheduler = Scheduler(
            limits, self.stats, prefix_caching=rng.random() < 0.8, can_copy=rng.random() < 0.8
        )
        self.slots, self.draws, self.flight, self.generations = {}, [], None, []
        self.caught_up = set()
        self.stems = [[rng.randrange(3) for _ in range(20)] for _ in range(2)]

    def add(self):
        rng, siblings = self.rng, []
        prompt = rng.choice(self.stems)[: rng.randint(0, 20)]
        prompt += [rng.randrange(3) for _ in range(rng.randint(1, 5))]
        params = jpa.SamplingParams(cache_salt=rng.choice([None, None, "salt"]))
        max_len = min(len(prompt) + rng.randint(1, 25), self.limits.max_len)
        for index in range(rng.choice([1, 1, 3])):
            generation = Generation(0, list(prompt), len(prompt), max_len, params, index=index)
            generation.stop_ids, generation.siblings = {STOP}, siblings
            siblings.append(generation)
            self.scheduler.add(generation)
        self.generations += siblings

    def abort(self):
        if live := [g for g in self.generations if not g.finish_reason]:
            victim = self.rng.choice(live)
            victim.finish_reason = "abort"
            self.scheduler.remove(victim)

    def step(self):
        flight, self.flight = self.flight or self.launch(), None
        if not self.limits.max_drafts and self.rng.random() < 0.7:
            self.check_books()
            self.flight = self.launch()
        if flight:
            plan, draws = flight
            self.scheduler.commit(plan, draws, [0.0] * len(draws), [0.0] * len(draws))

    def launch(self):
        scheduler, limits = self.scheduler, self.limits
        decoding = [g for g in scheduler.running if g in self.caught_up]
        plan = scheduler.schedule()
        self.table |= {(seat, i): page for seat, i, page in scheduler.tables.take_edits()}
        if not plan.tokens:
            assert not scheduler.running and not scheduler.waiting
            return None
        assert len(plan.tokens) <= limits.max_tokens and len(plan.generations) <= limits.max_seqs
        assert {g for g in decoding if g in scheduler.running} <= set(plan.generations)
        assert [scheduler.running[g].seat for g in plan.generations] == list(plan.seats)
        self.caught_up = set(plan.generations) - plan.partway
        offsets = range(limits.page_size)
        self.slots |= {(b, i): self.slots.get((a, i)) for a, b in plan.copies for i in offsets}
        tokens = iter(t if t >= 0 else self.draws[~t] for t in plan.tokens)
        texts = [self.write(plan, i, tokens) for i in range(len(plan.generations))]
        self.draws = [draw for i, text in enumerate(texts) for draw in self.read(plan, i, text)]
        return plan, self.draws

    def slot(self, seat, position):
        column, offset = divmod(position, self.limits.page_size)
        return self.table[seat, column], offset

    def write(self, plan, i, tokens):
        generation, seat, stop = plan.generations[i], plan.seats[i], plan.kv_lens[i]
        start = stop - plan.q_lens.get(i, 1)
        text, size = (
            (generation.params.cache_salt, *generation.tokens[:start]),
            self.limits.page_size,
        )
        for position in range(start, stop):
            text += (next(tokens),)
            page, offset = self.slot(seat, position)
            # Others may already hold a page that this very step fills for the first time.
            fills_it = position // size < stop // size and position // size >= start // size
            assert self.scheduler.tables.pool.holders[page] == 1 or fills_it
            self.slots[page, offset] = text
        return text

    def read(self, plan, i, text):
        seat, stop, window = (
            plan.seats[i],
            plan.kv_lens[i],
            self.limits.window or self.limits.max_len,
        )
        start = stop - plan.q_lens.get(i, 1)
        for position in range(max(start - window + 1, 0), stop):
            assert self.slots[self.slot(seat, position)] == text[: position + 2]
        ends = range(len(text) - len(plan.drafts.get(plan.generations[i], ())), len(text) + 1)
        return [next_token(text[:end], plan.generations[i].index) for end in ends]

    def check_books(self):
        scheduler, tables = self.scheduler, self.scheduler.tables
        places = scheduler.running.values()
        held = collections.Counter(page for place in places for page in place.pages if page >= 0)
        assert tables.pool.holders == [held[page] for page in range(self.limits.num_pages)]
        assert tables.pool.num_free == self.limits.num_pages - len(held)
        seats = [place.seat for place in places] + tables.free_seats
        assert sorted(seats) == list(range(self.limits.max_seqs))
        assert not scheduler.running.keys() & scheduler.waiting.keys()
        assert not any(g.finish_reason for g in (*scheduler.running, *scheduler.waiting))

    def run(self):
        for act in self.rng.choices([self.add, self.abort, self.step], [4, 1, 25], k=300):
            act()
            self.check_books()
        for _ in range(5000):
            if all(generation.finish_reason for generation in self.generations):
                break
            self.step()
        assert self.scheduler.tables.pool.num_free == self.limits.num_pages
        for generation in self.generations:
            most = len(generation.tokens) if generation.finish_reason == "abort" else None
            assert generation.tokens == solo_run(generation)[:most]


@pytest.mark.parametrize("drafts", [0, 3])
@pytest.mark.parametrize("window", [None, 1, 6])
def test_the_pool_and_the_scheduler_keep_their_invariants(window, drafts):
    machines = [Machine(random.Random(seed), window, drafts) for seed in range(10)]
    for machine in machines:
        machine.run()
    exercised = ["prefix_hit_tokens", "copied_pages", *["accepted_draft_tokens"] * bool(drafts)]
    for counter in exercised + ["preemptions"] * (window != 1):
        assert sum(getattr(machine.stats, counter) for machine in machines), counter
