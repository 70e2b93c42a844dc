"""`PageAllocator`: a page table and its free pages as arrays, for loops under `jit`."""

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int

from jax_paged_attn.batch import Batch, Ints, Mode, layout
from jax_paged_attn.common import checks, limits, windows
from jax_paged_attn.common.modes import standard_modes
from jax_paged_attn.common.windows import ByWindow, SlidingWindow
from jax_paged_attn.sharding.varying import as_on_one_device

_NO_PAGE = -1  # As `Batch` pads a table, and as `copy_pages` takes padding.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class PageAllocator:
    """Hands the pages of a pool to `max_seqs` sequences. Make one with `create`.

    It is a pytree that a loop can carry: each method returns a new one, of the same structure. It
    holds no K or V, so one allocator serves the caches of all layers.

    Attributes:
        kv_lens: How many tokens each sequence has.
    """

    kv_lens: Int[Array, " max_seqs"]
    _pools: tuple["_Pool", ...] = dataclasses.field(repr=False)  # Widest window first.
    page_size: int = dataclasses.field(metadata={"static": True})
    _by_window: bool = dataclasses.field(repr=False, metadata={"static": True})

    @classmethod
    def create(
        cls, *, num_pages: int | ByWindow[int], page_size: int, max_seqs: int, max_pages: int
    ) -> "PageAllocator":
        """With every sequence empty.

        `num_pages` and `page_size` are the caches'. `max_pages` is the most for one sequence.

        If `num_pages` is a dict from `sliding_window` to a size, each window gets a pool and a page
        table of its own, and pages behind it are free again. `num_pages`, `num_free_pages` and
        `fork`'s copies are then such dicts too.
        """
        given: Any = num_pages if isinstance(num_pages, Mapping) else {None: num_pages}
        sizes = {
            window: checks.integer("num_pages", size, maximum=limits.MAX_TABLE_ENTRIES)
            for window, size in windows.ordered("num_pages", given).items()
        }
        page_size = checks.integer("page_size", page_size, maximum=limits.MAX_KV_LEN)
        max_seqs = checks.integer("max_seqs", max_seqs, maximum=limits.MAX_SEQS)
        max_pages = checks.integer("max_pages", max_pages, maximum=limits.MAX_KV_LEN // page_size)
        limits.check_table(max_seqs, max_pages)
        pools = tuple(_Pool.empty(size, key, (max_seqs, max_pages)) for key, size in sizes.items())
        return cls(jnp.zeros(max_seqs, jnp.int32), pools, page_size, given is num_pages)

    @property
    def page_table(self) -> Int[Array, "max_seqs max_pages"]:
        """Each sequence's pages, and then -1. Of several windows, it is the widest's."""
        return self._pools[0].table

    @property
    def num_pages(self) -> Any:
        return self._for_each([pool.stack.shape[-1] for pool in self._pools])

    @property
    def max_seqs(self) -> int:
        return self.page_table.shape[-2]

    @property
    def max_pages(self) -> int:
        return self.page_table.shape[-1]

    @property
    @standard_modes()
    def num_free_pages(self) -> Any:
        """An int32 scalar."""
        pools = (self._collected(pool) if pool.window else pool for pool in self._pools)
        return self._for_each([pool.num_free for pool in pools])

    def _for_each(self, values: list[Any]) -> Any:
        """One value for each pool, in the form in which `create` got their sizes."""
        keys = (pool.window for pool in self._pools)
        by_window = collections.OrderedDict(zip(keys, values, strict=True))
        return by_window if self._by_window else values[0]

    def _collected(self, pool: "_Pool") -> "_Pool":
        """With every page free that is unlisted, or behind its sequence's window.

        The window is measured from the start of the last page, to which `fork` may cut back.
        """
        if pool.window is None:
            return pool.with_table(pool.table)
        size = self.page_size
        first = (self.kv_lens // size * size - pool.window + 1) // size
        is_behind = np.arange(self.max_pages, dtype=np.int32)[None] < first[:, None]
        return pool.with_table(jnp.where(is_behind, _NO_PAGE, pool.table))

    def _with(self, kv_lens: jax.Array, pools: Any) -> "PageAllocator":
        return dataclasses.replace(self, kv_lens=kv_lens, _pools=tuple(pools))

    @standard_modes()
    def extend(
        self, q_lens: Ints, *, max_tokens: int, mode: Mode = "mixed"
    ) -> tuple["PageAllocator", Batch]:
        """Adds `q_lens[i]` tokens to each sequence, and returns the batch that computes them.

        Sequences are served in order, wholly or not at all. One gets 0 in `batch.q_lens`, and stays
        as it was, if it would pass `max_pages`, or if those before it have left too few free pages
        or too few of the `max_tokens` rows. `mode` is the batch's. Under `jit` a negative length
        counts as 0, and so does one above 1 in `"decode"` mode.
        """
        q_lens = layout.lengths("q_lens", q_lens)
        layout.check_seqs(self.max_seqs, q_lens=q_lens)
        max_tokens = checks.integer("max_tokens", max_tokens, maximum=limits.MAX_TOKENS)
        checks.one_of("mode", mode, ("mixed", "decode", "extend"))
        if mode == "decode" and checks.is_concrete(q_lens) and q_lens.max() > 1:
            raise ValueError(
                f"mode='decode' allows one query each, but q_lens[{q_lens.argmax()}] is "
                f"{q_lens.max()}"
            )
        longest = 1 if mode == "decode" else max_tokens
        pages, cu_q_lens = _run(_extend, (max_tokens, longest), self, q_lens)
        return pages, Batch.from_arrays(
            cu_q_lens,
            pages.kv_lens,
            pages._for_each([pool.table for pool in pages._pools]),
            page_size=self.page_size,
            max_tokens=max_tokens,
            mode=mode,
        )

    @standard_modes()
    def release(self, done: ArrayLike | Sequence[bool]) -> "PageAllocator":
        """Empties the sequences where `done` is true. A page is free once no sequence holds it."""
        done = checks.bool_array("done", done, 1)
        layout.check_seqs(self.max_seqs, done=done)
        return _run(_release, (), self, done)

    @standard_modes()
    def fork(self, parents: Ints) -> tuple["PageAllocator", Any, Any]:
        """Replaces each sequence `i` by what `parents[i]` was. With `parents[i] == i` it stays.

        Full pages are shared. A last page that is partly filled stays with the parent, or passes to
        its first child if the parent is replaced, and the other children get new pages. So the
        result is `(pages, src, dst)`, and `copy_pages(cache, src, dst)` must run on every cache.
        A `StateCache` takes `state.fork(parents)`.

        Too few free pages for those copies are a `ValueError`. Under `jit`, a child that gets none
        keeps only the full pages, as its `kv_lens` shows, and one whose parent is out of range
        stays as it is.
        """
        parents = checks.int_array("parents", parents, 1)
        layout.check_seqs(self.max_seqs, parents=parents)
        checks.below("parents", parents, self.max_seqs, "the sequences")
        pages, src, dst, missing = _run(_fork, (), self, parents)
        if checks.is_concrete(missing) and missing:
            raise ValueError(
                f"parents needs copies of partly filled pages, for which the pool of "
                f"{self.num_pages} is {missing} short; release sequences first, or raise num_pages"
            )
        return pages, self._for_each(src), self._for_each(dst)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class _Pool:
    """One page table, and its free pages: the first `num_free` of `stack`, lowest id on top."""

    table: Int[Array, "max_seqs max_pages"]
    stack: Int[Array, " num_pages"]
    num_free: Int[Array, ""]
    window: SlidingWindow = dataclasses.field(metadata={"static": True})

    @classmethod
    def empty(cls, num_pages: int, window: SlidingWindow, shape: tuple[int, int]) -> "_Pool":
        stack = jnp.arange(num_pages, dtype=jnp.int32)[::-1]
        return cls(jnp.full(shape, _NO_PAGE, jnp.int32), stack, jnp.int32(num_pages), window)

    def take(
        self, wanted: Bool[Array, " n"], seqs: Any, columns: jax.Array
    ) -> tuple["_Pool", Int[Array, " n"]]:
        """Lists a new page at each entry of the table that is `wanted`. There must be enough."""
        place = self.num_free - jnp.cumsum(wanted, dtype=jnp.int32)
        pages = jnp.where(wanted, self.stack[place], _NO_PAGE)
        columns = jnp.where(wanted, columns, self.table.shape[1])
        table = self.table.at[seqs, columns].set(pages, mode="drop")
        return _Pool(table, self.stack, place[-1], self.window), pages

    def with_table(self, table: Int[Array, "max_seqs max_pages"]) -> "_Pool":
        """Every page that `table` does not list is free. So there are no reference counts."""
        num_pages = len(self.stack)
        listed = jnp.where(table == _NO_PAGE, num_pages, table)
        is_free = jnp.ones(num_pages, bool).at[listed].set(False, mode="drop")
        rank = jnp.cumsum(is_free, dtype=jnp.int32)
        place = jnp.where(is_free, rank[-1] - rank, num_pages)
        stack = self.stack.at[place].set(jnp.arange(num_pages, dtype=jnp.int32), mode="drop")
        return _Pool(table, stack, rank[-1], self.window)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run(method: Any, sizes: tuple[int, ...], pages: PageAllocator, argument: jax.Array) -> Any:
    """As one program outside `jit`, and with no need for `pcast` inside a `shard_map`."""
    return as_on_one_device(functools.partial(method, *sizes), pages, argument)


def _extend(
    max_tokens: int, longest: int, pages: PageAllocator, q_lens: jax.Array
) -> tuple[PageAllocator, jax.Array]:
    """The new allocator, and `cu_q_lens`."""
    size, old = pages.page_size, pages.kv_lens
    room = jnp.minimum(pages.max_pages * size - old, longest)
    q_lens = jnp.where((q_lens > 0) & (q_lens <= room), q_lens, 0)
    new_pages = (old + q_lens - 1) // size - (old - 1) // size

    def topped_up(pool: _Pool) -> _Pool:
        """Only when it runs short, since that takes time in proportion to the table."""
        is_short = new_pages.astype(jnp.float32).sum() >= pool.num_free  # int32 could overflow.
        return lax.cond(is_short, pages._collected, lambda pool: pool, pool)

    pools = [topped_up(pool) if pool.window else pool for pool in pages._pools]
    fewest = functools.reduce(jnp.minimum, (pool.num_free for pool in pools))
    supply = jnp.stack([jnp.int32(max_tokens), fewest])
    q_lens = jnp.where(_first_fit(jnp.stack([q_lens, new_pages], axis=1), supply), q_lens, 0)

    cu_q_lens, kv_lens = layout.offsets(q_lens).astype(jnp.int32), old + q_lens
    rows = layout.TokenRows.of(cu_q_lens, kv_lens, max_tokens)
    starts_page = rows.real & (rows.positions % size == 0)
    pools = [pool.take(starts_page, rows.seq_ids, rows.positions // size)[0] for pool in pools]
    return pages._with(kv_lens, pools), cu_q_lens


def _first_fit(needs: Int[Array, "seqs kinds"], supply: Int[Array, " kinds"]) -> jax.Array:
    """Which sequences are served, if each in turn takes what it needs provided that is left.

    A round serves all up to the first that does not fit, so one round is usually enough.
    """

    def serve(carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        served, waiting, left = carry
        total = jnp.cumsum(jnp.where(waiting[:, None], needs, 0), axis=0, dtype=jnp.int32)
        # Past the first that does not fit, the total may have overflowed.
        fits = waiting & (jnp.cumsum((total > left).any(axis=1)) == 0)
        left -= jnp.where(fits[:, None], needs, 0).sum(axis=0, dtype=jnp.int32)
        return served | fits, waiting & ~fits & (needs <= left).all(axis=1), left

    start = jnp.zeros(len(needs), bool), jnp.ones(len(needs), bool), supply
    return lax.while_loop(lambda carry: carry[1].any(), serve, serve(start))[0]


def _release(pages: PageAllocator, done: jax.Array) -> PageAllocator:
    tables = (jnp.where(done[:, None], _NO_PAGE, pool.table) for pool in pages._pools)
    pools = map(_Pool.with_table, pages._pools, tables)
    return pages._with(jnp.where(done, 0, pages.kv_lens), pools)


def _fork(
    pages: PageAllocator, parents: jax.Array
) -> tuple[PageAllocator, list[jax.Array], list[jax.Array], jax.Array]:
    """The new allocator, each pool's `src` and `dst`, and how many children found no page."""
    seqs = np.arange(pages.max_seqs, dtype=np.int32)
    parents = jnp.where((parents >= 0) & (parents < pages.max_seqs), parents, seqs)
    forked = (dataclasses.replace(pool, table=pool.table[parents]) for pool in pages._pools)
    pages = pages._with(pages.kv_lens[parents], forked)
    collected = [pages._collected(pool) for pool in pages._pools]

    first_child = jnp.full_like(parents, pages.max_seqs).at[parents].min(seqs)
    heir = jnp.where(parents == seqs, seqs, first_child)  # Of each parent's last page.
    column, filled = jnp.divmod(pages.kv_lens, pages.page_size)
    needs_copy = (filled > 0) & (heir[parents] != seqs)
    fewest = functools.reduce(jnp.minimum, (pool.num_free for pool in collected))
    missing = needs_copy & (jnp.cumsum(needs_copy, dtype=jnp.int32) > fewest)

    pools, sources, targets = [], [], []
    for pool in collected:
        sources.append(jnp.where(needs_copy & ~missing, pool.table[seqs, column], _NO_PAGE))
        cut = pool.table.at[seqs, jnp.where(missing, column, pages.max_pages)]
        shortened = dataclasses.replace(pool, table=cut.set(_NO_PAGE, mode="drop"))
        with_copies, dst = shortened.take(needs_copy & ~missing, seqs, column)
        pools.append(with_copies)
        targets.append(dst)
    kv_lens = pages.kv_lens - jnp.where(missing, filled, 0)
    return pages._with(kv_lens, pools), sources, targets, missing.sum()
