"""Whisper: an example of an encoder-decoder model, and its checkpoints."""

from jax_paged_attn.models.whisper.checkpoint import load_whisper

__all__ = ["load_whisper"]
