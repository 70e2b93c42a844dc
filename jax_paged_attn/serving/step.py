"""The jitted step."""

import functools
from typing import Any

import jax
from flax import nnx

from jax_paged_attn import _checks
from jax_paged_attn.batch import Batch


def make_step(model: Any) -> Any:
    """Jits one step of a model that has `init_caches`, `__call__` and `logits`.

    The result is called as `step(nnx.state(model), token_ids, caches, batch, logit_rows=None)` and
    returns `(logits, caches)`. It donates the caches, so the old ones must not be used again.
    Logits are computed for `logit_rows` only, which defaults to `batch.last_tokens`.
    """
    _checks.instance("model", model, nnx.Module)
    for method in "init_caches", "__call__", "logits":
        if not callable(getattr(model, method, None)):
            raise TypeError(
                f"model must have a {method} method, and {type(model).__name__} has none"
            )
    graph = nnx.graphdef(model)

    @functools.partial(jax.jit, donate_argnames="caches")
    def step(
        state: Any, token_ids: jax.Array, caches: Any, batch: Batch, logit_rows: Any = None
    ) -> tuple[jax.Array, Any]:
        merged = nnx.merge(graph, state)
        hidden, caches = merged(token_ids, caches, batch)
        rows = batch.last_tokens
        if logit_rows is not None:
            rows = _checks.int_array("logit_rows", logit_rows, 1)
        return merged.logits(hidden[rows]), caches

    return step
