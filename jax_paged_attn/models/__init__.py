"""A decoder composed of layer kinds, Whisper, and their checkpoints."""

from jax_paged_attn.models.checkpoint import from_pretrained
from jax_paged_attn.models.config import DecoderConfig
from jax_paged_attn.models.decoder import Decoder
from jax_paged_attn.models.kinds import AttentionLayer, GatedDeltaLayer, SharedKVLayer
from jax_paged_attn.models.saving import save_pretrained
from jax_paged_attn.models.whisper import load_whisper

__all__ = [
    "AttentionLayer",
    "Decoder",
    "DecoderConfig",
    "GatedDeltaLayer",
    "SharedKVLayer",
    "from_pretrained",
    "load_whisper",
    "save_pretrained",
]
