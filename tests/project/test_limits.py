"""A size past its limit is refused at once, before any memory is taken."""

import inspect
import re
import tracemalloc
import types

import jax
import numpy as np
import psutil
import pytest

import jax_paged_attn as jpa
from jax_paged_attn.common import limits
from tests import ROOT
from tests.support.public_calls import X, batch, each_group

HUGE = 2**40  # Far past any memory, so that a missing check fails the test and not the machine.
# These take no memory, and a huge one means no bound.
UNBOUNDED = {"sliding_window", "seed", "request_id"}
UNBOUNDED_IN_SAMPLING = {"top_k", "max_tokens"}


def create(q_len=1, kv_len=1, **sizes):
    return jpa.Batch.create([q_len], [kv_len], [[0]], **{"page_size": 16} | sizes)


def cache(**sizes):
    least = dict.fromkeys(["num_pages", "page_size", "num_kv_heads", "head_dim"], 1)
    return jpa.KVCache.create(**least | sizes)


def endless(*shape, dtype=np.int32):
    return np.broadcast_to(np.zeros((), dtype), shape)


PAST_A_LIMIT = {
    "max_tokens must be at most 16777216": lambda: create(max_tokens=2**31),
    "max_seqs must be at most 1048576": lambda: create(max_seqs=2**20 + 1),
    "max_pages must be at most": lambda: create(max_pages=2**31),
    "rows span 2147483648 tokens": lambda: create(max_pages=2**27),
    "max_seqs=1048576 by max_pages=1024": lambda: create(max_seqs=2**20, max_pages=2**10),
    "q_lens add up to 1073741824": lambda: create(2**30, 2**30, page_size=2**30),
    "q_lens add up to 4294967296": lambda: jpa.Batch.unpaged([2**30] * 4),
    "valid has 33554432 entries": lambda: jpa.Batch.from_padded(endless(2, 2**24, dtype=bool)),
    "q_lens has 2097152 entries": lambda: jpa.Batch.unpaged(endless(2**21)),
    "max_seqs=1 by max_pages=536870912": lambda: jpa.Batch.from_arrays(
        [0, 1], [1], endless(1, 2**29), page_size=1, max_tokens=1
    ),
    r"positions\[0\] is 4294967296": lambda: create(positions=[2**32]),
    "fewer than 2147483647 tokens": lambda: cache(num_pages=2**16, num_layers=2**15),
}


@pytest.mark.parametrize("message", PAST_A_LIMIT)
def test_a_size_past_its_limit_is_refused_without_allocating(message):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            PAST_A_LIMIT[message]()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 << 20


@each_group
def test_every_integer_argument_has_a_limit(group):
    faults = []
    for row, call in group().items():
        samples = row.startswith(("SamplingParams", "LLM.", "AsyncLLM."))
        free = UNBOUNDED | (UNBOUNDED_IN_SAMPLING if samples else set())
        for name, parameter in call.parameters.items():
            annotation = inspect.formatannotation(parameter.annotation).strip("'")
            if annotation not in ("int", "int | None") or name in free:
                continue
            try:
                call(**{name: HUGE})
                faults.append(f"{row}({name}={HUGE}) is accepted")
            except Exception as error:
                if not isinstance(error, ValueError) or name not in str(error):
                    faults.append(f"{row}({name}={HUGE}) raises {error!r:.200}")
    assert not faults, "\n".join(faults)


def test_a_plot_too_large_to_draw_is_refused():
    pytest.importorskip("matplotlib", reason="plots need the `plots` extra")
    with pytest.raises(ValueError, match="at most 134217728 weights"):
        jpa.diagnostics.plot_mask(jpa.Batch.unpaged([2**14]))
    long = jpa.Batch.create([1], [2**19], np.arange(2**19)[None], page_size=1)
    with pytest.raises(ValueError, match="at most 262144"):
        jpa.diagnostics.plot_page_table(long)


def test_the_largest_sizes_are_taken():
    def largest(lengths, table):
        cu_q_lens = jax.numpy.pad(lengths, (1, 0))
        made = jpa.Batch.from_arrays(cu_q_lens, lengths, table, page_size=2**22, max_tokens=2**24)
        return made, cache(num_pages=2**31 - 2), cache(num_layers=2**16, head_dim=2**16)

    shapes = (jax.ShapeDtypeStruct(shape, np.int32) for shape in [(2**20,), (2**20, 2**8)])
    made, long, deep = jax.eval_shape(largest, *shapes)
    assert (made.max_tokens, made.max_seqs, made.page_table.size) == (2**24, 2**20, 2**28)
    assert (long.num_pages, deep.num_layers) == (2**31 - 2, 2**16)


def keys():
    return jpa.LatentCache.create(num_pages=1, page_size=4, latent_dim=8, rope_dim=0)


LARGER_THAN_A_MEGABYTE = {
    "a cache of num_pages=4096": lambda: cache(num_pages=4096),
    "a mask of max_kv_len=1048576": lambda: jpa.masks.draft_tree(batch(), [-1, 0], 2**20),
    "indices of top_k=1048576": lambda: jpa.lightning_index(
        X, X[..., 0], keys(), batch(), top_k=2**20
    ),
    r"weights of shape \[2, 2, 131072\]": lambda: jpa.attention_weights(
        X, cache(head_dim=8), jpa.Batch.create([2], [2], [[0, 0]], page_size=1, max_pages=2**17)
    ),
}


@pytest.mark.parametrize("message", LARGER_THAN_A_MEGABYTE)
def test_an_array_larger_than_the_hosts_memory_is_refused(message, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(total=1 << 20))
    with jax.default_device(jax.devices("cpu")[0]), pytest.raises(ValueError, match=message):
        LARGER_THAN_A_MEGABYTE[message]()


def test_the_docs_state_the_limits():
    page = (ROOT / "docs/concepts.md").read_text()
    digits = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹", "0123456789")
    rows = re.findall(r"^\| .* \| 2([⁰¹²³⁴-⁹]+)(?: each)? \|$", page, re.M)
    stated = {value for name, value in vars(limits).items() if name.startswith("MAX_")}
    assert {2 ** int(power.translate(digits)) for power in rows} == stated
