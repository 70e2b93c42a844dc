"""The kernels behind `jax_paged_attn`: arrays in, arrays out.

This package imports only jax. Its names are internal and may change between releases.
"""
