"""When `mosaic_gpu` writes by its kernel, and how that is called."""

import functools
from typing import Any

import jax

from jax_paged_attn.backends.call import WriteCall
from jax_paged_attn.backends.interface import RopeWriter
from jax_paged_attn.backends.pallas import transformed_as
from jax_paged_attn.backends.target import Target
from pallas_kernels.pages import LANES, PageFormat, Pair, scatter
from pallas_kernels.rope import rotate


def why_scatter(form: PageFormat, target: Target, rows: int) -> str | None:
    """Why the kernel cannot write these rows, on a device that the backend takes."""
    if target.partitioned:
        return "XLA cannot partition a kernel over a mesh; give the cache that mesh"
    if not form.k_width:
        return "rope_dim is 0"
    return None if rows else "there are no rows"


def write(call: WriteCall, *, interpret: bool) -> Pair:
    from pallas_kernels.gpu.write import write

    kernel = functools.partial(write, interpret=interpret)
    return transformed_as(scatter, kernel)(call.pools, call.rows, call.slots)


def rope_writer(form: PageFormat, *, interpret: bool) -> RopeWriter | None:
    """None unless K's and V's rows are alike, and half of one is whole lanes."""
    if form.head_dim != form.v_head_dim or form.kv_heads * form.head_dim % (2 * LANES):
        return None
    from pallas_kernels.gpu.write import rope_and_write

    return transformed_as(_rope_and_scatter, functools.partial(rope_and_write, interpret=interpret))


def _rope_and_scatter(pools: Pair, qkv: Any, angles: Pair, slots: jax.Array) -> Any:
    q, k, v = qkv
    rows = rotate(k, *angles).reshape(len(k), -1), v.reshape(len(v), -1)
    return rotate(q, *angles), scatter(pools, rows, slots)
