"""Traces a user's forward pass once for all lengths, with a symbol in place of the length."""

import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import export

from jax_paged_attn.transform import sites
from jax_paged_attn.transform.branches import refusing_branches
from jax_paged_attn.transform.params import Layout
from jax_paged_attn.transform.program import Program, analyse
from jax_paged_attn.transform.refusal import Refusal


@dataclasses.dataclass(frozen=True)
class Definition:
    """What `paged` was given, but for the weights. Equal ones share their compiled programs."""

    forward: Callable[..., Any]
    head: Callable[..., Any] | None
    layout: Layout
    max_len: int | None

    def program(self, graph: Any, state: Any) -> Program:
        """For this split of the held weights. `jit`'s own cache decides when to trace again."""
        jaxpr = self._trace(graph, state)
        if (key := jaxpr.jaxpr) not in self._programs:
            self._programs[key] = analyse(jaxpr, self.max_len)
        return self._programs[key]

    @functools.cached_property
    def _programs(self) -> weakref.WeakKeyDictionary[Any, Program]:
        return weakref.WeakKeyDictionary()

    @functools.cached_property
    def _logits(self) -> Callable[..., jax.Array]:
        return functools.partial(_logits, self.forward, self.head, self.layout)

    @functools.cached_property
    def _ids(self) -> jax.ShapeDtypeStruct:
        bounds = [] if self.max_len is None else [f"S <= {self.max_len}"]
        return jax.ShapeDtypeStruct(export.symbolic_shape("1, S", constraints=bounds), jnp.int32)

    def _trace(self, graph: Any, state: Any) -> Any:
        try:
            with sites.marking():
                return jax.make_jaxpr(self._logits)(graph, state, self._ids, self._ids)
        except Refusal:
            raise
        except Exception as error:
            failure = error
        # A model that fails at a plain length too is better told so by its own error.
        ids = jax.ShapeDtypeStruct((1, 2), jnp.int32)
        jax.eval_shape(self._logits, graph, state, ids, ids)
        raise Refusal(
            f"needs its length S as a Python number ({_first_line(failure)})",
            "S is a symbol, which shapes take but NumPy and range do not; if the model only "
            "compares S with a limit, or cuts a table to it, give that limit as max_model_len",
        ) from failure


def _logits(
    forward: Any, head: Any, layout: Layout, graph: Any, state: Any, tokens: Any, positions: Any
) -> jax.Array:
    held = nnx.merge(graph, state, copy=True)
    for node in held.values() if isinstance(held, dict) else [held]:
        if isinstance(node, nnx.Module):
            node.eval()
    params = layout.rebuild(held)
    with refusing_branches(tokens.shape[1]):
        result = forward(params, tokens, positions)
        result = result if head is None else head(params, result)
    if not isinstance(result, jax.Array):
        raise Refusal(
            f"returns a {type(result).__name__} from {'forward' if head is None else 'head'}",
            "return the logits alone, as [batch, S, vocab]",
        )
    return result


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.200}"
