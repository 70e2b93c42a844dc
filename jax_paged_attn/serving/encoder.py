"""What serving asks of an encoder-decoder model, and how every serving loop calls its halves."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_paged_attn.batch import Batch
from jax_paged_attn.common import checks
from jax_paged_attn.common.encoder_spec import EncoderSpec
from jax_paged_attn.serving.caches import can_copy, kv_caches, state_caches


def encoder_spec(model: Any) -> EncoderSpec | None:
    """None for a model that is only a decoder."""
    if (spec := getattr(model, "encoder_spec", None)) is not None:
        checks.instance("model.encoder_spec", spec, EncoderSpec)
    return spec


def init_encoder_caches(model: Any, **options: Any) -> Any:
    """None for a model that is only a decoder."""
    if encoder_spec(model) is None:
        return None
    caches = model.init_encoder_caches(**options)
    paged = kv_caches(caches)
    if not paged or not can_copy(caches) or state_caches(caches):
        raise TypeError("init_encoder_caches must return a pytree of KVCaches, and nothing else")
    if window := next(filter(None, (cache.sliding_window for cache in paged)), None):
        raise ValueError(
            f"init_encoder_caches returns a cache with sliding_window={window}, but every query "
            "sees all of the encoder's output"
        )
    return caches


def encode(model: Any, caches: Any, x: Any, length: Any, pages: Any) -> Any:
    """The caches with one input's K and V in `pages`. Past `length`, `x` may hold anything."""
    spec, page_size = model.encoder_spec, kv_caches(caches)[0].page_size
    is_real = jnp.arange(x.shape[-1], dtype=jnp.int32) < length
    x = jnp.where(jnp.broadcast_to(is_real, x.shape), x, 0)
    batch = Batch.from_padded(is_real[None, :: spec.stride], None, pages[None], page_size)
    old, structure = jax.tree.flatten(caches)
    written = model.encode(x[None], caches, batch)
    pairs = zip(kv_caches(caches), kv_caches(written), strict=False)
    if len(new := jax.tree.leaves(written)) != len(old) or any(
        before.storage.v is after.storage.v for before, after in pairs
    ):
        raise ValueError("encode must write each of the caches that it is given, and return them")
    return jax.tree.unflatten(structure, new)


def encoder_keywords(caches: Any, batch: Batch, lengths: Any, table: Any) -> dict[str, Any]:
    """For the decoder's call. `lengths` and `table` say where each sequence's encoder output is.

    The queries keep their own positions. So attention refuses a window or ALiBi, which would count
    from the end of the encoder's keys, and so depend on how the prompt is chunked.
    """
    assert batch.page_size is not None
    encoder_batch = Batch.from_arrays(
        batch.cu_q_lens,
        jnp.where(batch.q_lens > 0, lengths, 0),
        table,
        page_size=batch.page_size,
        max_tokens=batch.max_tokens,
        mode=batch.mode,
        positions=batch.positions,
        slots=np.full(batch.max_tokens, -1, np.int32),
    )
    return {"encoder_caches": caches, "encoder_batch": encoder_batch}


def trial_keywords(model: Any, batch: Batch) -> dict[str, Any]:
    """`encoder_keywords` after the shortest input, for a trace of one sequence; or else none."""
    if (spec := encoder_spec(model)) is None:
        return {}
    assert batch.page_size is not None
    positions = spec._positions(spec.min_length)
    pages = jnp.arange(-(-positions // batch.page_size), dtype=jnp.int32)
    caches = init_encoder_caches(model, num_pages=len(pages), page_size=batch.page_size)
    x = jnp.zeros((*spec.shape[:-1], spec.min_length), spec._dtype)
    caches = encode(model, caches, x, spec.min_length, pages)
    return encoder_keywords(caches, batch, positions, pages[None])
