"""Paged decode and prefill for NVIDIA GPUs, in Mosaic GPU."""
