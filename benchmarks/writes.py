"""The check of what a decode step wrote. Logits barely show one wrong key among a thousand."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

import jax_paged_attn as jpa
from benchmarks.data import Data
from benchmarks.timing import worst_row_error


def _last_slots(data: Data) -> tuple[np.ndarray, np.ndarray]:
    """The page and the offset of each sequence's last token."""
    positions = np.array([kv_len - 1 for _, kv_len in data.workload.lengths])
    columns, offsets = np.divmod(positions, data.workload.page_size)
    return data.table[np.arange(len(positions)), columns], offsets


def before_the_step(data: Data) -> Data:
    """`data` with NaN in the slots that the step must fill, so that an unwritten one shows."""
    k, v = (pages.at[_last_slots(data)].set(jnp.nan) for pages in (data.k_pages, data.v_pages))
    return dataclasses.replace(data, k_pages=k, v_pages=v)


def written_rows(cache: jpa.KVCache, data: Data) -> np.ndarray:
    """What the step's slots hold: a row for each sequence's K, then one for each V."""
    rows = [np.asarray(pages[_last_slots(data)], np.float32) for pages in cache.to_pages("NHD")]
    return np.concatenate(rows).reshape(2 * len(data.table), -1)


def wrong_write(
    caches: Sequence[jpa.KVCache], data: Data, want: Sequence[np.ndarray], tolerance: float
) -> str | None:
    """What is wrong with the layers' caches after a step, if anything. `want` has their rows."""
    for layer, (cache, rows) in enumerate(zip(caches, want, strict=True)):
        error = worst_row_error(written_rows(cache, data), rows)
        if np.isnan(error):
            return f"layer {layer} has a slot that the step left unwritten, or filled with NaN"
        if error > tolerance:
            return f"layer {layer} wrote K or V with relative error {error:.3g}, above {tolerance}"
        before = data.k_pages, data.v_pages
        if strays := int(_others_changed(before, cache.to_pages("NHD"), _last_slots(data))):
            return f"layer {layer} changed {strays} of the slots that are not the step's"
    return None


@jax.jit
def _others_changed(
    before: Sequence[jax.Array], after: Sequence[jax.Array], slots: tuple[jax.Array, jax.Array]
) -> jax.Array:
    k, v = ((old != new).any(axis=(2, 3)) for old, new in zip(before, after, strict=True))
    return (k | v).at[slots].set(False).sum()
