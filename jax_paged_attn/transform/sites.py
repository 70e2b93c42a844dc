"""A call of `dot_product_attention` as one primitive, so that `paged` can find it in a trace."""

import contextlib
import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import export
from jax.extend import source_info_util
from jax.extend.core import Primitive
from jax.interpreters import batching
from jax.tree_util import Partial

from jax_paged_attn.backends import mod_watch
from jax_paged_attn.backends.selection import Implementation
from jax_paged_attn.common import checks
from jax_paged_attn.options import CACHE_ONLY, FIELDS, Sizes, check_options
from jax_paged_attn.sharding.axis import Mesh, MeshAxis
from jax_paged_attn.transform.padded import Attended, Operands
from jax_paged_attn.transform.refusal import Refusal
from pallas_kernels import mods
from pallas_kernels.variant import Window

# It is part of `jit`'s cache key, so a model's own jitted functions keep their two traces apart.
_marking = jax.make_user_context(False)

# So that a call's place is a line of the model, and not one of these files.
source_info_util.register_exclusion(os.path.dirname(__file__))

# From q, k, v, the mask and the options' arrays of one sequence, to the output and the LSE.
attention_p = Primitive("dot_product_attention")
attention_p.multiple_results = True
MASK = 3  # Its place among the operands. A call without one has a scalar there.


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """What is static about one call."""

    is_causal: bool
    window: Window
    implementation: Implementation
    mesh_axis: MeshAxis | None
    static_options: dict[str, Any]
    array_options: Any  # The structure of the other options, whose leaves are the last operands.
    watch: mod_watch.ModWatch

    def check_mods(self, where: str) -> None:
        if name := self.watch.changed():
            cause = f"has a {name} that reads a variable which has changed since the call"
            raise Refusal(cause, mod_watch.CURE, where)

    def options(self, arrays: Sequence[jax.Array]) -> dict[str, Any]:
        """For `paged_attention`, but for the window."""
        return self.static_options | self.array_options.unflatten(arrays)


def marking() -> contextlib.AbstractContextManager[Any]:
    """A context in which calls are marked, and not computed."""
    return _marking(True)


def is_marking() -> bool:
    return _marking.value


def has_tokens(x: Operands) -> bool:
    """Whether the call depends on the sequence's length, which `paged` traces as a symbol."""
    return any(map(export.is_symbolic_dim, (*x.q.shape, *x.k.shape)))


def mark(
    x: Operands,
    *,
    scale: float | None,
    is_causal: bool,
    return_lse: bool,
    implementation: Implementation,
    mesh: Mesh | None,
    head_axis: str,
    data_axis: str,
    dropout_rate: float,
    dropout_rng: Any,
    **options: Any,
) -> Attended:
    """Stands in for `attend_padded`."""
    _check_servable(x, dropout_rate)
    if cache_only := sorted(options.keys() & CACHE_ONLY):
        raise TypeError(f"{cache_only[0]} is only for attention over a cache")
    fields = check_options(Sizes(x.q.shape[2], None), options)
    window = fields.pop("local_window_size", (None, None))
    static = {name: value for name, value in fields.items() if FIELDS[name].is_static}
    static["scale"] = None if scale is None else checks.positive_number("scale", scale)
    functions = {
        name: _as_pytree(name, x) for name, x in fields.items() if FIELDS[name].is_function
    }
    others = {name: value for name, value in fields.items() if name not in static}
    arrays, structure = jax.tree.flatten(others | functions)
    heads = MeshAxis(mesh, head_axis) if mesh and head_axis in mesh.axis_names else None
    site = Site(
        is_causal, window, implementation, heads, static, structure, mod_watch.ModWatch(functions)
    )
    q, k, v = (y.squeeze(0) for y in (x.q, x.k, x.v))
    mask = np.True_ if x.mask is None else x.mask.squeeze(0)
    out, lse = attention_p.bind(q, k, v, mask, *arrays, site=site)
    return out[None], lse[None] if return_lse else None


def _check_servable(x: Operands, dropout_rate: float) -> None:
    _check_one_sequence(x.q.shape[0])
    if x.q.shape[1] != x.k.shape[1]:
        raise Refusal(
            f"attends from {x.q.shape[1]} queries to {x.k.shape[1]} keys, for S tokens",
            "only self-attention is paged: write cross-attention or a learnt prefix with "
            "nn.PagedAttention",
        )
    if dropout_rate:
        raise Refusal("has dropout in attention", "call it with deterministic=True")
    if x.bias is not None:
        raise Refusal(
            "gives attention a dense bias",
            "say the same with is_causal, sliding_window, alibi_slopes or score_mod",
        )
    if x.q_lens is not None or x.kv_lens is not None:
        raise Refusal(
            "gives attention the sequences' lengths",
            "leave them out: a served sequence has no padding, and in training causal attention "
            "hides padding on the right",
        )


def _check_one_sequence(count: Any) -> None:
    if count != 1:
        raise Refusal(
            f"attends over {count} sequences for each one that it is given",
            "keep the batch axis as it came, and put all heads on the heads' axis",
        )


def _as_pytree(name: str, mod: Any) -> Partial:
    """A mod whose leaves are the traced arrays that it closes over."""

    def in_first_sequence(*args: Any) -> Any:
        # The model is traced on one sequence. Its place in a served batch must not matter.
        *scores, at = args
        return mod(*scores, at._replace(seq=at.seq * 0))

    takes_scores = name == "score_mod"
    arrays = mods.trace(in_first_sequence, takes_scores=takes_scores).consts
    if any(export.is_symbolic_dim(size) for x in arrays for size in x.shape):
        cure = "let it read positions from its argument, and close over nothing else by token"
        raise Refusal(f"has a {name} that closes over an array with a row for each token", cure)
    if "dim_as_value" in mods.fingerprint(mod, takes_scores=takes_scores):
        cause = f"has a {name} that computes with the sequence's length"
        raise Refusal(cause, "use at.q_pos and at.kv_pos")
    if checks.is_concrete(arrays):
        return Partial(in_first_sequence)
    return mods.with_arrays_as_leaves(in_first_sequence, takes_scores=takes_scores)


@attention_p.def_abstract_eval
def _results(q: Any, k: Any, v: Any, *_: Any, site: Site) -> tuple[Any, Any]:
    by_head = q.sharding.update(spec=jax.P(*q.sharding.spec[:2]))
    out = q.update(shape=(*q.shape[:2], v.shape[2]), sharding=by_head, weak_type=False)
    return out, out.update(shape=q.shape[:2], dtype=jnp.dtype(jnp.float32), sharding=by_head)


def _under_vmap(operands: Any, axes: Any, *, site: Site) -> tuple[Any, Any]:
    """For a model that is written for one sequence, and mapped over the batch."""
    pairs = list(zip(operands, axes, strict=True))
    _check_one_sequence(next(x.shape[axis] for x, axis in pairs if axis is not None))
    alone = (x if axis is None else x.squeeze(axis) for x, axis in pairs)
    return [y[None] for y in attention_p.bind(*alone, site=site)], [0, 0]


batching.primitive_batchers[attention_p] = _under_vmap
