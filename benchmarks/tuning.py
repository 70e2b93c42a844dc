"""The short sweep that gives JAX's TPU kernel its best block sizes for a workload."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from benchmarks.workloads import Workload

Blocks = dict[str, int]
Result = dict[str, Any]

# Block sizes as (queries, keys), the likeliest winner first. JAX's kernel scores a whole block of
# queries for each sequence in the block, so decode and drafts want few queries.
_DECODE = (8, 1024), (8, 2048), (8, 512)
_PREFILL = (32, 1024), (64, 1024), (128, 512)
_MIXED = (32, 1024), (8, 1024), (128, 512)


def ragged_paged_blocks(w: Workload) -> list[Blocks]:
    """Keyword arguments for `ragged_paged_attention`. The last, empty one leaves it to choose."""
    q_lens, kv_lens = zip(*w.lengths, strict=True)
    sizes = _DECODE if max(q_lens) <= 8 else _PREFILL if min(q_lens) > 1 else _MIXED
    most_pages = -(-max(kv_lens) // w.page_size)
    fitting = ((min(q, w.tokens), min(keys // w.page_size, most_pages)) for q, keys in sizes)
    return [
        *(
            {"num_queries_per_block": queries, "num_kv_pages_per_block": pages}
            for queries, pages in dict.fromkeys(fitting)
        ),
        {},
    ]


def best_of(
    candidates: Sequence[Blocks], run: Callable[[float, Blocks], Result], seconds: float
) -> Result:
    """The fastest correct result, with its `blocks`, or else the first failure. Both list `trials`.

    The candidates share `seconds`: `run(limit, blocks)` gets what is left of them.
    """
    deadline = time.monotonic() + seconds
    trials: list[Result] = []
    for blocks in candidates:
        result: Result = {"status": "not run", "note": "the case's time was used up"}
        if (left := deadline - time.monotonic()) > 0:
            result = run(left, blocks)
        trials.append(result | {"blocks": blocks})
    if right := [trial for trial in trials if trial["status"] == "ok"]:
        return min(right, key=lambda trial: trial["seconds"]) | {"trials": trials}
    # Say "unsupported" only if every trial is, since the report names no such peer as missing.
    failures = [trial for trial in trials if trial["status"] != "unsupported"] or trials
    return failures[0] | {"trials": trials}
