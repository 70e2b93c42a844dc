"""Whether a model can be served with a pool for each of its layers' windows."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jax_paged_attn.batch import Batch, Mode
from jax_paged_attn.common.modes import standard_modes
from jax_paged_attn.common.windows import layer_windows
from jax_paged_attn.serving.caches import Footprint, init_caches, init_pools
from jax_paged_attn.serving.encoder import trial_keywords


@standard_modes()
def why_no_layer_windows(model: Any, page_size: int, /, **cache_options: Any) -> str | None:
    """A warning, if the model traces only where its caches do not take their layers' windows.

    A model that fails either way gets none, and raises its own error when it is run.
    """
    modules = (node for _, node in nnx.iter_graph(model) if isinstance(node, nnx.Module))
    if all(type(x).__module__.startswith(("jax_paged_attn.", "flax.")) for x in modules):
        return None  # Our own models keep to their windows, and are slow to trace.
    graph, state = nnx.split(model)
    init = functools.partial(init_caches, page_size=page_size, **cache_options)

    def trace(function: Callable[[Any], Any], with_windows: bool) -> Any:
        with layer_windows(with_windows):
            return jax.eval_shape(lambda state: function(nnx.merge(graph, state)), state)

    one_page = functools.partial(init, num_pages=1)
    steps = functools.partial(_trial_steps, init, page_size)
    try:
        if len({jax.tree.structure(trace(one_page, each)) for each in (True, False)}) > 1:
            trace(steps, with_windows=True)
    except (TypeError, ValueError) as error:
        try:
            trace(steps, with_windows=False)
        except (TypeError, ValueError):
            return None
        return (
            f"{type(model).__name__}'s caches keep the pages behind its layers' sliding windows, "
            f"since with those windows it raises: {error!s:.300}. To free them, give each "
            "init_cache the widest sliding_window that reads that cache, and pass the batch on "
            "with its page tables. With sliding_window=None for each, there is no warning"
        )
    return None


def _trial_steps(init: Callable[..., Any], page_size: int, model: Any) -> None:
    """One token in each mode, with the caches and the tables that a serving loop would make."""
    pools = dict.fromkeys(Footprint.of(init(model, num_pages=1)).page_bytes, 1)
    table: Any = [[0]] if list(pools) == [None] else {window: [[0]] for window in pools}
    modes: tuple[Mode, ...] = "mixed", "decode"
    for mode in modes:
        batch = Batch.create([1], [1], table, page_size=page_size, mode=mode).with_state_rows([0])
        caches = init_pools(functools.partial(init, model), pools)
        model(jnp.zeros(1, jnp.int32), caches, batch, **trial_keywords(model, batch))
