"""The weights that an engine runs with."""

import itertools
import operator
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jax_paged_attn.nn.parallel import placements
from jax_paged_attn.serving.execution.model_watch import AttributeWatch, EvalModes
from jax_paged_attn.serving.execution.projections import kernels_to_transpose, put_kernels_first
from jax_paged_attn.sharding.transfers import put, to_host

_Identity = tuple[int, int]


class Weights:
    """A model's state as a flat list of arrays, which `jit` takes much faster than a `State`.

    Every array is committed to a device, and stays there, since a move would recompile. JAX
    arrays are shared with the caller, as a second copy may not fit. NumPy arrays are copied.
    """

    def __init__(self, model: Any, mesh: Any = None, before: "Weights | None" = None) -> None:
        """`mesh` is that of the model's caches, if they have one.

        `before` is for the same model, before a module of it was replaced. Weights that were given
        to `update_weights` carry over from it.
        """
        self.graph, self.model_state = nnx.split(model)
        self._structure: Any
        arrays, self._structure = jax.tree.flatten(self.model_state)
        self._indices = {name: i for i, name in enumerate(_names(self.model_state))}
        self._placements = {".".join(map(str, path)): x for path, x in placements(model).items()}
        self.replicated = (
            _replicated(arrays) if mesh is None else NamedSharding(mesh, PartitionSpec())
        )
        self._transposed = kernels_to_transpose(model, arrays, self.replicated.device_set)
        self._identities = _identities(self.model_state)
        kept = before._unchanged(dict(zip(self._identities, arrays, strict=True))) if before else {}
        values = map(kept.get, self._identities, arrays)
        placed = map(self._placed, self._indices, map(_unshared, values))
        self.arrays = [
            self._transpose_if_needed(i, self.on_devices(x)) for i, x in enumerate(placed)
        ]
        # The identities of the leaves that `update_weights` has made differ from the model's.
        self._overridden: set[_Identity] = before._overridden & kept.keys() if before else set()
        self._eval_modes: EvalModes = EvalModes(model, before._eval_modes if before else None)
        self._track(model, self.model_state)
        # The model as it was last taken up: what its `Variable`s held, and the leaves of that.
        self._seen_values, self._seen_leaves = self._model_values(), arrays

    def model(self, arrays: list[jax.Array]) -> Any:
        """The model with these weights, for use under `jit`."""
        leaves = itertools.starmap(self._transpose_if_needed, enumerate(arrays))
        model = nnx.merge(self.graph, self._structure.unflatten(leaves))
        self._eval_modes.apply(model)
        if self._transposed:
            put_kernels_first(model)
        return model

    def _transpose_if_needed(self, index: int, x: jax.Array) -> jax.Array:
        """Between the model's layout of an array and the engine's, either way."""
        return x.T if index in self._transposed else x

    def _placed(self, name: str, x: Any) -> Any:
        """Shards a parameter that came in its unsharded shape, as from `gather_state`."""
        placement = self._placements.get(name)
        return placement.place(x) if placement and jnp.shape(x) == placement.plain_shape else x

    def on_devices(self, x: Any) -> jax.Array:
        """Leaves an array as it is if it is on the weights' devices, and else copies it to each."""
        there = isinstance(x, jax.Array) and x.sharding.device_set == self.replicated.device_set
        return put(x, x.sharding if there else self.replicated)

    def is_touched(self, model: Any) -> bool:
        """Whether anything in the model was assigned to. It is quick enough for every step."""
        return model is not self._watch.model or self._watch.touched() or self._is_reassigned()

    def structure_changed(self, model: Any) -> bool:
        """Whether a module or a static attribute was replaced, which calls for new steps."""
        if model is self._watch.model and not self._watch.touched():
            # A `Variable` may also hold a tuple that grows, as under `sow`.
            return self._is_reassigned() and jax.tree.structure(self.model_state) != self._structure
        graph, state = nnx.split(model)
        if graph != self.graph or jax.tree.structure(state) != self._structure:
            return True
        self._track(model, state)
        return False

    def model_changed(self) -> bool:
        """Whether the model was updated in place since the weights were last set.

        `nnx.jit` leaves new arrays in a model that it only read, so those are compared by value.
        """
        if not self._is_reassigned():
            return False
        leaves, overruled = jax.tree.leaves(self.model_state), []
        for name, i in self._indices.items():
            if leaves[i] is not self._seen_leaves[i] and self._is_as_seen(i, leaves[i]):
                self._seen_leaves[i] = leaves[i]
                overruled += [name] if self._identities[i] in self._overridden else []
        if not any(map(operator.is_not, leaves, self._seen_leaves)):
            self._seen_values = self._model_values()
            return False
        if overruled:
            warnings.warn(
                f"the model has changed, but not its {overruled[0]}, for which the engine keeps "
                "what update_weights gave; call update_weights(nnx.state(model)) to serve it whole",
                stacklevel=2,
            )
        return True

    def _is_reassigned(self) -> bool:
        return any(map(operator.is_not, self._model_values(), self._seen_values))

    def _is_as_seen(self, index: int, leaf: Any) -> bool:
        seen = self._seen_leaves[index]
        if isinstance(seen, np.ndarray) and self._identities[index] not in self._overridden:
            return (
                leaf is seen
            )  # It may have been edited in place since, so its value says nothing.
        return _same(leaf, seen)

    def checked(self, state: Any) -> list[jax.Array]:
        """New `arrays`: with what has changed in the model, and then with what `state` gives."""
        if not isinstance(state, nnx.State | dict):
            raise TypeError(f"state must be an nnx.State or a dict, got {type(state).__name__}")
        leaves = jax.tree.leaves(self.model_state)
        pairs = zip(self._indices, leaves, self._seen_leaves, strict=True)
        changed = {name: leaf for name, leaf, seen in pairs if leaf is not seen}
        given = dict(zip(_names(state), jax.tree.leaves(state), strict=True))
        arrays = list(self.arrays)
        for name, new in (changed | given).items():
            if name not in self._indices:
                raise ValueError(f"state has {name}, which the model lacks")
            arrays[self._indices[name]] = self._replacement(name, new, from_state=name in given)
        return arrays

    def _replacement(self, name: str, given: Any, *, from_state: bool) -> jax.Array:
        """`given`, with the shape, dtype and sharding that the compiled steps expect."""
        if _is_deleted(given):
            raise _deleted(name)
        index, placement = self._indices[name], self._placements.get(name)
        old, new = self.arrays[index], self._placed(name, _unshared(given))
        if placement and placement.parts and jnp.ndim(new) == old.ndim - 1:  # Stacked layers.
            new = placement.arranged(to_host(new))
        if old.dtype == jnp.float32 and old.ndim == 1 and _is_half(new):
            new = new.astype(old.dtype)  # A 16-bit model may keep its norms in float32.
        elif from_state and _is_half(old) and jnp.result_type(new) == jnp.float32:
            new = _rounded(name, new, old.dtype)  # A trainer's master weights.
        shape = old.shape[::-1] if index in self._transposed else old.shape
        if jnp.shape(new) != shape or jnp.result_type(new) != old.dtype:
            has = f"{name} as {jnp.result_type(given)}{list(jnp.shape(given))}"
            had = f"{old.dtype}{list(shape)}"
            raise ValueError(
                f"state has {has}, but the model has {had}"
                if from_state
                else f"the model now has {has}, but had {had}; make a new Engine"
            )
        return self._transpose_if_needed(index, put(new, old.sharding))

    def set(self, arrays: list[jax.Array], state: Any) -> None:
        """Takes the result of `checked(state)`."""
        leaves = jax.tree.leaves(self.model_state)
        given = dict(zip(_names(state), jax.tree.leaves(state), strict=True))
        for name, i in self._indices.items():
            if given.get(name, leaves[i]) is not leaves[i]:
                self._overridden.add(self._identities[i])
            elif name in given or leaves[i] is not self._seen_leaves[i]:
                self._overridden.discard(self._identities[i])
        self.arrays, self._seen_values, self._seen_leaves = arrays, self._model_values(), leaves

    def replace_deleted(self, state: Any) -> None:
        """Replaces each donated or deleted array by its value in `state`.

        It can then carry over to the `Weights` of a changed model.
        """
        for name, new in zip(_names(state), jax.tree.leaves(state), strict=True):
            if (i := self._indices.get(name)) is not None and self.arrays[i].is_deleted():
                self.arrays[i] = self._replacement(name, new, from_state=True)

    def check_alive(self) -> None:
        """Raises if the caller has donated or deleted one of the shared arrays."""
        if any(map(operator.methodcaller("is_deleted"), self.arrays)):
            raise _deleted(next(n for n, i in self._indices.items() if self.arrays[i].is_deleted()))

    def _track(self, model: Any, state: Any) -> None:
        # A `Variable` may have been replaced, but what `update_weights` gave goes by position.
        renamed = dict(zip(self._identities, _identities(state), strict=True))
        self._overridden = {renamed[identity] for identity in self._overridden}
        self.model_state, self._identities = state, [*renamed.values()]
        self._variables = [node for node in _nodes(state) if isinstance(node, nnx.Variable)]
        self._watch = AttributeWatch(model)

    def _model_values(self) -> list[Any]:
        # The state is last, so that an array outside any `Variable` counts too.
        return [*map(operator.methodcaller("get_raw_value"), self._variables), self.model_state]

    def _unchanged(self, leaves: dict[_Identity, Any]) -> dict[_Identity, jax.Array]:
        """The engine's arrays for those of `leaves` that it has seen, in the model's layout."""
        kept = {}
        for (name, i), identity in zip(self._indices.items(), self._identities, strict=True):
            if identity in leaves and self._is_as_seen(i, leaves[identity]):
                if self.arrays[i].is_deleted():
                    raise _deleted(name)
                kept[identity] = self._transpose_if_needed(i, self.arrays[i])
        return kept


def _nodes(state: Any) -> list[Any]:
    return jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, nnx.Variable))


def _identities(state: Any) -> list[_Identity]:
    """An id for each leaf. Unlike its path, this stays when its module is wrapped in another."""
    return [(id(node), i) for node in _nodes(state) for i in range(len(jax.tree.leaves(node)))]


def _unshared(x: Any) -> Any:
    """A transfer may read a NumPy array later, and on a CPU it may use its memory for good."""
    return x.copy() if isinstance(x, np.ndarray) else x


def _is_half(x: Any) -> bool:
    return jnp.result_type(x) in (jnp.bfloat16, jnp.float16)


def _rounded(name: str, x: Any, dtype: jnp.dtype) -> jax.Array:
    rounded = jnp.asarray(x).astype(dtype)
    if dtype == jnp.float16 and jnp.isinf(rounded).sum() > jnp.isinf(x).sum():
        raise ValueError(f"state has a value in {name} that overflows float16; serve in bfloat16")
    return rounded


def _is_deleted(x: Any) -> bool:
    return isinstance(x, jax.Array) and x.is_deleted()


def _deleted(name: str) -> RuntimeError:
    return RuntimeError(
        f"the weight {name} has been deleted, probably by donation to a jitted function. The "
        "engine shares the JAX arrays that it is given: call update_weights with the new state, "
        "or give it a copy, jax.tree.map(jnp.copy, state)"
    )


def _same(new: Any, seen: Any) -> bool:
    """By value."""
    if new is seen or _is_deleted(seen) or _is_deleted(new):
        return new is seen
    if jnp.result_type(new) != jnp.result_type(seen):
        return False
    if jnp.issubdtype(jnp.result_type(seen), jax.dtypes.prng_key):
        new, seen = jax.random.key_data(new), jax.random.key_data(seen)
    return bool(jnp.array_equal(new, seen, equal_nan=True))


def _names(state: Any) -> list[str]:
    """Each leaf's dotted path, which is the same for a `State` and for its pure dict."""
    paths = (path for path, _ in jax.tree.leaves_with_path(state))
    names = (jax.tree_util.keystr(path, simple=True, separator=".") for path in paths)
    return [name.removesuffix(".value").rstrip(".") for name in names]


def _replicated(arrays: list[Any]) -> Sharding:
    """A whole copy on each device that holds weights."""
    placed = [x.sharding for x in arrays if isinstance(x, jax.Array) and x.committed]
    widest = max(placed or [jnp.zeros(()).sharding], key=lambda sharding: sharding.num_devices)
    if isinstance(widest, NamedSharding):
        return NamedSharding(widest.mesh, PartitionSpec())
    return widest
