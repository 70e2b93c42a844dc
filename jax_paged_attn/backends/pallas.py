"""What the two Pallas backends share."""

import dataclasses
from typing import ClassVar

from jax_paged_attn import _checks
from jax_paged_attn.backends.base import Call
from jax_paged_attn.backends.tiled import TiledBackend

HEAD_DIMS = (64, 80, 96, 128, 192, 256)
PAGE_MULTIPLE = 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class PallasBackend(TiledBackend):
    """`interpret=True` runs the same kernels in Pallas's checking interpreter, on the CPU."""

    interpret: bool = False
    _dtypes: ClassVar[tuple[str, ...]]

    def __post_init__(self) -> None:
        super().__post_init__()
        _checks.flag("interpret", self.interpret)

    def unsupported(self, call: Call) -> str | None:
        cache = call.cache
        if call.target.partitioned:
            return "XLA cannot split a kernel over a mesh; call it inside jax.shard_map"
        for name, dtype in ("q", call.q.dtype), ("the cache", cache.dtype):
            if dtype.name not in self._dtypes:
                return f"{name} is {dtype}, and the kernels take {' or '.join(self._dtypes)}"
        for name, dim in ("head_dim", cache.head_dim), ("v_head_dim", cache.v_head_dim):
            if dim not in HEAD_DIMS:
                return f"{name} is {dim}, and the kernels take {', '.join(map(str, HEAD_DIMS))}"
        if cache.page_size % PAGE_MULTIPLE:
            return f"page_size is {cache.page_size}, not a multiple of {PAGE_MULTIPLE}"
        return None
