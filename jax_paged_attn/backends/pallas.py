"""What the two Pallas backends share."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax

from jax_paged_attn.backends.call import OPTIONS, Call
from jax_paged_attn.backends.gradients import Result
from jax_paged_attn.backends.tiled import TiledBackend, flat_pages_of
from jax_paged_attn.common import checks, compat
from jax_paged_attn.common.modes import kernel_modes, standard_modes
from pallas_kernels import mods
from pallas_kernels.pages import Pages

HEAD_SIZES = 64, 80, 96, 128, 192, 256
_LATENT_SIZES = {"rope_dim": (32, 64), "latent_dim": (128, 256, 512)}
PAGE_MULTIPLE = 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class PallasBackend(TiledBackend):
    """`interpret=True` runs the same kernels in Pallas's checking interpreter, on the CPU."""

    supported_options: ClassVar[frozenset[str]] = OPTIONS - {"indices"}
    interpret: bool = False
    _dtypes: ClassVar[tuple[str, ...]]

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.flag("interpret", self.interpret)

    def unsupported(self, call: Call) -> str | None:
        cache = call.cache
        if call.target.partitioned:
            return "XLA cannot split a kernel over a mesh; give mesh=, or call it in shard_map"
        for name, dtype in ("q", call.q.dtype), ("the cache", cache.dtype):
            if dtype.name not in self._dtypes and dtype.itemsize > 1:
                return f"{name} is {dtype}, and the kernels take {' or '.join(self._dtypes)}"
        plain = dict.fromkeys(["head_dim", "v_head_dim"], self._head_sizes(call))
        sizes = _LATENT_SIZES if call.latent else plain
        for (name, taken), dim in zip(
            sizes.items(), (cache.head_dim, cache.v_head_dim), strict=True
        ):
            if dim not in taken:
                return f"{name} is {dim}, and the kernels take {', '.join(map(str, taken))}"
        if cache.page_size % PAGE_MULTIPLE:
            return f"page_size is {cache.page_size}, not a multiple of {PAGE_MULTIPLE}"
        for name, mod in ("score_mod", call.score_mod), ("mask_mod", call.mask_mod):
            if mod and (reason := mods.why_not_in_a_kernel(mod, takes_scores=name == "score_mod")):
                return f"{name} {reason}"
        return None

    def _head_sizes(self, call: Call) -> tuple[int, ...]:
        return HEAD_SIZES

    def _attend(self, call: Call, mode: str) -> Result:
        """Under `vmap` the kernels run once for each element, since Pallas cannot map them."""
        attend = super()._attend

        @jax.custom_batching.sequential_vmap
        def one_by_one(call: Call) -> Result:
            with kernel_modes(), compat.without_vma_checks():
                return jax.jit(attend, static_argnums=1)(call, mode)

        return one_by_one(call)

    def _pages(self, call: Call, only_seq: jax.Array | None = None) -> Pages:
        return flat_pages_of(call, only_seq)

    def synchronize(self, result: Any) -> Any:
        """The interpreter runs jax operations, and hangs if the caller fills jax's queue first."""
        return jax.block_until_ready(result) if self.interpret else result

    def _can_decode(self, call: Call) -> bool:
        """A mask or a bias is read in blocks of rows, which only prefill has."""
        return super()._can_decode(call) and call.mask is None and call.bias is None


def transformed_as(in_xla: Callable[..., Any], kernel: Callable[..., Any]) -> Callable[..., Any]:
    """A write kernel has no rule for `jvp` or `vmap`, so under those its equal in XLA stands in."""

    @jax.custom_batching.custom_vmap
    def mappable(*operands: Any) -> Any:
        with kernel_modes():
            return jax.jit(kernel)(*operands)

    @mappable.def_vmap
    @standard_modes()
    def _(size: int, is_mapped: Any, *operands: Any) -> Any:
        axes = jax.tree.map(lambda mapped: 0 if mapped else None, tuple(is_mapped))
        results = jax.vmap(in_xla, axes, axis_size=size)(*operands)
        return results, jax.tree.map(lambda _: True, results)

    write = jax.custom_jvp(lambda *operands: mappable(*operands))
    write.defjvp(standard_modes()(functools.partial(jax.jvp, in_xla)))
    return write
