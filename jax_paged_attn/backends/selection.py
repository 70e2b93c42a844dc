"""Which backend serves a call."""

import dataclasses
import warnings
from typing import Any

import jax

from jax_paged_attn.backends.call import Call, describe_call
from jax_paged_attn.backends.interface import Backend
from jax_paged_attn.backends.mosaic_gpu import MosaicGPU
from jax_paged_attn.backends.mosaic_tpu import MosaicTPU
from jax_paged_attn.backends.operands import check_heads_whole
from jax_paged_attn.backends.reference import Reference
from jax_paged_attn.backends.shards import shard_shapes
from jax_paged_attn.backends.xla import XLA
from jax_paged_attn.batch import Batch
from jax_paged_attn.cache import KVCache, LatentCache
from jax_paged_attn.common import checks
from jax_paged_attn.common.modes import standard_modes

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
    if (asked := named_backend(implementation)) is None or asked._is_ours:
        check_heads_whole("q", call.q, call.cache)
    call = shard_shapes(call)
    if asked is not None:
        if reason := _refusal(asked, call):
            raise NotImplementedError(f"{asked.name} cannot serve this call: {reason}")
        return asked
    # Attention over `indices` is a gather, and is meant for xla everywhere.
    if call.indices is None and (kernels := KERNELS_FOR.get(call.target.platform)) is not None:
        if (reason := kernels.unsupported(call)) is None:
            return kernels
        message = f"attention falls back from {kernels.name} to the slower xla: {reason}"
        if message not in _warned:
            _warned.add(message)
            warnings.warn(message, stacklevel=4)  # Past the operation and its decorator.
    return BY_NAME["xla"]


@standard_modes()
def explain(
    q: jax.Array, cache: KVCache | LatentCache, batch: Batch, **options: Any
) -> dict[str, str | None]:
    """Each backend's reason for refusing this `paged_attention` call, or None where it accepts.

    The fastest comes first, so `implementation=None` takes the first that accepts. Nothing runs,
    and the arrays may be `jax.ShapeDtypeStruct`s. An `implementation` among the options answers
    for its name. With a `LatentCache` the call is `mla_attention`'s, and `q` is its two queries
    joined along their last axis.
    """
    asked = named_backend(options.pop("implementation", None))
    indices: Any = None
    if isinstance(cache, LatentCache):
        cache, indices = KVCache(cache.storage), options.pop("indices", None)
        options.setdefault("scale", 1)
    if indices is not None and not isinstance(indices, jax.ShapeDtypeStruct):
        indices = checks.int_array("indices", indices, 2)
    call = dataclasses.replace(describe_call(q, cache, batch, **options), indices=indices)
    call = shard_shapes(call)
    backends = BY_NAME if asked is None else {**BY_NAME, asked.name: asked}
    return {name: _refusal(backend, call) for name, backend in backends.items()}
