"""Warm-up's check: the attention calls that the steps make, replayed against the reference."""

import warnings
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_paged_attn.backends.call import Call, arrays_with_axis, max_kv_len
from jax_paged_attn.backends.interface import Backend
from jax_paged_attn.backends.watch import Seen
from jax_paged_attn.comparison.compare import compare
from jax_paged_attn.comparison.data import ENGINE_JUNK, Lengths
from jax_paged_attn.comparison.rope_write import compare_rope_write
from jax_paged_attn.serving.execution.hosts import Hosts
from pallas_kernels.variant import At

# These bound the real rows and keys, and so the reference's work, whatever the engine's sizes.
_MOST_KEYS = 2200  # More than one block of any kernel.
_MOST_ROWS = 600
_WIDEST_WINDOW = 500  # A wider one is narrowed, or it would hide none of those keys.


def check_kernels(seen: Seen, device: Any, hosts: Hosts) -> None:
    """Raises `RuntimeError`, on every host, if a backend disagrees with the reference on any.

    Each host replays one device's share of the heads on its own `device`, with no collective.
    """
    mismatch, passed = None, False
    try:
        with jax.set_mesh(None), jax.default_device(device):
            mismatch = _first_mismatch(seen)
        passed = mismatch is None
    finally:  # Even after an exception, or the other hosts would wait here for ever.
        passed = bool(hosts.least(passed))
    if not passed:
        raise RuntimeError(
            f"attention on {device.device_kind} "
            f"{mismatch or 'failed its check against the reference on another host'}; "
            'build the model with implementation="xla", and run `jax-paged-attn check`'
        )


def _first_mismatch(seen: Seen) -> str | None:
    for writer, form, q_heads in seen.rope_writes:
        if not (error := compare_rope_write(writer, form, q_heads)) <= 1:
            return (
                f"is {error:.3g} tolerances away from the reference, for {writer}'s RoPE and write "
                f"of {q_heads} {form.dtype} heads on {form.kv_heads} KV heads of {form.head_dim}"
            )
    for backend, writer, call in distinct_calls(seen):
        try:
            errors = [
                compare(backend, _narrowed(call), lengths, ENGINE_JUNK, writer=writer)
                for lengths in batches_for(call)
            ]
        except FloatingPointError as reason:  # The arrays that it closes over are random too.
            warnings.warn(f"a call is not checked, since {reason}: {_describe(call)}", stacklevel=4)
            continue
        except NameError as unbound:  # A user's backend may have collectives.
            if backend.capabilities.no_collectives or "unbound axis name" not in str(unbound):
                raise
            warnings.warn(f"{backend} is not checked, since it needs its shard_map", stacklevel=4)
            continue
        if not (error := np.max(errors)) <= 1:
            return (
                f"is {error:.3g} tolerances away from the reference, for {backend} with "
                f"{_describe(call)}{f', written by {writer}' * (writer != backend)}"
            )
    return None


def distinct_calls(seen: Seen) -> list[tuple[Backend, Backend, Call]]:
    """`(backend, writer, call)`. Of the calls that run the same kernels, that with most rows."""
    largest: dict[Hashable, tuple[Backend, Backend, Call]] = {}
    with_rows = (x for x in seen.calls if len(x.call.q))
    for backend, call in sorted(with_rows, key=lambda x: len(x.call.q)):
        for writer in seen.writers.get(call.cache.storage.format, [backend]):
            key = backend, writer, backend.launch_key(call), _options_of(call)
            largest[key] = backend, writer, call
    return list(largest.values())


def _options_of(call: Call) -> Hashable:
    """All that is static but for the step's sizes. A model may make a new mod for each call."""
    index: Any = jax.ShapeDtypeStruct((), jnp.int32)
    at = At(index, index, index, index)
    mods = (call.score_mod, (jax.ShapeDtypeStruct((), jnp.float32), at)), (call.mask_mod, (at,))
    programs = tuple(str(jax.make_jaxpr(_apply)(mod, *args)) for mod, args in mods if mod)
    structure = jax.tree.structure(call.replace(score_mod=None, mask_mod=None))
    bias = None if call.bias is None else (call.bias.shape[1], call.bias.dtype)
    return structure, programs, call.q.shape[1:], call.q.dtype, bias


def _apply(mod: Any, *args: Any) -> Any:
    return mod(*args)


def _narrowed(call: Call) -> Call:
    if call.local_window_size is None:
        return call
    left, right = (side and min(side, _WIDEST_WINDOW) for side in call.local_window_size)
    return call.replace(local_window_size=(left, right))


def batches_for(call: Call) -> list[Lengths]:
    """A few awkward sequences, in as few batches as the call's sizes allow."""
    by_key = [
        getattr(call, name).shape[dim] for name, dim in arrays_with_axis(call, "keys").items()
    ]
    longest, rows = min(max_kv_len(call), _MOST_KEYS, *by_key), min(len(call.q), _MOST_ROWS)
    page = call.cache.page_size
    prefix = 0 if call.prefix_len is None else page
    lengths = [(1, longest), (1, prefix + 2), (0, 9), (1, prefix + page + 1)]
    if call.batch.mode != "decode":
        # A chunk deep in a context, which takes most rows, and a whole prompt.
        prompt, seqs = rows // 4, call.batch.max_seqs
        # The chunk gets all the rows but those of the other sequences that fit in its batch.
        others = [*(q_len for q_len, _ in lengths), prompt][: seqs - 1]
        chunk = max(rows - sum(others) - 1, 1)
        lengths = [(chunk, prefix + chunk + 300), *lengths, (prompt, prefix + prompt)]
    batches: list[list[tuple[int, int]]] = [[]]
    for q_len, kv_len in lengths:
        q_len, kv_len = min(q_len, longest), min(kv_len, longest)
        if len(batches[-1]) == call.batch.max_seqs or q_len + sum(q for q, _ in batches[-1]) > rows:
            batches.append([])
        batches[-1].append((q_len, kv_len))
    return list(batches)


def _describe(call: Call) -> str:
    (rows, heads, _), cache = call.q.shape, call.cache
    options = sorted(call.options) + ["is_causal=False"] * (not call.is_causal)
    return (
        f"{rows} rows in {call.batch.mode} mode, {heads} {call.q.dtype} heads on "
        f"{cache.num_kv_heads} KV heads of {cache.storage.format.q_dim} in {cache.dtype}, "
        f"and {', '.join(options) or 'no option'}"
    )
