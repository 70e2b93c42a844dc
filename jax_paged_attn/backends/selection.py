"""Which backend serves a call."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any, Unpack

import jax
import numpy as np
from jax.typing import ArrayLike

from jax_paged_attn.backends.call import Call, WriteCall, describe_call
from jax_paged_attn.backends.interface import Backend
from jax_paged_attn.backends.mosaic_gpu import MosaicGPU
from jax_paged_attn.backends.mosaic_tpu import MosaicTPU
from jax_paged_attn.backends.operands import check_heads_whole
from jax_paged_attn.backends.reference import Reference
from jax_paged_attn.backends.shards import shard_shapes
from jax_paged_attn.backends.target import Target
from jax_paged_attn.backends.unpaged import describe_packed
from jax_paged_attn.backends.xla import XLA
from jax_paged_attn.batch import Batch
from jax_paged_attn.cache import KVCache, LatentCache
from jax_paged_attn.common import checks
from jax_paged_attn.common.keywords import shows_options
from jax_paged_attn.common.modes import standard_modes
from jax_paged_attn.options import CacheOptions

Implementation = Backend | str | None

BY_NAME: dict[str, Backend] = {b.name: b for b in (MosaicTPU(), MosaicGPU(), XLA(), Reference())}
KERNELS_FOR = {"tpu": BY_NAME["mosaic_tpu"], "gpu": BY_NAME["mosaic_gpu"]}
_warned: set[str] = set()


def named_backend(implementation: Implementation) -> Backend | None:
    """The backend that was asked for, if any."""
    if implementation is None or isinstance(implementation, Backend):
        return implementation
    if not isinstance(implementation, str):
        raise TypeError(
            f"implementation must be None, a name or a Backend instance, got {implementation!r}"
        )
    checks.one_of("implementation", implementation, tuple(BY_NAME))
    return BY_NAME[implementation]


def _refusal(backend: Backend, call: Call) -> str | None:
    if missing := call.options - backend.supported_options:
        return f"its supported_options lack {', '.join(sorted(missing))}"
    return backend.unsupported(call)


def select(implementation: Implementation, call: Call) -> Backend:
    """The backend asked for, which never falls back, or else the fastest that supports the call."""
    if (asked := named_backend(implementation)) is None or asked.capabilities.no_collectives:
        check_heads_whole("q", call.q, call.cache)
    call = shard_shapes(call)
    if asked is not None:
        if reason := _refusal(asked, call):
            raise NotImplementedError(f"{asked.name} cannot serve this call: {reason}")
        return asked
    # Attention over `indices` is a gather, and is meant for xla everywhere.
    if call.indices is None and (kernels := KERNELS_FOR.get(call.target.platform)) is not None:
        if (reason := _refusal(kernels, call)) is None:
            return kernels
        message = f"attention falls back from {kernels.name} to the slower xla: {reason}"
        if message not in _warned:
            _warned.add(message)
            warnings.warn(message, stacklevel=_levels_to_the_caller())
    return BY_NAME["xla"]


def _levels_to_the_caller() -> int:
    """For a warning's `stacklevel`: past the frames of this package and of its decorators."""
    frame, level = inspect.currentframe(), 0
    while frame and frame.f_globals.get("__name__", "").startswith(
        ("jax_paged_attn.", "contextlib")
    ):
        frame, level = frame.f_back, level + 1
    return level


def select_writer(implementation: Implementation, target: Target) -> Backend:
    """Any backend can serve any write, by XLA's scatter if in no other way."""
    return named_backend(implementation) or KERNELS_FOR.get(target.platform, BY_NAME["xla"])


class Explanation(dict[str, str | None]):
    """By each backend's name, its reason for refusing the call, or None where it accepts.

    Attributes:
        scatter_writes: The backends whose `write_kv` of this step would be XLA's scatter and not a
            kernel of their own, each with its reason.
        xla_backward: For `ragged_attention`, the backends whose backward pass would be XLA and not
            kernels of their own, each with its reason.
    """

    def __init__(
        self,
        refusals: Any = (),
        scatter_writes: Any = (),
        named: str | None = None,
        xla_backward: Any = (),
    ) -> None:
        super().__init__(refusals)
        self.scatter_writes: dict[str, str] = dict(scatter_writes)
        self.xla_backward: dict[str, str] = dict(xla_backward)
        self._named = named

    def __repr__(self) -> str:
        notes = {
            "writes by XLA's scatter": self.scatter_writes,
            "leaves the backward pass to XLA": self.xla_backward,
        }
        return super().__repr__() + "".join(
            f"  # {self._named} {what}: {reasons[self._named]}"
            for what, reasons in notes.items()
            if self._named in reasons
        )


# `jax.tree` takes a subclass of dict for a leaf.
jax.tree_util.register_pytree_node(Explanation, lambda x: ([dict(x)], None), lambda _, x: x[0])


@shows_options
@standard_modes()
def explain(
    q: jax.Array | np.ndarray | jax.ShapeDtypeStruct,
    cache: KVCache | LatentCache | tuple[Any, Any],
    batch: Batch,
    *,
    scale: float | None = None,
    return_lse: bool = False,
    layer: ArrayLike | None = None,
    indices: ArrayLike | jax.ShapeDtypeStruct | None = None,
    implementation: Implementation = None,
    **options: Unpack[CacheOptions],
) -> Explanation:
    """Each backend's reason for refusing this `paged_attention` call, or None where it accepts.

    The result is a dict. The fastest backend comes first, so `implementation=None` takes the first
    that accepts. Its `scatter_writes` says which would write by XLA's scatter, and why; if
    `implementation` is among them, printing the result says so too. An instance given as
    `implementation` answers for its name.

    Nothing runs, and the arrays may be `jax.ShapeDtypeStruct`s. With a `LatentCache` the call is
    `mla_attention`'s: `q` is its two queries joined along their last axis, and it takes `indices`.
    With a tuple `(k, v)` in place of a cache it is `ragged_attention`'s, whose dropout changes no
    answer, and the result's `xla_backward` says which would leave the gradients to XLA.
    """
    asked = named_backend(implementation)
    backends = BY_NAME if asked is None else {**BY_NAME, asked.name: asked}
    named = None if asked is None else asked.name
    if isinstance(cache, LatentCache):
        cache, scale = KVCache(cache.storage), 1 if scale is None else scale
    elif indices is not None:
        raise TypeError("indices is only for a LatentCache")
    if indices is not None and not isinstance(indices, jax.ShapeDtypeStruct):
        indices = checks.int_array("indices", indices, 2)
    keywords: dict[str, Any] = {"scale": scale, "return_lse": return_lse, **options}
    keywords |= {} if layer is None else {"layer": layer}
    is_ragged = isinstance(cache, tuple) and len(cache) == 2
    if isinstance(cache, tuple) and is_ragged:
        call = describe_packed(q, *cache, batch, keywords, None)
    else:
        call = describe_call(q, cache, batch, **keywords)  # type: ignore[arg-type]
    call = shard_shapes(call.replace(indices=indices))
    refusals = {name: _refusal(backend, call) for name, backend in backends.items()}

    def reasons(ask: Callable[[Backend], str | None]) -> dict[str, str]:
        return {name: why for name, backend in backends.items() if (why := ask(backend))}

    if is_ragged:
        return Explanation(refusals, (), named, reasons(lambda x: x.why_xla_backward(call)))
    return Explanation(refusals, reasons(lambda x: x.why_scatter(_write_shapes(call))), named)


def _write_shapes(call: Call) -> WriteCall:
    """The write that comes before the call, with shapes for its rows."""
    storage, tokens = call.cache.storage, call.batch.max_tokens
    k, v = (jax.ShapeDtypeStruct((tokens, x.shape[-1]), x.dtype) for x in storage.pools)
    slots: Any = jax.ShapeDtypeStruct((tokens,), np.int32)
    return WriteCall(storage.pools, (k, v), slots, call.target, storage.format)
