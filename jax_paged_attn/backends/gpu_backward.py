"""From a `Call` to the GPU's backward kernels."""

import functools

import jax
import jax.numpy as jnp

from jax_paged_attn.backends.call import Call
from jax_paged_attn.backends.gradients import Gradients, as_pool
from jax_paged_attn.backends.tiled import sequences_of, variant_of
from jax_paged_attn.common import compat
from jax_paged_attn.common.modes import kernel_modes
from pallas_kernels import mods
from pallas_kernels.gpu.backward.config import MOST_COLUMNS, BackwardConfig, backward_config
from pallas_kernels.gpu.config import ROWS, Arch
from pallas_kernels.pages import Pair
from pallas_kernels.tiles import segment_of

_CHEAP_OPTIONS = frozenset({"local_window_size", "sinks"})  # They need no register for a score.


def config_of(call: Call, arch: Arch, *, may_pair: bool, interpret: bool) -> BackwardConfig:
    """`may_pair` says whether a kernel may have two consumers and a producer."""
    plain = call.options <= _CHEAP_OPTIONS
    dims = call.cache.head_dim, call.cache.v_head_dim
    paired = may_pair and len(call.q) > ROWS
    return backward_config(
        arch, dims, call.q.dtype, paired=paired, plain=plain, interpret=interpret
    )


def why_xla(call: Call, config: BackwardConfig) -> str | None:
    """For a call whose forward pass the kernels accept."""
    if not call.consecutive_pages:
        return "the backward kernels are for ragged_attention"
    if call.cache.dtype != call.q.dtype:
        return f"the backward kernels need K and V in q's {call.q.dtype}"
    if dense := sorted(call.options & {"bias", "mask"}):
        return f"the backward kernels take no {dense[0]}"
    if call.score_mod and (reason := mods.why_no_derivative_in_a_kernel(call.score_mod)):
        return f"the derivative of score_mod {reason}"
    if max(config.dq.dims) > MOST_COLUMNS:
        return f"the backward kernels take heads of {MOST_COLUMNS} at most"
    if min(config.dq.stages, config.dkv.stages) < 2:
        return "a tile and two blocks do not fit in shared memory"
    return None


def by_kernels(call: Call, result: Pair, cotangents: Pair, config: BackwardConfig) -> Gradients:
    """Under `vmap` the kernels run once for each element, since Pallas cannot map them."""
    gradients = jax.jit(functools.partial(_gradients, config=config))  # `vmap` reuses its trace.

    @jax.custom_batching.sequential_vmap
    def one_by_one(*operands: object) -> Gradients:
        with kernel_modes(), compat.without_vma_checks():
            return gradients(*operands)

    return one_by_one(call, result, cotangents)


def _gradients(call: Call, result: Pair, cotangents: Pair, config: BackwardConfig) -> Gradients:
    # Mosaic GPU is imported on first use: it is slow to import, and older jax lacks parts of it.
    from pallas_kernels.gpu.backward.gradients import Keys, backward

    storage, seqs, page_size = call.cache.storage, sequences_of(call), call.cache.page_size
    k, v = (pool.reshape(-1, pool.shape[-1]) for pool in storage.pools)
    first_rows = call.page_table[:, 0] * page_size if call.first_keys is None else call.first_keys
    keys = Keys(k, v, first_rows, storage.format.kv_heads)
    found = backward(call.q, result, cotangents, keys, seqs, variant_of(call), config)
    d_k, d_v = found.k, found.v
    if call.first_keys is None:  # Pages leave gaps between the sequences.
        row, stop = jnp.arange(len(k)), keys.first_row + seqs.kv_len
        is_key = row >= keys.first_row[segment_of(stop, row)]
        d_k, d_v = (jnp.where(is_key[:, None], x, 0) for x in (d_k, d_v))
    return {
        "q": found.q,
        "k": as_pool(d_k, storage.k),
        "v": as_pool(d_v, storage.v),
        "alibi_slopes": found.slopes,
        "sinks": found.sinks,
    }
