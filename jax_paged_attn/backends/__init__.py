"""The implementations of attention, and the choice between them.

An operation describes its arguments as a `Call` (call.py) and hands it to dispatch.py, which has
selection.py choose a `Backend` (interface.py) and runs that on each device (shards.py).
"""

from jax_paged_attn.backends.call import Call, RawPages, WriteCall
from jax_paged_attn.backends.interface import Backend, Capabilities
from jax_paged_attn.backends.mosaic_gpu import MosaicGPU
from jax_paged_attn.backends.mosaic_tpu import MosaicTPU
from jax_paged_attn.backends.reference import Reference
from jax_paged_attn.backends.selection import explain
from jax_paged_attn.backends.xla import XLA

__all__ = [
    "XLA",
    "Backend",
    "Call",
    "Capabilities",
    "MosaicGPU",
    "MosaicTPU",
    "RawPages",
    "Reference",
    "WriteCall",
    "explain",
]
