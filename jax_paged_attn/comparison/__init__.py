"""Comparing a backend with the reference, for `jax-paged-attn check` and an engine's warm-up."""
