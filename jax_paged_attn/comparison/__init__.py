"""A backend against the reference: what `jax-paged-attn check` and an engine's warm-up share."""
