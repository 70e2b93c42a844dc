"""The output and gradients of `ragged_attention`, compared with the reference's."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_paged_attn.backends.interface import Backend
from jax_paged_attn.backends.reference import Reference
from jax_paged_attn.batch import Batch
from jax_paged_attn.comparison.compare import tolerance_for, worst_error
from jax_paged_attn.diagnostics.cases import DROPOUT_RATE, Case
from jax_paged_attn.ops.ragged import ragged_attention

# The backward pass rounds the weights, the output and the scores' gradients to the dtype.
_ROUNDINGS = 2


def why_no_gradients(backend: Backend, case: Case) -> str | None:
    """Why JAX cannot differentiate the backend, or None if it can.

    JAX has to differentiate a backend that has no `backward` of its own.
    """
    if backend.capabilities.refuses_up_front:
        return None
    try:
        _gradients.eval_shape(backend, *_operands(case))
    except Exception as error:
        return f"JAX cannot differentiate it: {str(error).partition(chr(10))[0] or repr(error)}"
    return None


def compare_gradients(backend: Backend, case: Case) -> float:
    """The worst error divided by its tolerance, which scales with each array's largest entry."""
    arrays, d_out, *rest = _operands(case)
    got = jax.device_get(_gradients(backend, arrays, d_out, *rest))
    exact = jax.tree.map(np.float32, (arrays, d_out))
    want = jax.device_get(_gradients(Reference(), *exact, *rest))
    share = _ROUNDINGS * tolerance_for(case.call()).out
    return float(np.max([worst_error(got[x], want[x], share * abs(want[x]).max()) for x in want]))


def _operands(case: Case) -> tuple[dict[str, np.ndarray], np.ndarray, Batch, Any]:
    s, rng = case.shapes, np.random.default_rng(0)
    q_lens, kv_lens = np.array(case.lengths).T

    def normal(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape).astype(s.dtype)

    arrays = {
        "q": normal(s.max_tokens, s.q_heads, s.head_dim),
        "k": normal(kv_lens.sum(), s.kv_heads, s.head_dim),
        "v": normal(kv_lens.sum(), s.kv_heads, s.v_head_dim),
    }
    if "sinks" in case.options:
        arrays["sinks"] = rng.uniform(1, 3, s.q_heads).astype(np.float32)
    key = jax.random.key(0) if "dropout_rate" in case.options else None
    d_out = normal(s.max_tokens, s.q_heads, s.v_head_dim)
    return arrays, d_out, Batch.unpaged(q_lens, kv_lens, s.max_tokens), key


@functools.partial(jax.jit, static_argnums=0)
def _gradients(
    backend: Backend, arrays: dict[str, Any], d_out: jax.Array, batch: Batch, key: Any
) -> dict[str, jax.Array]:
    dropout: Any = {} if key is None else {"dropout_rate": DROPOUT_RATE, "dropout_rng": key}

    def loss(arrays: dict[str, Any]) -> tuple[jax.Array, jax.Array]:
        out = ragged_attention(**arrays, batch=batch, implementation=backend, **dropout)
        return jnp.sum(out.astype(jnp.float32) * d_out), out

    gradients, out = jax.grad(loss, has_aux=True)(arrays)
    return gradients | {"out": out}
