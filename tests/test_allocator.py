"""`PageAllocator`, against sequences that are plain lists."""

import collections
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_paged_attn as jpa

SIZES = {"num_pages": 11, "page_size": 3, "max_seqs": 5, "max_pages": 4}
MAX_TOKENS = 12

extend = jax.jit(jpa.PageAllocator.extend, static_argnames=("max_tokens", "mode"))
release, fork = jax.jit(jpa.PageAllocator.release), jax.jit(jpa.PageAllocator.fork)


def create(**changes):
    return jpa.PageAllocator.create(**SIZES | changes)


class Machine:
    """An allocator, a pool of unique tokens written as it directs, and what each sequence holds."""

    def __init__(self, **sizes):
        self.pages = pages = create(**sizes)
        self.size = pages.page_size
        self.pool = np.full((pages.num_pages, self.size), -1)
        self.seqs = [[] for _ in range(pages.max_seqs)]
        self.fresh, self.events = itertools.count(), collections.Counter()

    def pages_for(self, tokens):
        return -(-tokens // self.size)

    def extend(self, q_lens):
        rows, free, want = MAX_TOKENS, int(self.pages.num_free_pages), []
        for seq, asked in zip(self.seqs, np.maximum(q_lens, 0).tolist(), strict=True):
            total = self.pages_for(len(seq) + asked)
            new = total - self.pages_for(len(seq))
            lacks = {"rows": asked > rows, "pages": new > free}
            lacks["width"] = total > self.pages.max_pages
            self.events.update(f"no {what}" for what in lacks if lacks[what])
            want.append(0 if any(lacks.values()) else asked)
            rows, free = (rows - asked, free - new) if want[-1] else (rows, free)

        self.pages, batch = extend(self.pages, q_lens, max_tokens=MAX_TOKENS)
        batch = jax.device_get(batch)
        assert np.diff(batch.cu_q_lens).tolist() == want
        np.testing.assert_array_equal(batch.page_table, self.pages.page_table)
        np.testing.assert_array_equal(batch.kv_lens, self.pages.kv_lens)
        assert (batch.slots[sum(want) :] < 0).all()
        for seq, slot in zip(batch.seq_ids[: sum(want)], batch.slots, strict=False):
            self.seqs[seq].append(next(self.fresh))
            self.pool.flat[slot] = self.seqs[seq][-1]

    def release(self, done):
        self.pages = release(self.pages, done)
        self.seqs = [[] if ends else seq for seq, ends in zip(self.seqs, done, strict=True)]

    def fork(self, parents):
        self.pages, src, dst = fork(self.pages, parents)
        src, dst = np.asarray(src), np.asarray(dst)
        assert ((src < 0) == (dst < 0)).all()
        self.pool[dst[dst >= 0]] = self.pool[src[dst >= 0]]
        self.events["copy"] += (dst >= 0).sum()

        parents = [p if 0 <= p < len(parents) else i for i, p in enumerate(parents)]
        self.seqs = [list(self.seqs[p]) for p in parents]
        for i, (seq, kv_len) in enumerate(zip(self.seqs, self.pages.kv_lens.tolist(), strict=True)):
            if kv_len != len(seq):
                assert self.pages.num_free_pages == 0 and parents[i] != i
                del seq[len(seq) // self.size * self.size :]
                self.events["no copy"] += 1

    def check(self):
        pages, holders = jax.device_get(self.pages), collections.defaultdict(list)
        assert pages.kv_lens.tolist() == list(map(len, self.seqs))
        for seq, row in zip(self.seqs, pages.page_table, strict=True):
            held, rest = np.split(row, [self.pages_for(len(seq))])
            assert (held >= 0).all() and (rest == -1).all()
            assert self.pool[held].ravel()[: len(seq)].tolist() == seq
            for column, page in enumerate(held.tolist()):
                holders[page].append(len(seq) >= (column + 1) * self.size)
        assert all(len(is_full) == 1 or all(is_full) for is_full in holders.values())

        # Each page is either held or free, and is free only once.
        free = pages._pools[0].stack[: pages.num_free_pages].tolist()
        assert sorted([*holders, *free]) == list(range(pages.num_pages))
        self.pool[free] = -1

        # A full page is never copied: its last token, which is unique, is in the pool once.
        last = [self.pool[page, -1] for page, is_full in holders.items() if is_full[0]]
        assert len(set(last)) == len(last)
        self.events["shared"] += any(len(is_full) > 1 for is_full in holders.values())


@pytest.mark.every_jax
@pytest.mark.parametrize(
    "sizes",
    [
        {"num_pages": 7},
        {"page_size": 1, "num_pages": 7},
        {"page_size": 4, "num_pages": 6, "max_seqs": 9},
    ],
    ids=["usual", "pages of 1", "crowded"],
)
@pytest.mark.cases(slow="pages of 1|crowded")
def test_no_page_is_leaked_or_double_booked(sizes):
    machine, rng = Machine(**sizes), np.random.default_rng(0)
    seqs = machine.pages.max_seqs
    for _ in range(800):
        some = rng.random(seqs) < rng.random()
        match rng.choice(["extend", "release", "fork"], p=[0.5, 0.2, 0.3]):
            case "extend":
                machine.extend(some * rng.choice([-2, 1, 1, 1, 2, 3, 4, 7, 13, 2**31 - 1], seqs))
            case "release":
                machine.release(some)
            case "fork":
                machine.fork(np.where(some, rng.integers(-1, seqs + 1, seqs), np.arange(seqs)))
        machine.check()
    machine.release(np.ones(seqs, bool))
    assert machine.pages.num_free_pages == machine.pages.num_pages
    copies = {"copy", "no copy"} if machine.size > 1 else set()
    assert set(+machine.events) == {"no rows", "no pages", "no width", "shared"} | copies


def test_a_permutation_copies_nothing_even_in_a_full_pool():
    pages, _ = create(num_pages=5).extend([1, 2, 4, 0, 1], max_tokens=MAX_TOKENS)
    assert pages.num_free_pages == 0
    moved, src, dst = pages.fork([4, 0, 1, 2, 3])
    assert moved.page_table[:, 0].tolist() == [4, 0, 1, 2, -1]
    assert src.tolist() == dst.tolist() == [-1] * 5
    with pytest.raises(ValueError, match="pool of 5 is 1 short"):
        pages.fork([0, 1, 2, 2, 4])


def test_under_jit_a_long_query_does_not_fit_a_decode_batch():
    _, batch = extend(create(), np.array([1, 2, 0, 1, 1]), max_tokens=5, mode="decode")
    assert (batch.q_lens.tolist(), batch.mode) == ([1, 0, 0, 1, 1], "decode")


@pytest.mark.every_jax
def test_a_loop_carries_it_in_jaxs_strictest_modes():
    def step(pages, _):
        pages, batch = pages.extend(jnp.arange(5) % 2, max_tokens=5, mode="decode")
        pages, *_ = pages.fork(jnp.array([1, 1, 2, 3, 4]))
        return pages.release(pages.kv_lens == 4), batch.kv_lens

    with jax.enable_x64(), jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        pages, kv_lens = jax.lax.scan(step, create(), length=6)
    assert kv_lens[:, 1].tolist() == [1, 2, 3, 4, 1, 2]
    assert (pages.kv_lens.tolist(), pages.num_free_pages) == ([2, 2, 0, 2, 0], 8)


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda: create(num_pages=0), "num_pages must be at least 1"),
        (lambda: create(num_pages=2**40), "num_pages must be at most"),
        (lambda: create(max_pages=2**29), "max_pages must be at most"),
        (lambda: create(max_seqs=2**20, max_pages=2**10), "use larger pages"),
        (lambda: create().extend([1], max_tokens=4), "q_lens has 1 entries, but there are 5"),
        (lambda: create().extend([1, -1, 0, 0, 0], max_tokens=4), r"q_lens\[1\] is -1"),
        (lambda: create().extend([1] * 5, max_tokens=0), "max_tokens must be at least 1"),
        (lambda: create().extend([1] * 5, max_tokens=5, mode="prefill"), "mode must be one of"),
        (lambda: create().extend([0, 2, 0, 0, 0], max_tokens=5, mode="decode"), r"q_lens\[1\]"),
        (lambda: create().release([True]), "done has 1 entries"),
        (lambda: create().fork([0, 1]), "parents has 2 entries"),
        (lambda: create().fork([0, 1, 2, 3, 5]), "parents holds 5"),
        (lambda: create().fork([0, 1, 2, 3, -1]), "parents holds -1"),
    ],
)
def test_bad_input_is_refused(call, named):
    with pytest.raises(ValueError, match=named):
        call()
