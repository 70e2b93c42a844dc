"""`Batch`: which rows of a step belong to which sequence, and where their pages are."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int, Shaped

from jax_paged_attn.batch import layout
from jax_paged_attn.common import checks, windows
from jax_paged_attn.common.limits import MAX_KV_LEN, MAX_SEQS, MAX_TOKENS
from jax_paged_attn.common.modes import standard_modes
from jax_paged_attn.common.windows import ByWindow, SlidingWindow

Mode = Literal["mixed", "decode", "extend"]
Ints = ArrayLike | Sequence[int]
Table = ArrayLike | Sequence[Ints]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Batch:
    """One step's sequences, with their queries packed along one axis.

    Lengths are data and shapes are static, so all batches of the same padded sizes and `mode`
    share an executable. Make one with `create`, `from_arrays`, `from_padded` or `unpaged`.

    Their `page_table` may be a dict from a cache's `sliding_window` to its table. Each cache then
    finds its own, and `page_table` and `slots` are the widest window's.
    """

    cu_q_lens: Int[Array, " seqs+1"]
    kv_lens: Int[Array, " seqs"]  # This step's tokens included.
    page_table: Int[Array, "seqs max_pages"] | None
    positions: Int[Array, " tokens"]  # What RoPE sees; 0 in padding rows.
    slots: Int[Array, " tokens"] | None  # page * page_size + offset; negative for no write.
    seq_ids: Int[Array, " tokens"]  # 0 in padding rows.
    _valid: Bool[Array, "seqs S"] | None  # From `from_padded`.
    page_size: int | None = dataclasses.field(metadata={"static": True})
    mode: Mode = dataclasses.field(metadata={"static": True})
    _custom_positions: bool = dataclasses.field(metadata={"static": True})
    _states: tuple[Int[Array, " seqs"], ...] | None = None  # `state_rows` and `state_sources`.
    # If the tables came as a dict: its windows, and the table and slots of all but the first.
    _windows: tuple[SlidingWindow, ...] = dataclasses.field(default=(), metadata={"static": True})
    _narrower: tuple[tuple[Any, Any], ...] = ()

    @classmethod
    def create(
        cls,
        q_lens: Ints,
        kv_lens: Ints,
        page_table: Table | ByWindow[Table],
        *,
        page_size: int,
        max_tokens: int | None = None,
        max_seqs: int | None = None,
        max_pages: int | None = None,
        mode: Mode = "mixed",
        positions: Ints | None = None,
    ) -> "Batch":
        """Checks and pads a batch on the host. Rows of `page_table` may differ in length.

        By default `max_tokens` fits exactly, and the other sizes round up to a power of two.
        `mode` is `"mixed"` (each sequence is routed to decode or prefill), `"extend"` (all to
        prefill) or `"decode"` (a promise that no `q_len` is above 1). `positions` overrides what
        RoPE sees; slots and causality still follow the order of the rows.
        """
        if not checks.is_concrete(q_lens, kv_lens, positions):
            raise TypeError("Batch.create needs concrete lengths; under jit use Batch.from_arrays")
        q, kv = layout.lengths("q_lens", q_lens), layout.lengths("kv_lens", kv_lens)
        layout.check_seqs(len(q), kv_lens=kv)
        page_size = _page_size(page_size)
        tokens = layout.total(q) if max_tokens is None else _max_tokens(max_tokens)
        seqs = layout.padded_size("max_seqs", max_seqs, len(q), "sequences", MAX_SEQS)
        table = _for_each(
            page_table, lambda x: layout.rectangular_table(x, kv, page_size, seqs, max_pages)
        )
        q, kv = (np.pad(x, (0, seqs - len(x))) for x in (q, kv))
        return cls.from_arrays(
            layout.offsets(q),
            kv,
            table,
            page_size=page_size,
            max_tokens=tokens,
            mode=mode,
            positions=positions,
        )

    @classmethod
    def from_arrays(
        cls,
        cu_q_lens: Ints,
        kv_lens: Ints,
        page_table: Table | ByWindow[Table],
        *,
        page_size: int,
        max_tokens: int,
        mode: Mode = "mixed",
        positions: Ints | None = None,
        slots: Ints | None = None,
    ) -> "Batch":
        """Takes arrays that are already padded. Traceable; under `jit` it checks shapes only.

        `slots` overrides where each row is written: `page * page_size + offset`, or negative for
        nowhere.
        """
        page_size = _page_size(page_size)
        return cls._build(
            cu_q_lens, kv_lens, page_table, page_size, max_tokens, mode, positions, slots
        )

    @classmethod
    def unpaged(
        cls, q_lens: Ints, kv_lens: Ints | None = None, max_tokens: int | None = None
    ) -> "Batch":
        """Packed sequences without pages. `kv_lens` defaults to `q_lens`."""
        q = layout.lengths("q_lens", q_lens)
        if max_tokens is None:
            if not checks.is_concrete(q):
                raise TypeError("max_tokens is required when q_lens is traced")
            max_tokens = layout.total(q)
        return cls._build(
            layout.offsets(q), q if kv_lens is None else kv_lens, None, None, max_tokens
        )

    @classmethod
    def from_padded(
        cls,
        valid: ArrayLike,
        kv_lens: Ints | None = None,
        page_table: Table | ByWindow[Table] | None = None,
        page_size: int | None = None,
    ) -> "Batch":
        """The true entries of `valid [B, S]`, padded on either side, as `B * S` rows.

        Move data in and out with `pack` and `unpack`. `kv_lens` defaults to each row's count.
        """
        mask = checks.as_array("valid", valid, "booleans")
        if mask.size > MAX_TOKENS:
            raise ValueError(
                f"valid has {mask.size} entries, but a batch has at most {MAX_TOKENS} rows"
            )
        mask = checks.bool_array("valid", mask, 2)
        q = mask.sum(axis=1, dtype=np.int32)
        return cls._build(
            layout.offsets(q),
            q if kv_lens is None else kv_lens,
            page_table,
            page_size,
            mask.size,
            "decode" if mask.shape[1] == 1 else "mixed",
            valid=mask,
        )

    @classmethod
    @standard_modes()
    def _build(
        cls,
        cu_q_lens: Any,
        kv_lens: Any,
        page_table: Any,
        page_size: int | None,
        max_tokens: int,
        mode: Mode = "mixed",
        positions: Any = None,
        slots: Any = None,
        valid: Any = None,
        is_own_table: bool = False,  # An existing batch's table: shared, not copied.
    ) -> "Batch":
        checks.one_of("mode", mode, ("mixed", "decode", "extend"))
        if (page_table is None) != (page_size is None):
            raise ValueError("page_table and page_size go together: give both or neither")
        tokens = _max_tokens(max_tokens)
        cu, kv = layout.sequences(cu_q_lens, kv_lens, tokens, decode_only=mode == "decode")
        rows = layout.TokenRows.of(cu, kv, tokens)
        page_size = None if page_size is None else _page_size(page_size)

        def with_slots(table: Any) -> tuple[Any, Any]:
            if page_size is None:
                return None, None
            table = table if is_own_table else layout.table(table, kv, page_size)
            layout.check_covers(table, kv, page_size)
            own = rows.slots(table, page_size) if slots is None else rows.given("slots", slots, -1)
            return table, own

        if isinstance(page_table, Mapping) and slots is not None:
            raise ValueError("slots lie in one pool, but page_table has one for each window")
        tables = _for_each(page_table, with_slots)
        named = tuple(tables) if isinstance(tables, Mapping) else ()
        widest, *narrower = tables.values() if named else [tables]
        rope_positions = rows.positions
        if positions is not None:
            rope_positions = rows.given("positions", checks.positions("positions", positions), 0)
        arrays = cu, kv, widest[0], rope_positions, widest[1], rows.seq_ids, valid
        is_custom = positions is not None
        return jax.device_put(cls(*arrays, page_size, mode, is_custom, None, named, (*narrower,)))

    @property
    def max_tokens(self) -> int:
        return self.seq_ids.shape[-1]

    @property
    def max_seqs(self) -> int:
        return self.kv_lens.shape[-1]

    @property
    def q_lens(self) -> Int[Array, " seqs"]:
        return jnp.diff(self.cu_q_lens)

    @property
    def token_mask(self) -> Bool[Array, " tokens"]:
        """True for real rows. They come before all padding rows."""
        return jnp.arange(self.max_tokens, dtype=jnp.int32) < self.cu_q_lens[-1]

    @property
    def last_tokens(self) -> Int[Array, " seqs"]:
        """The row of each sequence's last query; 0 if it has none."""
        return jnp.where(self.q_lens > 0, self.cu_q_lens[1:] - 1, 0)

    def for_window(self, sliding_window: SlidingWindow) -> "Batch":
        """The step as a cache with that window sees it: with its `page_table` and `slots`.

        A batch with a single table serves every window.
        """
        window = windows.checked("sliding_window", sliding_window)
        if not self._windows or self._windows == (window,):
            return self
        table, slots = windows.entry("the batch's page_table", self._tables, window)
        return dataclasses.replace(
            self, page_table=table, slots=slots, _windows=(window,), _narrower=()
        )

    @property
    def _tables(self) -> dict[SlidingWindow, tuple[Any, Any]]:
        """Each window's table and slots; none if the batch has a single table."""
        tables = (self.page_table, self.slots), *self._narrower
        return dict(zip(self._windows, tables, strict=False))

    @property
    def state_rows(self) -> Int[Array, " seqs"]:
        """The row of a `StateCache` that each sequence writes; by default its own index."""
        return jnp.arange(self.max_seqs, dtype=jnp.int32) if not self._states else self._states[0]

    @property
    def state_sources(self) -> Int[Array, " seqs"]:
        """The row that each sequence reads; by default the one that it writes."""
        return self._states[1] if self._states else self.state_rows

    @standard_modes()
    def with_state_rows(self, rows: Ints, sources: Ints | None = None) -> "Batch":
        """The same step with each sequence's state in `rows[i]` of every `StateCache`.

        With `sources`, it is read from there and written to `rows`, so a sequence can start from a
        snapshot or leave one with no copy. Entries for the last, idle sequences may be left out.
        """
        rows = layout.state_rows("rows", rows, self.cu_q_lens, distinct=True)
        if sources is not None:
            sources = layout.state_rows("sources", sources, self.cu_q_lens, distinct=False)
        states = jax.device_put((rows, rows if sources is None else sources))
        return dataclasses.replace(self, _states=states)

    @standard_modes()
    def advance(self, active: ArrayLike | Sequence[bool] | None = None) -> "Batch":
        """The next decode step, with the same structure, so that `scan` can carry it.

        Active sequences get one more token, and the rest go idle. By default they are those with
        a query in this step. The page table must already list the pages that they grow into.
        """
        if self._custom_positions:
            raise ValueError("advance cannot continue from positions=; make a new Batch")
        xp = layout.namespace(self, active)
        if active is None:
            step = xp.diff(xp.asarray(self.cu_q_lens)) > 0
        else:
            step = checks.bool_array("active", active, 1)
            if len(step) > self.max_seqs:
                raise ValueError(f"active has {len(step)} entries for {self.max_seqs} sequences")
            step = xp.pad(step, (0, self.max_seqs - len(step)))
            if xp is not np:  # A sequence with no row for its token must not grow either.
                step &= xp.cumsum(step) <= self.max_tokens
        valid = None
        if self._valid is not None:
            valid = step[:, None] & (np.arange(self._valid.shape[1]) == 0)
        batch = self._build(
            layout.offsets(step),
            xp.asarray(self.kv_lens) + step,
            {window: table for window, (table, _) in self._tables.items()} or self.page_table,
            self.page_size,
            self.max_tokens,
            self.mode,
            valid=valid,
            is_own_table=True,
        )
        if not self._states:
            return batch
        rows = xp.asarray(self.state_rows)  # One that was idle has not left its source yet.
        sources = xp.where(xp.diff(xp.asarray(self.cu_q_lens)) > 0, rows, self.state_sources)
        return batch.with_state_rows(rows, sources)

    @standard_modes()
    def with_page_table(self, table: Table, page_size: int | None = None) -> "Batch":
        """The same step in other pages, for layers with a pool of their own.

        `table` is padded to this batch's sizes. Slots follow the new table, even where `slots=`
        chose the old ones, but a row that was not written stays so.

        The result has a single table, so a cache refuses it if its window has a pool beside a wider
        window's.
        """
        page_size = _page_size(self.page_size if page_size is None else page_size)
        width = (
            0
            if self.page_table is None or page_size != self.page_size
            else self.page_table.shape[1]
        )
        batch = self._build(
            self.cu_q_lens,
            self.kv_lens,
            layout.replacement_table(table, self.kv_lens, page_size, width),
            page_size,
            self.max_tokens,
            self.mode,
            self.positions if self._custom_positions else None,
            valid=self._valid,
        )
        batch = dataclasses.replace(batch, _states=self._states)
        if self.slots is None:
            return batch
        xp = layout.namespace(self, batch)
        slots = xp.where(xp.asarray(self.slots) < 0, -1, batch.slots)
        return dataclasses.replace(batch, slots=jax.device_put(slots))

    @standard_modes()
    def pack(self, x: Shaped[Array, "B S ..."]) -> Shaped[Array, "tokens ..."]:
        """From `from_padded`'s layout to rows. Padding rows are 0."""
        valid, x = self._padded_layout("pack"), _any_array("x", x)
        if x.shape[:2] != valid.shape:
            raise ValueError(f"x must start with axes {list(valid.shape)}, got {list(x.shape)}")
        (source,) = jnp.nonzero(valid.ravel(), size=valid.size, fill_value=valid.size)
        flat = x.reshape(valid.size, *x.shape[2:])
        return flat.at[source].get(mode="fill", fill_value=0)

    @standard_modes()
    def unpack(self, y: Shaped[Array, "tokens ..."]) -> Shaped[Array, "B S ..."]:
        """The inverse of `pack`. Entries that were not valid are 0."""
        valid, y = self._padded_layout("unpack"), _any_array("y", y)
        if y.shape[:1] != (valid.size,):
            raise ValueError(f"y must have {valid.size} rows, got shape {list(y.shape)}")
        row = jnp.where(valid, jnp.cumsum(valid).reshape(valid.shape) - 1, valid.size)
        return y.at[row].get(mode="fill", fill_value=0)

    def _padded_layout(self, method: str) -> jax.Array:
        if self._valid is None:
            raise ValueError(f"{method} needs a batch made by Batch.from_padded")
        return self._valid

    def __repr__(self) -> str:
        leaves = jax.tree.leaves(self)
        if not leaves or not all(hasattr(x, "dtype") for x in leaves):  # A tree of shardings, say.
            return f"Batch({self.kv_lens!r}, ...)"
        fields = []
        if checks.is_concrete(self) and not any(map(_is_deleted, leaves)):
            q, kv = np.diff(np.asarray(self.cu_q_lens)), np.asarray(self.kv_lens)
            fields += [f"q_lens={_abridged(q)}", f"kv_lens={_abridged(kv)}"]
        fields += [f"max_tokens={self.max_tokens}", f"max_seqs={self.max_seqs}"]
        if self.page_table is not None:
            fields += [f"max_pages={self.page_table.shape[-1]}", f"page_size={self.page_size}"]
        nbytes = sum(x.size * x.dtype.itemsize for x in leaves)
        return f"Batch({', '.join(fields)}, mode={self.mode!r}, {nbytes:,} bytes)"


def _for_each(page_table: Any, function: Callable[[Any], Any]) -> Any:
    """`function` of a table, or of each in a dict by window."""
    if not isinstance(page_table, Mapping):
        return function(page_table)
    return {key: function(x) for key, x in windows.ordered("page_table", page_table).items()}


def _page_size(value: Any) -> int:
    return checks.integer("page_size", value, maximum=MAX_KV_LEN)


def _max_tokens(value: Any) -> int:
    return checks.integer("max_tokens", value, minimum=0, maximum=MAX_TOKENS)


def _any_array(name: str, x: Any) -> jax.Array:
    array = x if isinstance(x, jax.Array) else checks.as_array(name, x, "numbers")
    if not isinstance(array, jax.Array) and array.dtype.kind in "OSU":
        raise TypeError(f"{name} must hold numbers, got {array.dtype}")
    return jnp.asarray(array)


def _is_deleted(x: Any) -> bool:
    return isinstance(x, jax.Array) and x.is_deleted()


def _abridged(lengths: np.ndarray) -> str:
    return " ".join(np.array2string(lengths, threshold=16, formatter={"int": str}).split())
