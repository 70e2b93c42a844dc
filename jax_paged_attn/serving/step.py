"""`make_step`: the jitted forward pass, for a loop of the caller's own."""

import functools
from typing import Any

import jax
from flax import nnx

from jax_paged_attn.backends.operands import check_reads, check_writes
from jax_paged_attn.batch import Batch
from jax_paged_attn.cache import KVCache
from jax_paged_attn.common import checks
from jax_paged_attn.common.windows import widest_first
from jax_paged_attn.serving.caches import kv_caches
from jax_paged_attn.serving.config.sizing import trained_length, window_of
from jax_paged_attn.serving.encoder import encoder_spec
from jax_paged_attn.serving.execution.model_watch import AttributeWatch
from jax_paged_attn.serving.model import EncoderDecoderModel, Model, check_model, forward
from jax_paged_attn.transform.model import PagedModel, check_length


def make_step(model: Model | EncoderDecoderModel, *, sliding_window: int | None = None) -> "Step":
    """Jits one step of a `Model`, for a serving loop of your own.

    The result is called as `step(nnx.state(model), token_ids, caches, batch, logit_rows=None)` and
    returns `(logits, caches)`. It donates the caches, so the old ones must not be used again.
    Logits are computed for `logit_rows` only, which defaults to `batch.last_tokens`.
    An `EncoderDecoderModel`'s step also takes `encoder_caches` and `encoder_batch`.
    Pages behind the caches' own windows, or else behind `sliding_window`, may be -1 in the table.
    If a module or an attribute of the model is replaced, the step follows, and compiles again.
    """
    check_model(model)
    return Step(model, sliding_window)


class Step:
    """A jitted step that checks a concrete batch first, while the caches are still intact.

    The jitted function's own attributes, such as `lower`, are available on it.
    """

    def __init__(self, model: Any, sliding_window: int | None) -> None:
        self._sliding_window = sliding_window
        self._graph: Any = None
        self._by_structure: dict[Any, Any] = {}  # Of the state, since an older one may still come.
        self._follow(model)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and "_jitted" not in vars(self):  # As when it is being copied.
            raise AttributeError(name)
        return getattr(self._current(), name)

    def __call__(
        self,
        state: Any,
        token_ids: Any,
        caches: Any,
        batch: Batch,
        logit_rows: Any = None,
        *,
        encoder_caches: Any = None,
        encoder_batch: Batch | None = None,
    ) -> tuple[jax.Array, Any]:
        jitted = self._current()
        if len(self._by_structure) > 1:
            jitted = self._by_structure.get(jax.tree.structure(state), jitted)
        checks.instance("batch", batch, Batch)
        check_length(batch, self._max_len)
        if not hasattr(token_ids, "shape"):
            token_ids = checks.int_array("token_ids", token_ids, 1)
        if logit_rows is not None:
            logit_rows = checks.int_array("logit_rows", logit_rows, 1)
            checks.below("logit_rows", logit_rows, batch.max_tokens, "the batch's rows")
        pools = [pool for pool in kv_caches(caches) if pool.page_size == batch.page_size]
        for window in batch._windows or [None]:
            own = [x for x in pools if x.sliding_window == window or not batch._windows]
            if own:
                self._check_pages(own, batch.for_window(window))
        encoded = self._checked_encoded(encoder_caches, encoder_batch)
        return jitted(state, token_ids, caches, batch, logit_rows, **encoded)

    def _checked_encoded(self, caches: Any, batch: Any) -> dict[str, Any]:
        keywords = {"encoder_caches": caches, "encoder_batch": batch}
        has_encoder = encoder_spec(self._watch.model) is not None
        for name, value in keywords.items():
            if (value is not None) != has_encoder:
                raise TypeError(f"{name} goes with a model that has an encoder_spec, and no other")
        for pool in kv_caches(caches):
            checks.instance("encoder_batch", batch, Batch)
            check_reads(pool, batch)
        return keywords if has_encoder else {}

    def _check_pages(self, pools: list[KVCache], batch: Batch) -> None:
        """A smaller pool may belong to layers that make a page table of their own."""
        largest = max(pools, key=lambda pool: pool.num_pages)
        widest = widest_first(pool.sliding_window for pool in pools)[0] or self._window
        check_writes(largest, batch)
        check_reads(largest, batch, window=None if widest is None else (widest - 1, 0))

    def _current(self) -> Any:
        if self._watch.touched():
            self._follow(self._watch.model)
        return self._jitted

    def _follow(self, model: Any) -> None:
        self._window = window_of(model, self._sliding_window)
        self._max_len = trained_length(model) if isinstance(model, PagedModel) else None
        graph, state = nnx.split(model)
        if graph != self._graph:
            self._jitted = self._by_structure[jax.tree.structure(state)] = _jit_step(graph)
        self._graph, self._watch = graph, AttributeWatch(model)


def _jit_step(graph: Any) -> Any:
    @functools.partial(jax.jit, donate_argnames="caches")
    def step(
        state: Any,
        token_ids: jax.Array,
        caches: Any,
        batch: Batch,
        logit_rows: Any = None,
        **encoded: Any,
    ) -> tuple[jax.Array, Any]:
        return forward(nnx.merge(graph, state), token_ids, caches, batch, logit_rows, **encoded)

    return step
