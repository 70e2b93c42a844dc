"""Paged decode and prefill for Hopper GPUs, in Mosaic GPU."""
