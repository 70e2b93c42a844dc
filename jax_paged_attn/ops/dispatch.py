"""From a checked call to its result: what every attention operation ends with."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jax_paged_attn.backends.call import Call
from jax_paged_attn.backends.interface import Backend
from jax_paged_attn.backends.pallas import PallasBackend
from jax_paged_attn.backends.shards import on_each_shard
from jax_paged_attn.backends.tiled import TiledBackend
from jax_paged_attn.common import compat
from jax_paged_attn.ops.watch import report_call
from jax_paged_attn.sharding.axis import MeshAxis
from jax_paged_attn.sharding.varying import varying_axes
from pallas_kernels.formats import saturate
from pallas_kernels.softmax import Attended


def run(backend: Backend, call: Call) -> Attended:
    """The backend's result, with the padding rows empty. Its LSE is None unless asked for."""
    if not len(call.q):
        out = jnp.zeros((*call.q.shape[:2], call.cache.v_head_dim), call.q.dtype)
        return Attended(out, jnp.zeros(call.q.shape[:2], jnp.float32) if call.return_lse else None)
    if not backend._is_ours and not isinstance(backend, PallasBackend):
        call = _head_ids_in_mods(call)
    with contextlib.nullcontext() if varying_axes(call) else compat.without_vma_checks():
        out, lse = getattr(backend, call.batch.mode)(call)
    if call.return_lse and lse is None:
        raise TypeError(f"{type(backend).__name__} returned no lse, though return_lse is set")
    result = Attended(out, lse if call.return_lse else None)
    # The tiled kernels empty the padding rows themselves, which saves a pass over the output.
    return result if isinstance(backend, TiledBackend) else result.keep(call.batch.token_mask)


def on_devices(
    function: Callable[..., Any],
    backend: Backend,
    mesh_axis: MeshAxis | None,
    call: Call,
    *kv: jax.Array,
) -> Any:
    """`function(backend, call, *kv)` for each device's heads."""
    # In a user's `shard_map` it may have collectives.
    if mesh_axis is None and not backend._is_ours:
        return function(backend, call, *kv)
    return on_each_shard(functools.partial(function, backend), mesh_axis, call, *kv)


def _head_ids_in_mods(call: Call) -> Call:
    """For a user's backend, which numbers the heads that it is given from 0."""
    if call.head_ids is None:
        return call

    def renumbered(mod: Any, ids: jax.Array, *args: Any) -> jax.Array:
        *scores, at = args
        return mod(*scores, at._replace(head=ids[at.head]))

    score_mod, mask_mod = (
        mod and Partial(renumbered, mod, call.head_ids) for mod in (call.score_mod, call.mask_mod)
    )
    return dataclasses.replace(call, score_mod=score_mod, mask_mod=mask_mod, head_ids=None)


_without_gradients = jax.custom_jvp(run, nondiff_argnums=(0,))


@_without_gradients.defjvp
def _refuse_gradients(backend: Backend, *_: object) -> Any:
    raise NotImplementedError(
        f"paged_attention is for inference, and has no gradient on {backend.name}; "
        "ragged_attention has"
    )


def infer(backend: Backend, call: Call) -> Any:
    """The output, or `(output, lse)`."""
    with report_call(backend, call):
        return backend._settled(_infer_everywhere(backend, call))


# Under an outer jit this also lets a model's layers share one trace and one lowering.
@functools.partial(jax.jit, static_argnums=0)
def _infer_everywhere(backend: Backend, call: Call) -> Any:
    return on_devices(_infer, backend, call.cache.storage.mesh_axis, call)


def _infer(backend: Backend, call: Call) -> Any:
    out, lse = (_without_gradients if isinstance(backend, TiledBackend) else run)(backend, call)
    out = saturate(out, call.q.dtype if call.out_dtype is None else call.out_dtype)
    return out if lse is None else (out, lse)
