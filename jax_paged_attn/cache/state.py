"""`StateCache`: arrays of a fixed size for each sequence, for recurrent layers and convolutions."""

import dataclasses
import math
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree import static
from jax.typing import ArrayLike

from jax_paged_attn.batch import Batch, Ints
from jax_paged_attn.common import checks
from jax_paged_attn.common.limits import MAX_LAYERS, MAX_STATES, check_fits
from jax_paged_attn.common.modes import standard_modes
from jax_paged_attn.common.units import in_units


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class StateCache:
    """A row of arrays for each sequence. The batch says which row is whose.

    Like a `KVCache` it is a pytree and a value. In each step a layer reads its state once, and then
    writes it once. Make one with `create`.
    """

    # Each leaf is [layers * states, ...]: as in a pool, choosing a layer only offsets the rows.
    _arrays: Any
    num_layers: int | None = static(default=None)
    # In an engine a sequence may read one row and write another, so reads must come first.
    _in_engine: Literal["unwritten", "written"] | None = static(default=None)

    @classmethod
    @standard_modes()
    def create(cls, *, num_states: int, like: Any, num_layers: int | None = None) -> "StateCache":
        """Zeros. With `num_layers`, each layer has `num_states` rows.

        `like` is a pytree of one sequence's arrays, or of `jax.ShapeDtypeStruct`s. Only their
        shapes and dtypes are used.
        """
        if num_layers is not None:
            num_layers = checks.integer("num_layers", num_layers, maximum=MAX_LAYERS)
        rows = checks.integer("num_states", num_states, maximum=MAX_STATES) * (num_layers or 1)
        if rows >= checks.INT32_MAX:
            raise ValueError(f"num_states * num_layers is {rows}, but must be below 2**31 - 1")
        leaves = jax.tree.leaves(like)
        if not leaves or not all(hasattr(x, "shape") and hasattr(x, "dtype") for x in leaves):
            raise TypeError(f"like must be an array, or a pytree of them; got {like!r:.80}")
        check_fits(f"a state of num_states={num_states}", rows * _nbytes(leaves))

        def zeros(x: Any) -> jax.Array:
            return jnp.zeros((rows, *x.shape), jax.dtypes.canonicalize_dtype(x.dtype))

        return cls(jax.tree.map(zeros, like), num_layers)

    @property
    def num_states(self) -> int:
        """The rows that each layer has."""
        first, *_ = jax.tree.leaves(self._arrays)
        return first.shape[0] // (self.num_layers or 1)

    @property
    def nbytes(self) -> int:
        return _nbytes(jax.tree.leaves(self._arrays))

    @standard_modes()
    def read(self, batch: Batch, layer: ArrayLike | None = None) -> Any:
        """Each sequence's state before this step, as `like` with a leading axis of `max_seqs`.

        It is zeros for a sequence that starts at position 0, and for an idle one. Under `jit`, a
        row that is out of range reads as NaN.
        """
        checks.instance("batch", batch, Batch)
        if self._in_engine == "written":
            raise ValueError(
                "this StateCache is read after it was written, but a step reads it once and then "
                "writes it once; give each layer a cache of its own, or use num_layers"
            )
        rows = self._located(batch.state_sources, batch, layer)
        resumes = (batch.q_lens > 0) & (batch.kv_lens > batch.q_lens)

        def gather(x: jax.Array) -> jax.Array:
            kept = resumes.reshape(-1, *[1] * (x.ndim - 1))
            return jnp.where(kept, x.at[rows].get(mode="fill"), jnp.zeros((), x.dtype))

        return jax.tree.map(gather, self._arrays)

    @standard_modes()
    def write(self, x: Any, batch: Batch, layer: ArrayLike | None = None) -> Self:
        """A cache with each sequence's state after this step, rounded to the dtypes of `like`.

        `x` is shaped as `read`'s result. Idle sequences are not written, nor under `jit` is a row
        that is out of range.
        """
        checks.instance("batch", batch, Batch)
        self._check_like(x, batch.max_seqs)
        rows = self._located(batch.state_rows, batch, layer)

        def scatter(old: jax.Array, new: Any) -> jax.Array:
            return old.at[rows].set(jnp.asarray(new).astype(old.dtype), mode="drop")

        new = dataclasses.replace(self, _arrays=jax.tree.map(scatter, self._arrays, x))
        is_finished = self._in_engine and self.num_layers is None
        return dataclasses.replace(new, _in_engine="written") if is_finished else new

    @standard_modes()
    def fork(self, parents: Ints) -> Self:
        """A cache whose row `i` is what row `parents[i]` was, in every layer.

        It goes with `PageAllocator.fork`. Rows past `parents` stay as they are, and under `jit` so
        does one whose parent is out of range.
        """
        parents, states = checks.int_array("parents", parents, 1), self.num_states
        if len(parents) > states:
            raise ValueError(f"parents has {len(parents)} entries, but num_states is {states}")
        checks.below("parents", parents, states, "the states")
        children = np.arange(len(parents), dtype=np.int32)
        parents = jnp.where((parents >= 0) & (parents < states), parents, children)
        first = states * np.arange(self.num_layers or 1, dtype=np.int32)[:, None]
        arrays = jax.tree.map(
            lambda x: x.at[first + children].set(x[first + parents]), self._arrays
        )
        return dataclasses.replace(self, _arrays=arrays)

    def _take(self, row: jax.Array) -> Any:
        """One row of every layer."""
        return jax.tree.map(lambda x: x[self._in_each_layer(row)], self._arrays)

    def _put(self, row: jax.Array, taken: Any) -> Self:
        rows = self._in_each_layer(row)
        arrays = jax.tree.map(lambda old, new: old.at[rows].set(new), self._arrays, taken)
        return dataclasses.replace(self, _arrays=arrays)

    def _in_each_layer(self, row: jax.Array) -> jax.Array:
        return row + self.num_states * np.arange(self.num_layers or 1, dtype=np.int32)

    def _located(self, rows: Any, batch: Batch, layer: Any) -> jax.Array:
        """Where a layer's rows lie in the arrays; past their end for idle and for bad ones."""
        states, layers = self.num_states, self.num_layers
        if self._in_engine and not batch._states:
            raise ValueError(
                "batch does not say which states are its sequences'; pass on the batch that the "
                "model was given, or call with_state_rows with its state_rows and state_sources"
            )
        if layers is None and layer is not None:
            raise ValueError("layer is only for a cache made with num_layers; this one holds one")
        if layers is not None and layer is None:
            raise ValueError(f"layer is required, since the cache holds {layers} layers")
        layer = checks.int_array("layer", 0 if layer is None else layer, 0)
        checks.below("layer", layer, layers or 1, "the cache's layers")
        if checks.is_concrete(rows, batch):
            in_use = np.asarray(rows)[np.diff(np.asarray(batch.cu_q_lens)) > 0]
            checks.below("batch.state_rows", in_use, states, "the cache's states")
        valid = (batch.q_lens > 0) & (rows >= 0) & (rows < states)
        valid &= (layer >= 0) & (layer < (layers or 1))
        return jnp.where(valid, layer * states + rows, states * (layers or 1))

    def _check_like(self, x: Any, seqs: int) -> None:
        structure: Any = jax.tree.structure(self._arrays)
        if structure != jax.tree.structure(x):
            raise TypeError(f"x must have the structure of like, {structure}; got {x!r:.80}")
        leaves = zip(jax.tree.leaves_with_path(x), jax.tree.leaves(self._arrays), strict=True)
        for (path, new), old in leaves:
            name, shape = f"x{jax.tree_util.keystr(path)}", (seqs, *old.shape[1:])
            if not (hasattr(new, "shape") and hasattr(new, "dtype")):
                raise TypeError(f"{name} must be an array, got {type(new).__name__}")
            if new.shape != shape:
                raise ValueError(
                    f"{name} must have shape {list(shape)}, a state for each of the batch's "
                    f"max_seqs; got {list(new.shape)}"
                )
            if jnp.issubdtype(new.dtype, jnp.inexact) > jnp.issubdtype(old.dtype, jnp.inexact):
                raise TypeError(f"{name} is {new.dtype}, but the cache holds {old.dtype}")

    def __repr__(self) -> str:
        leaves = jax.tree.leaves(self._arrays)
        if not leaves or not all(hasattr(x, "dtype") for x in leaves):  # A tree of shardings, say.
            return f"StateCache({self._arrays!r})"
        layers = "" if self.num_layers is None else f"num_layers={self.num_layers}, "
        like = ", ".join(f"{x.dtype}{list(x.shape[1:])}" for x in leaves)
        return f"StateCache({layers}num_states={self.num_states}, {like}, {in_units(self.nbytes)})"


def _nbytes(arrays: list[Any]) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in arrays)
