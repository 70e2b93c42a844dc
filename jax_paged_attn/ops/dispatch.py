"""From a checked call to its result: what every attention operation ends with."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jax_paged_attn.backends.base import Backend
from jax_paged_attn.backends.call import Call
from jax_paged_attn.backends.tiled import TiledBackend
from pallas_kernels.formats import saturate
from pallas_kernels.softmax import Attended


def run(backend: Backend, call: Call) -> Attended:
    """The backend's result, with the padding rows empty. Its LSE is None unless asked for."""
    if not len(call.q):
        out = jnp.zeros((*call.q.shape[:2], call.cache.v_head_dim), call.q.dtype)
        return Attended(out, jnp.zeros(call.q.shape[:2], jnp.float32) if call.return_lse else None)
    out, lse = getattr(backend, call.batch.mode)(call)
    if call.return_lse and lse is None:
        raise TypeError(f"{type(backend).__name__} returned no lse, though return_lse is set")
    result = Attended(out, lse if call.return_lse else None)
    # The tiled kernels empty the padding rows themselves, which saves a pass over the output.
    return result if isinstance(backend, TiledBackend) else result.keep(call.batch.token_mask)


_without_gradients = jax.custom_jvp(run, nondiff_argnums=(0,))


@_without_gradients.defjvp
def _refuse_gradients(backend: Backend, *_: object) -> Any:
    raise NotImplementedError(
        f"paged_attention is for inference, and has no gradient on {backend.name}; "
        "ragged_attention has"
    )


# Under an outer jit this also lets a model's layers share one trace and one lowering.
@functools.partial(jax.jit, static_argnums=0)
def infer(backend: Backend, call: Call) -> Any:
    """The output, or `(output, lse)`."""
    out, lse = (_without_gradients if isinstance(backend, TiledBackend) else run)(backend, call)
    out = saturate(out, call.q.dtype if call.out_dtype is None else call.out_dtype)
    return out if lse is None else (out, lse)
