"""Paged decode and prefill for TPU, in Pallas."""
