"""Seeing which backends a traced program calls, and with what."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from jax_paged_attn.backends.call import Call
from jax_paged_attn.backends.interface import Backend
from jax_paged_attn.backends.shards import shard_shapes
from jax_paged_attn.cache import KVCache
from pallas_kernels.pages import PageFormat


class SeenCall(NamedTuple):
    backend: Backend
    call: Call  # One device's share, with shapes for its arrays.


class Seen:
    """The operations traced so far, in order."""

    def __init__(self) -> None:
        self.calls: list[SeenCall] = []
        self.writers: dict[PageFormat, list[Backend]] = {}
        self.rope_writes: list[tuple[Backend, PageFormat, int]] = []  # The last is Q's heads.


# Unlike a context variable, this is part of `jit`'s cache key. So a model's own jitted functions
# are traced again, where a cached trace would hide their calls.
_seen = jax.make_user_context(None)


@contextlib.contextmanager
def watching_calls() -> Iterator[Seen]:
    """Records each write and each call of attention that is traced meanwhile."""
    seen = Seen()
    with _seen(seen):
        yield seen


def report_call(backend: Backend, call: Call) -> contextlib.AbstractContextManager[Any]:
    """Records the call, and returns a context to run it in.

    That context has no watcher, so `jit` can reuse the kernels' trace outside the watch.
    """
    if (seen := _seen.value) is None:
        return contextlib.nullcontext()
    shapes = jax.tree.map(_shape_of, shard_shapes(call))
    if call.cache.storage.mesh_axis is not None and (call.score_mod or call.mask_mod):
        ids: Any = jax.ShapeDtypeStruct(shapes.q.shape[1:2], "int32")  # A shard gets these.
        shapes = shapes.replace(head_ids=ids)
    seen.calls.append(SeenCall(backend, shapes))
    return _seen(None)


def report_write(backend: Backend, cache: KVCache) -> contextlib.AbstractContextManager[Any]:
    """As `report_call`."""
    if (seen := _seen.value) is None:
        return contextlib.nullcontext()
    if backend not in (writers := seen.writers.setdefault(cache.storage.format, [])):
        writers.append(backend)
    return _seen(None)


def report_rope_write(
    backend: Backend, cache: KVCache, q_heads: int
) -> contextlib.AbstractContextManager[Any]:
    """As `report_write`, for a write that applies RoPE too."""
    write = backend, cache.storage.format, q_heads
    if (seen := _seen.value) is not None and write not in seen.rope_writes:
        seen.rope_writes.append(write)
    return report_write(backend, cache)


def _shape_of(x: Any) -> jax.ShapeDtypeStruct:
    """With no sharding."""
    aval = jax.typeof(x)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype)
