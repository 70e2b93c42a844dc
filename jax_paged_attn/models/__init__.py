"""A decoder for the Llama family, and its checkpoint loader."""

from jax_paged_attn.models.checkpoint import from_pretrained
from jax_paged_attn.models.config import DecoderConfig
from jax_paged_attn.models.decoder import Decoder

__all__ = ["Decoder", "DecoderConfig", "from_pretrained"]
