"""A decoder composed of layer kinds, and its checkpoints."""

from jax_paged_attn.models.checkpoint import from_pretrained
from jax_paged_attn.models.config import DecoderConfig
from jax_paged_attn.models.decoder import Decoder
from jax_paged_attn.models.kinds import AttentionLayer, GatedDeltaLayer, SharedKVLayer
from jax_paged_attn.models.saving import save_pretrained

__all__ = [
    "AttentionLayer",
    "Decoder",
    "DecoderConfig",
    "GatedDeltaLayer",
    "SharedKVLayer",
    "from_pretrained",
    "save_pretrained",
]
