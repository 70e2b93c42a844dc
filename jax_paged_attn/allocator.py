"""`PageAllocator`: a page table and its free pages as arrays, for loops under `jit`."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int

from jax_paged_attn.batch import Batch, Ints, Mode, layout
from jax_paged_attn.common import checks, limits
from jax_paged_attn.common.modes import standard_modes
from jax_paged_attn.sharding.varying import as_on_one_device

_NO_PAGE = -1  # As `Batch` pads a table, and as `copy_pages` takes padding.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class PageAllocator:
    """Hands the pages of a pool to `max_seqs` sequences. Make one with `create`.

    It is a pytree that a loop can carry: each method returns a new one, of the same structure. It
    holds no K or V, so one allocator serves the caches of all layers.

    Attributes:
        page_table: Each sequence's pages, and then -1.
        kv_lens: How many tokens each sequence has.
    """

    page_table: Int[Array, "max_seqs max_pages"]
    kv_lens: Int[Array, " max_seqs"]
    _free: "_FreePages" = dataclasses.field(repr=False)
    page_size: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def create(
        cls, *, num_pages: int, page_size: int, max_seqs: int, max_pages: int
    ) -> "PageAllocator":
        """With every sequence empty.

        `num_pages` and `page_size` are the caches'. `max_pages` is the most for one sequence.
        """
        num_pages = checks.integer("num_pages", num_pages, maximum=limits.MAX_TABLE_ENTRIES)
        page_size = checks.integer("page_size", page_size, maximum=limits.MAX_KV_LEN)
        max_seqs = checks.integer("max_seqs", max_seqs, maximum=limits.MAX_SEQS)
        max_pages = checks.integer("max_pages", max_pages, maximum=limits.MAX_KV_LEN // page_size)
        limits.check_table(max_seqs, max_pages)
        return cls(
            jnp.full((max_seqs, max_pages), _NO_PAGE, jnp.int32),
            jnp.zeros(max_seqs, jnp.int32),
            _FreePages.whole_pool(num_pages),
            page_size,
        )

    @property
    def num_pages(self) -> int:
        return self._free.stack.shape[-1]

    @property
    def max_seqs(self) -> int:
        return self.page_table.shape[-2]

    @property
    def max_pages(self) -> int:
        return self.page_table.shape[-1]

    @property
    def num_free_pages(self) -> Int[Array, ""]:
        return self._free.count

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
            pages.page_table,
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
    def fork(
        self, parents: Ints
    ) -> tuple["PageAllocator", Int[Array, " max_seqs"], Int[Array, " max_seqs"]]:
        """Replaces each sequence `i` by what `parents[i]` was. With `parents[i] == i` it stays.

        Full pages are shared. A last page that is partly filled stays with the parent, or passes to
        its first child if the parent is replaced, and the other children get new pages. So the
        result is `(pages, src, dst)`, and `copy_pages(cache, src, dst)` must run on every cache.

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
        return pages, src, dst


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class _FreePages:
    """The free pages of one pool: the first `count` of `stack`, with the lowest id on top."""

    stack: Int[Array, " num_pages"]
    count: Int[Array, ""]

    @classmethod
    def whole_pool(cls, num_pages: int) -> "_FreePages":
        return cls(jnp.arange(num_pages, dtype=jnp.int32)[::-1], jnp.int32(num_pages))

    def take(self, wanted: Bool[Array, " n"]) -> tuple["_FreePages", Int[Array, " n"]]:
        """A page for each true entry, as long as they last."""
        place = self.count - jnp.cumsum(wanted, dtype=jnp.int32)
        pages = jnp.where(wanted & (place >= 0), self.stack[place], _NO_PAGE)
        return _FreePages(self.stack, jnp.maximum(place[-1], 0)), pages

    def all_but(self, table: Int[Array, "seqs pages"]) -> "_FreePages":
        """Every page that `table` does not list. So there are no reference counts to keep right."""
        num_pages = len(self.stack)
        listed = jnp.where(table == _NO_PAGE, num_pages, table)
        is_free = jnp.ones(num_pages, bool).at[listed].set(False, mode="drop")
        rank = jnp.cumsum(is_free, dtype=jnp.int32)
        place = jnp.where(is_free, rank[-1] - rank, num_pages)
        ids = jnp.arange(num_pages, dtype=jnp.int32)
        return _FreePages(self.stack.at[place].set(ids, mode="drop"), rank[-1])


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
    supply = jnp.stack([jnp.int32(max_tokens), pages.num_free_pages])
    q_lens = jnp.where(_first_fit(jnp.stack([q_lens, new_pages], axis=1), supply), q_lens, 0)

    cu_q_lens, kv_lens = layout.offsets(q_lens).astype(jnp.int32), old + q_lens
    rows = layout.TokenRows.of(cu_q_lens, kv_lens, max_tokens)
    starts_page = rows.real & (rows.positions % size == 0)
    free, taken = pages._free.take(starts_page)
    column = jnp.where(starts_page, rows.positions // size, pages.max_pages)
    table = pages.page_table.at[rows.seq_ids, column].set(taken, mode="drop")
    return PageAllocator(table, kv_lens, free, size), cu_q_lens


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
    table = jnp.where(done[:, None], _NO_PAGE, pages.page_table)
    kv_lens = jnp.where(done, 0, pages.kv_lens)
    return PageAllocator(table, kv_lens, pages._free.all_but(table), pages.page_size)


def _fork(
    pages: PageAllocator, parents: jax.Array
) -> tuple[PageAllocator, jax.Array, jax.Array, jax.Array]:
    """The new allocator, `src`, `dst`, and how many of the copies found no page."""
    seqs = np.arange(pages.max_seqs, dtype=np.int32)
    parents = jnp.where((parents >= 0) & (parents < pages.max_seqs), parents, seqs)
    table, kv_lens = pages.page_table[parents], pages.kv_lens[parents]

    first_child = jnp.full_like(parents, pages.max_seqs).at[parents].min(seqs)
    heir = jnp.where(parents == seqs, seqs, first_child)  # Of each parent's last page.
    column, filled = jnp.divmod(kv_lens, pages.page_size)
    needs_copy = (filled > 0) & (heir[parents] != seqs)
    free, dst = pages._free.all_but(table).take(needs_copy)
    src = jnp.where(dst == _NO_PAGE, _NO_PAGE, table[seqs, column])
    table = table.at[seqs, jnp.where(needs_copy, column, pages.max_pages)].set(dst, mode="drop")

    missing = needs_copy & (dst == _NO_PAGE)
    kv_lens -= jnp.where(missing, filled, 0)
    return PageAllocator(table, kv_lens, free, pages.page_size), src, dst, missing.sum()
