"""The description of one step's sequences."""

from jax_paged_attn.batch.batch import Batch, Ints, Mode, Table

__all__ = ["Batch", "Ints", "Mode", "Table"]
