"""JAX's own attention functions. Rearranging the inputs for them is not timed."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.data import Data, Group
from benchmarks.device import is_before_ampere
from benchmarks.timing import Runnable, Unsupported
from pallas_kernels import compat
from pallas_kernels.tpu.config import Chip

Prepared = tuple[Callable[..., jax.Array], tuple[Any, ...]]


def by_group(prepare: Callable[[Group], Prepared]) -> Callable[[Data], Runnable]:
    """One jitted program with a call for each group."""

    def contender(data: Data) -> Runnable:
        functions, operands = zip(*map(prepare, data.groups()), strict=True)
        operands = jax.device_put(operands)
        program = jax.jit(lambda all: [f(*x) for f, x in zip(functions, all, strict=True)])
        return Runnable(
            lambda: program(operands),
            lambda outs: np.concatenate([np.asarray(out, np.float32).ravel() for out in outs]),
        )

    return contender


def _is_causal(group: Group) -> bool:
    if not group.is_decode and (group.kv_lens != group.q.shape[1]).any():
        raise Unsupported("its causal mask starts at the first key, so it cannot run a later chunk")
    return not group.is_decode


@by_group
def dense(group: Group) -> Prepared:
    """`jax.nn.dot_product_attention` on contiguous K and V, by cuDNN on a GPU that has it.

    It needs V as wide as K. So a latent's K is passed as its V too, and runs on XLA.
    """
    causal = _is_causal(group)
    has_cudnn = jax.default_backend() == "gpu" and not is_before_ampere()

    def attend(q: jax.Array, k: jax.Array, v: jax.Array, kv_lens: jax.Array) -> jax.Array:
        is_latent = v.shape != k.shape
        return jax.nn.dot_product_attention(
            q,
            k,
            k if is_latent else v,
            is_causal=causal,
            key_value_seq_lengths=kv_lens if np.ptp(group.kv_lens) else None,
            implementation="cudnn" if has_cudnn and not is_latent else "xla",
        )[..., : v.shape[-1]]

    return attend, (group.q, *group.contiguous(), group.kv_lens)


@by_group
def cudnn_paged(group: Group) -> Prepared:
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, paged_attention

    mask = MaskType.PADDING_CAUSAL if _is_causal(group) else MaskType.PADDING
    seqs, q_len, _, dim = group.q.shape
    # cuDNN wants exactly one page for each entry of the table.
    order = np.random.default_rng(0).permutation(group.table.size)
    k, v = (pages[group.table.ravel()[order]] for pages in (group.k_pages, group.v_pages))
    table = np.argsort(order).astype(np.int32).reshape(seqs, 1, -1, 1)

    def attend(*operands: Any) -> jax.Array:
        return paged_attention(*operands, scale=dim**-0.5, mask_type=mask)

    return attend, (group.q, k, v, np.full(seqs, q_len, np.int32), group.kv_lens, table, table)


@by_group
def pallas_triton(group: Group) -> Prepared:
    if jax.__version_info__ >= (0, 12):
        raise Unsupported("jax no longer ships it")
    from jax.experimental.pallas.ops.gpu.paged_attention import paged_attention

    if not group.is_decode:
        raise Unsupported("it has decode only")
    (seqs, _, _, dim), (_, page_size, kv_heads, _) = group.q.shape, group.k_pages.shape
    pages_per_block = max(128 // page_size, 1)
    # Its default of 16 splits suits few sequences; many already fill the chip.
    wanted = max(1024 // (seqs * kv_heads), 1)
    splits = int(np.gcd(wanted, max(group.table.shape[1] // pages_per_block, 1)))

    def attend(q: jax.Array, *operands: jax.Array) -> jax.Array:
        return paged_attention(
            q[:, 0] * dim**-0.5,  # It applies no scale.
            *operands,
            k_splits=splits,
            pages_per_compute_block=pages_per_block,
            interpret=jax.default_backend() == "cpu",
        )

    k, v = (pages.transpose(2, 0, 1, 3) for pages in (group.k_pages, group.v_pages))
    return attend, (group.q, k, v, group.table, group.kv_lens)


def ragged_paged(data: Data, **blocks: int) -> Runnable:
    """JAX's TPU kernel, with the given block sizes or else its own."""
    from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

    w = data.workload
    if w.head_dim % 128:
        raise Unsupported("its heads are multiples of 128 wide")
    q_lens, kv_lens = np.array(w.lengths, np.int32).T
    # It keeps each KV head's K and V next to each other.
    pages = jnp.stack([data.k_pages, data.v_pages], axis=3)
    operands = jax.device_put(
        (
            data.q,
            pages.reshape(*pages.shape[:2], -1, w.head_dim),
            kv_lens,
            data.table,
            np.cumsum([0, *q_lens], dtype=np.int32),
            np.array([len(q_lens)], np.int32),
        )
    )
    # Its blocks can need far more VMEM than the compiler allows by default.
    facts = compat.describe_tpu(jax.devices()[0].device_kind)
    limit = None if facts is None else Chip(*facts).vmem_budget
    options: Any = {"sm_scale": w.head_dim**-0.5, "vmem_limit_bytes": limit, **blocks}
    lowered = jax.jit(lambda *x: ragged_paged_attention(*x, **options)).lower(*operands)
    try:
        attend = lowered.compile()
    except Exception as error:  # XLA and Mosaic each have their own type.
        raise Unsupported(f"it does not compile: {' '.join(str(error).split())[:200]}") from None
    return Runnable(lambda: attend(*operands), lambda out: np.asarray(out, np.float32))
