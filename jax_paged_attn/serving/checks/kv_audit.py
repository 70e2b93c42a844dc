"""`check_kv`: the pages must return each K and V just as it was when it was written."""

import collections
import hashlib
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_paged_attn.backends.operands import without_window
from jax_paged_attn.batch import Batch
from jax_paged_attn.cache import KVCache
from jax_paged_attn.ops.kv import read_kv
from jax_paged_attn.serving.caches import kv_caches
from jax_paged_attn.serving.config.limits import Limits
from jax_paged_attn.serving.execution.runner import ModelRunner
from jax_paged_attn.serving.scheduling.continuation import Continuation
from jax_paged_attn.serving.scheduling.output import SchedulerOutput
from jax_paged_attn.sharding.transfers import gathered

Values = tuple[bytes, ...]  # One token's K and V, for each layer.


class KVAudit:
    """Records what a step wrote, keyed by the prefix that it was computed from, not by its page.

    So it shares nothing with the pool's bookkeeping, and finds a write that was lost, and a page
    that was overwritten, wrongly shared or not copied.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        # Rounding depends on the batch, so one prefix may have been written in several ways.
        self._written: dict[tuple[int, bytes], set[Values]] = collections.defaultdict(set)

    def check(self, scheduled: SchedulerOutput, runner: ModelRunner) -> None:
        """Call it after the step has been launched, and before it is committed."""
        pools, tables, old = by_pool(runner.caches, self._limits), np.array(runner.table), []
        jax.effects_barrier()
        writes, rows = jax.device_get(runner.writes), itertools.count()
        for index, continuation in enumerate(scheduled.continuations):
            prefixes = _prefix_digests(continuation, scheduled.drafts.get(continuation, []))
            stop, slot = scheduled.kv_lens[index], scheduled.request_slots[index]
            start, new = stop - scheduled.q_lens.get(index, 1), collections.defaultdict(list)
            for pool, caches in pools.items():
                table = tables[pool * self._limits.max_seqs + slot]
                for position, page, values in self._read(pool, caches, table, start, stop):
                    key = pool, prefixes[position]
                    if position >= start:
                        new[position].append((page, values))
                        self._written[key].add(values)
                    else:  # Checked last, since another sequence may have written it in this step.
                        old.append((continuation, position, page, key, values))
            for position, found in new.items():
                row, stored = next(rows), {x for _, values in found for x in values}
                if any(k[row].tobytes() + v[row].tobytes() not in stored for k, v in writes):
                    raise RuntimeError(
                        f"page {found[0][0]} lacks a K and V that this step wrote for position "
                        f"{position} of request {continuation.request_id}; does the model "
                        "return the caches that write_kv gave it?"
                    )
        for continuation, position, page, key, values in old:
            if values not in self._written[key]:
                where = f" of {self._limits.pools[key[0]].name}" if len(pools) > 1 else ""
                raise RuntimeError(
                    f"page {page}{where} does not hold the K and V that were written for position "
                    f"{position} of request {continuation.request_id}"
                    f"{_first_difference(values, self._written[key])}"
                )

    def _read(
        self, pool: int, caches: list[Any], table: np.ndarray, start: int, stop: int
    ) -> Iterator[tuple[int, int, Values]]:
        """Each position in a pool's pages that the queries from `start` to `stop` look at."""
        size, first = self._limits.page_size, self._limits.pools[pool].first_visible_page(start)
        for column in range(first, self._limits.pages_for(stop)):
            layers = jax.device_get(read_page(caches, table[column]))
            for row in range(min(size, stop - column * size)):
                values = tuple(k[row].tobytes() + v[row].tobytes() for k, v in layers)
                yield column * size + row, table[column], values


def by_pool(caches: Any, limits: Limits) -> dict[int, list[KVCache]]:
    """The paged caches by the index of their pool, with no window to hide a part of a page."""
    pools = collections.defaultdict(list)
    for cache in kv_caches(caches):
        index = list(limits.pages_by_window).index(cache.sliding_window)
        pools[index].append(without_window(cache))
    return pools


@jax.jit
def read_page(pools: list[Any], page: Any) -> list[tuple[jax.Array, jax.Array]]:
    size = pools[0].page_size
    batch = Batch.from_arrays([0, 0], [size], jnp.full((1, 1), page), page_size=size, max_tokens=1)
    return [
        jax.tree.map(gathered, read_kv(pool, batch, 0, layer))
        for pool in pools
        for layer in ([None] if pool.num_layers is None else range(pool.num_layers))
    ]


def _prefix_digests(continuation: Continuation, drafts: list[int]) -> list[bytes]:
    """For each position, a digest of its context and of every input up to it."""
    digest, prefixes = hashlib.sha256(ascii(continuation.context).encode()), []
    for position, token in enumerate(continuation.tokens + drafts):
        embed = continuation.embeds.get(position)
        digest.update(b" %d" % token if embed is None else b" [%b]" % embed.tobytes())
        prefixes.append(digest.digest())
    return prefixes


def _first_difference(values: Values, written: set[Values]) -> str:
    layers = (i for i, value in enumerate(values) if all(value != w[i] for w in written))
    return f", in layer {next(layers, 0)}" if written else ", whose prefix was never computed"
