"""`python -m jax_paged_attn`, the command for a checkout that is not installed."""

from jax_paged_attn.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
