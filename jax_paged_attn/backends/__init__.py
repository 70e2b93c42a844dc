"""The implementations of attention, and the choice between them."""

from jax_paged_attn.backends.call import Call
from jax_paged_attn.backends.interface import Backend
from jax_paged_attn.backends.mosaic_gpu import MosaicGPU
from jax_paged_attn.backends.mosaic_tpu import MosaicTPU
from jax_paged_attn.backends.reference import Reference
from jax_paged_attn.backends.selection import explain
from jax_paged_attn.backends.xla import XLA

__all__ = ["XLA", "Backend", "Call", "MosaicGPU", "MosaicTPU", "Reference", "explain"]
